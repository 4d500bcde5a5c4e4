"""A local worker serves a session and its descendants, and nothing else of a shared queue."""

from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.api.enums.v1 import EventType
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from dawam.local.hosting import Hosting, local_file
from dawam.local.serving import is_served
from dawam.local.session_tree import SessionTreeFilter
from dawam.store.locks import locked_if_free
from dawam.workflows.payloads import HANDOVER
from support.rig import until

RETRY = timedelta(seconds=1)
"""A task that is handed back a second time is retried only after its timeout."""


@activity.defn
async def served(_: None) -> str:
    return activity.info().workflow_id


@workflow.defn
class Chain:
    """Rolls over, starts the next of a chain of children on the next queue, and at its end runs an activity."""

    @workflow.run
    async def run(self, ids: list[str], queues: list[str]) -> str:
        if not workflow.info().continued_run_id:
            workflow.continue_as_new(args=[ids, queues])
        if ids:
            return await workflow.execute_child_workflow(
                "Chain", args=[ids[1:], queues[1:]], id=ids[0], task_queue=queues[0], task_timeout=RETRY
            )
        return await workflow.execute_activity(
            served, None, task_queue=queues[0], start_to_close_timeout=timedelta(seconds=10)
        )


def worker(connection, queue, session=None):
    return Worker(
        connection.temporal,
        task_queue=queue,
        workflows=[Chain],
        activities=[served],
        workflow_runner=UnsandboxedWorkflowRunner(),
        interceptors=[SessionTreeFilter(connection, session, control_only=False)] if session else [],
    )


async def start(connection, ids, queues):
    return await connection.temporal.start_workflow(
        "Chain", args=[ids[1:], queues[1:]], id=ids[0], task_queue=queues[0], task_timeout=RETRY
    )


@pytest.mark.slow
async def test_descendants_are_served_whatever_their_ids(rig, connection):
    ids = [rig.session, f"{rig.session}/call00001", f"hashed-{rig.session}"]
    async with worker(connection, rig.queue, rig.session):
        assert await (await start(connection, ids, [rig.queue] * 4)).result() == ids[-1]


@pytest.mark.slow
@pytest.mark.parametrize("own_tasks", [1, 2], ids=["only its activity", "its workflow too"])
async def test_grandchild_is_served_though_the_session_is_no_root_and_its_child_ran_elsewhere(
    rig, connection, own_tasks
):
    ids = [f"order-{rig.session}", rig.session, f"child-{rig.session}", f"grandchild-{rig.session}"]
    other = f"{rig.queue}-other"
    async with worker(connection, other), worker(connection, rig.queue, rig.session):
        chain = await start(connection, ids, [other] * (5 - own_tasks) + [rig.queue] * own_tasks)
        assert await chain.result() == ids[-1]


@pytest.mark.slow
@pytest.mark.parametrize("children", [0, 1])
async def test_session_that_is_only_named_like_a_child_is_handed_back_with_its_children(rig, connection, children):
    other = f"{rig.queue}-other"
    ids = [f"{rig.session}/b", f"{rig.session}/b/c"][: children + 1]
    by_task, by_activity = ids, [f"{one}2" for one in ids]

    async def task_failed():
        if await connection.logs.history.describe(by_task[-1]):
            history = await connection.temporal.get_workflow_handle(by_task[-1]).fetch_history()
            return any(event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED for event in history.events)
        return False

    async def activity_failure():
        latest = await connection.logs.history.describe(by_activity[-1])
        pending = latest.raw_description.pending_activities if latest else []
        return pending and pending[0].last_failure.application_failure_info.type

    async with worker(connection, other):
        async with worker(connection, rig.queue, rig.session):
            chains = [
                await start(connection, by_task, [other] * children + [rig.queue] * 2),
                await start(connection, by_activity, [other] * (children + 1) + [rig.queue]),
            ]
            await until(task_failed)
            assert await until(activity_failure) == HANDOVER
        async with worker(connection, rig.queue):
            assert [await chain.result() for chain in chains] == [by_task[-1], by_activity[-1]]


@pytest.mark.slow
async def test_child_counts_as_served_and_hosted_with_its_parent_but_a_namesake_does_not(rig, connection):
    child, namesake, unpolled = f"child-{rig.session}", f"{rig.session}/b", f"{rig.queue}-unpolled"
    Hosting(session=rig.session, workspace="/w", folder="/f", settings={"sandbox": True}).save(connection.config)
    async with worker(connection, rig.queue):
        await start(connection, [rig.session, child], [rig.queue, unpolled, unpolled])
        await start(connection, [namesake], [unpolled, unpolled])
        await until(lambda: connection.logs.history.describe(child))
    assert not await is_served(connection, child, unpolled)
    with locked_if_free(local_file(connection.config, rig.session, "lock")):
        assert await is_served(connection, child, unpolled)
        assert not await is_served(connection, namesake, unpolled)
    assert (await Hosting.recall(connection, child)).settings == {"sandbox": True}
    assert await Hosting.recall(connection, namesake) is None
