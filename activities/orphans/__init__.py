"""Ending the commands and subagents that a terminated or deleted workflow has left behind.

A workflow that is terminated or deleted runs no more code, so it cannot cancel its own work. Temporal notifies nobody,
and a waiting session has no timer with which to check. So all work that can outlive a workflow is recorded when it
starts (`records.py`), and every worker sweeps those records at intervals (`cleanup.py`), whichever worker wrote them.

A terminated run can also leave inputs behind that no later run knows of. `inputs.py` finds those.
"""
