"""The Session workflow, a thin shell that runs the pure core in `dawam.session` on Temporal.

Begin with `session.py`, which has a run's life and its loop. `runner.py` turns the core's commands into activities,
with `hosts.py` for operations, `hooks.py` for hooks and `children.py` for subagents. `payloads.py` has the activities'
names and arguments. `relay.py` and `events.py` are two small workflows, for a schedule's firing and a hook's event.

Replay depends on the order in which this code starts activities, timers and signals: see docs/versions.md.
"""
