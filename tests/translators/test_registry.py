"""A faulty translator fails its call, never the session."""

import subprocess
import sys

import pytest
from pydantic import BaseModel

from dawam.session.calls.operations import Outcome, Result, Work
from dawam.session.errors import UsageError
from dawam.translators.base import ModelTranslator, plain_result
from dawam.translators.registry import Registry
from dawam.translators.tools.builtin import Toolbox
from dawam.translators.tools.function import FunctionTranslator
from support.simulation import call, working

WORK = [Work(type="custom")]


class Lookup(BaseModel):
    """Look up one invoice."""

    number: int = 1


class Custom(ModelTranslator[Lookup]):
    arguments = Lookup

    def __init__(self, plan=lambda: WORK, format=plain_result, name="Custom"):
        self.name, self._plan, self._format = name, plan, format

    def plan(self, call):
        return self._plan()

    def format(self, outcomes):
        return self._format(outcomes)


def fail(*_):
    raise ValueError("bad \0\ud83d text")


def told_after(plan):
    session = working(Custom(plan))
    broken, other = session.model_calls(call("Custom"), "ls")
    assert session.running == [other]
    session.finish(other)
    return session.last_request.results[broken]


@pytest.mark.parametrize(
    ("plan", "told"),
    [
        (fail, "failed with ValueError"),
        (lambda: sys.exit(2), "SystemExit"),
        (lambda: None, "TypeError"),
        (lambda: ["ls"], "failed with"),
        (lambda: [Work(type="custom", input={1, 2})], "ValidationError"),
        (lambda: [Work(type="custom", input=float("nan"))], "ValueError"),
        (list, "planned no work"),
    ],
)
def test_translator_that_fails_runs_nothing_and_spares_other_calls(plan, told):
    text = told_after(plan)
    assert text.startswith("Not run") and told in text


@pytest.mark.parametrize(
    "attempt",
    [
        lambda path: path.write_text("x"),
        lambda path: path.mkdir(),
        lambda path: list(path.parent.iterdir()),
        lambda path: subprocess.run(["touch", path], check=False),
    ],
    ids=["write", "mkdir", "list", "process"],
)
def test_translator_that_attempts_io_is_stopped_before_the_effect(tmp_path, attempt):
    assert "may not do I/O" in told_after(lambda: attempt(tmp_path / "effect") and WORK)
    assert not list(tmp_path.iterdir())


def test_translator_may_import_a_module(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("TYPE = 'late'")
    monkeypatch.syspath_prepend(tmp_path)
    session = working(Custom(lambda: [Work(type=__import__("imported_late").TYPE)]))
    session.model_calls(call("Custom"))
    del sys.modules["imported_late"]
    assert session.items("call")[0].operations[0].type == "late"


@pytest.mark.parametrize("fault", ["raises", "exits", "does I/O", "gives no Result"])
def test_failed_formatting_still_tells_the_model_that_the_call_ran(tmp_path, fault):
    faults = {
        "raises": fail,
        "exits": sys.exit,
        "does I/O": lambda _: Result(text=str((tmp_path / "effect").write_text("x"))),
        "gives no Result": lambda _: "text",
    }
    session = working(Custom(format=faults[fault]))
    (call_id,) = session.model_calls(call("Custom"))
    session.end(call_id, Outcome(output="reminder sent"))
    text = session.last_request.results[call_id]
    assert text.startswith("The call ran") and text.endswith("reminder sent")


@pytest.mark.parametrize(("output", "told"), [(None, "(no output)"), (" ", "(no output)"), ("a\0", "a\ufffd")])
def test_result_is_never_blank_or_invalid_text(output, told):
    session = working(Custom())
    (call_id,) = session.model_calls(call("Custom"))
    session.end(call_id, Outcome(output=output))
    assert session.last_request.results[call_id] == told


def test_operations_of_a_call_run_side_by_side_and_give_one_result_in_their_order():
    session = working(Custom(lambda: [Work(type="first"), Work(type="second", version=3)]))
    (call_id,) = session.model_calls(call("Custom"))
    assert [(one.type, one.version) for one in session.items("call")[0].operations] == [("first", 1), ("second", 3)]
    session.end(call_id, Outcome(output={"total": 7}), index=1)
    session.roll_over()
    assert not session.items("result")
    session.end(call_id, Outcome(state="failed", error="no such invoice"))
    assert session.last_request.results[call_id] == 'no such invoice\n{"total": 7}'
    assert session.last_request.messages[-1].is_error


def test_function_gets_its_arguments_as_they_were_written():
    session = working(FunctionTranslator("get_invoice", "", Lookup, retry_safe=True, version=1))
    session.model_calls(call("get_invoice", number="7"), call("get_invoice", numbr=7))
    good, misspelt = session.items("call")
    (operation,) = good.operations
    assert (operation.type, operation.input, operation.retry_safe) == ("function/get_invoice", {"number": "7"}, True)
    assert "numbr" in misspelt.error
    assert session.last_request.context.tools[-1].description == "Look up one invoice."


@pytest.mark.parametrize("names", [["a.b"], [""], ["x" * 65], ["same", "same"]])
def test_name_that_providers_would_refuse_is_refused_at_the_start(names):
    with pytest.raises(UsageError, match=repr(names[0])):
        Registry([Custom(name=name) for name in names])


@pytest.mark.parametrize(
    ("patterns", "has_own_manager", "offered"),
    [
        (None, False, {"Read", "Edit", "Write"}),
        (["*"], False, {"Read", "Edit", "Write"}),
        (["Edit*", "Read"], False, {"Read"}),
        (["[!B]*"], False, set()),
        (None, True, set()),
        (["*", "Edit"], True, {"Edit"}),
    ],
)
def test_file_tools_come_unnamed_only_where_a_command_could_do_the_same(patterns, has_own_manager, offered):
    exposed = Toolbox([], has_own_manager=has_own_manager).exposed(patterns, [])
    assert {one.definition.name for one in exposed} & {"Read", "Edit", "Write"} == offered
