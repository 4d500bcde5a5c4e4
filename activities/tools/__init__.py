"""The executors of the built-in tools. `builtin.py` lists them, and says how to add one."""
