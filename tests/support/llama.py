"""llama.cpp's real server, for tests marked `live`."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import pytest


@dataclass
class Llama:
    env: dict
    """Points chat:, openai: and anthropic: at it. Any model name will do."""
    context_window: int


@contextmanager
def llama_server(folder):
    program, weights = shutil.which(os.environ.get("LLAMA_SERVER", "llama-server")), os.environ.get("LLAMA_MODEL")
    if not (program and weights):
        pytest.fail("set LLAMA_SERVER to llama.cpp's llama-server, and LLAMA_MODEL to a small GGUF chat model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, window, key = f"http://127.0.0.1:{port}", 2048, "made-up-llama-key"
    flags = f"--host 127.0.0.1 --port {port} -c {window} --parallel 1 --jinja --temp 0 -n 64 --api-key {key}"
    log = folder / "log"
    with (
        log.open("w") as output,
        subprocess.Popen([program, "-m", weights, *flags.split()], stdout=output, stderr=output) as process,
    ):
        try:
            deadline = time.monotonic() + 90
            while not _healthy(url):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            addresses = {"DAWAM_CHAT_BASE_URL": f"{url}/v1", "OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url}
            keys = dict.fromkeys(["DAWAM_CHAT_API_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"], key)
            yield Llama(addresses | keys, window)
        finally:
            process.kill()


def _healthy(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
