"""The context budget: compaction, truncation and images."""

import pytest

from dawam.session.calls.operations import Outcome
from dawam.session.context.builder import MAX_IMAGE_BYTES
from dawam.session.context.messages import Usage
from dawam.session.inputs.content import MAX_IMAGES
from dawam.translators.tools.files import SkillUseTranslator
from support.simulation import Simulation, call, image, working

SUMMARY = "[Summary of the conversation so far]\nthe summary"


def work(session, turns, size=1000):
    for number in range(turns):
        session.finish(*session.model_calls(f"step {number}"), f"output {number} ".ljust(size, "x"))


def compact(session, **summary):
    """Compact behind one more turn."""
    session.control("compact")
    work(session, 1, size=0)
    session.model_summarizes(**summary)


def view(session, *names, size=1000):
    calls = session.model_calls(*[call("ViewImage", path=name) for name in names])
    with session.at_once():
        for call_id, name in zip(calls, names, strict=True):
            session.end(call_id, Outcome(output=name, images=[image(name, size)]))


def test_reported_usage_triggers_a_compaction_and_the_task_goes_on_unprompted(session):
    work(session, 8)
    session.finish(*session.model_calls("last", tokens=79_000), "small")
    assert session.asking
    session.finish(*session.model_calls("last", tokens=81_000), "newest")
    assert session.compacting == "usage"
    assert "output 0" in session.summary_request.messages[0].text and not session.summary_request.tools
    session.model_summarizes()
    sent = session.last_request
    assert sent.user_texts == [SUMMARY, "Do the task"]
    assert "call00001" not in sent.results and sent.results["call00010"] == "newest\n[exit code 0]"
    assert sent.report.compacted_through == session.items("compaction")[0].keep_from - 1


def test_instruction_of_the_current_task_survives_compactions_verbatim(session):
    work(session, 3)
    session.model_says("A is done.")
    session.send("Task B:\n  keep *this*   as it is ")
    for _ in range(3):
        work(session, 6)
        compact(session)
        assert session.last_request.user_texts == [SUMMARY, "Task B:\n  keep *this*   as it is "]


def test_second_summary_is_made_from_the_first(session):
    work(session, 6)
    compact(session, summary="the first summary")
    work(session, 6)
    session.control("compact")
    session.model_says("Done.")
    assert "the first summary" in session.summary_request.messages[0].text


@pytest.mark.parametrize("window", [1000, 100_000])
@pytest.mark.parametrize("cut", range(9))
def test_compaction_at_every_point_keeps_the_instruction_and_the_late_result(cut, window):
    session = working(context_window=window)

    def summarize():
        while session.compacting:
            session.model_summarizes()

    steps = [
        lambda: session.model_calls("sleep 600", "ls"),
        lambda: session.finish("call00002", "x" * 900),
        lambda: session.advance(seconds=2),
        lambda: session.send("Also this"),
        lambda: work(session, 1),
        lambda: work(session, 1),
        lambda: session.model_says("Waiting."),
        lambda: session.finish("call00001", "woke"),
        lambda: session.model_says("Done."),
    ]
    for number, step in enumerate(steps):
        if number == cut:
            session.control("compact")
            summarize()
        step()
        summarize()
    assert "control" in [turn.compaction for turn in session.items("turn")]
    assert session.answer("task") == ("answered", "Done.")
    assert {"Do the task", "Also this"} <= set(session.last_request.user_texts)
    assert session.last_request.messages[-1].text == "[Result of Bash call call00001]\nwoke\n[exit code 0]"


def test_compaction_waits_a_second_for_quick_calls_as_any_turn_does(session):
    session.control("compact")
    session.model_calls("sleep 600")
    assert not session.compacting
    session.advance(seconds=1.01)
    assert session.compacting == "control"


def test_open_call_is_named_beside_the_summary(session):
    (slow,) = session.model_calls("sleep 9999")
    session.advance(seconds=601)
    work(session, 6)
    compact(session)
    assert slow not in session.last_request.results
    assert f"- {slow} Bash: sleep 9999" in session.last_request.user_texts[0]


@pytest.mark.parametrize("rolls_over", [False, True])
def test_call_that_is_approved_during_a_compaction_is_told_so_after_it(rolls_over):
    session = Simulation(approvals={"Bash": "ask"})
    session.send("Go")
    (held,) = session.model_calls("deploy")
    session.send("Any news?")
    session.advance(seconds=2)
    session.model_says("Not yet")
    session.control("compact")
    session.control("approve", call_id=held)
    if rolls_over:
        session.roll_over()
    session.model_summarizes()
    session.send("And now?")
    first, *later = session.last_request.user_texts
    assert f"- {held} Bash: deploy (has not started" in first
    assert f"{held} no longer waits" in "".join(later)


def test_what_arrives_during_a_compaction_is_not_lost(session):
    work(session, 6)
    session.control("compact")
    (slow,) = session.model_calls("sleep 5")
    session.finish(slow, "woke")
    session.send("Also this")
    session.control("settings", settings={"model": "test:second"})
    session.model_summarizes()
    sent = session.last_request
    assert (sent.results[slow], sent.user_texts[-1], sent.model) == ("woke\n[exit code 0]", "Also this", "test:second")


def test_second_empty_summary_falls_back_to_reported_omission(session):
    work(session, 6)
    for _ in range(2):
        assert not session.items("compaction")
        session.finish(*session.model_calls("more", tokens=81_000))
        session.model_summarizes(failure="no summary")
    sent = session.last_request
    assert sent.user_texts == ["[Earlier messages were left out to fit the context window]", "Do the task"]
    assert sent.report.omitted_through and not sent.report.compacted_through
    assert session.items("compaction")[0].failure == "no summary"


def test_compaction_that_cannot_be_made_fails_the_waiting_input_and_is_not_repeated(session):
    session.model_says("Done.", tokens=90_000)
    second = session.send("More")
    session.model_fails("a blob is missing")
    assert (session.answer(second), session.status.state) == (("failed", "a blob is missing"), "idle")


def test_summary_counts_toward_the_sessions_usage(session):
    work(session, 6)
    compact(session, usage=Usage(input_tokens=900))
    assert session.status.usage.input_tokens == 900


@pytest.mark.parametrize("bulk", ["turns", "one result", "many results", "arguments", "input"])
def test_overflow_shrinks_the_request_until_the_provider_takes_it(session, bulk):
    match bulk:
        case "turns":
            work(session, 25, size=4000)
        case "one result":
            work(session, 1, size=100_000)
        case "many results":
            for call_id in session.model_calls(*["cat big"] * 100):
                session.finish(call_id, "x" * 1000)
        case "arguments":
            session.finish(*session.model_calls("x" * 100_000))
        case "input":
            session.send("x" * 100_000, delivery="interrupt")
    assert session.last_request.context.characters > 100_000
    while session.last_request.context.characters > 16_000:
        session.provider_refuses("too long", "size")
        assert session.compacting == "overflow"
        session.model_summarizes()
    session.model_says("Done.")
    assert session.answer("task") == ("answered", "Done.")
    assert "Do the task" in session.last_request.user_texts


def test_message_too_large_for_the_window_keeps_its_ends_and_is_reported(session):
    session.send("head" + "x" * 3_000_000 + "tail", delivery="interrupt")
    text, item = session.last_request.user_texts[-1], session.items("input")[-1]
    assert text.startswith("head") and text.endswith("tail") and "characters omitted" in text
    assert len(text) < 400_000 and len(item.text) == 3_000_008
    assert session.last_request.report.truncated == (item.seq,)


@pytest.mark.parametrize("size", [1000, MAX_IMAGE_BYTES // 8])
def test_old_images_are_dropped_seldom_and_named_in_the_report(size):
    session = working(context_window=1_000_000)
    names = [f"{number}.png" for number in range(25)]
    for name in names:
        view(session, name, size=size)
        assert session.last_request.images[-1] == name
    sent = session.last_request
    assert [*sent.report.omitted_images, *sent.images] == names
    assert sent.results["call00001"].endswith("[No longer shown: 0.png]")
    assert len({request.report.omitted_images for request in session.requests}) <= 5


def test_more_new_images_than_a_request_takes_keeps_the_last():
    session = working(context_window=1_000_000)
    names = [f"{number}.png" for number in range(MAX_IMAGES + 5)]
    view(session, *names)
    assert session.last_request.images == names[5:]


@pytest.mark.parametrize("is_late", [False, True])
def test_loaded_skill_survives_compactions_verbatim_and_once(is_late):
    session, skill = working(SkillUseTranslator()), "Always deploy on a Tuesday. " * 100
    for _ in range(2):
        load, other = session.model_calls(call("SkillUse", name="deploy"), "ls")
        session.finish(other)
        if is_late:
            session.advance(seconds=2)
            session.model_says("Waiting.")
        session.end(load, Outcome(output=skill))
    for _ in range(2):
        work(session, 8)
        compact(session)
        assert sum(skill in message.text for message in session.last_request.messages) == 1


def test_inputs_that_the_model_has_yet_to_see_outlast_every_shrinking():
    session = working()
    session.finish(*session.model_calls("cat notes"), "word " * 1000)
    texts = [f"Also do thing {number}" for number in range(12)]
    for text in texts:
        session.send(text)
    for _ in range(3):
        session.provider_refuses(cause="size")
        session.model_summarizes()
        assert set(texts) <= set(session.last_request.user_texts)
