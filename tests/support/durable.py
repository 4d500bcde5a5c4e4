"""What tests of signals, runs and stored sessions share."""

import re
import uuid
from contextlib import suppress

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import ResetReapplyExcludeType
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest, ResetWorkflowExecutionRequest
from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError
from temporalio.worker import Replayer

from dawam import Answer
from dawam.workflows.session import Session

from .provider import Say, bash
from .rig import until

GATED = "echo x >> f; until [ -e go ]; do sleep 0.05; done; echo done"
"""Has an effect, then runs until the workspace has the file `go`."""


def echo(seen):
    """Run an input that starts with `$ `, and otherwise repeat the last thing said."""
    if not seen.tools:
        return Say("A summary.")
    last = seen.new[-1]
    if last.role == "user" and last.text.startswith("$ "):
        return Say(calls=[bash(command) for command in re.findall(r"^\$ (.*)", last.text, re.M)])
    return Say(f"re: {last.text[:300]}")


def said(input_id, text=None):
    return {"id": input_id, "type": "external-input", "payload": text or input_id}


def control(input_id, action, **fields):
    return {"id": input_id, "type": "control", "payload": {"action": action, **fields}}


def handle(rig, session=None):
    return rig.temporal.get_workflow_handle(session or rig.session)


async def signal(rig, *arguments, queue=None, settings=None):
    """Signal-with-start, as a client that knows nothing of Dawam does it."""
    return await rig.temporal.start_workflow(
        "Session",
        args=[] if settings is None else [settings],
        id=rig.session,
        task_queue=queue or rig.queue,
        start_signal="input",
        start_signal_args=arguments,
    )


async def queried(rig, input_id):
    return await handle(rig).query("answer", input_id, result_type=Answer)


async def run_id(rig):
    return (await handle(rig).describe()).run_id


async def histories(rig, first_run, session=None):
    """The history of a run, and of each that it continued as."""
    found, run = [], first_run
    while run:
        found.append(await rig.temporal.get_workflow_handle(session or rig.session, run_id=run).fetch_history())
        run = found[-1].events[-1].workflow_execution_continued_as_new_event_attributes.new_execution_run_id
    return found


def size(history):
    return sum(event.ByteSize() for event in history.events)


def task_failures(runs):
    """Why workers failed workflow tasks. One that a signal overtook has no message."""
    events = (event for history in runs for event in history.events)
    messages = (event.workflow_task_failed_event_attributes.failure.message for event in events)
    return [message for message in messages if message and message != "UnhandledCommand"]


async def replay(rig, first_run, session=None):
    """Replay a run and those that it continued as, in Temporal's sandbox. Raises if one takes another path."""
    converter = rig.temporal.data_converter
    # Debug mode turns off the deadlock detector, which a busy machine can trip.
    replayer = Replayer(workflows=[Session], data_converter=converter, build_id="dawam", debug_mode=True)
    for history in await histories(rig, first_run, session):
        await replayer.replay_workflow(history)


async def roll_over(rig):
    """Grow the history with signals that mean nothing, until a new run has begun. Needs DAWAM_ROLLOVER_EVENTS."""
    before = await run_id(rig)

    async def nudged():
        await handle(rig).signal("input", control("nudge", "cancel", call_id="none"))
        return await run_id(rig) != before

    await until(nudged)


async def ended(rig):
    """Wait for the workflow to close, and return how it did."""

    async def status():
        now = (await handle(rig).describe()).status
        return now not in (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW) and now.name

    return await until(status)


async def expire(rig, run=None, session=None):
    """Have Temporal delete a run, by default the open one, as it would after the retention period."""
    session = session or rig.session
    execution = WorkflowExecution(workflow_id=session, run_id=run or (await handle(rig, session).describe()).run_id)
    request = DeleteWorkflowExecutionRequest(namespace=rig.temporal.namespace, workflow_execution=execution)
    await rig.temporal.workflow_service.delete_workflow_execution(request)

    async def gone():
        try:
            await rig.temporal.get_workflow_handle(session, run_id=execution.run_id).fetch_history()
        except RPCError:
            return True

    await until(gone, 90)


async def held(rig, count=1):
    """Wait for calls that await approval, and return their ids."""

    async def pending():
        calls = (await rig.client.status(rig.session)).pending_approvals
        return len(calls) == count and [call.call_id for call in calls]

    return await until(pending)


def stored(rig):
    """Every file of the blob store by key, but the hosts' records, which workers keep rewriting."""
    root = rig.home / "store"
    while True:
        with suppress(FileNotFoundError):  # A worker has just replaced or deleted something.
            files = [path for path in root.rglob("*") if path.parent != root / "seen" and path.is_file()]
            return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


async def reset(rig, run, task, session=None, *, reapply=True):
    """Reset a run to one of its workflow tasks, by its index among them, as `temporal workflow reset` does."""
    execution = WorkflowExecution(workflow_id=session or rig.session, run_id=run)
    history = await rig.temporal.get_workflow_handle(execution.workflow_id, run_id=run).fetch_history()
    tasks = [one.event_id for one in history.events if one.HasField("workflow_task_completed_event_attributes")]
    kinds = ResetReapplyExcludeType
    excluded = [kinds.RESET_REAPPLY_EXCLUDE_TYPE_SIGNAL, kinds.RESET_REAPPLY_EXCLUDE_TYPE_UPDATE]
    request = ResetWorkflowExecutionRequest(
        namespace=rig.temporal.namespace,
        workflow_execution=execution,
        workflow_task_finish_event_id=tasks[task],
        request_id=str(uuid.uuid4()),
        reset_reapply_exclude_types=[] if reapply else excluded,
    )
    return (await rig.temporal.workflow_service.reset_workflow_execution(request)).run_id
