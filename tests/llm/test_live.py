"""The adapters against llama.cpp's real server."""

import pytest

from dawam.activities.llm.base import ProviderError
from dawam.session.context.messages import AssistantMessage, ToolCall, ToolDefinition, ToolMessage, UserMessage

pytestmark = pytest.mark.live


@pytest.fixture
def ask(ask, llama, monkeypatch):
    for name, value in llama.env.items():
        monkeypatch.setenv(name, value)
    return ask


async def test_turn_streams_and_is_counted(ask, model):
    pieces = []
    reply = await ask(model, UserMessage("What is the capital of France?"), on_text=pieces.append, stall_timeout=60)
    assert "Paris" in reply.text
    assert len(pieces) > 1
    assert "".join(pieces) == reply.text
    assert reply.stop == "end"
    assert reply.usage.input_tokens > 10
    assert reply.usage.output_tokens > 1


async def test_history_with_calls_and_a_late_result_is_accepted(ask, model):
    reply = await ask(
        model,
        UserMessage("Look around."),
        AssistantMessage("Looking.", [ToolCall(id="call00001", name="Bash", arguments='{"command":"ls"}')]),
        ToolMessage("call00001", "Still running."),
        AssistantMessage("I will wait."),
        UserMessage("Bash call00001 ended: a.txt"),
        UserMessage("What is the capital of France?"),
        tools=[ToolDefinition(name="Bash", description="Run a command.", parameters={"type": "object"})],
        cache_key="session",
        stall_timeout=60,
    )
    assert "Paris" in reply.text


@pytest.mark.parametrize("model", ["chat:model", "anthropic:model"])  # Its Responses stream reports no cut.
async def test_output_limit_is_reported(ask, model):
    reply = await ask(model, UserMessage("Tell a long story."), max_output_tokens=4, stall_timeout=60)
    assert reply.stop == "length"


async def test_overflow_is_told_from_other_errors(ask, model, llama):
    with pytest.raises(ProviderError) as caught:
        await ask(model, UserMessage("one two three " * llama.context_window))
    assert caught.value.kind == "overflow"


async def test_wrong_key_fails_for_good(ask, model, llama, monkeypatch):
    for name in llama.env:
        if name.endswith("_KEY"):
            monkeypatch.setenv(name, "another-made-up-key")
    with pytest.raises(ProviderError, match="Invalid API Key") as caught:
        await ask(model)
    assert caught.value.kind == "permanent"
