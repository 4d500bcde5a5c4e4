"""The sandbox, which limits what a session's commands and file tools can reach. docs/sandbox.md describes it for users.

Two parts of a sandbox last from one command to the next: a folder on the host that holds the session's own /tmp and
home, and a network namespace that lives as long as any of the session's processes. The mounts do not last. Bubblewrap
builds them again for each command, because lasting mounts would miss a new repository, and would come off a file such
as .git/config whenever the user's git replaced it.

A command passes through the modules in this order.

In the worker:
1. `factory.py` decides whether the call gets a sandbox. `probing.py` tells it whether this machine can make one.
2. `contents.py` works out which files the sandbox shows, with help from `toolchains.py` and `git/`. The result is a
   `View` (`view.py`). File tools run in the worker and have no mounts, so they check each path against the same view.

In the command's supervisor:
3. `bubblewrap.py` turns the view into a command line, and `process_setup.py` joins the session's network.
4. `supervision.py` has `guard.py` disable any new file through which the user's git or Claude Code would run a program.

Back in the worker:
5. `failure_hints.py` tells the model if the sandbox may be why the command failed.

The supervisor runs under `python -I -S`. So the modules of steps 3 and 4 must need nothing but the standard library,
and so must `view.py`, `session_folder.py` and `git/`, which they import.
"""
