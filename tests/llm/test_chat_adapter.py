"""Chat Completions servers that refuse the fields that they do not know, or silently truncate a prompt."""

import json

import pytest

from dawam.activities.llm.base import ProviderError
from dawam.session.context.messages import AssistantMessage, ToolCall, ToolMessage, UserMessage
from support.provider import Fail, Raw, Say, sse


def as_mistral(names):
    detail = [
        {"type": "extra_forbidden", "loc": ["body", name], "msg": "Extra inputs are not permitted"} for name in names
    ]
    body = {"object": "error", "message": {"detail": detail}, "type": "invalid_request_error"}
    return Raw(json.dumps(body), 422, "application/json")


REFUSALS = [
    as_mistral,
    lambda names: Fail(400, f"Unrecognized request argument supplied: {names[0]}"),
    lambda names: Fail(400, f"property '{names[0]}' is unsupported"),
    lambda names: Fail(400, f'json: unknown field "{names[0]}"'),
    lambda names: Fail(400, f"Additional properties are not allowed ('{names[0]}' was unexpected)"),
    lambda names: Fail(500, f"Unsupported param: {names[0]}"),
]
KNOWN = {"model", "stream", "messages", "max_tokens", "role", "content", "tool_calls", "tool_call_id"}
CONVERSATION = [
    UserMessage("Hi"),
    AssistantMessage("", (ToolCall(id="call00001", name="ls", arguments="{}"),), replay={"reasoning": "Hm"}),
    ToolMessage("call00001", "a.txt"),
]


def strict(refusal, known=KNOWN):
    def script(seen):
        unknown = [name for part in (seen.body, *seen.body["messages"]) for name in part if name not in known]
        return refusal(unknown) if unknown else Say("ok")

    return script


@pytest.mark.parametrize("refusal", REFUSALS)
async def test_request_goes_without_what_is_refused_and_keeps_its_limit(server, ask, refusal, caplog):
    server.script = strict(refusal)
    assert (await ask("chat:kimi-k3", *CONVERSATION, max_output_tokens=500, effort="high")).text == "ok"
    assert server.requests[-1].body["max_tokens"] == 500 and "takes no reasoning effort" in caplog.text
    server.requests.clear()
    await ask("chat:kimi-k3", *CONVERSATION, max_output_tokens=500, effort="high")
    assert len(server.requests) == 1


async def test_only_what_is_refused_is_left_out_and_only_for_that_model(server, ask):
    server.script = [Fail(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'."), Say("a"), Say("b")]
    await ask("ollama:a", max_output_tokens=500)
    await ask("ollama:b", max_output_tokens=500)
    _, again, other = (seen.body for seen in server.requests)
    assert again["max_completion_tokens"] == other["max_tokens"] == 500 and "stream_options" in again


async def test_limit_is_never_dropped(server, ask):
    server.script = strict(as_mistral, KNOWN - {"max_tokens"})
    with pytest.raises(ProviderError, match="max_tokens"):
        await ask("chat:m", max_output_tokens=500)


async def test_effort_that_the_model_lacks_still_fails(server, ask):
    server.script = [Fail(400, "Unsupported value: 'reasoning_effort' does not support 'xhigh' with this model.")]
    with pytest.raises(ProviderError, match="xhigh"):
        await ask("chat:m", effort="xhigh")


async def test_field_goes_back_in_once_the_server_demands_it(server, ask):
    server.script = [as_mistral(["reasoning_content"]), Say("a"), Fail(400, "reasoning_content is missing"), Say("b")]
    await ask("chat:kimi-k3", *CONVERSATION)
    with pytest.raises(ProviderError):
        await ask("chat:kimi-k3", *CONVERSATION)
    await ask("chat:kimi-k3", *CONVERSATION)
    assert "reasoning_content" in server.requests[-1].body["messages"][2]


async def test_prompt_that_ollama_has_cut_is_an_overflow_and_not_an_answer(server, ask):
    event = {"choices": [{"delta": {"content": "ok"}, "finish_reason": "stop"}], "usage": {"prompt_tokens": 2050}}
    server.script = lambda _: Raw(sse(event))
    assert (await ask("ollama:m", UserMessage("word " * 2000))).text == "ok"
    with pytest.raises(ProviderError, match="2050 tokens") as caught:
        await ask("ollama:m", UserMessage("word " * 5000))
    assert caught.value.kind == "overflow"
