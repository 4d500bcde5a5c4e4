"""When the instructions of a subfolder are asked for, and how often the model gets them."""

import pytest

from dawam.session.calls.files_read import FileUse
from dawam.session.calls.instructions import InstructionFile
from dawam.session.calls.operations import Outcome
from dawam.session.calls.permissions import Permissions
from dawam.session.commands import Operate
from dawam.translators.tools.files import ReadTranslator, WriteTranslator
from support.simulation import call, working


def at_work(**options):
    return working(ReadTranslator(), WriteTranslator(), **options)


def wanted(session, call_id):
    (command,) = [one for one in session._of(Operate).values() if one.call_id == call_id]
    return Permissions(command, session.state, session.step_loop.tools, ()).wanted_instructions


def outcome(session, call_id):
    """That of a host with an AGENTS.md in every folder."""
    paths = (asked := wanted(session, call_id)) and asked.paths
    files = [InstructionFile(path=path, text=f"Obey {path}") for path in paths or () if path.endswith("AGENTS.md")]
    return Outcome(output="content", file=FileUse(path="/workspace/x", digest="1", instructions=files or None))


def read(session, *paths):
    calls = session.model_calls(*(call("Read", path=path) for path in paths))
    for call_id, result in [(one, outcome(session, one)) for one in calls]:
        session.end(call_id, result)


def given(session):
    lines = "\n".join(session.last_request.user_texts).splitlines()
    return [line.removeprefix("Obey ").removesuffix("/AGENTS.md") for line in lines if line.startswith("Obey ")]


def test_each_folder_is_given_once_from_the_top_down_also_to_parallel_calls():
    session = at_work()
    read(session, "top.py", "a/b/x.py", "/workspace/a/c/x.py", "a/x.py")
    assert given(session) == ["a", "a/b", "a/c"] and set(session.last_request.results.values()) == {"content"}
    session.roll_over()
    (again,) = session.model_calls(call("Read", path="a/c/../b/y.py"))
    assert wanted(session, again) is None


@pytest.mark.parametrize("path", ["x.py", "../other/a/x.py", "/etc/a/x", "/workspace", "a/.."])
def test_nothing_is_wanted_at_the_top_or_outside(path):
    session = at_work()
    assert wanted(session, *session.model_calls(call("Read", path=path))) is None


def test_instructions_follow_a_late_result():
    session = at_work()
    slow, fast = session.model_calls(call("Read", path="a/x.py"), "ls")
    session.finish(fast)
    session.advance(1)
    session.model_says("Waiting")
    session.end(slow, outcome(session, slow))
    assert session.last_request.user_texts[-2].endswith("content") and given(session) == ["a"]


def test_compaction_forgets_only_the_instructions_that_it_drops():
    session = at_work()
    read(session, "old/x.py")
    session.finish(*session.model_calls("make"), "x" * 20_000)
    session.control("compact")
    read(session, "new/x.py")
    session.model_summarizes()
    assert given(session) == ["new"]
    read(session, "old/x.py", "new/x.py")
    assert given(session) == ["new", "old"]


@pytest.mark.parametrize("clears", [False, True])
def test_fork_remembers_only_the_instructions_from_before_its_point(clears):
    session = at_work()
    read(session, "before/x.py")
    session.model_says("One")
    point = session.state.seq
    session.send("More")
    read(session, "after/x.py")
    session.model_says("Two")
    session.control("fork", at=1 if clears else point)
    session.send("Again")
    read(session, "after/x.py", "before/x.py")
    assert given(session) == (["after", "before"] if clears else ["before", "after"])


def test_instructions_count_toward_the_context():
    session = at_work()
    (call_id,) = session.model_calls(call("Read", path="a/x.py"), tokens=79_000)
    long = InstructionFile(path="a/AGENTS.md", text="x" * 8000)
    session.end(call_id, Outcome(output="content", file=FileUse(path="/x", digest="1", instructions=[long])))
    assert session.compacting == "usage"


def test_state_does_not_grow_with_the_folders():
    session = at_work()
    read(session, *(f"{number}/x.py" for number in range(250)))
    assert len(given(session)) == 250 and len(session.state.calls.files.to_json()) < 6000


@pytest.mark.parametrize("policy", ["ask", "deny"])
def test_rule_on_read_holds_for_the_instructions_of_a_write(policy):
    session = at_work(policy={"Read(a/secret/**)": policy})
    asked = wanted(session, *session.model_calls(call("Write", path="a/secret/x", content="")))
    assert asked.paths == ("a/AGENTS.md", "a/CLAUDE.md") and asked.follows_no_links


def test_approved_call_brings_what_is_asked_about_but_not_what_is_denied():
    session = at_work(policy={"Read": "ask", "Read(a/b/*.md)": "deny"})
    (call_id,) = session.model_calls(call("Read", path="a/b/x.py"))
    session.control("approve", call_id=call_id)
    assert wanted(session, call_id).paths == ("a/AGENTS.md", "a/CLAUDE.md")
