"""What adapters send. The scripted provider refuses whatever is invalid."""

import io
import json
from dataclasses import replace
from itertools import pairwise

import pytest
from PIL import Image as Pillow
from pydantic_core import to_json

from dawam.activities.llm.base import ProviderError
from dawam.session.context.messages import AssistantMessage, Image, ToolCall, ToolDefinition, ToolMessage, UserMessage
from dawam.session.files import StoredFile
from support.provider import Call, Msg, Raw, Say, bash, sse
from support.provider_turns import ASK, calling, chat_call, recorded

BASH = ToolDefinition(name="Bash", description="Run.", parameters={"type": "object"}, route=("secret-server", "x"))


async def test_conversation_arrives_as_it_was_meant(server, ask, model):
    server.script = [Say("ok")]
    call = ToolCall(id="call00001", name="Bash", arguments='{"command": "ls é"}')
    history = [ASK, AssistantMessage("Looking", [call]), ToolMessage(call.id, "no", is_error=True), UserMessage("Late")]
    await ask(model, *history, tools=[BASH])
    (seen,) = server.requests
    assert (seen.model, seen.system, seen.tools) == ("model", "Be brief.", ["Bash"])
    assert seen.messages == [
        Msg("user", "Go"),
        Msg("assistant", "Looking", [("call00001", "Bash", {"command": "ls é"})]),
        Msg("tool", "no", call_id="call00001"),
        Msg("user", "Late"),
    ]
    assert "secret-server" not in json.dumps(seen.body)
    assert ('"is_error": true' in json.dumps(seen.body)) == (seen.protocol == "messages")


async def test_images_in_results_and_late_results_are_shown(server, ask, model):
    Pillow.new("RGB", (3, 2)).save(png := io.BytesIO(), "PNG")
    image = Image(blob="b", media_type="image/png", size=png.tell(), name="a.png")
    assistant, first, second = calling("ViewImage", "Bash")
    history = [ASK, assistant, replace(first, images=[image, image]), second, UserMessage("Late", [image])]
    server.script = [Say("ok")]
    await ask(model, *history, images={"b": png.getvalue()})
    (seen,) = server.requests
    shown = [(message.images, message.text) for message in seen.new if message.images]
    assert shown[0][0] == 2
    assert "call00001" in shown[0][1]
    assert shown[1:] == [(1, "Late")]


async def test_pdf_is_sent_as_a_document(server, ask, model):
    pdf = StoredFile(name="terms.pdf", media_type="application/pdf", size=8, chunks=("b",))
    server.script = [Say("ok")]
    await ask(model, UserMessage("Read it", documents=[pdf]), images={"b": b"%PDF-1.7"})
    assert server.requests[0].messages == [Msg("user", "Read it", documents=(("terms.pdf", b"%PDF-1.7"),))]


@pytest.mark.parametrize(
    "history",
    [
        calling("functions.Bash<|channel|>", "", "x" * 300, "é"),
        [replace(calling("Bash")[0], text="\n\n"), calling("Bash")[1]],
    ],
    ids=["odd names", "blank text"],
)
async def test_what_a_model_wrote_cannot_make_a_request_invalid(server, ask, model, history):
    server.script = [Say("ok")]
    assert (await ask(model, ASK, *history, system="")).text == "ok"


async def test_arguments_nested_too_deeply_do_not_block_a_session(server, ask):
    server.script = [Say("ok")]
    history = calling("Bash", arguments='{"a":' * 300 + "1" + "}" * 300)
    assert (await ask("anthropic:model", ASK, *history)).text == "ok"


async def test_each_request_begins_with_the_bytes_of_the_one_before(server, ask, model):
    server.script = lambda seen: Say("Step", [bash("a"), bash("b")][: seen.turn % 3], reasoning=seen.turn != 1)
    history = [ASK]
    for turn in range(5):
        history += recorded(await ask(model, *history, tools=[BASH], cache_key="s-1"), first=turn * 2)
    sent = [to_json(seen.body).replace(b',"cache_control":{"type":"ephemeral"}', b"") for seen in server.requests]
    for earlier, later in pairwise(sent):
        assert later.startswith(earlier.removesuffix(b"]}"))


async def test_anthropic_cache_markers_reach_back_past_a_wide_turn(server, ask):
    server.script = [Say("ok")]
    await ask("anthropic:model", ASK, *calling(*["Bash"] * 30), tools=[BASH])
    body = server.requests[0].body
    ends = [body["system"], *(message["content"] for message in body["messages"])]
    assert ["cache_control" in blocks[-1] for blocks in ends] == [True, True, False, True]


async def test_openai_cache_key_is_short_and_one_for_each_session(server, ask):
    server.script = lambda seen: Say("ok")
    for session in "a" * 200, "a" * 200, "a" * 201:
        await ask("openai:model", cache_key=session)
    first, again, other = (seen.body["prompt_cache_key"] for seen in server.requests)
    assert first == again != other
    assert len(first) <= 64


async def test_signed_reasoning_goes_back_unchanged_and_text_is_stored_once(server, ask, model):
    server.script = [Say("Checking", [Call("Bash", {"command": "make all"}, id="c1")], reasoning=True), Say("ok")]
    reply = await ask(model)
    assert "Checking" not in json.dumps(reply.replay)
    assert "make all" not in json.dumps(reply.replay)
    await ask(model, UserMessage("Hi"), *recorded(reply))
    call = ("c1", "Bash", {"command": "make all"})
    assert server.requests[1].messages[1] == Msg("assistant", "Checking", [call], reasoning=True)


async def test_reply_without_reasoning_or_ids_stores_no_replay(server, ask, model):
    server.script = [Say("Checking", [Call("Bash", id="")])]
    assert (await ask(model)).replay is None


async def test_rebased_thinking_is_left_out_for_anthropic(server, ask):
    server.script = lambda seen: Say("Checking", [bash("ls")], reasoning=True)
    assistant, result = recorded(await ask("anthropic:model", ASK))
    with pytest.raises(ProviderError, match="changed prefix"):
        await ask("anthropic:model", ASK, assistant, result, system="Changed.")
    history = [ASK, replace(assistant, rebased=True), result]
    history += recorded(await ask("anthropic:model", *history, system="Changed."), first=2)
    await ask("anthropic:model", *history, system="Changed.")
    assert [m.reasoning for m in server.requests[-1].messages if m.role == "assistant"] == [False, True]


@pytest.mark.parametrize("change", [{"text": "[redacted] and much more"}, {"text": ""}, {"calls": ()}])
async def test_replay_survives_a_message_that_was_edited_before_it_was_recorded(server, ask, model, change):
    server.script = [Say("Checking", [bash("ls")], reasoning=True), Say("ok")]
    reply = (await ask(model, ASK)).model_copy(update=change)
    await ask(model, ASK, *recorded(reply))
    assistant = server.requests[1].messages[1]
    assert (assistant.text, len(assistant.calls)) == (reply.text, len(reply.calls))


async def test_one_conversation_moves_through_all_protocols_with_odd_ids(server, ask):
    calls = [Call("Bash", {"n": 1}, id="call_0"), Call("Bash", {"n": 2}, id="call_0"), Call("Bash", {"n": 3}, id="")]
    server.script = lambda seen: Say("", calls, reasoning=True)
    history = [(None, ASK)]
    for turn, model in enumerate(["chat:a", "openai:b", "anthropic:c"] * 2):
        messages = [
            replace(message, replay=None) if isinstance(message, AssistantMessage) and author != model else message
            for author, message in history
        ]
        reply = await ask(model, *messages, tools=[BASH])
        history += [(model, message) for message in [*recorded(reply, first=turn * 3), UserMessage("A late result")]]
    assert len(server.requests[-1].results) == 15
    assert [sum(m.reasoning for m in seen.messages) for seen in server.requests] == [0, 0, 0, 1, 1, 1]


def response(*items):
    return Raw(sse({"type": "response.completed", "response": {"status": "completed", "output": items}}))


def said(text, **fields):
    return {"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": text}], **fields}


async def test_responses_keeps_each_phase_and_drops_unencrypted_reasoning_with_its_ids(server, ask):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": []}
    server.script = [
        response(reasoning, said("One. ", phase="commentary"), said("Two.", phase="final_answer")),
        Say("k"),
    ]
    await ask("openai:model", ASK, *recorded(await ask("openai:model", ASK)))
    items = server.requests[1].body["input"][1:-1]
    assert [(item["content"][0]["text"], item["phase"], "id" in item) for item in items] == [
        ("One. ", "commentary", False),
        ("Two.", "final_answer", False),
    ]


async def test_responses_item_ids_that_a_gateway_repeats_go_back_once(server, ask):
    server.script = lambda seen: Say("Hello", reasoning=True)
    turn = recorded(await ask("openai:model", ASK))
    await ask("openai:model", ASK, *turn, *turn)
    assert ["id" in item for item in server.requests[1].body["input"]] == [False, True, True] + [False] * 4


async def test_gemini_gets_its_signature_back_and_a_waiver_for_foreign_calls(server, ask):
    signed = {"google": {"thought_signature": "abc"}}
    server.script = [chat_call(extra_content=signed), Say("ok")]
    await ask("gemini:model", ASK, *calling("Bash"), *recorded(await ask("gemini:model"), first=2))
    sent = [call["extra_content"] for m in server.requests[1].body["messages"] for call in m.get("tool_calls", ())]
    assert sent == [{"google": {"thought_signature": "skip_thought_signature_validator"}}, signed]


async def test_deepseek_gets_reasoning_content_on_every_assistant_message(server, ask):
    server.script = [chat_call({"reasoning_content": "Hmm"}), Say("ok")]
    await ask("deepseek:model", ASK, *calling("Bash"), *recorded(await ask("deepseek:model"), first=2))
    messages = server.requests[1].body["messages"]
    assert [m["reasoning_content"] for m in messages if m["role"] == "assistant"] == ["", "Hmm"]


@pytest.mark.parametrize(("signature", "rebased"), [("", False), ("signed", True)])
async def test_anthropic_thinking_behind_a_gateway_is_dropped_if_unsigned_or_rebased(server, ask, signature, rebased):
    detail = {"type": "reasoning.text", "text": "Hmm", "signature": signature, "format": "anthropic-claude-v1"}
    server.script = [chat_call({"reasoning_details": [detail]}), Say("ok")]
    assistant, result = recorded(await ask("openrouter:anthropic/model"))
    await ask("openrouter:anthropic/model", ASK, replace(assistant, rebased=rebased), result)
    assert not server.requests[1].messages[1].reasoning


ADAPTIVE = {"type": "adaptive"}


@pytest.mark.parametrize(
    ("model", "effort", "expected"),
    [
        ("chat:m", "high", {"reasoning_effort": "high", "max_completion_tokens": 8000, "cache_control": None}),
        ("chat:m", None, {"reasoning_effort": None, "prompt_cache_key": None}),
        ("ollama:qwen3:8b", "low", {"model": "qwen3:8b", "max_tokens": 8000, "max_completion_tokens": None}),
        ("deepseek:m", None, {"max_tokens": 8000}),
        ("fireworks:m", None, {"max_tokens": 8000}),
        ("openrouter:openai/m", "low", {"reasoning": {"effort": "low"}, "max_tokens": 8000, "cache_control": None}),
        ("openrouter:anthropic/m", None, {"reasoning": None, "cache_control": {"type": "ephemeral"}}),
        ("openai:m", "max", {"reasoning": {"effort": "max"}, "include": ["reasoning.encrypted_content"]}),
        ("openai:gpt-4o", None, {"reasoning": None, "include": None, "max_output_tokens": 8000}),
        ("anthropic:m", None, {"thinking": None, "output_config": None, "max_tokens": 8000}),
        ("anthropic:claude-opus-4-6", "minimal", {"thinking": ADAPTIVE, "output_config": {"effort": "low"}}),
        ("anthropic:claude-opus-5-6", "none", {"thinking": None, "output_config": {"effort": "low"}}),
        ("anthropic:claude-haiku-4-5", "high", {"thinking": {"type": "enabled", "budget_tokens": 6000}}),
        ("anthropic:claude-haiku-4-5", "none", {"thinking": None, "output_config": None}),
    ],
)
async def test_effort_limit_and_caching_are_put_in_each_providers_words(server, ask, model, effort, expected):
    server.script = [Say("ok")]
    await ask(model, effort=effort, max_output_tokens=8000, cache_key="s-1")
    assert {name: server.requests[0].body.get(name) for name in expected} == expected
