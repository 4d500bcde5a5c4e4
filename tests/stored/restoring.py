"""Putting back what a scene left on disk, so that a test can go on with its sessions."""

import os
import shutil
from contextlib import asynccontextmanager

from stored.recording.script import obey
from stored.recording.workspaces import fixed_workspace
from stored.replaying import replayer, runs, scene_of
from temporalio.client import Client as Temporal

from support.durable import task_failures


async def own_temporal():
    """Inside `restored`, a plain client of the scene's server."""
    return await Temporal.connect(os.environ["TEMPORAL_ADDRESS"])


@asynccontextmanager
async def restored(rig, archive):
    """Give the rig the scene's server, home and workspace, and yield the ids of the sessions.

    Afterwards, check that the logs have only grown, and that each open run has gone on and still replays.
    """
    shutil.unpack_archive(archive, rig.home)
    (rig.home / "server").rename(rig.folder / "server")
    rig.provider.script = obey
    with fixed_workspace(scene_of(archive)) as rig.workspace:
        if (files := rig.home / "workspace").exists():
            shutil.copytree(files, rig.workspace, dirs_exist_ok=True)
        async with rig.own_server():
            before = runs(rig.home)
            logs = {old.workflow_id: await _log(rig, old.workflow_id) for old in before if _is_session(old)}
            yield list(logs)

            for session, log in logs.items():
                assert (await _log(rig, session))[: len(log)] == log
            temporal = await own_temporal()
            for old in filter(_is_open, before):
                whole = await temporal.get_workflow_handle(old.workflow_id, run_id=old.run_id).fetch_history()
                assert len(whole.events) > len(old.events)
                assert task_failures([whole]) == []
                await replayer(rig.home, debug_mode=True).replay_workflow(whole)


async def _log(rig, session):
    return await rig.client.log(session, abandoned=True)


def _is_session(history):
    return history.events[0].workflow_execution_started_event_attributes.workflow_type.name == "Session"


def _is_open(history):
    last = history.events[-1].WhichOneof("attributes")
    return not last.startswith(("workflow_execution_completed", "workflow_execution_continued"))
