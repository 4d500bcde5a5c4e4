"""The parts of the fault campaign, which `python benchmarks/faults.py` runs.

`sessions.py` starts the workers and keeps root sessions busy with inputs. `model.py` plays the model, and
`responder.py` plays the people who approve calls and send results. Meanwhile `injector.py` injects faults, some of them
through `operator_faults.py`. `records.py` holds what was sent to each session and what came back. At the end,
`checks.py` and `tree_checks.py` compare those records with the logs, the provider's requests and the workspace.
"""
