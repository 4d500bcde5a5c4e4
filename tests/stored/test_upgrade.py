"""Upgrading: what the first release left unrecorded is made up for, and the last one can serve beside this one."""

import asyncio
import os
import shutil
import time
from pathlib import Path

import pytest
from stored.replaying import replayer, runs
from temporalio.client import Client as Temporal
from temporalio.worker import UnsandboxedWorkflowRunner

from dawam import Settings
from dawam.client.presence import is_polled
from dawam.session.record import explain
from dawam.session.step_loop import WORKFLOW_VERSION
from support.durable import control, echo, ended, said, task_failures
from support.rig import until
from support.upgrade import KINDS, RELEASE, Fleet, tasks_taken, unpack_release

SCENES = Path(__file__).parent / "v1-paths"


@pytest.mark.slow
@pytest.mark.parametrize("scene", ["malformed", "malformed-rollover", "later-forms", "repeats"])
async def test_rejections_replay_when_a_library_words_its_errors_otherwise(scene, tmp_path, monkeypatch):
    def reworded(error):
        return explain(error).replace("Input ", "The value ").replace("Field ", "A field is ").replace("Extra", "More")

    for module in ("inputs.inbox", "compat.workflow_v1"):
        monkeypatch.setattr(f"dawam.session.{module}.explain", reworded)
    shutil.unpack_archive(SCENES / f"{scene}.zip", tmp_path)
    for history in runs(tmp_path):
        await replayer(tmp_path, workflow_runner=UnsandboxedWorkflowRunner()).replay_workflow(history)


@pytest.mark.slow
async def test_old_run_takes_new_workflow_version_at_a_redelivery_and_new_default_prompt_with_its_next_input(rig):
    shutil.unpack_archive(SCENES / "left-open.zip", rig.home)
    (rig.home / "server").rename(rig.folder / "server")
    rig.provider.script = echo
    rig.setenv(DAWAM_SANDBOX=0)  # None can be had in /tmp, which is this session's workspace.
    async with rig.own_server():
        handle = (await Temporal.connect(os.environ["TEMPORAL_ADDRESS"])).get_workflow_handle("open-idle")

        async def has_new_workflow_version():
            return b'"rules":%d' % WORKFLOW_VERSION in b"".join(
                event.SerializeToString() for event in (await handle.fetch_history()).events
            )

        async with await rig.worker(task_queue="stored", workspace="/tmp", defaults=Settings(system_prompt="Changed")):
            await rig.client.send("open-idle", "First", input_id=(await rig.items("input", "open-idle"))[0].id)
            await until(has_new_workflow_version)
            await rig.client.ask("open-idle", "With overrides", overrides=Settings(tools=[]))
        (seen,) = [seen for seen in rig.provider.requests if "With overrides" in seen.text]
        assert (seen.system, seen.tools) == ("Changed", [])
        whole = await handle.fetch_history()
        assert task_failures([whole]) == []
        await replayer(rig.home).replay_workflow(whole)


@pytest.mark.slow
async def test_rolling_upgrade_loses_and_doubles_nothing_and_gives_the_old_worker_no_new_work(rig):
    fleet = Fleet(rig, unpack_release(rig.folder / "release") or pytest.skip(f"this checkout lacks {RELEASE}"))

    def ask_all():
        return asyncio.gather(*map(fleet.ask, KINDS))

    old = await fleet.start(rig.home, old=True)
    await ask_all()
    during_the_change = ask_all()
    new = await fleet.start(rig.home, old=False)
    changed = time.time()
    await during_the_change

    await fleet.stop(new)
    assert not await is_polled(rig.client._connection, rig.queue)
    with_only_the_old_worker = ask_all()
    await fleet.start(rig.home, old=False)
    await with_only_the_old_worker
    await fleet.stop(old)

    histories = await fleet.histories()
    assert (fleet.faults, fleet.wrong_effects(), task_failures(histories)) == ([], {}, [])
    assert tasks_taken(histories, old, since=0) > 0
    assert tasks_taken(histories, old, since=changed) == 0


@pytest.mark.slow
async def test_input_whose_run_an_old_worker_failed_is_answered_once_the_queue_is_taken(rig):
    fleet = Fleet(rig, unpack_release(rig.folder / "release") or pytest.skip(f"this checkout lacks {RELEASE}"))
    rig.client = await rig.connect()
    async with await rig.worker():
        await rig.client.ask(rig.session, "First")
        await (await fleet.send(rig.session, control("stop", "stop"))).result()
    await fleet.start("old-home", old=True)
    await fleet.send(rig.session, said("again"))
    assert await ended(rig) == "FAILED"

    async def answer():
        return (await rig.client.answer(rig.session, "again")).text

    async with await rig.worker():
        assert "again" in await until(answer)
