"""Who made each change and where a task begins, tested on snapshots and logs without I/O."""

from pathlib import Path

from dawam.local.checkpoints import attribution, call_history, fork_points
from dawam.local.checkpoints.call_history import Call
from dawam.local.checkpoints.snapshot import Snapshot, new_entry
from dawam.local.checkpoints.timeline import Checkpoint, Event
from dawam.session.calls.files_read import FileUse
from dawam.session.calls.operations import Operation
from dawam.session.inputs import inbox
from dawam.session.log import items as log


def load(text):
    """`a1 b2` is a workspace whose file a has the content 1, and b the content 2."""
    return Snapshot({word[0]: new_entry(0o100644, word[1]) for word in text.split()})


def checkpoint(seq, before, *events, after=None):
    return Checkpoint(input_id=str(seq), seq=seq, workspace="/w", before=before, after=after, events=events or None)


def attributed(checkpoints, calls, now, *, earlier=(), ours=(), theirs=(), late=True):
    """The paths that are attributed to the task, each with whether that is certain."""
    periods = attribution.periods(earlier, checkpoints, calls, load, load(now))
    histories = attribution.task_histories(periods, Path("/w"), ours, theirs, late=late)
    return {path: all(change.is_certain for change in history) for path, history in histories.items()}


def use(path, before, digest):
    return FileUse(path=f"/w/{path}", before=before, digest=digest, changed=True)


def numbered(*items):
    return [item.model_copy(update={"seq": seq}) for seq, item in enumerate(items, 1)]


def answered(*inputs):
    return log.Answered(inputs=inputs, state="answered", text="")


def test_background_command_counts_after_the_answer_but_only_for_the_task_that_started_it():
    first = checkpoint(1, "a1", Event(snapshot="a1", started="server"), after="a1")
    second = checkpoint(9, "a2", Event(snapshot="a2 b1", ended="server"), after="a2 b1")
    assert attributed([first, second], {"server": Call(3, 4)}, "a2 b1 c1") == {"a": False, "b": False}
    assert attributed([second], {}, "a2 b1 c1", earlier=[first]) == {}


def test_change_after_the_answer_is_late_unless_a_newer_command_ran():
    events = Event(snapshot="", started="server"), Event(snapshot="a1", answered=True)
    first = checkpoint(1, "", *events, after="a1")
    second = checkpoint(
        9, "a1 b1", Event(snapshot="a1 b1 c1", started="bash"), Event(snapshot="a1 b1 c1 d1", ended="bash")
    )
    calls = {"server": Call(3, 4), "bash": Call(11, 12)}
    assert attributed([first, second], calls, "a1 b1 c1 d1 e1", late=False) == {"a": False, "d": False}


def test_command_that_was_still_ending_when_the_task_began_counts_only_until_its_end():
    first, second = (
        checkpoint(1, "", Event(snapshot="", started="slow")),
        checkpoint(9, "", Event(snapshot="a1", ended="slow")),
    )
    assert attributed([second], {"slow": Call(3, 11)}, "a1 b1", earlier=[first]) == {"a": False}


def test_calls_of_the_last_release_count_until_the_answer_and_a_file_tool_only_for_its_own_file():
    old = [checkpoint(1, "a1 b1", after="a2 b2")]
    assert attributed(old, {"bash": Call(3, 4)}, "a2 b2 c1") == {"a": False, "b": False}
    assert attributed(old, {"write": Call(3, 4, file="a")}, "a2 b2 c1") == {"a": False}


def test_logs_decide_during_a_command_even_if_it_changed_another_sessions_work_again():
    work = [checkpoint(1, "a1 b1 c1", Event(snapshot="a1 b1 c1", started="bash"))]
    ours, theirs = [use("a", "1", "2"), use("a", "2", "3")], [use("b", "1", "2"), use("c", "1", "2")]
    assert attributed(work, {"bash": Call(3)}, "a3 b2 c3 d1", ours=ours, theirs=theirs) == {"a": True, "d": False}


def test_calls_that_may_write_are_those_that_ran_and_are_not_known_to_only_read():
    def call(type, **fields):
        return log.Translated(call_id=type, tool="", operations=(Operation(id=type, type=type),), **fields)

    work = call_history.work_in(numbered(call("dawam/read"), call("bash", held=True), call("mcp")), 0)
    assert (list(work.calls), work.left_sandbox) == (["mcp"], True)


def test_message_during_a_continue_steers_and_needs_no_checkpoint_of_its_own():
    branch = numbered(
        log.Opened(task_queue="q", settings={}),
        log.Received(id="1", text="Task"),
        answered("1"),
        log.Controlled(id="go", control=inbox.Continue()),
        log.Received(id="from-a-client", text="Steer"),
        answered("go", "from-a-client"),
    )
    assert fork_points.prompts(branch) == [(1, "Task")]
    assert fork_points.checkpoints_after(1, branch, [checkpoint(1, "")]) == [checkpoint(1, "")]
