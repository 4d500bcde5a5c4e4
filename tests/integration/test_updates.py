"""The Update `ask`, as a client that knows nothing of Dawam sends it."""

import asyncio
import json

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import WithStartWorkflowOperation, WorkflowUpdateFailedError, WorkflowUpdateStage
from temporalio.common import RawValue, WorkflowIDConflictPolicy

from dawam.embedded.temporal_cli import temporal_binary
from dawam.store.blobs.base import FolderStore
from support.durable import (
    GATED,
    control,
    echo,
    ended,
    handle,
    histories,
    replay,
    roll_over,
    run_id,
    said,
    signal,
    task_failures,
)
from support.provider import Say
from support.rig import until

pytestmark = pytest.mark.filterwarnings("error::temporalio.workflow.UnfinishedUpdateHandlersWarning")


@pytest.fixture(autouse=True)
def _echo(rig):
    rig.provider.script = echo


def answered(text):
    return {"state": "answered", "text": text}


async def accepted(rig, *arguments, name="ask", update_id=None):
    """Update-with-start, as far as the Update's acceptance."""
    start = WithStartWorkflowOperation(
        "Session", id=rig.session, task_queue=rig.queue, id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING
    )
    return await rig.temporal.start_update_with_start_workflow(
        name, args=arguments, id=update_id, start_workflow_operation=start, wait_for_stage=WorkflowUpdateStage.ACCEPTED
    )


async def ask(rig, *arguments, **options):
    return await (await accepted(rig, *arguments, **options)).result()


@pytest.mark.slow
async def test_ask_starts_joins_and_resumes_a_session_and_shares_its_ids_with_signals(rig):
    async with await rig.worker():
        assert await ask(rig, said("a")) == answered("re: a")
        await signal(rig, said("a", "again"))
        await signal(rig, said("b"))
        assert await ask(rig, said("b", "again")) == answered("re: b")
        assert (await ask(rig, control("c", "cancel", call_id="none")))["state"] == "rejected"
        assert await ask(rig, control("stop", "stop")) == answered("")
        await ended(rig)
        assert await ask(rig, said("a", "again")) == answered("re: a")
        assert await ended(rig) == "COMPLETED"
        assert await ask(rig, said("d")) == answered("re: d")
    assert [item.text for item in await rig.items("input")] == ["a", "b", "d"]


@pytest.mark.slow
async def test_malformed_update_is_refused_with_the_cause_and_leaves_its_id_free(rig):
    def raw(data, encoding=b"json/plain"):
        return RawValue(Payload(metadata={"encoding": encoding}, data=data))

    wrong = [
        ("ask", [], "one JSON object|dictionary"),
        ("ask", [said("a"), said("a")], "one JSON object|dictionary"),
        ("ask", [raw(b"\xff", b"binary/plain")], "one JSON object|dictionary"),
        ("ask", [raw(b"{\xff")], "one JSON object"),
        ("ask", [raw(b"[" * 100_000)], "nested"),
        ("ask", [said("a", " ")], "the text is empty"),
        ("ask", [said("a") | {"settings": {"max_turn": 1}}], "max_turn"),
        ("answer", [], "no input"),
        ("answer", [raw(b"[" * 100_000)], "no input"),
        ("answer", [["a"]], "no input"),
        ("answer", ["a"], "no input"),
        ("tell", [said("a")], "no Update 'tell'"),
    ]
    async with await rig.worker():
        first = await signal(rig, said("first"))
        await rig.client.wait(rig.session, "first")
        for name, arguments, cause in wrong:
            with pytest.raises(WorkflowUpdateFailedError) as refusal:
                await ask(rig, *arguments, name=name)
            with pytest.raises(Exception, match=cause):
                raise refusal.value.cause
        assert await ask(rig, said("a")) == answered("re: a")
    assert task_failures(await histories(rig, first.result_run_id)) == []


@pytest.mark.slow
async def test_ask_that_a_rollover_cuts_off_is_sent_again_and_replays(rig, monkeypatch):
    monkeypatch.setattr("dawam.workers.polling.CACHED_SESSIONS", 0)
    rig.setenv(DAWAM_ROLLOVER_EVENTS=30)
    message = said("a", f"$ {GATED}")
    async with await rig.worker():
        update = await accepted(rig, message, update_id="same")
        await until((rig.workspace / "f").exists)
        await roll_over(rig)
        with pytest.raises(WorkflowUpdateFailedError) as failure:
            await update.result()
        assert failure.value.cause.type == "AcceptedUpdateCompletedWorkflow"
        (rig.workspace / "go").touch()
        await rig.client.wait(rig.session, "a")
        assert "done" in (await ask(rig, message, update_id="same"))["text"]
    assert (rig.workspace / "f").read_text() == "x\n"
    assert task_failures(await histories(rig, update.workflow_run_id)) == []


@pytest.mark.slow
async def test_ask_gets_an_answer_that_only_the_store_remembers(rig, monkeypatch):
    monkeypatch.setattr("dawam.session.inputs.state.REMEMBERED_INPUTS", 1)
    async with await rig.worker():
        await ask(rig, said("a"))
        await rig.client.stop(rig.session)
        assert await handle(rig).query("answer", "a") == answered("re: a")
        assert await ask(rig, said("a", "again")) == answered("re: a")
        await ended(rig)
        assert (await handle(rig).query("answer", "a"))["state"] == "unknown"
    assert len(rig.provider.requests) == 1
    await replay(rig, await run_id(rig))


@pytest.mark.slow
@pytest.mark.parametrize("is_terminated", [False, True])
async def test_accepted_input_that_its_run_never_read_is_taken_up_in_order(rig, monkeypatch, is_terminated):
    sealing, go, put = asyncio.Event(), asyncio.Event(), FolderStore.put

    async def held_put(*arguments, **options):
        sealing.set()
        await go.wait()
        return await put(*arguments, **options)

    async with await rig.worker():
        await ask(rig, said("a"))
        monkeypatch.setattr(FolderStore, "put", held_put)
        await signal(rig, control("stop", "stop"))
        await sealing.wait()
        await signal(rig, said("b"))
        update = await accepted(rig, said("c"))
        await signal(rig, said("d"))
        if is_terminated:
            await handle(rig).terminate()
        go.set()
        with pytest.raises(WorkflowUpdateFailedError):
            await update.result()
        await rig.client.ask(rig.session, "e")
    assert [item.text for item in await rig.items("input")] == list("abcde")


@pytest.mark.slow
async def test_many_asks_that_share_a_long_answer_all_get_it(rig):
    text = "word " * 120_000
    rig.provider.script = lambda seen: Say(text) if (rig.workspace / "go").exists() else Say(stall=True)
    async with await rig.worker():
        updates = [await accepted(rig, said(f"n{number}")) for number in range(8)]
        (rig.workspace / "go").touch()
        await signal(rig, said("now") | {"delivery": "interrupt"})
        assert [(await update.result())["text"].strip() == text.strip() for update in updates] == [True] * 8
    assert task_failures(await histories(rig, updates[0].workflow_run_id)) == []
    await replay(rig, updates[0].workflow_run_id)


@pytest.mark.slow
async def test_temporal_cli_asks(rig):
    async def cli(*arguments):
        command = [temporal_binary(), "workflow", *arguments, "--workflow-id", rig.session, "--output", "json"]
        return await rig.start(*command).ended()

    start = ["--type", "Session", "--task-queue", rig.queue, "--id-conflict-policy", "UseExisting"]
    async with await rig.worker():
        started = await cli(
            "execute-update-with-start", *start, "--update-name", "ask", "--update-input", json.dumps(said("a"))
        )
        assert json.loads(started.out)["updateResult"] == answered("re: a")
        joined = await cli("update", "execute", "--name", "ask", "--input", json.dumps(said("b")))
        assert json.loads(joined.out)["result"] == answered("re: b")
        refused = await cli("update", "execute", "--name", "ask", "--input", json.dumps(said("c", " ")))
        assert refused.code and "the text is empty" in refused.err
