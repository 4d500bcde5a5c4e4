"""Following a session's log as it grows, by long polls of its history. It needs no worker."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing

from temporalio.api.history.v1 import HistoryEvent
from temporalio.service import RPCError, RPCStatusCode

from ..session import inbox
from ..session.errors import DawamError, StoreUnavailableError
from ..session.items import Answered, Closed, Controlled, Item, Opened
from ..session.state import Answer, State
from .logs import Logs, Tail

OUTAGE = {
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
    RPCStatusCode.INTERNAL,
    RPCStatusCode.RESOURCE_EXHAUSTED,
}
_PAUSE = 0.25
_LONGEST_REST = 1.0
_UNSETTLED = ("unknown", "pending")


class HaltedError(DawamError):
    """The session's workflow failed or was terminated. The next input resumes it."""


class Follower:
    """`state` is always that of the last batch given out."""

    def __init__(self, logs: Logs, session: str, tail: Tail) -> None:
        self.session = session
        self.state: State = tail.state.draft()
        self.trouble: str | None = None
        """Why workers fail this session's workflow tasks, while they do."""
        self._logs = logs
        self._tail = tail
        self._rest: Callable[[], float] = lambda: 0

    async def answer(self, input_id: str) -> Answer:
        """What the log says of an input so far, however old it is."""
        answer = self.state.answer(input_id)
        if self.state.has_seen(input_id) or not self.state.forgetful:
            return answer
        seq = (await self._logs.segments.find_inputs(self._tail.segment, [input_id])).get(input_id)
        if seq is None:
            return answer
        items = await self._logs.segments.read(self._tail.segment, seq - 1)
        answers = (item for item in items if isinstance(item, Answered) and input_id in item.inputs)
        if answered := next(answers, None):
            return Answer(state=answered.state, text=answered.text)
        return State.of(items[:1]).answer(input_id)

    async def settled(self, input_id: str) -> Answer:
        """Wait for an input's answer, or else for the workflow to end."""
        # Each step wakes a long poll three times. Resting as a turn or call begins seldom delays the answer.
        began = time.monotonic()
        self._rest = lambda: min((time.monotonic() - began) / 10, _LONGEST_REST)
        answer = await self.answer(input_id)
        stale = answer.state == "rejected" and not self.state.has_seen(input_id) and await self._is_unread(input_id)
        if stale or answer.state in _UNSETTLED:
            async with aclosing(self.batches()) as batches:
                async for _ in batches:
                    answer = self.state.answer(input_id)
                    if answer.state not in _UNSETTLED and (self.state.has_seen(input_id) or not stale):
                        break
        return answer

    async def closed_after(self, stop_id: str) -> None:
        """Wait for a stop to end the workflow, or for an input behind it to open the session again."""
        taken = closed = False
        async with aclosing(self.batches()) as batches:
            async for batch in batches:
                for item in batch:
                    if closed and isinstance(item, Opened):
                        return
                    taken = taken or (isinstance(item, Controlled) and item.id == stop_id)
                    closed = closed or (taken and isinstance(item, Closed))

    async def _is_unread(self, input_id: str) -> bool:
        """Whether a well-formed input has come under the id of a rejected one."""
        unread = map(inbox.read, (await self._logs.tail(self.session, mail=True)).mail)
        return any(isinstance(mail, inbox.Input) and mail.id == input_id for mail in unread)

    async def batches(self, *, forever: bool = False) -> AsyncGenerator[list[Item], None]:
        """New items, as they were recorded together, until the workflow ends or else through every resume."""
        while True:
            try:
                async for batch in self._until_closed():
                    yield batch
            except HaltedError:
                if not forever:
                    raise
            if not forever:
                return
            await self._resumed()

    async def _until_closed(self) -> AsyncIterator[list[Item]]:
        while True:
            try:
                if missed := await self._catch_up():
                    yield missed
                run, known = self._tail.run, self._tail.events
                while run:
                    successor = None
                    async for page in self._logs.history.pages(self.session, run):
                        seq = self.state.seq
                        for event in page:
                            if event.event_id > known and (batch := self._take(await self._logs.history.items(event))):
                                yield batch
                            successor = await self._note(event)
                        if self.state.seq > seq and self.state.busy:
                            await asyncio.sleep(self._rest())
                    run, known = successor, 0
                    self._tail.run, self._tail.events = run or self._tail.run, 0
                if not await self._has_later_run():
                    return
            except RPCError as error:
                if error.status == RPCStatusCode.NOT_FOUND:
                    raise HaltedError(f"Temporal no longer has the run of session {self.session!r}") from None
                if error.status not in OUTAGE:
                    raise
                await asyncio.sleep(_PAUSE)
            except StoreUnavailableError:
                await asyncio.sleep(_PAUSE)

    async def _catch_up(self) -> list[Item]:
        """Whole runs may have come and gone unseen."""
        if not await self._has_later_run():
            return []
        tail = await self._logs.tail(self.session)
        missed = self._take(await self._logs.read(tail, self.state.seq))
        self._tail = tail
        return missed

    def _take(self, items: tuple[Item, ...] | list[Item]) -> list[Item]:
        new = [item for item in items if item.seq > self.state.seq]
        for item in new:
            self.state.apply(item)
        return new

    async def _note(self, event: HistoryEvent) -> str | None:
        """See what an event says of the workflow itself, and return the run that it continues as."""
        match event.WhichOneof("attributes"):
            case "workflow_task_failed_event_attributes":
                failure = event.workflow_task_failed_event_attributes.failure
                # Of a payload that it cannot decode, Temporal's SDK gives the reason only as the cause.
                self.trouble = await self._logs.history.message(failure.cause if failure.HasField("cause") else failure)
            case "workflow_task_completed_event_attributes":
                self.trouble = None
            case "workflow_execution_continued_as_new_event_attributes":
                return event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id
            case "workflow_execution_failed_event_attributes" if not await self._has_later_run():
                failure = event.workflow_execution_failed_event_attributes.failure
                raise HaltedError(await self._logs.history.message(failure))
            case "workflow_execution_terminated_event_attributes" | "workflow_execution_timed_out_event_attributes":
                if not await self._has_later_run():
                    raise HaltedError("the session's workflow was terminated. Any input resumes it")
        return None

    async def _has_later_run(self) -> bool:
        latest = await self._logs.history.describe(self.session)
        return latest is not None and latest.run_id not in (self._tail.run, self._tail.disowned)

    async def _resumed(self) -> None:
        while True:
            try:
                if await self._has_later_run():
                    return
            except RPCError as error:
                if error.status not in OUTAGE:
                    raise
            await asyncio.sleep(_PAUSE)
