"""Permission rules: whether a call runs, is held for approval or is refused. `decision.py` has the theory."""
