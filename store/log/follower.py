"""Following a session's log as it grows, by long polls of its history. This needs no worker.

A follower starts from a `SessionView`, and polls the view's run for new events. Each Record marker gives one batch of
items, which the follower applies to its own copy of the state. When the run continues as new, it moves on to the next
run. When the run ends in any other way, a signal may already have started another, so the follower asks Temporal for
the latest run. If that is a different one, it takes a new view and catches up on the items that it missed.

An item is yielded only if its seq is the next one. So it is harmless to read events twice, and after an outage the
follower simply reads the run again.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import takewhile
from typing import Literal

from temporalio.api.history.v1 import HistoryEvent
from temporalio.service import RPCError, RPCStatusCode

from dawam.session.errors import DawamError
from dawam.session.inputs import inbox
from dawam.session.inputs.interim import interim_answer
from dawam.session.inputs.state import Answer
from dawam.session.log.items import Item, Rejected
from dawam.session.state import State

from .outages import PAUSE, retry_through_outages, suppress_outage
from .reader import Logs, SessionView
from .workflow_runs import EXPIRED

UNSETTLED = ("unknown", "pending")
"""The states of an answer that is still to come."""
_MAX_POLL_DELAY = 1.0

Stage = Literal["checked", "interim", "settled"]
"""How far an input must have come for a wait to end.

`checked`: a worker has accepted or rejected its settings.
`interim`: it has its answer, or has a reply so far because it must wait for a person, a result or a timer.
`settled`: it has its answer.
"""


class HaltedError(DawamError):
    """The session's workflow failed or was terminated. The next input resumes it."""


class Follower:
    """Follows one session from a view. `state` is the session's state after the last batch that was yielded."""

    def __init__(self, logs: Logs, session: str, view: SessionView) -> None:
        self.session = session
        self.state: State = view.state.draft()
        self.trouble: str | None = None
        """The error of the session's last workflow task, or None once a task has succeeded."""
        self.awaits_worker = False
        """Whether Temporal has a workflow task that no worker has completed."""
        self.is_polling = False
        """Whether it is following a run that has not ended."""
        self.on_page: Callable[[], None] | None = None
        """Is called after each page of events, which may change `run` or `awaits_worker` and yet hold no item."""
        self.task_delay: Callable[[], float] | None = None
        """The seconds to let a workflow task run before polling again. Its start and end then cost one poll."""
        self._logs = logs
        self._view = view
        self._poll_delay: Callable[[], float] = lambda: 0

    @property
    def run(self) -> str | None:
        """The id of the run that is being followed."""
        return self._view.run

    async def answer(self, input_id: str) -> Answer:
        """The input's answer according to the log so far, however old the input is."""
        return await self._logs.answer(replace(self._view, state=self.state), input_id)

    async def wait(self, input_id: str, until: Stage) -> Answer:
        """Follow until the input reaches the stage `until` or the workflow ends, and return its answer so far."""
        if until == "settled":
            # Each step wakes a long poll three times. To save requests, pause when a turn or call has just begun, since
            # the answer seldom comes that soon.
            began = time.monotonic()
            self._poll_delay = lambda: min((time.monotonic() - began) / 10, _MAX_POLL_DELAY)
        answer = await self.answer(input_id)
        # A rejected input leaves its id free. If the id has been sent again, the log's rejection is of the older input.
        is_stale = (
            answer.state == "rejected" and not self.state.inputs.has_seen(input_id) and await self._is_resent(input_id)
        )
        if is_stale or not self._has_reached(until, input_id, answer):
            async with aclosing(self.batches()) as batches:
                async for batch in batches:
                    was_rejected = any(isinstance(item, Rejected) and item.id == input_id for item in batch)
                    is_stale = is_stale and not (was_rejected or self.state.inputs.has_seen(input_id))
                    now = self.state.inputs.answer(input_id)
                    if answer.state == "pending" and now.state == "unknown":
                        raise HaltedError(f"the input {input_id!r} was lost with a part of the session's log")
                    if not is_stale and now.state != "unknown":
                        answer = now
                    if not is_stale and self._has_reached(until, input_id, answer):
                        break
        if until == "interim":
            return interim_answer(self.state, input_id) or answer
        return answer

    def _has_reached(self, stage: Stage, input_id: str, answer: Answer) -> bool:
        if stage == "checked":
            entry = self.state.inputs.queued.get(input_id)
            return answer.state != "unknown" and (entry is None or entry.checked)
        has_reply_so_far = stage == "interim" and interim_answer(self.state, input_id) is not None
        return answer.state not in UNSETTLED or has_reply_so_far

    async def _is_resent(self, input_id: str) -> bool:
        """Whether a well-formed input has since been sent under the id of a rejected one."""
        now = await self._logs.view(self.session, with_pending=True)
        is_unread = any(
            not isinstance(incoming, inbox.Malformed) and incoming.id == input_id
            for incoming in map(inbox.read, now.pending)
        )
        return is_unread or now.state.inputs.answer(input_id) != self.state.inputs.answer(input_id)

    async def batches(self, *, forever: bool = False) -> AsyncGenerator[list[Item], None]:
        """Yield the new items of each step until the workflow ends. With `forever`, go on each time that it resumes."""
        while True:
            try:
                async for batch in self._until_closed():
                    yield batch
            except HaltedError:
                if not forever:
                    raise
            if not forever:
                return
            await self._wait_for_later_run()

    async def _until_closed(self) -> AsyncIterator[list[Item]]:
        while True:
            try:
                with suppress_outage():
                    if missed := await self._catch_up():
                        yield missed
                    self.is_polling = True
                    async for batch in self._follow_runs():
                        yield batch
                    if not await self._has_later_run():
                        return
                    continue
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise
                raise HaltedError(f"Temporal no longer has the run of session {self.session!r}") from None
            finally:
                self.is_polling = False
            await asyncio.sleep(PAUSE)

    async def _follow_runs(self) -> AsyncIterator[list[Item]]:
        """Follow the view's run, and then each run that it continues as."""
        run, events_read = self._view.run, self._view.events
        reset_runs = {reset.run for reset in self._view.resets}
        while run:
            successor = None
            async for page in self._logs.history.pages(self.session, run):
                seq = self.state.seq
                for event in page:
                    is_new = event.event_id > events_read and run not in reset_runs
                    if is_new and (batch := await self._apply_new(await self._logs.history.items(event))):
                        yield batch
                    successor = await self._observe(event)
                if self.on_page:
                    self.on_page()
                if self.task_delay and self.awaits_worker and self.state.busy:
                    await asyncio.sleep(self.task_delay())
                elif self.state.seq > seq and self.state.busy:
                    await asyncio.sleep(self._poll_delay())
            run, events_read = successor, 0
            self._view.run, self._view.events = run or self._view.run, 0

    async def _catch_up(self) -> list[Item]:
        """If a later run has begun, take a new view and return the items missed. Whole runs may have been missed."""
        if not await self._has_later_run():
            return []
        view = await self._logs.view(self.session)
        missed = await self._apply_new(await self._logs.read(view, max(self.state.seq - 1, 0)))
        self._view = view
        return missed

    async def _apply_new(self, items: Sequence[Item]) -> list[Item]:
        """Apply the items that are new to the state, and return them.

        After a gap, the log may continue from a seq that was already yielded. The state is then rebuilt from the log.
        If the items begin beyond the next seq, those between are read from the log too.
        """
        if any(self._reuses_seq(item) for item in items):
            items = await self._logs.read(await self._logs.view(self.session))
            self.state = State.of(takewhile(lambda item: item.at <= self.state.at, items))
        elif items and items[0].seq > self.state.seq + 1:
            items = await self._logs.read(await self._logs.view(self.session), self.state.seq)
        new = []
        for item in items:
            if item.seq == self.state.seq + 1:
                self.state.apply(item)
                new.append(item)
        return new

    def _reuses_seq(self, item: Item) -> bool:
        """Whether the item is newer than the state, although its seq has already been yielded."""
        has_old_seq = item.seq == self.state.seq or (item.seq < self.state.seq and item.kind == "opened")
        return has_old_seq and item.at > self.state.at

    async def _observe(self, event: HistoryEvent) -> str | None:
        """Track what an event says about the workflow itself. If the run continues as new, return the next run's id."""
        match event.WhichOneof("attributes"):
            case "workflow_task_failed_event_attributes":
                failure = event.workflow_task_failed_event_attributes.failure
                # Of a payload that it cannot decode, Temporal's SDK gives the reason only as the cause.
                self.trouble = await self._logs.history.message(failure.cause if failure.HasField("cause") else failure)
            case "workflow_task_scheduled_event_attributes":
                self.awaits_worker = True
            case "workflow_task_completed_event_attributes":
                self.trouble, self.awaits_worker = None, False
            case "workflow_execution_continued_as_new_event_attributes":
                return event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id
            case "workflow_execution_failed_event_attributes" if not await self._has_later_run():
                failure = event.workflow_execution_failed_event_attributes.failure
                raise HaltedError(await self._logs.history.message(failure))
            case "workflow_execution_terminated_event_attributes" if (
                event.workflow_execution_terminated_event_attributes.reason == EXPIRED
            ):
                await self._wait_out_expiry()
            case "workflow_execution_terminated_event_attributes" | "workflow_execution_timed_out_event_attributes":
                if not await self._has_later_run():
                    raise HaltedError("the session's workflow was terminated. Any input resumes it")
        return None

    async def _wait_out_expiry(self) -> None:
        """An expiry either resumes the session, if an input has just come, or hides it."""
        while not await self._has_later_run():
            head = await self._logs.segments.head(self.session)
            if head is None or head.is_empty:
                raise HaltedError(EXPIRED)
            await asyncio.sleep(PAUSE)

    async def _has_later_run(self) -> bool:
        latest = await self._logs.history.describe(self.session)
        return latest is not None and latest.run_id not in (self._view.run, self._view.ignored_run)

    async def _wait_for_later_run(self) -> None:
        while not await retry_through_outages(self._has_later_run):  # noqa: ASYNC110
            await asyncio.sleep(PAUSE)
