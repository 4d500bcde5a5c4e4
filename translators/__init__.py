"""The workflow's half of each tool: pure translation of a call into work, and of its outcomes into a result.

`base.py` says what a translator is, `tools/` has the built-in ones, and `policy/` applies the permission rules. The
session reaches them all through `registry.py`. The half that does I/O is the executor, in `activities/tools/`.
"""
