"""A real Valkey server on loopback, which a test can stop, hang and start again."""

import shutil
import subprocess
import time
from contextlib import suppress

import pytest
import redis

from dawam.embedded.server import _free_ports

PASSWORD = "made-up/password"


class Valkey:
    def __init__(self, folder):
        if not (program := shutil.which("valkey-server")):
            pytest.skip("needs `valkey-server` on PATH")
        port, _ = _free_ports()
        self.url = f"redis://:{PASSWORD.replace('/', '%2F')}@127.0.0.1:{port}"
        self.client = redis.Redis.from_url(self.url)
        self._command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]

    def start(self):
        self.process = subprocess.Popen([*self._command, "--requirepass", PASSWORD], stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            with suppress(redis.ConnectionError):
                return self.client.ping()
            time.sleep(0.01)
        raise AssertionError("valkey-server did not start")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def contents(self):
        return {key.decode(): self.client.get(key) or b"" for key in self.client.scan_iter()}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
