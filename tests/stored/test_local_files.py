"""An earlier release's export of a session tree, hosting records and checkpoints open, and are of use."""

import shutil
from pathlib import Path

import pytest
from stored.recording.script import agent, obey
from stored.replaying import archives, release_of
from stored.restoring import restored

from dawam import Settings
from dawam.config import Config
from dawam.local.hosting import Hosting
from support.sandbox import needs_sandbox

served_locally = pytest.mark.parametrize("archive", archives("served-locally"), ids=release_of)


async def dawam(rig, *arguments):
    process = await rig.dawam(*arguments)
    assert process.code == 0, process.err
    return process.out


@pytest.mark.slow
@pytest.mark.parametrize("archive", archives("exported-tree"), ids=release_of)
async def test_export_of_a_tree_is_imported_whole_and_starts_another_child(rig, archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path / "scene")
    root = await rig.client.restore(tmp_path / "scene" / "export.zip", session=rig.session)
    for session in (root, f"{root}/call00001", f"{root}/call00001/call00001"):
        assert "re: deep" in (await rig.client.wait(session, "task")).text

    rig.provider.script = obey
    expose = ["Bash", "Agent"]
    async with await rig.worker(task_queue="stored", expose=expose), await rig.worker(expose=expose):
        answer = await rig.client.ask(root, agent("Again"), settings=Settings(workspace=str(rig.workspace)))
    assert "re: Again" in answer.text
    assert rig.provider.requests[-1].user_texts[0] == "First"
    assert (await rig.items("child"))[-1].session == f"{root}/call00002"


@pytest.mark.slow
@needs_sandbox
@served_locally
async def test_resume_takes_workspace_tools_and_sandbox_from_the_hosting_record(rig, archive):
    (private := Path.home() / "private").write_text("in-home")
    async with restored(rig, archive):
        hosting = Hosting.load(Config.load(), "hosted")
        assert (hosting.workspace, hosting.settings["sandbox"]) == (str(rig.workspace), True)

        prompt = f"$ cat notes {private}\n$ rm notes"
        elsewhere = await rig.dawam("run", "--session", "hosted", prompt, cwd=rig.folder)
        assert elsewhere.code == 0, elsewhere.err
        read, removed = sorted(await rig.items("result", "hosted"), key=lambda result: result.call_id)
        assert "three" in read.text and "in-home" not in read.text
        assert removed.is_error and (rig.workspace / "notes").exists()
        # Only the record's `expose` gives a worker Sleep.
        assert sorted(rig.provider.requests[-1].tools) == ["Bash", "BashInput", "BashOutput", "Sleep"]


@pytest.mark.slow
@served_locally
async def test_checkpoints_are_compared_redone_added_to_and_undone(rig, archive):
    def files():
        return {path.name: path.read_text() for path in rig.workspace.iterdir()}

    async with restored(rig, archive):
        assert "-two\n+three\n" in await dawam(rig, "diff", "checkpoints")
        await dawam(rig, "redo", "checkpoints")
        assert files() == {"notes": "four\n", "made": "new\n"}

        await dawam(rig, "run", "--session", "checkpoints", "$ echo five > notes")
        assert files()["notes"] == "five\n"
        await dawam(rig, "undo", "checkpoints")
        assert files()["notes"] == "four\n"

        second = (await rig.items("input", "checkpoints"))[1]
        await dawam(rig, "fork", "checkpoints", "--at", second.seq - 1, "--files")
        assert files() == {"notes": "two\n"}
