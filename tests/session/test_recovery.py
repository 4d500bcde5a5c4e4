"""What a session does when its provider refuses a request, or stays down."""

import pytest

from dawam.session.calls.operations import Outcome
from dawam.session.context.messages import Usage, UserMessage
from support.simulation import call, image, working


def work(session, turns, size=2000):
    for number in range(turns):
        session.finish(*session.model_calls(f"step {number}"), f"output {number} ".ljust(size, "x"))


def view(session, name="a.png"):
    session.end(*session.model_calls(call("ViewImage", path=name)), Outcome(output=name, images=[image(name)]))


@pytest.fixture
def rich(session):
    """Its request in flight has reasoning, an image, a late result after a tool's, and turns to summarize."""
    work(session, 8)
    view(session)
    slow, quick = session.model_calls("sleep 5", "pwd")
    session.finish(quick)
    session.advance(seconds=1.1)
    (fast,) = session.model_calls("ls")
    with session.at_once():
        session.finish(slow, "woke")
        session.finish(fast, "a.txt")
    return session


def tried(session):
    return [item.remedy for item in session.items("recovery") if item.action == "try" and item.remedy != "resend"]


def refuse_until(session, passes, cause="content"):
    """Summaries pass, and other requests are refused until `passes` holds for one, or the input fails."""
    while session.compacting or (session.asking and not passes(session.last_request)):
        session.model_summarizes() if session.compacting else session.provider_refuses(cause=cause)


def has_no_reasoning(sent):
    return all(reply.replay is None for reply in sent.replies)


def has_plain_order(sent):
    pairs = zip(sent.messages, sent.messages[1:], strict=False)
    return all(before in sent.replies for before, after in pairs if isinstance(after, UserMessage))


PASSES = {
    "reasoning": has_no_reasoning,
    "images": lambda sent: not sent.images,
    "order": has_plain_order,
    "size": lambda sent: sent.context.characters < 15_000,
}


@pytest.mark.parametrize("cause", PASSES)
def test_known_wording_picks_the_first_remedy_which_is_then_kept_alone(rich, cause):
    refuse_until(rich, PASSES[cause], cause)
    assert tried(rich) == [{"size": "shrink-1"}.get(cause, cause)]
    rich.model_says("Done.", replay=None)
    rich.send("More")
    assert PASSES[cause](rich.last_request)
    assert cause in ("images", "size") or rich.last_request.images == ["a.png"]


@pytest.mark.parametrize("needed", PASSES)
def test_unknown_wording_gets_the_same_input_through_and_keeps_what_helps_twice(rich, needed):
    refuse_until(rich, PASSES[needed])
    rich.model_says("Done.", replay=None)
    assert rich.answer("task") == ("answered", "Done.")
    before = len(tried(rich))
    rich.send("More")
    refuse_until(rich, PASSES[needed])
    assert len(tried(rich)) == before + 1
    rich.model_says("Done again.", replay=None)
    rich.send("And more")
    assert [name for name, passes in PASSES.items() if passes(rich.last_request)] == [needed] or needed == "size"
    assert PASSES[needed](rich.last_request)
    assert len(rich.items("trial")) == len(rich.items("compaction")) == (needed == "size")


def test_wrong_wording_only_delays_the_right_remedy(rich):
    refuse_until(rich, has_plain_order, "images")
    assert tried(rich) == ["images", "reasoning", "order"]


def test_remedies_that_did_not_help_leave_the_context_whole(rich):
    whole = rich.last_request.messages
    refuse_until(rich, lambda _: False)
    state, why = rich.answer("task")
    assert state == "failed" and why.startswith("E1234\n") and "the context is left whole" in why
    assert tried(rich) == [
        "reasoning",
        "images",
        "order",
        "shrink-1",
        "shrink-2",
        "unseen",
        "reasoning-again",
        "shrink-3",
        "omit",
    ]
    rich.send("Again")
    assert rich.last_request.messages == [*whole, UserMessage("Again")]


@pytest.mark.parametrize("refusals", range(1, 10))
def test_error_that_ends_by_itself_costs_no_context_whatever_was_on_trial(rich, refusals):
    whole = rich.last_request.messages
    refuse_until(rich, lambda _: len(tried(rich)) == refusals)
    for _ in range(2):
        rich.model_says("Done.")
        rich.send("More")
        assert rich.last_request.messages[: len(whole)] == whole


def test_error_that_content_cannot_cause_takes_no_remedy(rich):
    rich.model_fails("no quota")
    assert (rich.answer("task"), rich.items("recovery")) == (("failed", "no quota"), [])


def test_remedies_that_would_change_nothing_are_not_tried(session):
    session.provider_refuses()
    assert (session.answer("task"), len(session.requests)) == (("failed", "E1234"), 1)


def test_image_becomes_a_note_and_a_later_one_gets_its_own_chance(session):
    view(session, "bad.png")
    session.provider_refuses(cause="images")
    assert "[Not shown, since the model's provider refuses it: bad.png]" in session.last_request.results["call00001"]
    view(session, "good.png")
    assert session.last_request.images == ["good.png"]


def test_what_is_kept_holds_for_one_model(session):
    view(session)
    session.provider_refuses(cause="images")
    session.model_says("I cannot see it.")
    session.send("And you?", settings={"model": "test:second"})
    assert session.last_request.images == ["a.png"]


def test_result_that_the_provider_forbids_is_left_out_and_all_else_stays(session):
    def is_clean(sent):
        return "poison" not in str(sent.messages)

    work(session, 8)
    session.finish(*session.model_calls("cat odd"), "poison")
    for _ in range(2):
        refuse_until(session, is_clean)
        work(session, 1, size=0)
    refuse_until(session, is_clean)
    assert is_clean(session.last_request)
    assert session.last_request.results["call00001"].startswith("output 0 xxx")


def test_input_that_the_provider_forbids_fails_alone(session):
    def is_clean(sent):
        return "poison" not in str(sent.messages)

    session.model_says("Done.")
    bad = session.send("poison")
    refuse_until(session, is_clean)
    assert session.answer(bad)[0] == "failed"
    session.send("Hello")
    refuse_until(session, is_clean)
    first, *_, last = session.last_request.user_texts
    assert first == "Do the task" and last.endswith("Hello")


def test_errors_that_come_by_chance_change_no_request(rich):
    for _ in range(3):
        whole = rich.last_request.messages
        rich.provider_refuses()
        assert rich.last_request.messages == whole
        rich.model_says("Done.")
        rich.send("More")


def test_provider_that_needs_its_reasoning_back_still_gets_the_right_remedy(rich):
    refuse_until(rich, lambda sent: PASSES["size"](sent) and not has_no_reasoning(sent))
    assert tried(rich)[-1] == "shrink-1"


def test_reasoning_is_dropped_again_if_it_is_one_of_two_faults(rich):
    def passes(sent):
        return has_no_reasoning(sent) and not sent.images

    for _ in range(5):
        refuse_until(rich, passes)
        rich.model_says("Done.", replay=None)
        rich.send("More")
    assert passes(rich.last_request) and not rich.items("compaction")


def test_remedy_that_has_helped_goes_before_a_compaction_that_the_error_names(session):
    work(session, 8)
    view(session)
    refuse_until(session, PASSES["images"], "size")
    work(session, 1)
    refuse_until(session, PASSES["images"], "size")
    assert "call00001" in session.last_request.results


@pytest.mark.parametrize("kind", ["permanent", "transient"])
def test_error_that_seems_to_have_another_cause_gets_remedies_from_the_next_input(rich, kind):
    rich.model_fails("your input was flagged", kind, "doubtful")
    assert (rich.answer("task")[0], tried(rich)) == ("failed", [])
    second = rich.send("Again")
    while rich.last_request.images:
        rich.model_fails("your input was flagged", kind, "doubtful")
    rich.model_says("Done.")
    assert rich.answer(second) == ("answered", "Done.")


def test_recovery_counts_as_one_turn_toward_max_turns():
    session = working(max_turns=2)
    view(session)
    refuse_until(session, PASSES["images"])
    session.model_says("Done.")
    assert session.answer("task") == ("answered", "Done.")


def test_interrupt_ends_the_trial(rich):
    rich.provider_refuses(cause="images")
    rich.control("interrupt")
    rich.send("Again")
    assert rich.last_request.images == ["a.png"]


def test_summary_on_trial_is_paid_for_once(rich):
    rich.provider_refuses(cause="size")
    rich.model_summarizes(usage=Usage(input_tokens=900))
    rich.model_says("Done.")
    assert (rich.status.usage.input_tokens, len(rich.items("compaction"))) == (900, 1)


# Summaries that fail


@pytest.mark.parametrize("error", [("permanent", "setup"), ("transient", None), ("transient", "content")])
@pytest.mark.parametrize("why", ["usage", "overflow"])
def test_summary_that_a_key_or_time_can_mend_leaves_the_context_whole(session, why, error):
    work(session, 8)
    if why == "usage":
        session.finish(*session.model_calls("last", tokens=81_000))
    else:
        session.provider_refuses(cause="size")
    assert session.compacting == why
    session.model_fails("mend me", *error)
    assert not session.items("compaction") and not session.items("trial")
    if not session.asking:
        session.send("Again")
    assert "output 0" in str(session.summary_request if session.compacting else session.last_request)


def test_refused_summary_is_skipped_while_the_whole_context_passes(session):
    work(session, 8)
    session.finish(*session.model_calls("last", tokens=81_000))
    session.provider_refuses()
    assert "call00001" in session.last_request.results and session.asking


def test_summary_that_overflows_is_asked_for_again_smaller(rich):
    rich.provider_refuses(cause="size")
    first = rich.summary_request.characters
    rich.provider_refuses(cause="size")
    assert rich.summary_request.characters < first / 2


def test_empty_summary_fails_a_compact_control_and_loses_nothing(session):
    work(session, 8)
    control = session.control("compact")
    work(session, 1)
    session.model_summarizes(failure="the model wrote no summary")
    assert session.answer(control)[0] == "failed" and "call00001" in session.last_request.results


def test_failed_compact_control_fails_no_input(session):
    work(session, 8)
    control = session.control("compact")
    work(session, 1)
    session.model_fails("the key is wrong")
    assert session.answer(control) == ("failed", "the key is wrong")
    assert session.answer("task")[0] == "pending" and "call00001" in session.last_request.results


# Fallbacks


def down(session):
    session.model_fails("overloaded", "transient", None)


def test_fallbacks_are_asked_in_order_and_the_next_input_returns_to_the_model():
    session = working(fallback_models=["test:second", "test:third"])
    down(session)
    down(session)
    session.finish(*session.model_calls("ls"))
    session.model_says("Done.")
    session.send("More")
    assert [sent.model[5:] for sent in session.requests] == ["first", "second", "third", "third", "first"]
    assert [item.model for item in session.items("response")] == ["test:third"] * 2
    assert has_no_reasoning(session.last_request)


def test_input_fails_once_the_last_fallback_is_down_too():
    session = working(fallback_models=["test:second", "test:first", "test:second"])
    down(session)
    down(session)
    state, why = session.answer("task")
    assert state == "failed" and "overloaded" in why and "test:second" in why and "test:first" in why


def test_wrong_key_gets_no_fallback_but_a_fallback_with_one_is_passed_over():
    session = working(fallback_models=["test:second", "test:third"])
    session.model_fails()
    assert session.answer("task")[0] == "failed"
    session.send("Again")
    down(session)
    session.model_fails()
    assert session.last_request.model == "test:third"


def test_dead_fallback_does_not_keep_the_next_input_from_the_remedies():
    session = working(fallback_models=["test:second"])
    view(session)
    session.model_fails("template failed", "transient", "content")
    down(session)
    session.send("Again")
    while session.last_request.images:
        session.model_fails("template failed", "transient", "content")
    assert session.last_request.model == "test:first"


def test_fallback_writes_the_summary_too():
    session = working(fallback_models=["test:second"])
    work(session, 8)
    session.finish(*session.model_calls("last", tokens=81_000))
    down(session)
    assert session.compacting and session.state.turns.current.model == "test:second"
    session.model_summarizes()
    assert session.last_request.model == "test:second"


def test_server_error_that_content_may_cause_starts_recovery_and_is_retried_only_once(rich):
    for _ in range(2):
        rich.model_fails("template failed", "transient", "content")
    assert [item.after_retries for item in rich.items("recovery")] == [True, None]
    assert not rich.last_request.images
