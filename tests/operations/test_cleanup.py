"""Deleting claims never lets an operation start again."""

import asyncio

import pytest

from dawam.activities.operations import cleanup
from dawam.activities.operations.cleanup import ClaimListing
from dawam.store.blobs.base import session_key


@pytest.fixture
def folder(bench):
    return bench.state / "operations" / session_key("s")


def names(folder):
    return {path.name for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("retry_safe", [False, True])
@pytest.mark.parametrize("deletion", ["sweep", "removal", "removal with the id in use again"])
async def test_late_request_does_not_start_an_operation_whose_claim_is_gone(bench, folder, deletion, retry_safe):
    command = bench.assign("bash", input={"command": "echo x >> f; echo personal"}, retry_safe=retry_safe)
    await bench.manager().watch(command)
    if deletion == "sweep":
        ClaimListing(folder).sweep(())
    else:
        assert ClaimListing(folder).clear(None if deletion == "removal" else ())
    assert names(folder) <= {"spent"} and folder.exists() == (deletion != "removal")
    assert await bench.manager().has_started(command)
    assert (await bench.manager().watch(command)).state == "lost"
    assert (bench.workspace / "f").read_text() == "x\n"


async def test_sweep_spares_what_is_open_or_running_and_the_newest_long_outputs(bench, folder, monkeypatch):
    monkeypatch.setattr(cleanup, "KEPT_OUTPUTS", 1)
    older, newer, short, unrecorded = map(bench.command, ["seq 20000", "seq 20000", "echo 1", "echo 2"])
    running, manager = bench.command("echo > began; until [ -e go ]; do sleep 0.02; done; echo 3"), bench.manager()
    for command in (older, short, unrecorded, newer):
        await manager.watch(command)
    watch = asyncio.create_task(manager.watch(running))
    await bench.written("began")
    ClaimListing(folder).sweep({unrecorded.operation.id})
    (bench.workspace / "go").touch()
    assert (await watch).output["text"] == "3\n"
    assert (await manager.watch(unrecorded)).output["text"] == "2\n"
    others = {name for name in names(folder) if not name.startswith((running.operation.id, unrecorded.operation.id))}
    assert others == {"spent", f"{newer.operation.id}.txt"}


async def test_removal_ends_a_command_that_still_runs_and_leaves_what_came_after_the_listing(bench, folder):
    manager, later = bench.manager(), bench.command("echo later")
    watch = asyncio.create_task(manager.watch(old := bench.command("echo > began; sleep 600")))
    await bench.written("began")
    listed = ClaimListing(folder)
    await manager.watch(later)
    assert await asyncio.to_thread(listed.clear, None)
    assert (await watch).state == "cancelled"
    assert not any(name.startswith(old.operation.id) for name in names(folder))
    assert (await manager.watch(later)).output["text"] == "later\n"
