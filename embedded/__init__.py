"""The embedded Temporal server, which runs when no address is set.

`server.py` starts and stops it, `watchdog.py` restarts it, and `gate/` keeps other users away from it. Each function
exported here takes the server's folder, as in `embedded.start(folder)`.
"""

from .server import Server, is_at, is_private, running, start, stop, warning

__all__ = ["Server", "is_at", "is_private", "running", "start", "stop", "warning"]
