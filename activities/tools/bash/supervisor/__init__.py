"""The parent of each Bash command. It needs no worker: it keeps the output, obeys timeout and cancel, and reports.

Starting Python would cost each command more than its sandbox does. So a worker keeps one small process, the fork
server, which forks a supervisor for each command. The server ends with its worker, and the supervisors go on.

Only `starting.py` runs in the worker. The rest runs in those processes, and imports only the standard library.
"""
