"""Starting and monitoring children, and sending a step's signals and events. `session/subagents/` decides when."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from temporalio import workflow
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import ActivityError, FailureError, WorkflowAlreadyStartedError

from dawam.session.commands import Failure, MonitorChild, Spawn, Started
from dawam.session.hooks.protocol import OutgoingEvent
from dawam.session.signals import STOP, OutgoingSignal, ReplySignal, TreeSignal
from dawam.session.step_loop import WORKFLOW_VERSION, StepLoop
from dawam.session.subagents.inheritance import inheritance
from dawam.session.subagents.protocol import Bulletin

from .display import label
from .payloads import (
    BULLETIN,
    EVENT,
    INLINE_BYTES,
    SIGNAL,
    WORKFLOW,
    Activity,
    ChildStatus,
    FindChild,
    StoredEvent,
    event_prefix,
)
from .resets import halt_if_reset
from .scheduling import run_activity, task_timeout

_CHECK_SECONDS = 3600
"""How often a parent checks on a child that an earlier run started.

Temporal reports a child's end only to the run that started it. Workers usually notice a dead child sooner than this:
see `activities/orphans/`.
"""
_SEAL_SECONDS = 5
"""How long a closed session waits for its children's workflows to end. One that was resumed may not end at all."""
_BYTES_PER_TASK = 2**20
_SIGNALS_PER_TASK = 500
_HALTED = (
    "The agent's session {} was terminated or has failed, so it gave no answer. Its work so far may have taken effect."
)


class Tree:
    def __init__(self, step_loop: StepLoop) -> None:
        self._step_loop = step_loop
        self._handles: dict[str, workflow.ChildWorkflowHandle[Any, Any]] = {}
        """The children and the deliveries of events that this run has started, while their workflows are open."""
        self._to_check: set[str] = set()
        """The children that may have died, and that `monitor` should check at once."""

    async def spawn(self, command: Spawn) -> Started | Failure:
        """Start the child, unless an earlier run has. Temporal forgets old ids, so the store is asked too."""
        info = workflow.info()
        settings, child_arguments = inheritance(self._step_loop.state, info.workflow_id, command.call_id)
        child = child_arguments.parent.child
        while (found := await self._find(child, command.operation)).state == "absent":
            await halt_if_reset()
            try:
                handle = await workflow.start_child_workflow(
                    WORKFLOW,
                    args=[settings, None, child_arguments, WORKFLOW_VERSION],
                    id=child,
                    task_timeout=task_timeout(info.task_queue),
                    id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                    # Temporal would end a child at each rollover. The parent stops it with a control.
                    parent_close_policy=workflow.ParentClosePolicy.ABANDON,
                    cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
                    static_summary=label(f"{child_arguments.parent.agent or 'agent'}: {child_arguments.task}"),
                )
            except WorkflowAlreadyStartedError:
                await workflow.sleep(5, summary="wait for a removed session's id")
                continue
            handle.add_done_callback(partial(self._forget, child))
            self._handles[child] = handle
            break
        if found.state == "taken":
            return Failure(message=f"Not started: another session or workflow has the agent's id, {child}.")
        return Started(child)

    async def monitor(self, command: MonitorChild) -> Failure:
        """Return only if the child dies. A child that closes ends its call with a bulletin, which cancels this task."""
        child = command.session
        await workflow.wait_condition(lambda: child not in self._handles)
        while (found := await self._find(child, command.operation, is_ours=True)).state == "ours":
            if found.bulletin:
                self._step_loop.bulletins.append(found.bulletin.to_json().decode())
                if found.bulletin.outcome:
                    await _until_cancelled()
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: child in self._to_check, timeout=_CHECK_SECONDS, timeout_summary="look for an agent"
                )
        return Failure(message=_HALTED.format(child))

    def report_dead(self, child: str) -> None:
        """A worker has found that the child's workflow has died."""
        self._handles.pop(child, None)
        self._to_check.add(child)

    async def outlast_children(self) -> None:
        """Wait briefly for children and events, since a worker that serves one tree exits when the root ends."""
        if self._handles:
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: not self._handles, timeout=_SEAL_SECONDS, timeout_summary="wait for agents to end"
                )

    def _forget(self, child: str, ended: asyncio.Future[Any]) -> None:
        # How the child ended is read from its log. This only keeps asyncio from warning of an unread failure.
        if not ended.cancelled():
            ended.exception()
        self._handles.pop(child, None)

    async def send(self, outgoing: Sequence[OutgoingSignal]) -> None:
        """Send signals to different workflows together, as far as a task has room, and to each one in order."""
        while outgoing:
            now: dict[str, OutgoingSignal] = {}
            later = []
            size = 0
            for signal in outgoing:
                target = signal.to.workflow_id if isinstance(signal, ReplySignal) else signal.session
                if target in now or size > _BYTES_PER_TASK or len(now) == _SIGNALS_PER_TASK:
                    later.append(signal)
                else:
                    now[target] = signal
                    size += len(signal.reply.text.encode()) if isinstance(signal, ReplySignal) else INLINE_BYTES
            await asyncio.gather(*(self._send(target, signal) for target, signal in now.items()))
            outgoing = later

    async def start_deliveries(self, events: Sequence[OutgoingEvent]) -> None:
        for first in range(0, len(events), _SIGNALS_PER_TASK):
            await asyncio.gather(*map(self._start_delivery, events[first : first + _SIGNALS_PER_TASK]))

    async def _start_delivery(self, event: OutgoingEvent) -> None:
        await halt_if_reset()
        assert event.blob
        with suppress(WorkflowAlreadyStartedError):
            handle = await workflow.start_child_workflow(
                EVENT,
                StoredEvent(blob=event.blob),
                id=event_prefix(workflow.info().workflow_id) + event.id,
                parent_close_policy=workflow.ParentClosePolicy.ABANDON,
                cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
            )
            handle.add_done_callback(partial(self._forget, handle.id))
            self._handles[handle.id] = handle

    async def _send(self, target: str, signal: OutgoingSignal) -> None:
        await halt_if_reset()
        handle = workflow.get_external_workflow_handle(target)
        try:
            if isinstance(signal, ReplySignal):
                reply = signal.reply.model_copy(update={"session": workflow.info().workflow_id})
                await handle.signal(signal.to.signal, args=[] if signal.to.empty else [reply])
            else:
                await handle.signal(BULLETIN if isinstance(signal.message, Bulletin) else SIGNAL, signal.message)
        except FailureError as error:
            if isinstance(signal, TreeSignal):
                self._to_check.add(target)
            self._step_loop.undelivered.append((signal, error.message))

    async def _find(self, child: str, operation: str, *, is_ours: bool = False) -> ChildStatus:
        self._to_check.discard(child)
        search = FindChild(session=child, operation=operation)
        try:
            found: ChildStatus = await run_activity(Activity.FIND, search, ChildStatus, "look for an agent")
        except ActivityError:
            # The call is about to end with this error, and a child that is known to be ours must not outlive it.
            if is_ours:
                self._step_loop.unreadable_children.add(operation)
                await self._send(child, TreeSignal(session=child, message=STOP))
            raise
        return found


async def _until_cancelled() -> NoReturn:
    while True:
        await workflow.wait_condition(lambda: False)
