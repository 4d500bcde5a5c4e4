"""Other tests show that the scripted provider refuses nothing. These show that it would."""

import base64
import io
import json

import httpx
import pytest
from PIL import Image as Pillow

from dawam.activities.llm.base import ProviderError
from dawam.session.context.messages import AssistantMessage, ToolCall, ToolDefinition, ToolMessage, UserMessage
from support.provider import Say

HI, RESULT = UserMessage("Hi"), ToolMessage("c1", "ok")


def calling(call_id="c1", arguments="{}"):
    return AssistantMessage("", [ToolCall(id=call_id, name="Bash", arguments=arguments)])


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([HI, calling(), HI], "no result"),
        ([HI, RESULT], "orphan result"),
        ([HI, calling(), RESULT, RESULT], "second result"),
        ([HI, calling(), RESULT, calling(), RESULT], "id is repeated"),
        ([HI, calling("a.b"), ToolMessage("a.b", "ok")], "ill-formed call id"),
        ([HI, calling(arguments="[]"), RESULT], "not a JSON object"),
        ([HI, AssistantMessage("Hello")], "last message"),
        ([UserMessage(" ")], "blank"),
        ([UserMessage("a\0")], "NUL"),
    ],
)
async def test_invalid_conversation_is_refused(server, ask, model, messages, reason):
    with pytest.raises(ProviderError, match=reason):
        await ask(model, *messages)
    assert (len(server.refused), server.requests) == (1, [])


async def test_result_must_be_adjacent_except_in_responses(server, ask):
    server.script = lambda seen: Say("ok")
    await ask("openai:m", HI, calling(), HI, RESULT)
    for model in "chat:m", "anthropic:m":
        with pytest.raises(ProviderError, match="directly after"):
            await ask(model, HI, calling(), HI, RESULT)


async def test_ill_formed_tool_name_is_refused(ask, model):
    with pytest.raises(ProviderError, match="tool name"):
        await ask(model, tools=[ToolDefinition(name="a.b", description="", parameters={"type": "object"})])


async def test_foreign_or_altered_reasoning_is_refused(server, ask, model):
    server.script = [Say("Hello", reasoning=True)]
    replay = (await ask(model)).replay
    for asked, sent in (f"{model}-2", replay), (model, json.loads(json.dumps(replay).replace("Let me", "Let us"))):
        with pytest.raises(ProviderError, match="altered or foreign"):
            await ask(asked, HI, AssistantMessage("Hello", replay=sent), HI)


def image(side):
    Pillow.new("L", (side, 1)).save(png := io.BytesIO(), "PNG")
    data = base64.b64encode(png.getvalue()).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


@pytest.mark.parametrize(
    ("content", "reason"),
    [("a\ud800", "malformed"), ([image(8001)], "8001"), ([image(2001)] * 21, "2001"), ([image(1)] * 101, "too many")],
)
def test_lone_surrogate_and_images_past_a_limit_are_refused(server, content, reason):
    body = {"model": "m", "stream": True, "max_tokens": 1, "messages": [{"role": "user", "content": content}]}
    headers = {"x-api-key": server.key, "anthropic-version": "2023-06-01"}
    response = httpx.post(f"{server.url}/v1/messages", content=json.dumps(body), headers=headers)
    assert response.status_code == 400
    assert reason in response.json()["error"]["message"]
