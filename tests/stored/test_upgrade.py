"""What the first release left unrecorded is made up for."""

import os
import shutil
from pathlib import Path

import pytest
from stored.replaying import replayer, runs
from temporalio.client import Client as Temporal
from temporalio.worker import UnsandboxedWorkflowRunner

from dawam import Settings
from dawam.session.record import explain
from support.durable import echo, task_failures
from support.rig import until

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
            return b'"rules":2' in b"".join(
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
