"""The executor of each built-in tool. `builtin.py` lists them, and `translators/tools/` has their translators."""
