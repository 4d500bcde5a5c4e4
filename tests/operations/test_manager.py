import asyncio
import errno
import os
import sys
import threading

import pytest

from dawam import ToolError
from dawam.activities.operations.sanitizing import MAX_OUTPUT_BYTES
from dawam.session.calls.operations import Outcome
from dawam.session.errors import DawamError


class Tool:
    """Counts its starts, and ends when its gate opens."""

    type = "tool"
    versions = (1, 2)

    def __init__(self, finish=lambda: Outcome(output="done"), held=False):
        self.contexts = []
        self.gate = asyncio.Event()
        self.finish = finish
        if not held:
            self.gate.set()

    @property
    def starts(self):
        return len(self.contexts)

    async def run(self, operation, context):
        self.contexts.append(context)
        await self.gate.wait()
        return self.finish()


async def started(bench, manager, tool, assignment):
    waiter = asyncio.create_task(manager.watch(assignment))
    await bench.until(lambda: tool.starts)
    return waiter


async def test_executor_gets_the_context_of_its_call(bench):
    tool, assignment = Tool(), bench.assign("tool").model_copy(update={"context": {"tenant": 7}})
    assert await bench.manager(tool).watch(assignment) == Outcome(output="done")
    (context,) = tool.contexts
    assert (context.operation_id, context.session) == (assignment.operation.id, "s")
    assert (context.workspace, context.context) == (bench.workspace, {"tenant": 7})


async def test_waiters_of_many_managers_share_one_start(bench):
    tool, assignment = Tool(), bench.assign("tool", retry_safe=True)
    managers = [bench.manager(tool) for _ in range(4)]
    outcomes = await asyncio.gather(*(manager.watch(assignment) for manager in managers * 3))
    outcomes.append(await bench.manager(tool).watch(assignment))
    assert {outcome.output for outcome in outcomes} == {"done"}
    assert tool.starts == 1


async def test_cancelling_a_waiter_leaves_the_operation_running(bench):
    tool, assignment = Tool(held=True), bench.assign("tool")
    manager = bench.manager(tool)
    waiter = await started(bench, manager, tool, assignment)
    waiter.cancel()
    await asyncio.wait([waiter])
    tool.gate.set()
    assert (await manager.watch(assignment)).output == "done"
    assert tool.starts == 1


@pytest.mark.slow
@pytest.mark.parametrize("retry_safe", [False, True])
async def test_work_of_a_killed_process_runs_again_only_if_that_is_safe(bench, retry_safe):
    tool, assignment = Tool(), bench.assign("tool", retry_safe=retry_safe)
    host = bench.host(assignment)
    await bench.written("started")
    waiter = asyncio.create_task(bench.manager(tool).watch(assignment))
    assert not (await asyncio.wait([waiter], timeout=0.2))[0]
    bench.kill(host)
    outcome = await waiter
    if retry_safe:
        assert (outcome.output, tool.starts) == ("done", 1)
    else:
        assert (outcome.state, tool.starts) == ("lost", 0)
        assert "Outcome unknown" in outcome.error and "not run again" in outcome.error


async def test_work_abandoned_by_closing_is_lost_and_not_cancelled(bench):
    tool, assignment = Tool(held=True), bench.assign("tool")
    manager = bench.manager(tool)
    waiter = await started(bench, manager, tool, assignment)
    await manager.aclose()
    with pytest.raises(DawamError, match="shutting down"):
        await waiter
    assert (await bench.manager(tool).watch(assignment)).state == "lost"
    assert tool.starts == 1


async def test_closing_while_the_claim_is_written_leaves_the_operation_for_the_next_worker(bench, monkeypatch):
    syncing, synced = threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: (syncing.set(), synced.wait(30)))
    tool, assignment = Tool(), bench.assign("tool")
    manager = bench.manager(tool)
    waiter = asyncio.create_task(manager.watch(assignment))
    await bench.until(syncing.is_set)
    await manager.aclose()
    synced.set()
    await asyncio.gather(waiter, return_exceptions=True)
    assert tool.starts == 0
    assert (await bench.manager(tool).watch(assignment)).output == "done"


async def test_nothing_starts_without_its_claim_on_disk(bench, monkeypatch):
    def broken(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", broken)
    tool = Tool()
    outcome = await bench.manager(tool).watch(bench.assign("tool"))
    assert (outcome.state, tool.starts) == ("failed", 0)
    assert "Input/output error" in outcome.error


async def test_cancel_ends_running_work(bench):
    tool, assignment = Tool(held=True), bench.assign("tool")
    manager = bench.manager(tool)
    waiter = await started(bench, manager, tool, assignment)
    outcome = await manager.cancel(assignment)
    assert outcome.state == "cancelled"
    assert await waiter == outcome


@pytest.mark.slow
async def test_cancel_reaches_work_in_another_process(bench):
    assignment = bench.assign("tool")
    host = bench.host(assignment)
    await bench.written("started")
    assert (await bench.manager(Tool()).cancel(assignment)).state == "cancelled"
    assert await asyncio.to_thread(host.wait) == 0


async def test_operation_cancelled_first_never_starts(bench):
    tool, assignment = Tool(), bench.assign("tool", retry_safe=True)
    assert (await bench.manager(tool).cancel(assignment)).state == "cancelled"
    assert (await bench.manager(tool).watch(assignment)).state == "cancelled"
    assert tool.starts == 0


async def test_cancel_after_the_end_keeps_the_outcome(bench):
    manager, assignment = bench.manager(Tool()), bench.assign("tool")
    await manager.watch(assignment)
    assert await manager.cancel(assignment) == Outcome(output="done")


@pytest.mark.slow
async def test_cancel_does_not_wait_for_work_that_ignores_it(bench):
    class Stubborn(Tool):
        async def run(self, operation, context):
            try:
                return await super().run(operation, context)
            except asyncio.CancelledError:
                await self.gate.wait()

    tool, assignment = Stubborn(held=True), bench.assign("tool")
    manager = bench.manager(tool)
    await started(bench, manager, tool, assignment)
    assert "did not stop" in (await manager.cancel(assignment)).error
    tool.gate.set()


async def test_unsupported_version_or_type_fails_without_starting(bench):
    tool = Tool()
    manager = bench.manager(tool)
    newer, unknown = await manager.watch(bench.assign("tool", version=9)), await manager.watch(bench.assign("other"))
    assert (newer.state, unknown.state, tool.starts) == ("failed", "failed", 0)
    assert "version 9; supported: 1, 2" in newer.error
    assert "'other', version 1" in unknown.error and "tool [1, 2]" in unknown.error


@pytest.mark.parametrize("name", ["../escape", "", "a/b", "a.b", "a\n", "x" * 300])
async def test_id_that_is_no_safe_file_name_is_refused(bench, name):
    outcome = await bench.manager(Tool()).watch(bench.assign("tool", id=name))
    assert outcome.state == "failed" and "operation id" in outcome.error
    assert not list(bench.state.iterdir())


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: sys.exit(3), "SystemExit"),
        (lambda: throw(asyncio.CancelledError()), "CancelledError"),
        (lambda: throw(ExceptionGroup("group", [KeyError("k")])), "KeyError"),
        (lambda: throw(DawamError("of another library call")), "DawamError"),
        (lambda: throw(ToolError("bad \udcff name")), "bad \ufffd name"),
        (lambda: "not an outcome", "It ran, but gave no valid outcome (AttributeError)."),
    ],
)
async def test_fault_of_an_executor_fails_its_operation_alone(bench, finish, message):
    outcome = await bench.manager(Tool(finish)).watch(bench.assign("tool"))
    assert (outcome.state, outcome.error) == ("failed", message)


async def test_outcome_is_valid_text_without_credentials_also_on_disk(bench, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-canary")
    tool = Tool(lambda: Outcome(state="failed", output={"k": ["a\0\ud800 made-up-canary"]}, error="made-up-canary!"))
    outcome = await bench.manager(tool).watch(bench.assign("tool"))
    assert (outcome.output, outcome.error) == ({"k": ["a\ufffd\ufffd [redacted]"]}, "[redacted]!")
    (stored,) = bench.state.rglob("*.outcome")
    assert Outcome.model_validate_json(stored.read_bytes()) == outcome


@pytest.mark.parametrize(("size", "is_cut"), [(3_000_000, False), (9_000_000, True)])
async def test_only_an_output_past_the_limit_is_cut(bench, size, is_cut):
    output = ["head", "x" * size, "tail"]
    outcome = await bench.manager(Tool(lambda: Outcome(output=output))).watch(bench.assign("tool"))
    if is_cut:
        assert len(outcome.to_json()) < MAX_OUTPUT_BYTES
        assert all(word in outcome.output for word in ("was cut", "head", "characters omitted", "tail"))
    else:
        assert outcome.output == output


async def test_hundreds_run_at_once_and_leave_nothing_open(bench):
    tool = Tool(held=True)
    manager = bench.manager(tool)
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    waiters = asyncio.gather(*(manager.watch(bench.assign("tool")) for _ in range(210)))
    await bench.until(lambda: tool.starts == 210)
    tool.gate.set()
    assert {outcome.output for outcome in await waiters} == {"done"}
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208


async def test_only_bash_outlives_the_worker(bench):
    manager = bench.manager(Tool())
    assert manager.outlives_worker(bench.command("ls").operation)
    assert not manager.outlives_worker(bench.assign("tool").operation)
