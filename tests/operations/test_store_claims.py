"""An operation whose claim is in the store starts at most once among hosts that share nothing else."""

import asyncio
import shutil

import pytest

from dawam.activities.operations.claim import LOST, NEVER_STARTED, NOT_STOPPED
from dawam.session.calls.operations import Outcome
from dawam.session.errors import StoreUnavailableError
from dawam.store.blobs.base import FolderStore, can_keep_claims
from dawam.store.blobs.encryption import EncryptedStore

DONE = Outcome(output="done")


class Payment:
    type = "pay"
    versions = (1,)

    def __init__(self, held=False):
        self.starts, self.gate = 0, asyncio.Event()
        if not held:
            self.gate.set()

    async def run(self, operation, context):
        self.starts += 1
        await self.gate.wait()
        return DONE


async def paying(bench, *, lease=30, **fields):
    """A payment that the first host is in the middle of."""
    payment, assignment = Payment(held=True), bench.assign("pay", claim="store", **fields)
    manager = bench.manager(payment, lease=lease)
    waiter = asyncio.create_task(manager.watch(assignment))
    waiter.add_done_callback(lambda task: task.cancelled() or task.exception())
    await bench.until(lambda: payment.starts)
    return payment, assignment, manager


async def test_hosts_that_race_share_one_start_and_its_outcome(bench):
    payment, assignment = Payment(), bench.assign("pay", claim="store")
    outcomes = await asyncio.gather(*(bench.manager(payment, host=host).watch(assignment) for host in "abcabc"))
    outcomes.append(await bench.manager(payment, host="late").watch(assignment))
    assert (outcomes, payment.starts) == ([DONE] * 7, 1)


@pytest.mark.slow
async def test_another_host_waits_for_as_long_as_the_lease_is_renewed(bench):
    payment, assignment, _ = await paying(bench, lease=1.5)
    waiter = asyncio.create_task(bench.manager(payment, host="other").watch(assignment))
    assert not (await asyncio.wait([waiter], timeout=2))[0]
    payment.gate.set()
    assert (await waiter, payment.starts) == (DONE, 1)


@pytest.mark.parametrize("host", [None, "other"])
@pytest.mark.parametrize("how", ["stops", "dies"])
async def test_work_that_ends_with_its_worker_is_lost_and_does_not_start_again(bench, monkeypatch, how, host):
    payment, assignment, manager = await paying(bench, lease=0.3 if (how, host) == ("dies", "other") else 3600)
    if how == "dies":
        monkeypatch.setattr(bench.store, "put", refusing)
    await manager.aclose()
    monkeypatch.undo()
    outcome = await bench.manager(payment, host=host).watch(assignment)
    assert (outcome.state, outcome.error, payment.starts) == ("lost", LOST, 1)


async def test_work_that_is_safe_to_retry_starts_again_on_another_host(bench):
    payment, assignment, manager = await paying(bench, retry_safe=True)
    await manager.aclose()
    payment.gate.set()
    assert (await bench.manager(payment, host="other").watch(assignment), payment.starts) == (DONE, 2)


async def test_cancel_on_one_host_keeps_it_from_starting_on_any(bench):
    payment, assignment = Payment(), bench.assign("pay", claim="store", retry_safe=True)
    cancelled = await bench.manager(payment).cancel(assignment)
    assert await bench.manager(payment, host="other").watch(assignment) == cancelled
    assert (cancelled.error, payment.starts) == (NEVER_STARTED, 0)


async def test_cancel_says_so_if_another_host_is_still_at_work(bench):
    payment, assignment, _ = await paying(bench)
    other = bench.manager(payment, host="other")
    assert await other.has_started(assignment)
    assert (await other.cancel(assignment)).error == NOT_STOPPED


async def test_host_remembers_a_start_that_a_restored_store_has_forgotten(bench):
    payment, assignment, manager = await paying(bench)
    await manager.aclose()
    shutil.rmtree(bench.state / "store")
    assert ((await bench.manager(payment).watch(assignment)).state, payment.starts) == ("lost", 1)


async def refusing(*_):
    raise StoreUnavailableError("it is down")


async def test_work_waits_for_a_store_that_is_down_before_it_starts(bench, monkeypatch):
    async def down_once(*_):
        monkeypatch.undo()
        await refusing()

    monkeypatch.setattr(bench.store, "put_if_absent", down_once)
    payment = Payment()
    assert (await bench.manager(payment).watch(bench.assign("pay", claim="store")), payment.starts) == (DONE, 1)


async def test_store_that_fails_another_host_does_not_turn_a_payment_into_a_failure(bench, monkeypatch):
    async def denied(*_):
        raise PermissionError

    payment, assignment = Payment(), bench.assign("pay", claim="store")
    await bench.manager(payment).watch(assignment)
    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr(bench.store, "put_if_absent", denied)
        await bench.manager(payment, host="other").watch(assignment)
    assert (await bench.manager(payment, host="other").watch(assignment), payment.starts) == (DONE, 1)


async def test_outcome_that_the_store_refuses_is_kept_on_the_host(bench, monkeypatch):
    monkeypatch.setattr(bench.store, "put", refusing)
    payment, assignment = Payment(), bench.assign("pay", claim="store")
    assert [await bench.manager(payment).watch(assignment) for _ in range(2)] == [DONE, DONE]


async def test_only_a_store_that_refuses_a_second_create_keeps_claims(tmp_path):
    class Careless(FolderStore):
        async def put_if_absent(self, key, data):
            return True

    stores = [FolderStore(tmp_path), FolderStore(tmp_path), Careless(tmp_path), object()]
    assert [await can_keep_claims(EncryptedStore(store, None)) for store in stores] == [True, True, False, False]
