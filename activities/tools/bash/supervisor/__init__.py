"""The supervisor: the parent process of one Bash command.

A command must survive its worker, since a deploy or a crash should not end an hour's build. Something still has to
collect its output, enforce its timeout, obey a cancel and learn its exit code. The supervisor does that, with no
worker. It holds the claim's lock until it has written its report. So a worker that gets the lock either finds the
report, or knows that the supervisor has died and the outcome is lost.

Starting Python for each command would cost more than building its sandbox. So each worker keeps one small process, the
fork server, which forks a supervisor for each command. The fork server ends with its worker, and the supervisors keep
running.

    starting.py       in the worker: sends a request to the fork server
    fork_server.py    forks the supervisors
    supervising.py    what a supervisor does, with `command.py` and `output.py`

The fork server runs without site-packages. So all that it imports, directly or not, must need only the standard
library. That includes the `__init__.py` of each package above this one, apart from `dawam` itself.
"""
