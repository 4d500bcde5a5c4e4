import pytest

from support.simulation import call, working


@pytest.fixture
def session():
    return working(policy={"Bash": "ask"})


def test_only_approved_calls_run_and_once_each(session):
    first, second, third = session.model_calls("one", "two", "three")
    assert not session.starts
    session.control("approve", call_id=third)
    session.control("deny", call_id=first, reason="too risky")
    repeated = session.control("approve", call_id=third)
    session.roll_over()
    assert [(one.call_id, one.preview) for one in session.status.pending_approvals] == [(second, "two")]
    session.control("approve", call_id=second)
    session.advance(seconds=2)
    assert session.starts == {second: 1, third: 1}
    assert session.answer(repeated)[0] == "rejected"
    assert session.last_request.results[first] == "Not run: approval was denied. Reason: too risky"


@pytest.mark.parametrize("action", ["approve", "deny"])
def test_unknown_call_id_is_reported(session, action):
    assert session.answer(session.control(action, call_id="x")) == ("rejected", "no call 'x' awaits approval")


def test_held_call_waits_at_no_cost_and_heartbeats_count_from_its_approval(session):
    (held,) = session.model_calls("deploy")
    assert session.step_loop.due is None
    session.advance(seconds=3 * 86400)
    session.control("approve", call_id=held)
    session.advance(seconds=599)
    assert len(session.requests) == 1
    session.advance(seconds=2)
    assert "Heartbeat" in session.last_request.messages[-1].text


def test_model_works_on_while_a_call_is_held(session):
    (held,) = session.model_calls("deploy")
    session.send("How is it going?")
    session.advance(seconds=2)
    assert "waits for a person to approve it" in session.last_request.results[held]


@pytest.mark.parametrize("action", ["stop", "interrupt"])
def test_withdrawn_call_cannot_be_approved(session, action):
    (held,) = session.model_calls("deploy")
    session.control(action)
    assert session.answer(session.control("approve", call_id=held))[0] == "rejected"
    assert not session.starts and "Not run" in session.items("result")[0].text


def test_approval_and_stop_at_a_rollover_both_apply(session):
    (held,) = session.model_calls("deploy")
    with session.at_once():
        approval = session.control("approve", call_id=held)
        session.control("stop")
        session.roll_over()
    session.confirm_cancels()
    assert (session.answer(approval)[0], session.status.state) == ("answered", "closed")


def test_held_cancel_cancels_nothing_until_it_is_approved():
    session = working(approvals={"Cancel": "ask"})
    slow, cancel = session.model_calls("sleep 600", call("Cancel", call_id="call00001"))
    assert session.running == [slow]
    session.control("approve", call_id=cancel)
    assert session.cancelling == [slow]


@pytest.mark.parametrize(
    ("host", "own", "outcome"),
    [
        ("allow", "allow", "runs"),
        ("allow", "ask", "held"),
        ("ask", "allow", "held"),
        ("ask", "deny", "denied"),
        ("deny", "allow", "denied"),
        ("deny", "ask", "denied"),
    ],
)
def test_session_can_tighten_the_workers_policy_but_never_loosen_it(host, own, outcome):
    session = working(policy={"B*": host}, approvals={"Bash": own})
    session.model_calls("ls")
    denied = [item for item in session.items("result") if "policy denies" in item.text]
    seen = {"runs": session.running, "held": session.status.pending_approvals, "denied": denied}
    assert [name for name, calls in seen.items() if calls] == [outcome]
