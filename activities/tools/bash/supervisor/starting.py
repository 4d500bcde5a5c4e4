"""The worker's side of starting a supervisor. It starts the fork server on first use."""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO

from .supervising import Request

_SCRIPT = Path(__file__).with_name("fork_server.py")


class _ForkServer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[socket.socket, subprocess.Popen[bytes]] | None = None
        atexit.register(self._stop)

    def send(self, descriptors: list[int]) -> None:
        with self._lock:
            try:
                socket.send_fds(self._channel(), [b"."], descriptors)
            except ConnectionError:  # The fork server was killed, so it has not received this request.
                self._stop()
                socket.send_fds(self._channel(), [b"."], descriptors)

    def _channel(self) -> socket.socket:
        if self._running is None:
            ours, theirs = socket.socketpair()
            with theirs:
                # The fork server must encode paths as this process does.
                command = [sys.executable, "-I", "-S", "-X", f"utf8={sys.flags.utf8_mode}", str(_SCRIPT)]
                kept = {name: value for name, value in os.environ.items() if name.startswith(("LD_", "LANG", "LC_"))}
                process = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, cwd="/", env=kept, start_new_session=True
                )
            self._running = ours, process
        return self._running[0]

    def _stop(self) -> None:
        if self._running:
            (channel, process), self._running = self._running, None
            channel.close()
            process.wait()


_server = _ForkServer()


def start_supervisor(request: Request, stdin: bytes, lock: int) -> IO[bytes]:
    """Start a supervisor, which holds `lock` until it has written its report.

    Returns a pipe that reaches its end at that moment. If the supervisor crashes, the pipe carries the traceback.
    """
    near_end, far_end = os.pipe()
    pipe = os.fdopen(near_end, "rb")
    try:
        with (
            tempfile.TemporaryFile(dir=request.report.parent) as request_file,
            tempfile.TemporaryFile(dir=request.report.parent) as script,
        ):
            request_file.write(request.pickled)
            script.write(stdin)
            for file in (request_file, script):
                file.seek(0)
            _server.send([script.fileno(), far_end, lock, request_file.fileno()])
    except BaseException:
        pipe.close()
        raise
    finally:
        os.close(far_end)
    return pipe
