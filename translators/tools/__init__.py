"""The translator of each built-in tool. `builtin.py` lists them, and `activities/tools/` has their executors."""
