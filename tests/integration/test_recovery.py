"""Refusals, outages and replies that are no answer, through real adapters and the terminal."""

import asyncio
import json

import pytest
from PIL import Image

from dawam import DawamError, Settings
from support.provider import Call, Fail, Say, bash
from support.rig import until

MODELS = ["chat:scripted", "openai:gpt-5", "anthropic:claude-sonnet-4-5"]
COSTLY = {"type": "string", "pattern": r"^(\w+\s?)*$"}


def is_summary(seen):
    return "Summarize it now" in seen.text


@pytest.mark.slow
async def test_text_only_model_gets_a_note_for_the_image_and_the_terminal_and_log_say_so(rig):
    def script(seen):
        if any(message.images for message in seen.messages):
            return Fail(404, "No endpoints found that support image input")
        return Say("I cannot see it") if seen.results else Say(calls=[Call("ViewImage", {"path": "a.png"})])

    rig.provider.script = script
    Image.new("RGB", (8, 8)).save(rig.workspace / "a.png")
    run = await rig.dawam("run", "--session", rig.session, "Look")
    assert (run.code, run.out.strip()) == (0, "I cannot see it")
    assert "notes in place of images" in run.err
    assert "notes in place of images" in (await rig.dawam("log", rig.session)).out


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
async def test_stale_reasoning_is_dropped_once(rig, model):
    def script(seen):
        is_stale = any(message.reasoning and message.text == "One" for message in seen.messages)
        return Fail(400, "invalid_encrypted_content") if is_stale else Say(seen.user_texts[-1], reasoning=True)

    rig.provider.script = script
    async with await rig.worker(defaults=Settings(model=model)):
        for text in ("One", "Two", "Three"):
            assert (await rig.client.ask(rig.session, text)).text == text
    assert len(rig.provider.requests) == 4
    assert [message.text for message in rig.provider.requests[-1].messages if message.reasoning] == ["Two"]


@pytest.mark.slow
async def test_late_result_reaches_a_server_that_takes_no_user_after_a_tool(rig):
    def script(seen):
        roles = " ".join(message.role for message in seen.messages)
        if "tool user" in roles:
            return Fail(400, "Unexpected role 'user' after role 'tool'")
        if seen.turn == 0:
            return Say(calls=[bash("until [ -e go ]; do sleep 0.02; done; echo slow-done"), bash("echo fast")])
        if seen.turn == 1:
            return Say(calls=[bash("touch go; sleep 0.5")])
        return Say("Finished" if "slow-done\n" in seen.text else "Waiting")

    rig.provider.script = script
    async with await rig.worker():
        assert (await rig.client.ask(rig.session, "Go")).text == "Finished"
    assert [item.remedy for item in await rig.items("recovery")] == ["order", "order"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "refusal", [Fail(400, "E42"), Fail(429, "Request too large: tokens must be reduced")], ids=["unlisted", "rate"]
)
async def test_overflow_in_any_words_ends_in_a_compaction(rig, refusal):
    def script(seen):
        if seen.tokens > rig.provider.requests[0].tokens + 2400:
            return refusal
        return Say("The summary" if is_summary(seen) else "word " * 500)

    rig.provider.script = script
    async with await rig.worker():
        for _ in range(7):
            assert (await rig.client.ask(rig.session, "Write")).state == "answered"
    assert [item.summary for item in await rig.items("compaction")] == ["The summary"]


@pytest.mark.slow
async def test_summary_that_fails_for_the_key_loses_nothing_and_compact_says_so(rig):
    rig.provider.script = lambda seen: Fail(401, "Incorrect API key") if is_summary(seen) else Say("word " * 200)
    async with await rig.worker():
        for text in ("The secret is 7", "Two", "Three"):
            await rig.client.ask(rig.session, text)
        with pytest.raises(DawamError, match="Incorrect API key"):
            await rig.client.compact(rig.session)
        await rig.client.ask(rig.session, "Four")
        assert "The secret is 7" in rig.provider.requests[-1].user_texts
        rig.provider.script = lambda seen: Say("The summary")
        await rig.client.compact(rig.session)
        assert len(await rig.items("compaction")) == 1


@pytest.mark.slow
async def test_fallback_answers_when_the_provider_stays_down_and_the_log_names_it(rig):
    rig.provider.script = lambda seen: Say("Here") if seen.model == "third" else Fail(529, "Overloaded")
    flags = ["--fallback-model", "openai:second", "--fallback-model", "chat:third", "--retry-for", "0"]
    run = await rig.dawam("run", "--session", rig.session, *flags, "Hello")
    assert (run.code, run.out.strip()) == (0, "Here") and "Asking chat:third" in run.err
    assert [seen.model for seen in rig.provider.requests] == ["scripted", "second", "third"]
    assert [item.model for item in await rig.items("response")] == ["chat:third"]


async def test_fallback_that_could_never_answer_is_refused_at_the_start(rig):
    async with await rig.worker():
        answer = await rig.client.ask(rig.session, "Hello", settings=Settings(fallback_models=["nowhere:x"]))
    assert answer.state == "failed" and "fallback_models" in answer.text and not rig.provider.requests


@pytest.mark.slow
async def test_cut_off_reply_is_printed_whole_and_an_empty_one_is_a_failure(rig):
    rig.provider.script = [Say("One, tw", finish="length"), Say("o.")]
    run = await rig.dawam("run", "--session", rig.session, "Count")
    assert (run.code, run.out.strip()) == (0, "One, two.")
    rig.provider.script = lambda seen: Say("", reasoning=True)
    run = await rig.dawam("run", "--session", rig.session, "Again")
    assert (run.code, run.out) == (1, "") and "empty" in run.err


async def test_call_that_the_provider_could_not_parse_is_made_again(rig):
    rig.provider.script = [Fail(400, "Failed to call a function", code="tool_use_failed"), Say("Done")]
    async with await rig.worker():
        assert (await rig.client.ask(rig.session, "Go")).text == "Done"
    assert "Failed to call a function" in rig.provider.requests[-1].user_texts[-1]


@pytest.mark.slow
async def test_costly_schema_ends_its_input_and_stalls_no_other_session(rig):
    rig.provider.script = lambda seen: Say(json.dumps("Quarterly revenue rose by fourteen percent this year."))
    async with await rig.worker():
        costly = asyncio.create_task(rig.client.ask(rig.session, "Go", settings=Settings(output_schema=COSTLY)))
        await until(lambda: rig.provider.requests)
        for _ in range(3):
            await rig.client.ask(f"{rig.session}-other", "Hello")
        assert not await rig.items("note"), "the other session had to wait for the check"
        answer = await costly
    assert answer.state == "failed" and "pattern" in answer.text
    history = await rig.temporal.get_workflow_handle(rig.session).fetch_history()
    assert not any(event.HasField("workflow_task_failed_event_attributes") for event in history.events)


@pytest.mark.slow
async def test_model_that_the_price_tables_lack_gets_one_warning(rig):
    rig.provider.script = lambda seen: Say("Hello")
    async with await rig.worker(defaults=Settings(model="anthropic:claude-of-tomorrow")):
        await rig.client.ask(rig.session, "One")
        await rig.client.ask(rig.session, "Two", settings=Settings(max_turns=5))
    (warning,) = [warning for item in await rig.items("settings") for warning in item.warnings or ()]
    assert "context_window" in warning and "cost" in warning


@pytest.mark.slow
async def test_estimate_counts_toward_max_cost_when_no_usage_is_reported(rig):
    rig.provider.script = lambda seen: Say(calls=[bash(f"seq {seen.turn} 999")], usage=(0, 0))
    async with await rig.worker():
        answer = await rig.client.ask(rig.session, "Go", settings=Settings(model="openai:gpt-5", max_cost=0.004))
    assert answer.state == "limit" and "max_cost" in answer.text
