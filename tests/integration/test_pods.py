"""Workers that are thrown away with their disks. The host timeout is an hour, so a session that waits for it fails."""

import asyncio
import json

import pytest

from dawam import Settings, ToolContext, tool
from dawam.store.blobs.base import FolderStore
from support.hosts import calling, results, run_calls, start_worker
from support.provider import Call, Say, bash
from support.rig import until

pytestmark = pytest.mark.slow

PAY = Call("pay")
PAYING = """
import pathlib, time, dawam

@dawam.tool
def pay():
    with open("paid", "a") as file:
        file.write("x")
    while not pathlib.Path("go").exists():
        time.sleep(0.05)
    return "paid"
"""


@pytest.fixture(autouse=True)
def patient(rig):
    rig.setenv(DAWAM_HOST_TIMEOUT="1h", DAWAM_STORE=rig.home / "store")


async def pod(rig, name, **options):
    rig.setenv(DAWAM_HOME=rig.folder / name)
    return await rig.worker(**{"tools": [tool(lambda: f"paid by {name}", name="pay")], **options})


async def notes(rig):
    return [note.cause for note in await rig.items("note")]


@pytest.mark.parametrize("expose", [None, ["*"]])
@pytest.mark.parametrize("is_closed", [False, True])
async def test_function_runs_on_the_pod_that_replaces_its_own(rig, is_closed, expose):
    async with await pod(rig, "first", expose=expose):
        await run_calls(rig, PAY)
        if is_closed:
            await rig.client.stop(rig.session)
    async with await pod(rig, "second", expose=expose):
        assert (await rig.client.ask(rig.session, "hi")).text == "Done"
        assert (await run_calls(rig, PAY))[0].text == "paid by second"
        await rig.client.stop(rig.session)
        await rig.client.remove(rig.session)
    assert [path for name in ("claims", "outcomes") for path in (rig.home / "store" / name).glob("*/*")] == []


async def test_function_moves_between_operations_workers_too(rig):
    queue = f"{rig.queue}-operations"
    async with await pod(rig, "sessions", role="sessions", defaults=Settings(operations_queue=queue)):
        for name in ("first", "second"):
            async with await pod(rig, name, role="operations", task_queue=queue):
                assert (await run_calls(rig, PAY))[0].text == f"paid by {name}"
        await rig.client.stop(rig.session)
        async with await pod(rig, "third", role="operations", task_queue=queue):
            assert (await run_calls(rig, PAY))[0].text == "paid by third"


async def test_payment_of_a_killed_pod_is_reported_as_unknown_and_not_made_again(rig):
    (rig.workspace / "paying.py").write_text(PAYING)
    rig.setenv(DAWAM_WORKER_TIMEOUT=4, DAWAM_TOOLS="paying:pay")
    rig.provider.script = calling(PAY)
    first = await start_worker(rig, env={"DAWAM_HOME": rig.folder / "first"})
    sent = await rig.client.send(rig.session, "Go")
    await until((rig.workspace / "paid").exists)
    first.kill()
    await start_worker(rig, env={"DAWAM_HOME": rig.folder / "second"})
    await rig.client.wait(rig.session, sent)
    assert (await results(rig))[0].cause == "lost"
    assert (rig.workspace / "paid").read_text() == "x"


async def test_plain_turn_leaves_the_workspace_with_its_host_and_keeps_its_rules(rig):
    (settings := rig.workspace / ".claude" / "settings.json").parent.mkdir()
    settings.write_text(json.dumps({"permissions": {"deny": ["Bash(rm *)"]}}))
    async with await pod(rig, "first", tools=[]):
        await run_calls(rig, bash("true"))
        await rig.client.stop(rig.session)
    settings.unlink()  # The second pod's copy of the workspace lacks it.
    async with await pod(rig, "second", tools=[]):
        assert "denie" in (await run_calls(rig, bash("rm -f x")))[0].text
        rig.provider.script = calling(bash("touch ran"))
        sent = await rig.client.send(rig.session, "Go")
        await until(lambda: waits_for_host(rig))
        assert not (rig.workspace / "ran").exists()
        async with await pod(rig, "first", tools=[]):
            await rig.client.wait(rig.session, sent)
    assert len({item.host for item in await rig.items("settings")}) == 1
    assert (rig.workspace / "ran").exists() and await notes(rig) == []


async def waits_for_host(rig):
    return "the host" in ((await rig.client.status(rig.session)).waiting_for or "")


@pytest.mark.parametrize("is_closed", [False, True])
async def test_host_that_was_last_seen_long_ago_is_not_waited_for_afresh_and_the_model_is_told(rig, is_closed):
    own_folder = rig.workspace / "dawam-sessions" / "mine"
    async with await pod(rig, "first", tools=[]):
        await run_calls(rig, bash("true"), settings=Settings(workspace=str(own_folder)))
        if is_closed:
            await rig.client.stop(rig.session)
    own_folder.rmdir()
    (record,) = (rig.home / "store" / "seen").iterdir()
    seen = json.loads(record.read_text())
    record.write_text(json.dumps(seen | {"at": seen["at"] - 3600}))
    async with await pod(rig, "second", tools=[]):
        rig.provider.script = lambda seen: Say(calls=[bash("pwd")]) if "Where" in seen.new[-1].text else Say("Done")
        await rig.client.ask(rig.session, "Where are you?")
    assert (await results(rig))[-1].text == f"{own_folder}\n[exit code 0]"
    assert await notes(rig) == ["workspace"]
    assert "on another machine" in rig.provider.requests[-1].text


async def test_store_with_no_conditional_put_keeps_claims_on_the_host(rig, monkeypatch):
    monkeypatch.delattr(FolderStore, "put_if_absent")
    async with await pod(rig, "first"):
        await run_calls(rig, PAY)
    async with await pod(rig, "second"):
        asking = asyncio.create_task(run_calls(rig, PAY))
        await until(lambda: waits_for_host(rig))
        async with await pod(rig, "first"):
            assert (await asking)[0].text == "paid by first"
    assert {one.claim for call in await rig.items("call") for one in call.operations} == {"host"}


async def test_command_that_a_rollover_had_kept_from_its_host_goes_to_the_next_host(rig, monkeypatch):
    rig.setenv(DAWAM_HOST_TIMEOUT=1)
    monkeypatch.setattr("dawam.workflows.session._should_roll_over", lambda _, loop, __: not loop.under_way)
    async with await pod(rig, "first", tools=[]):
        await run_calls(rig, bash("true"))
    async with await pod(rig, "second", tools=[]):
        assert (await run_calls(rig, bash("echo ran")))[0].text == "ran\n[exit code 0]"


async def test_subagent_needs_no_host_to_talk_and_has_its_parents_rules(rig):
    (settings := rig.workspace / ".claude" / "settings.json").parent.mkdir()
    settings.write_text(json.dumps({"permissions": {"deny": ["Bash(rm *)"]}}))
    async with await pod(rig, "first", tools=[], expose=["*", "Agent"]):
        await run_calls(rig, bash("true"))
    settings.unlink()
    async with await pod(rig, "second", tools=[], expose=["*", "Agent"]):
        assert "Done" in (await run_calls(rig, Call("Agent", {"task": "Say hi"})))[0].text
    (configured,) = await rig.items("settings", (await rig.items("child"))[0].session)
    assert configured.configuration.workspace_rules.deny == ("Bash(rm *)",)


async def test_operations_worker_with_a_manager_of_its_own_keeps_the_claims(rig):
    queue = f"{rig.queue}-operations"
    async with (
        await pod(rig, "sessions", role="sessions", defaults=Settings(operations_queue=queue)),
        await pod(rig, "first", role="operations", task_queue=queue, operation_manager=lambda local: local),
    ):
        await run_calls(rig, PAY)
    assert (await rig.items("call"))[0].operations[0].claim == "host"


async def test_pod_with_another_store_runs_no_call_that_it_takes_over(rig, monkeypatch):
    monkeypatch.setattr("dawam.session.calls.dispatch.MAX_ERRORS", 1)
    queue = f"{rig.queue}-operations"
    async with await pod(rig, "sessions", role="sessions", defaults=Settings(operations_queue=queue)):
        async with await pod(rig, "first", role="operations", task_queue=queue):
            await run_calls(rig, PAY)
        rig.setenv(DAWAM_STORE=None)
        async with await pod(rig, "second", role="operations", task_queue=queue):
            assert "DAWAM_STORE" in (await run_calls(rig, PAY))[0].text


@pytest.mark.parametrize("is_closed", [False, True])
async def test_function_gets_the_same_place_under_a_pod_with_another_folder(rig, is_closed):
    @tool
    def where(context: ToolContext):
        return str(context.workspace)

    for name in ("first", "second"):
        (tenant := rig.folder / "releases" / name / "acme").mkdir(parents=True)
        async with await pod(rig, name, tools=[where], workspace=tenant.parent):
            settings = Settings(workspace="acme") if name == "first" else None
            assert (await run_calls(rig, Call("where"), settings=settings))[0].text == str(tenant)
            if is_closed:
                await rig.client.stop(rig.session)


async def test_worker_that_is_finishing_a_call_has_left_its_sticky_queue(rig, caplog):
    caplog.set_level("INFO", "temporalio.worker")
    began, release = asyncio.Event(), asyncio.Event()

    @tool
    async def pay():
        began.set()
        await release.wait()

    rig.provider.script = calling(PAY)
    idle = [f"{rig.session}-{number}" for number in range(5)]
    first = asyncio.create_task((await pod(rig, "first", tools=[pay])).run())
    await asyncio.gather(*(rig.client.ask(session, "hi") for session in idle))
    sent = await rig.client.send(rig.session, "Go")
    await began.wait()
    async with await pod(rig, "second", tools=[pay]):
        first.cancel()
        await until(lambda: "Beginning worker shutdown" in caplog.text)
        await asyncio.gather(*(rig.client.ask(session, "hi") for session in idle))
        release.set()
        await rig.client.wait(rig.session, sent)
    await asyncio.wait([first])
    for session in idle:
        events = rig.temporal.get_workflow_handle(session).fetch_history_events()
        assert not [event async for event in events if event.HasField("workflow_task_timed_out_event_attributes")]
