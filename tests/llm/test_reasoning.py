"""Reasoning in a reply's text or in a field of its own, and requests from which reasoning is missing."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dawam.activities.llm.chat.thought import LiveAnswer, split_thought
from dawam.session.context.messages import AssistantMessage, UserMessage
from support.provider import Raw, Say, bash, sse
from support.provider_turns import ASK, calling, chat_call, recorded


@pytest.mark.parametrize(
    ("thought", "answer"),
    [
        ("<think>\n\n</think>\n\n", '{"n": 3}'),
        ("\n<think>Is it {1}?</think>", "It ends with </think> and starts with <think>."),
        ("<think>One</think> <think>Two</think>\n", "Three"),
        ("<thinking>Hmm</thinking>", "<b>Yes</b>"),
        ("[THINK]Hmm[/THINK]", "[1]"),
        ("</think>\n", "Yes"),
        ("<think>Never closed", ""),
        ("<think>Hmm</think>", "<"),
        ("", " <things> are not thoughts"),
        ("", "Qwen writes <think>so</think>\nand then answers"),
    ],
)
async def test_leading_thought_is_neither_answer_nor_live_text_and_goes_back(server, ask, model, thought, answer):
    server.script = [Say(pieces=thought + answer, calls=[bash("ls")]), Say("ok")]
    pieces = []
    reply = await ask(model, ASK, on_text=pieces.append)
    assert (reply.text, "".join(pieces), len(reply.calls)) == (answer, answer, 1)
    await ask(model, ASK, *recorded(reply))
    assert server.requests[1].messages[1].text == thought + answer


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(["<think>", "</think>", "<thought>", "</thought>", "<", " ", "a"])), st.integers(1, 12))
def test_live_text_is_the_answer_however_the_stream_is_divided(parts, size):
    text, live = "".join(parts) + ".", LiveAnswer()
    shown = "".join(live.feed(text[start : start + size]) for start in range(0, len(text), size))
    assert shown == split_thought(text)[1]


@pytest.mark.parametrize("thought", ["Let me count `n`.\n</think>\n\n", "Three.</think>"])
async def test_thought_that_the_chat_template_opened_ends_at_its_closing_tag(server, ask, thought):
    server.script = [Say(pieces=thought + '{"n": 3}')]
    assert (await ask("chat:m")).text == '{"n": 3}'


@pytest.mark.parametrize(
    "text", ["It ends at </think> or so", "Strip `</think>`.", "So:\n```\n</think>\n```", '{"tag": "a</think>"}']
)
async def test_closing_tag_that_an_answer_quotes_is_kept(server, ask, text):
    server.script = [Say(text)]
    assert (await ask("chat:m")).text == text


async def test_closing_tag_is_text_where_the_server_has_separated_the_reasoning_itself(server, ask):
    server.script = [Say("The tag:\n</think>\nNo more.", reasoning=True)]
    assert (await ask("chat:m")).text.startswith("The tag")


@pytest.mark.parametrize("model", ["ollama:m", "chat:m"])
async def test_reasoning_field_goes_back(server, ask, model):
    deltas = [{"reasoning": "Let me "}, {"reasoning": "see"}, {"content": "Yes", "reasoning": None}]
    server.script = [Raw(sse(*({"choices": [{"delta": delta}]} for delta in deltas), "[DONE]")), Say("ok")]
    await ask(model, ASK, *recorded(await ask(model)))
    assert server.requests[1].body["messages"][2] == {"role": "assistant", "content": "Yes", "reasoning": "Let me see"}


async def test_reasoning_that_a_server_gives_in_two_fields_is_stored_once(server, ask):
    server.script = [chat_call({"reasoning": "Hmm", "reasoning_content": "Hmm"})]
    assert (await ask("chat:m")).replay == {"reasoning_content": "Hmm"}


async def test_model_that_thinks_on_a_budget_goes_without_in_a_turn_that_lost_its_thinking(server, ask):
    model = "anthropic:claude-sonnet-4-5"
    server.script = lambda seen: Say("", [bash("ls")], reasoning=not seen.turn)
    assistant, result = recorded(await ask(model, ASK, effort="high"))
    later = recorded(await ask(model, ASK, assistant, result, effort="high"), first=2)
    await ask(model, ASK, assistant, result, *later, effort="high")
    assert all("thinking" in seen.body for seen in server.requests)
    for lost in replace(assistant, replay=None), replace(assistant, rebased=True):
        await ask(model, ASK, lost, result, *later, UserMessage("Late"), effort="high")
        assert "thinking" not in server.requests[-1].body
        await ask(model, ASK, lost, result, AssistantMessage("Done"), UserMessage("Next"), effort="high")
        assert "thinking" in server.requests[-1].body


async def test_adaptive_thinking_stays_on_in_a_turn_that_lost_its_thinking(server, ask):
    server.script = [Say("ok")]
    await ask("anthropic:claude-opus-4-6", ASK, *calling("Bash"), effort="high")
    assert server.requests[0].body["thinking"] == {"type": "adaptive"}


async def test_gemini_behind_openrouter_gets_one_waiver_for_calls_that_have_no_signature(server, ask):
    server.script = lambda _: Say("ok")
    for name in "google/gemini-3-pro", "openai/gpt-5":
        await ask(f"openrouter:{name}", ASK, *calling("Bash", "Bash"), AssistantMessage("Done"), ASK)
    gemini, other = (seen.body["messages"] for seen in server.requests)
    (waiver,) = (detail for message in gemini for detail in message.get("reasoning_details", ()))
    assert (waiver["id"], waiver["data"]) == ("call00001", "skip_thought_signature_validator")
    assert "reasoning" not in json.dumps(other)


async def test_kimi_gets_reasoning_content_that_is_not_empty_where_there_is_none(server, ask):
    server.script = lambda _: Say("ok")
    for name in "kimi-k2.6", "other":
        await ask(f"chat:{name}", ASK, *calling("Bash"))
    assert [seen.body["messages"][2].get("reasoning_content") for seen in server.requests] == [" ", None]
