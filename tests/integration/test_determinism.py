"""A session is the same on a worker that has to replay it, whatever that worker has been given since."""

import asyncio
import sys

import pytest

from dawam import Settings, Status, tool
from support.durable import GATED, echo, handle, histories, queried, said, signal, task_failures
from support.provider import Call, Say
from support.rig import until


@pytest.mark.slow
async def test_calls_that_end_in_reverse_order_with_the_workflow_cache_off(rig, monkeypatch):
    monkeypatch.setattr("dawam.workers.polling.CACHED_SESSIONS", 0)
    gates, started = {name: asyncio.Event() for name in "abc"}, []

    @tool
    async def gate(name: str) -> str:
        """Wait for a gate."""
        started.append(name)
        await gates[name].wait()
        return name

    calls = [Call("gate", {"name": name}) for name in gates]
    rig.provider.script = lambda seen: Say("Fine") if seen.turn else Say(calls=calls)
    async with await rig.worker(tools=[gate]):
        first = await signal(rig, said("Go"))
        await until(lambda: len(started) == 3)
        gates["c"].set()
        await until(lambda: rig.items("result"))
        gates["b"].set()
        gates["a"].set()
        await rig.client.wait(rig.session, "Go")
        assert await handle(rig).query("status", result_type=Status) == await rig.client.status(rig.session)
    results = [item.text for item in await rig.items("result")]
    assert (results[0], sorted(results), sorted(started)) == ("c", ["a", "b", "c"], ["a", "b", "c"])
    assert task_failures(await histories(rig, first.result_run_id)) == []


@pytest.mark.slow
async def test_open_session_outlives_a_deploy_that_changes_its_tools_and_prompt(rig):
    @tool(name="Bash")
    def other(script: int) -> str:
        """Nothing like it was."""
        raise AssertionError

    rig.provider.script = echo
    async with await rig.worker():
        first = await signal(rig, said("a", f"$ echo quick\n$ {GATED}"))
        await until(lambda: rig.items("result"))
        await until((rig.workspace / "f").exists)
    before = await rig.items()
    async with await rig.worker(tools=[other], defaults=Settings(system_prompt="Changed")):
        assert (await queried(rig, "a")).state == "pending"
        (rig.workspace / "go").touch()
        assert "done" in (await rig.client.wait(rig.session, "a")).text
    assert (await rig.items())[: len(before)] == before
    earliest, *_, last = rig.provider.requests
    assert (last.system, last.tools) == (earliest.system, earliest.tools)
    assert task_failures(await histories(rig, first.result_run_id)) == []


_APP = """
import asyncio, sys
import mcp, opentelemetry.sdk.trace
import dawam.workers.polling
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

dawam.workers.polling.UnsandboxedWorkflowRunner = SandboxedWorkflowRunner

async def main():
    client = await dawam.Client.connect(task_queue=sys.argv[1])
    async with dawam.Worker(client):
        print((await client.ask(sys.argv[2], "$ echo sandboxed")).text)

asyncio.run(main())
"""


@pytest.mark.slow
async def test_turn_runs_under_temporals_default_sandbox_in_an_app_with_the_extras(rig):
    rig.provider.script = echo
    app = await rig.start(sys.executable, "-P", "-c", _APP, rig.queue, rig.session).ended()
    assert app.code == 0, app.err
    assert "sandboxed" in app.out
