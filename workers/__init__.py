"""The parts of `dawam.Worker`, which worker.py puts together.

`setup.py` checks the options and builds the tool registry. `activities.py` and `host.py` make the activities, and
`polling.py` runs the Temporal workers. `versioning.py` keeps older releases off the queue, with `failed_runs.py`.
`signals.py` handles SIGTERM, and `draining.py` the stop that follows. `kind.py` says how the workers of the command
line and of tests differ from an application's.
"""
