import pytest

from dawam.session.log.forks import current_branch
from dawam.session.state import Lineage


@pytest.fixture
def point(session):
    """The seq at which the first of two tasks was answered."""
    session.model_says("One.")
    seq = session.state.seq
    session.send("Second task", id="second")
    session.model_says("Two.")
    return seq


def texts(session):
    return [message.text for message in session.last_request.messages]


def test_fork_in_place_appends_and_the_abandoned_branch_stays(session, point):
    before = list(session.log)
    assert session.answer(session.control("fork", at=point))[0] == "answered"
    session.send("Other task")
    assert texts(session) == ["Do the task", "One.", "Other task"]
    assert session.log[: len(before)] == before
    assert [item.text for item in current_branch(session.log) if item.kind == "response"] == ["One."]


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("kind", ["response", "answer"])
def test_fork_at_a_reply_leaves_out_what_was_sent_while_it_was_written(session, kind, in_place):
    session.send("Sent meanwhile")
    session.model_says("One.")
    session.model_says("Two.")
    at = session.items(kind)[0].seq
    if in_place:
        session.control("fork", at=at)
    fork = session if in_place else session.fork_beside(at)
    fork.send("Other task")
    assert texts(fork) == ["Do the task", "One.", "Other task"]


def test_abandoned_ids_stay_seen(session, point):
    session.control("fork", at=point)
    session.send("Second task", id="second")
    assert not session.asking and session.answer("second") == ("answered", "Two.")


def test_fork_can_return_to_an_abandoned_branch(session, point):
    end = session.state.seq
    session.control("fork", at=point)
    session.send("Other task")
    session.control("fork", at=end)
    session.send("Third task")
    assert texts(session) == ["Do the task", "One.", "Second task", "Two.", "Third task"]


def test_fork_takes_the_settings_of_its_point_and_its_own(session, point):
    session.control("settings", settings={"system_prompt": "Be brief."})
    session.control("fork", at=point, settings={"model": "test:second"})
    session.send("Other task")
    assert session.last_request.model == "test:second"
    assert "Be brief." not in session.last_request.context.system


def test_fork_past_the_end_is_refused_and_the_work_goes_on(session):
    assert session.answer(session.control("fork", at=99)) == ("rejected", "there is no item 99: the log ends at 4")
    assert session.asking


def test_fork_with_a_misspelt_setting_is_refused_and_the_work_goes_on(session):
    fork = session.control("fork", at=2, settings={"modle": "test:second"})
    assert session.answer(fork) == ("rejected", "there is no setting 'modle'")
    assert session.asking


def test_fork_that_cannot_read_the_log_is_refused_and_the_branch_stays(session, point):
    session.slow_worker = True
    fork = session.control("fork", at=point)
    session.send("Third task")
    session.worker_answers(failure="a blob is missing")
    assert session.answer(fork) == ("rejected", "a blob is missing")
    assert texts(session)[-2:] == ["Two.", "Third task"]


def test_fork_in_place_ends_the_running_calls_before_it_reads_inputs(session):
    (slow,) = session.model_calls("sleep 5")
    session.control("fork", at=session.state.seq)
    session.control("continue")
    assert session.cancelling == [slow] and not session.items("fork")
    session.confirm_cancels()
    assert "was forked while this call was open" in session.last_request.results[slow]
    assert session.starts == {slow: 1}


def test_fork_beside_neither_reruns_nor_kills_the_parents_command(session):
    (slow,) = session.model_calls("sleep 5")
    at = session.state.seq
    child = session.fork_beside(at)
    assert (child.status.state, child.status.lineage) == ("idle", Lineage(parent="parent", seq=at))
    child.control("continue")
    assert "was forked while this call was open" in child.last_request.results[slow]
    assert not child.starts and not child.cancelling
    session.finish(slow)
    assert session.last_request.results[slow] == "done\n[exit code 0]"


def test_fork_beside_knows_the_ids_before_its_point_only(session, point):
    child = session.fork_beside(point)
    child.send("Do the task", id="task")
    child.send("Second task", id="second")
    assert texts(child) == ["Do the task", "One.", "Second task"]


def test_fork_beside_inherits_no_stop(session):
    session.control("stop-when-idle")
    assert session.fork_beside(session.state.seq).status.state == "idle"


def test_fork_at_another_forks_item_still_ends_the_open_calls(session):
    (slow,) = session.model_calls("sleep 5")
    child = session.fork_beside(session.state.seq)
    grandchild = child.fork_beside(child.items("fork")[0].seq)
    grandchild.control("continue")
    assert "was forked while this call was open" in grandchild.last_request.results[slow]


def test_continue_after_a_fork_to_before_the_first_input_asks_nothing(session):
    session.control("fork", at=1)
    assert session.answer(session.control("continue")) == (
        "rejected",
        "the session has no conversation yet. Send it a message first",
    )
    assert len(session.requests) == 1


@pytest.mark.parametrize("in_place", [True, False])
def test_fork_at_every_seq_gives_a_session_that_goes_on(session, in_place):
    slow, fast = session.model_calls("sleep 600", "ls")
    session.finish(fast, "x" * 2000)
    session.send("Queued", delivery="queue")
    session.advance(seconds=2)
    session.control("compact")
    session.model_says("Waiting.")
    session.finish(slow)
    session.model_summarizes()
    session.model_says("One.")
    session.model_says("Two.")
    session.control("stop")
    for at in range(1, session.state.seq + 1):
        fork = session if in_place else session.fork_beside(at)
        if in_place:
            fork.control("fork", at=at)
        new = fork.send("New task")
        fork.model_says("New.")
        assert fork.answer(new) == ("answered", "New.")
        assert ("Two." in texts(fork)) == (at >= session.items("response")[3].seq)


def test_fork_between_an_operations_end_and_its_result_gives_the_call_one_result(session):
    session.finish(*session.model_calls("ls"))
    child = session.fork_beside(session.items("operation")[0].seq)
    (result,) = child.items("result")
    assert "forked" in result.text and not child.starts
