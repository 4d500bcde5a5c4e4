import pytest

from dawam.activities.llm.providers import PROVIDERS, Providers
from dawam.session.context.messages import Request, UserMessage
from support.provider import Provider


@pytest.fixture
def server(monkeypatch):
    """The scripted provider. Every prefix points at it, so that no test can reach a real one."""
    with Provider() as scripted:
        for prefix, provider in PROVIDERS.items():
            monkeypatch.setenv(provider.base_variable, scripted.url + ("" if prefix == "anthropic" else "/v1"))
            monkeypatch.setenv(provider.key_variable, scripted.key)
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
