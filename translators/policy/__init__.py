"""Permission rules, which say whether a call runs, is held for approval or is refused. See docs/rules.md.

Start with `decision.py`, which combines the rules into one verdict. `call.py` finds the commands or the file of a call,
and `command_patterns.py` and `path_patterns.py` match a rule's pattern against those. `shell.py` and `wrappers.py` read
a command line, and `common_commands.py` lists the arguments that are known to be harmless. `plan.py` says what
a plan refuses.
"""
