"""The Session workflow, a thin shell that runs the pure core in `dawam.session` on Temporal.

Begin with `session.py`, which has a run's life and its loop. `runner.py` turns the core's commands into activities,
with `hosts.py` for operations and `children.py` for subagents. `payloads.py` has the activities' names and arguments.

Replay depends on the order in which this code starts activities, timers and signals: see docs/versions.md.
"""
