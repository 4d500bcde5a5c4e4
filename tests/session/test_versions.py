"""Stored data of an unknown version is an explicit error, and a deploy cannot change a session's past."""

import json

import pytest

from dawam.session.errors import VersionError
from dawam.session.inputs.pending import Prefetched
from dawam.session.state import State
from dawam.session.step_loop import WORKFLOW_VERSION, Step
from dawam.store.log.segments import parse_items
from dawam.workflows.payloads import RunStart


def test_every_item_and_operation_carries_its_version(session):
    session.finish(*session.model_calls("ls"))
    lines = [json.loads(item.to_json()) for item in session.log]
    assert {line["v"] for line in lines} == {1}
    assert [operation["version"] for line in lines for operation in line.get("operations", ())] == [1]


@pytest.mark.parametrize("version", [2, 0, "1", None])
@pytest.mark.parametrize("kind", ["closed", "not-yet-invented"])
def test_item_of_another_version_is_refused_with_both_versions(kind, version):
    with pytest.raises(VersionError, match=f"a log item has version {version!r}; supported: 1"):
        parse_items(json.dumps({"v": version, "kind": kind, "reason": "stop"}).encode())


def test_state_of_another_version_is_refused_with_both_versions():
    with pytest.raises(VersionError, match="state has version 4; supported: 1, 2, 3"):
        State.model_validate_json('{"v": 4, "seq": "counted another way"}')


def test_each_format_has_a_version_of_its_own_and_an_old_state_is_migrated():
    old = {"v": 1, "answers": {"a": {"state": "pending"}}, "queued": {"a": "Later"}, "malformed": {"b": "why"}}
    run_start = RunStart.model_validate_json(json.dumps({"v": 1, "state": old}))
    assert (run_start.v, run_start.state.v) == (1, 3)
    assert (run_start.state.inputs.queued["a"].input.payload, run_start.state.inputs.answer("b").text) == (
        "Later",
        "why",
    )


def test_settings_that_were_on_their_way_in_a_state_of_version_2_still_hold():
    queued = {"id": "a", "type": "external-input", "payload": "Go", "settings": {"approvals": {"Bash": "deny"}}}
    old = {"requested": {"max_turns": 3}, "changes": {"c": {"model": "test:new"}}, "bounds": {"max_cost": 2}}
    settings = State.model_validate({"v": 2, "queued": {"a": {"input": queued, "checked": False}}} | old).settings
    assert settings.restrictions({}) == {"approvals": {"Bash": "deny"}, "max_turns": 3, "max_cost": 2}
    assert (settings.upcoming.model, settings.restrictions({}, accepted_only=True)) == ("test:new", {"max_cost": 2})


def test_refused_context_in_a_state_of_version_2_gets_its_cause():
    answers = {state: {"state": state, "text": "context: 7 is wrong"} for state in ("rejected", "answered")}
    state = State.model_validate({"v": 2, "answers": answers, "malformed": {"b": {"reason": "context: 7 is wrong"}}})
    assert [state.inputs.answer(one).cause for one in ("rejected", "answered", "b")] == ["context", None, "context"]


def test_step_of_a_later_workflow_version_is_refused():
    with pytest.raises(VersionError, match=f"workflow has version {WORKFLOW_VERSION + 1}"):
        Step.model_validate({"items": [], "rules": WORKFLOW_VERSION + 1})


def test_run_acts_on_the_recorded_step_and_not_on_what_it_would_decide_now(session):
    step_loop = session.step_loop
    with session.at_once():
        first, second = session.send("One"), session.send("Two")
        step_loop.decide(step_loop.pending_inputs.unread, Prefetched(), session.now, "dawam", str)
        step_loop.commit(Step(items=(), taken=1, due=7))
        assert ([pending.parsed.id for pending in step_loop.pending_inputs.unread], step_loop.due) == ([second], 7)
    assert session.answer(first)[0] == "unknown"


def test_redelivered_malformed_input_is_known_whatever_the_words_of_its_error(session, monkeypatch):
    session.signal('{"id": "bad", "type": "letter"}')
    monkeypatch.setattr("dawam.session.inputs.inbox.explain", lambda _: "in other words")
    session.signal('{"id": "bad", "type": "letter"}')
    session.signal('{"id": "bad", "type": "parcel"}')
    assert [item.reason == "in other words" for item in session.items("rejected")] == [False, True]


def test_deploy_that_removes_a_tool_keeps_the_past_and_the_running_calls_result(session):
    session.finish(*session.model_calls("ls"))
    (slow,) = session.model_calls("sleep 5")
    session.deploy()
    session.roll_over()
    session.finish(slow, "woke")
    assert session.last_request.context.tools == session.requests[0].context.tools
    assert "woke" in session.last_request.results[slow]
    (gone,) = session.model_calls("ls")
    assert session.last_request.results[gone] == "Not run: a deploy has removed the tool 'Bash'. Available: none."
