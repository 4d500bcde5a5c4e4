"""Text with the delivery `queue` is logged when it arrives, and again when it joins the conversation."""

import pytest

from dawam.frontends.acp.updates import Updates
from dawam.frontends.cli.chat.messages import WaitingMessages
from dawam.local.checkpoints import fork_points
from dawam.local.checkpoints.timeline import Checkpoint
from support.simulation import working


@pytest.fixture
def log():
    """The items up to the arrival, and those after it."""
    session = working()
    session.send("Later", id="later", delivery="queue")
    count = len(session.log)
    assert session.log[-1].kind == "arrived"
    session.model_says("First answer")
    session.model_says("Second answer")
    return session.log[:count], session.log[count:]


def test_chat_shows_it_as_waiting_and_then_once_as_sent(log):
    messages, (before, after) = WaitingMessages(), log
    assert "> Later" not in [line.text for item in before for line in messages.lines_for(item)]
    assert [line.text for line in messages.rows()] == ["> (waiting) Later"]
    assert [line.text for item in after for line in messages.lines_for(item)] == ["", "> Later"]
    assert messages.rows() == []


def test_editor_is_shown_it_once_between_the_two_answers(log):
    updates = Updates("/work")
    sent = [one for items in log for item in items for one in updates.of_item(item)]
    texts = [one.content.text.strip() for one in sent if one.session_update.endswith("message_chunk")]
    assert texts[-3:] == ["First answer", "Later", "Second answer"] and texts.count("Later") == 1


def test_its_task_begins_after_the_first_answer_and_has_the_checkpoint_that_was_taken_for_it(log):
    before, after = log
    branch, answered = before + after, next(item for item in after if item.kind == "answer")
    assert fork_points.prompts(branch)[-1] == (answered.seq, "Later")
    taken = Checkpoint(input_id="later", seq=before[-1].seq - 1, workspace="/work", before="")
    assert fork_points.checkpoints_after(answered.seq, branch, [taken]) == [taken]
