"""The fork server, which forks a supervisor for each request that arrives on stdin, a socket.

`starting.py` runs this file as a script, with `python -I -S`.
"""

import os
import pickle
import signal
import socket
import sys
import traceback
import types
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any


def serve(supervise: Callable[[Any, int], None]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the supervisors.
    channel = socket.socket(fileno=os.dup(0))
    while True:
        # Fork before the request arrives, so that no command waits for the fork. The child writes to this pipe once it
        # has taken a request. If it exits without writing, the worker has gone.
        taken_reader, taken_writer = os.pipe()
        if os.fork() == 0:
            os.close(taken_reader)
            if not (descriptors := socket.recv_fds(channel, 1, 4)[1]):
                os._exit(0)
            channel.close()
            with suppress(BrokenPipeError):  # The server has been killed.
                os.write(taken_writer, b".")
            os.close(taken_writer)
            _become_supervisor(supervise, *descriptors)
        os.close(taken_writer)
        with os.fdopen(taken_reader, "rb") as taken:
            if not taken.read(1):
                return


def _become_supervisor(
    supervise: Callable[[Any, int], None], stdin: int, pipe: int, lock: int, request_file: int
) -> None:
    try:
        os.setsid()
        for number, descriptor in enumerate((stdin, pipe, pipe)):
            os.dup2(descriptor, number)
        os.close(stdin)
        os.close(pipe)
        os.set_inheritable(lock, False)
        with os.fdopen(request_file, "rb") as file:
            request = pickle.load(file)
        supervise(request, lock)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    # Without `site`, Python does not know where Dawam is installed.
    package = sys.modules["dawam"] = types.ModuleType("dawam")
    package.__path__ = [str(Path(__file__).parents[4])]
    # The import must be absolute, since a script belongs to no package.
    import dawam.activities.tools.bash.supervisor.supervising as supervising

    serve(supervising.supervise)
    os._exit(0)
