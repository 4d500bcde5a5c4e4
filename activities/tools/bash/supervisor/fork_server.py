"""Forks a supervisor for each request that comes down stdin, a socket. It is run as a script, with `python -I -S`."""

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
        # Each supervisor is forked before its request comes, so that no command waits for that.
        was_taken, taken = os.pipe()
        if os.fork() == 0:
            os.close(was_taken)
            if not (descriptors := socket.recv_fds(channel, 1, 4)[1]):
                os._exit(0)
            channel.close()
            with suppress(BrokenPipeError):  # The server has been killed.
                os.write(taken, b".")
            os.close(taken)
            _become_supervisor(supervise, *descriptors)
        os.close(taken)
        with os.fdopen(was_taken, "rb") as news:
            if not news.read(1):
                return


def _become_supervisor(supervise: Callable[[Any, int], None], stdin: int, pipe: int, lock: int, message: int) -> None:
    try:
        os.setsid()
        for number, descriptor in enumerate((stdin, pipe, pipe)):
            os.dup2(descriptor, number)
        os.close(stdin)
        os.close(pipe)
        os.set_inheritable(lock, False)
        with os.fdopen(message, "rb") as file:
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
    from dawam.activities.tools.bash.supervisor.supervising import supervise

    serve(supervise)
    os._exit(0)
