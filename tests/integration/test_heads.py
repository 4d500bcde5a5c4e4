"""Of two writers of one head, the later notices the earlier."""

import asyncio

import pytest

from dawam import UsageError, Worker
from dawam.store.blobs.base import FolderStore
from support.durable import echo, handle


class Stalling(FolderStore):
    """Holds its first write of a sealed head just before it is made."""

    def __init__(self, root):
        super().__init__(root)
        self.stalled, self.go, self.ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def put_conditionally(self, key, change):
        async def stalling(old):
            new = await change(old)
            if b'"sealed":true' in new and not self.stalled.is_set():
                self.stalled.set()
                await self.go.wait()
            return new

        # A write that has left the process cannot be cancelled.
        write = asyncio.create_task(super().put_conditionally(key, stalling))
        write.add_done_callback(lambda _: self.go.is_set() and self.ended.set())
        await asyncio.shield(write)


@pytest.fixture
def store(rig):
    rig.provider.script = echo
    return Stalling(rig.home / "store")


@pytest.mark.slow
async def test_late_seal_of_a_terminated_run_does_not_undo_its_successors_head(rig, store):
    async with Worker(await rig.connect(store=store), workspace=rig.workspace):
        await rig.client.ask(rig.session, "One")
        await handle(rig).cancel()
        await store.stalled.wait()
        await handle(rig).terminate()
        await rig.client.ask(rig.session, "Two")
        await rig.client.stop(rig.session)
        head = await rig.client._logs.segments.head(rig.session)
        store.go.set()
        await store.ended.wait()
    assert await rig.client._logs.segments.head(rig.session) == head


async def test_second_of_two_forks_to_one_id_is_refused(rig, store):
    async with await rig.worker():
        await rig.client.ask(rig.session, "One")
    child = f"{rig.session}-child"
    late = asyncio.create_task((await rig.connect(store=store)).fork(rig.session, 1, new=child))
    await store.stalled.wait()
    await rig.client.fork(rig.session, 3, new=child)
    store.go.set()
    with pytest.raises(UsageError, match="exists already"):
        await late
    assert (await rig.client.status(child)).lineage.seq == 3
