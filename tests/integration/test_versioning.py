"""When a queue gets a worker deployment. tests/stored/test_upgrade.py runs the last release itself."""

from contextlib import asynccontextmanager, suppress

import pytest
from temporalio import activity
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.worker import Worker as TemporalWorker

from dawam import Settings, Worker
from dawam.client.presence import describe_queue
from dawam.session.step_loop import WORKFLOW_VERSION
from dawam.workers.kind import WorkerKind
from support.durable import echo
from support.rig import until


class LocalWorker(Worker):
    _kind = WorkerKind(is_local=True)


def described(rig, queue=None):
    return describe_queue(rig.client._connection, queue or rig.queue, TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY)


@asynccontextmanager
async def older_worker(rig, queue=None):
    """It polls under the identity that the last release has, and can do nothing."""

    @activity.defn
    async def nothing(): ...

    async def is_seen():
        return any(worker.version == 2 for worker in (await described(rig, queue)).workers)

    temporal, identity = rig.client._connection.temporal, "1@old-pod (abcdef/12345678)"
    while True:
        async with TemporalWorker(
            temporal, task_queue=queue or rig.queue, activities=[nothing], identity=identity, build_id="dawam"
        ):
            # Temporal lists the pollers of one partition. All of an idle worker's polls may lie in others for a minute.
            with suppress(AssertionError):
                await until(is_seen, seconds=5)
            if await is_seen():
                yield
                return


@pytest.mark.slow
async def test_queue_is_taken_only_once_an_older_worker_comes_and_only_by_a_shared_worker(rig, monkeypatch):
    monkeypatch.setattr("dawam.workers.versioning._LOOK_SECONDS", 0.1)
    monkeypatch.setattr("dawam.workers.versioning._IDLE_LOOK_SECONDS", 0.1)
    rig.provider.script = echo

    async def current():
        return (await described(rig)).current

    async with await rig.worker(), await rig.worker():
        await rig.client.ask(rig.session, "Before")
        assert await current() is None
        async with older_worker(rig):
            assert await until(current) == WORKFLOW_VERSION
            assert (await rig.client.ask(rig.session, "After")).text == "re: After"
    async with LocalWorker(await rig.connect(), workspace=rig.workspace):
        assert (await rig.client.ask(rig.session, "Locally")).text == "re: Locally"

    other = f"{rig.queue}-other"
    async with older_worker(rig, other), LocalWorker(await rig.connect(), task_queue=other, workspace=rig.workspace):
        assert (await described(rig, other)).current is None


@pytest.mark.slow
async def test_next_release_takes_the_queue_and_this_one_does_not_take_it_back(rig, monkeypatch, caplog):
    rig.provider.script = echo
    async with older_worker(rig), await rig.worker():
        await rig.client.ask(rig.session, "First")
    with monkeypatch.context() as patch:
        for module in ("client.presence", "workers.versioning"):
            patch.setattr(f"dawam.{module}.WORKFLOW_VERSION", WORKFLOW_VERSION + 1)
        async with await rig.worker():
            assert (await rig.client.ask(rig.session, "Second")).text == "re: Second"
    async with await rig.worker():
        assert (await described(rig)).current == WORKFLOW_VERSION + 1
    assert "a newer release has taken the queue" in caplog.text


@pytest.mark.slow
async def test_queue_of_operations_workers_is_taken_too_whatever_its_name(rig):
    rig.provider.script = echo
    queue = f"{rig.queue}.tools: é"
    async with (
        older_worker(rig, queue),
        await rig.worker(role="operations", task_queue=queue),
        await rig.worker(role="sessions", defaults=Settings(operations_queue=queue)),
    ):
        assert "hello" in (await rig.client.ask(rig.session, "$ echo hello")).text
    assert [(await described(rig, name)).current for name in (queue, rig.queue)] == [WORKFLOW_VERSION, None]


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["system.enableDeploymentVersions=false", "matching.maxDeployments=0"])
async def test_worker_serves_and_warns_if_the_server_refuses_a_deployment(rig, monkeypatch, caplog, setting):
    monkeypatch.setattr("dawam.workers.versioning._PROMOTE_SECONDS", 1)
    rig.provider.script = echo
    (rig.folder / "server").mkdir(mode=0o700)
    (rig.folder / "server" / "dynamic-config").write_text(setting)
    async with rig.own_server():
        async with older_worker(rig):
            pass
        async with await rig.worker():
            assert (await rig.client.ask(rig.session, "Hi")).text == "re: Hi"
    assert "Stop them now" in caplog.text
