"""The sandbox: what a session's commands and file tools can reach. docs/sandbox.md describes it for users.

A session's sandbox is a folder on its host, with its own /tmp and home, and a network namespace that lasts while any
of its processes does. The mounts are built afresh for each command, by bubblewrap. Mounts that lasted would miss a new
repository, and would come off a file such as .git/config whenever the user's git replaced it.

In the worker, `sandboxes.py` decides whether a call gets a sandbox, and `sandbox.py` works out what is in it. The
result is a `View`, which becomes a command's mounts and also bounds the file tools. In the command's supervisor,
`bubblewrap.py` builds the mounts, and `running.py` joins the network and watches over git's files.
"""
