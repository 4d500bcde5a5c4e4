"""An input id is found however old it is, with few reads."""

import random

import pytest

from dawam.session.log.items import Received
from dawam.store.log import id_index, segments
from dawam.store.log.segments import Segments


class Memory(dict):
    reads = 0

    async def get(self, key):
        self.reads += 1
        return super().get(key)

    async def put(self, key, data):
        self[key] = data


def inputs(first, ids):
    return [Received(seq=seq, id=one, text="") for seq, one in enumerate(ids, first)]


@pytest.mark.parametrize("unindexed", [0, 299], ids=["new", "of the first release"])
async def test_search_reads_a_few_small_blobs_however_long_the_log_is(monkeypatch, unindexed):
    store, key = Memory(), None
    writer = Segments(store)
    for number in range(300):
        with monkeypatch.context() as patch:
            if number < unindexed:
                patch.setattr(writer, "_index_if_due", lambda *_: Memory().get(None))
            key = await writer.append(key, inputs(number * 60 + 1, [f"{number}-{one}" for one in range(60)]))
    for wanted, found in [("new", {}), ("0-0", {"0-0": 1}), ("299-59", {"299-59": 18_000})]:
        store.reads = 0
        assert await Segments(store).find_inputs(key, [wanted]) == found
        assert store.reads <= 13
    assert max(map(len, store.values())) < 25_000


@pytest.mark.parametrize("seed", range(5))
async def test_every_fork_knows_just_the_ids_of_its_own_past(monkeypatch, seed):
    monkeypatch.setattr(id_index, "PAGE_IDS", 4)
    monkeypatch.setattr(segments, "_INDEX_EVERY", 3)
    chance, chain = random.Random(seed), Segments(Memory())
    universe, logs = [f"id-{number}" for number in range(300)], [(None, [])]
    for _ in range(120):
        key, ids = logs[-1] if chance.random() < 0.9 else chance.choice(logs)
        if chance.random() < 0.15:
            ids = ids[: len(ids) - chance.randint(0, min(len(ids), 20))]
        new = chance.sample(universe, chance.randint(1, 6))
        logs.append((await chain.append(key, inputs(len(ids) + 1, new)), ids + new))
    for key, ids in logs:
        assert await chain.find_inputs(key, universe) == {one: ids.index(one) + 1 for one in ids}


async def test_items_are_sealed_though_an_older_segment_is_lost():
    store = Memory()
    key = await Segments(store).append("blobs/lost", inputs(2, ["kept"]))
    assert [item.id for item in await Segments(store).read(key, after=1)] == ["kept"]
