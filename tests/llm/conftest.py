import os
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass

import httpx
import pytest

from dawam.activities.llm.providers import PROVIDERS, Providers
from dawam.session.messages import Request, UserMessage
from support.provider import Provider


@pytest.fixture
def server(monkeypatch):
    """The scripted provider. Every prefix points at it, so that no test can reach a real one."""
    with Provider() as scripted:
        for prefix, provider in PROVIDERS.items():
            monkeypatch.setenv(provider.base_variable, scripted.url + ("" if prefix == "anthropic" else "/v1"))
            monkeypatch.setenv(provider.key_variable, scripted.key)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield scripted


@pytest.fixture(params=["chat", "openai", "anthropic"])
def model(request):
    """A model of each protocol."""
    return f"{request.param}:model"


@pytest.fixture
async def ask(server):
    """Makes one attempt. Other keywords are fields of the Request."""
    pools = {}

    async def ask(model, *messages, on_text=lambda text: None, stall_timeout=20, system="Be brief.", **fields):
        providers = pools.setdefault(stall_timeout, Providers(stall_timeout=stall_timeout))
        adapter, name = providers.resolve(model)
        return await adapter.complete(Request(name, system, messages or [UserMessage("Hi")], **fields), on_text)

    yield ask
    for providers in pools.values():
        await providers.aclose()


@dataclass
class Llama:
    env: dict
    """Points chat:, openai: and anthropic: at it. Any model name will do."""
    context_window: int


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """llama.cpp's real server, for tests marked `live`."""
    program, weights = shutil.which(os.environ.get("LLAMA_SERVER", "llama-server")), os.environ.get("LLAMA_MODEL")
    if not (program and weights):
        pytest.fail("set LLAMA_SERVER to llama.cpp's llama-server, and LLAMA_MODEL to a small GGUF chat model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, window, key = f"http://127.0.0.1:{port}", 2048, "made-up-llama-key"
    flags = f"--host 127.0.0.1 --port {port} -c {window} --parallel 1 --jinja --temp 0 -n 64 --api-key {key}"
    log = tmp_path_factory.mktemp("llama") / "log"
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
