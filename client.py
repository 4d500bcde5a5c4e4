"""The typed client. It reads the log from history and the store, so only answers need a worker."""

import asyncio
import hashlib
import os
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import wraps
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

from pydantic import BaseModel, ValidationError
from temporalio.client import Interceptor

from . import sending
from .config import Config
from .connection import Connection, connect
from .session import inbox
from .session.errors import DawamError, UnknownSessionError, UsageError
from .session.forks import current_branch
from .session.items import Item
from .session.record import explain
from .session.settings import Settings
from .session.state import Answer
from .session.status import Status
from .store import archive, catalog
from .store.blobs import BlobStore
from .store.follower import Follower
from .store.live import Live, awaited, with_live
from .store.logs import Tail
from .workflows.payloads import DEFAULT_TASK_QUEUE

ModelT = TypeVar("ModelT", bound=BaseModel)
P = ParamSpec("P")
T = TypeVar("T")


def _explained(
    method: Callable[Concatenate["Client", P], Awaitable[T]],
) -> Callable[Concatenate["Client", P], Awaitable[T]]:
    @wraps(method)
    async def explained(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._connection.explaining():
            return await method(self, *args, **kwargs)

    return explained


class Client:
    """Every method raises DawamError for what a person must mend. Give `input_id` to make a retry harmless."""

    def __init__(self, connection: Connection, task_queue: str = DEFAULT_TASK_QUEUE) -> None:
        self._connection = connection
        self._logs = connection.logs
        self._task_queue = task_queue

    @classmethod
    async def connect(
        cls,
        config: Config | None = None,
        *,
        task_queue: str = DEFAULT_TASK_QUEUE,
        store: BlobStore | None = None,
        interceptors: Sequence[Interceptor] = (),
    ) -> Self:
        """Connect to TEMPORAL_ADDRESS, or else to the embedded server. New sessions go on `task_queue`."""
        return cls(await connect(config or Config.load(), store, interceptors), task_queue)

    # Inputs

    @_explained
    async def send(
        self,
        session: str,
        text: str,
        *,
        input_id: str | None = None,
        delivery: inbox.Delivery | None = None,
        settings: Settings | None = None,
    ) -> str:
        """Deliver text, starting or resuming the session if need be, and return the input's id.

        If the session is open and `settings` are given, this first waits for a worker to accept them.
        """
        message = sending.external(text, input_id, delivery)
        redelivered = settings and input_id and await self._has_seen(session, message.id)
        await self._deliver(session, message, {} if redelivered else sending.patch(settings))
        return message.id

    async def ask(
        self,
        session: str,
        text: str,
        *,
        input_id: str | None = None,
        delivery: inbox.Delivery | None = None,
        settings: Settings | None = None,
    ) -> Answer:
        """Send, and wait for the answer."""
        sent = await self.send(session, text, input_id=input_id, delivery=delivery, settings=settings)
        return await self.wait(session, sent)

    @_explained
    async def wait(self, session: str, input_id: str) -> Answer:
        """The answer to an input of any age. It is `unknown` if the session closes without having seen the id."""
        return await Follower(self._logs, session, await self._tail(session)).settled(input_id)

    async def extract(
        self, text: str, output: type[ModelT], *, session: str | None = None, settings: Settings | None = None
    ) -> ModelT:
        """Have the model answer in the shape of a pydantic model. It gets no tools unless `settings` name some."""
        session = session or f"extract-{uuid.uuid4().hex[:12]}"
        given = sending.patch(settings)
        chosen = Settings.model_validate({"tools": (), **given, "output_schema": output.model_json_schema()})
        input_id = hashlib.sha256(text.encode(errors="replace")).hexdigest()
        answer = await self.ask(session, text, input_id=input_id, settings=chosen)
        await sending.deliver(self._connection, session, sending.control(inbox.StopWhenIdle()), self._task_queue)
        if answer.state != "answered":
            raise DawamError(f"session {session!r} gave no answer ({answer.state}): {answer.text}")
        try:
            return output.model_validate_json(answer.text)
        except ValidationError as error:
            raise DawamError(f"the answer of session {session!r} is no {output.__name__}: {explain(error)}") from None

    @_explained
    async def report_crash(self, session: str, reason: str, *, input_id: str | None = None) -> str:
        """Tell the model of a failure that the host saw, and return the input's id."""
        await sending.require_session(self._connection, session)
        report = sending.checked(inbox.CrashInput, id=input_id or sending.new_id(), payload={"reason": reason})
        await self._deliver(session, report, {})
        return report.id

    # Controls. Each waits for its effect, and raises UsageError if the session refuses it.

    async def stop(self, session: str, *, when_idle: bool = False) -> None:
        """Close the session. Unless `when_idle`, its request and its calls are cancelled."""
        with self._connection.explaining():
            found, tail = await sending.require_session(self._connection, session), await self._tail(session)
            if not found.is_open and tail.state.closed:
                return
            message = sending.control(inbox.StopWhenIdle() if when_idle else inbox.Stop())
            await sending.deliver(self._connection, session, message, self._task_queue)
            await Follower(self._logs, session, tail).closed_after(message.id)

    async def interrupt(self, session: str) -> None:
        """Cancel the request and the calls, and leave the session open."""
        await self._control(session, inbox.Interrupt())

    async def resume(self, session: str) -> Answer:
        """Carry on after a failure, limit, stop or fork, and wait for the answer."""
        return await self._control(session, inbox.Continue())

    async def configure(self, session: str, settings: Settings) -> None:
        """Change the settings that are given. An explicit None restores the worker's default."""
        await self._control(session, inbox.ChangeSettings(settings=sending.patch(settings)))

    async def compact(self, session: str) -> None:
        await self._control(session, inbox.Compact())

    async def cancel(self, session: str, call_id: str) -> None:
        await self._control(session, inbox.CancelCall(call_id=call_id))

    async def approve(self, session: str, call_id: str) -> None:
        await self._control(session, inbox.Approve(call_id=call_id))

    async def deny(self, session: str, call_id: str, reason: str | None = None) -> None:
        await self._control(session, inbox.Deny(call_id=call_id, reason=reason))

    @_explained
    async def fork(self, session: str, at: int, *, new: str | None = None, settings: Settings | None = None) -> None:
        """Keep the items through `at` and go on: in place, or as the session `new`, which needs no worker."""
        patch = sending.patch(settings)
        if new is None:
            await self._control(session, sending.checked(inbox.ForkAt, at=at, settings=patch or None))
            return
        sending.check_session_id(new)
        tail = await self._tail(session)
        queue = tail.state.task_queue or self._task_queue
        queue = sending.own_queue(new) if queue == sending.own_queue(session) else queue
        await catalog.fork(self._logs, session, tail, at, new, patch, queue)

    # Reading

    @_explained
    async def log(self, session: str, *, abandoned: bool = False) -> list[Item]:
        """The current branch, or with `abandoned` every item."""
        items = await self._logs.read(await self._tail(session))
        return items if abandoned else current_branch(items)

    async def follow(self, session: str, *, after: int = 0, live: bool = False) -> AsyncGenerator[Item | Live, None]:
        """Each item after a seq, once and in order, until the session closes. `live` adds streamed text."""
        with self._connection.explaining():
            tail = await self._tail(session)
            follower = Follower(self._logs, session, tail)
            for item in await self._logs.read(tail, after):
                yield item
            interval = self._connection.config.stream_interval
            updates = with_live(follower, self._logs.history, interval) if live else follower.batches()
            async with aclosing(updates):
                async for update in updates:
                    for one in [update] if isinstance(update, Live) else update:
                        if isinstance(one, Live) or one.seq > after:
                            yield one

    @_explained
    async def status(self, session: str) -> Status:
        tail, latest = await asyncio.gather(self._tail(session), self._logs.history.describe(session))
        if latest is None or latest.close_time:
            return Status.of(tail.state).model_copy(update={"state": "closed"})
        waiting_for = await awaited(latest.raw_description, self._logs.history, None)
        status = Status.of(tail.state, waiting_for)
        return status.model_copy(update={"state": "running"}) if waiting_for and tail.state.idle else status

    @_explained
    async def sessions(self) -> list[str]:
        """The ids of open and closed sessions, the latest to start or resume first."""
        ids, errors = await self._logs.sessions()
        if errors:
            raise errors[0]
        return ids

    # Whole sessions

    @_explained
    async def export(self, session: str, path: str | os.PathLike[str]) -> None:
        await archive.export(self._logs, session, await self._tail(session, mail=True), Path(path))

    @_explained
    async def restore(self, path: str | os.PathLike[str], *, session: str | None = None) -> str:
        """Import an export, under its own id or another, and return the id."""
        if session is not None:
            sending.check_session_id(session)
        return await archive.restore(self._logs, Path(path), session)

    @_explained
    async def remove(self, session: str) -> None:
        """Delete a closed session: its histories, and the blobs that no other session needs."""
        latest = await sending.latest_run(self._connection, session)
        if latest and not latest.close_time:
            raise UsageError(f"the session {session!r} is open. Stop it first")
        await catalog.remove(self._logs, session)

    async def _tail(self, session: str, *, mail: bool = False) -> Tail:
        sending.check_session_id(session)
        tail = await self._logs.tail(session, mail=mail)
        if not tail.exists:
            raise UnknownSessionError(session)
        return tail

    async def _has_seen(self, session: str, input_id: str) -> bool:
        sending.check_session_id(session)
        answer = await Follower(self._logs, session, await self._logs.tail(session)).answer(input_id)
        return answer.state not in ("unknown", "rejected")

    async def _deliver(self, session: str, message: inbox.Input, settings: inbox.SettingsPatch) -> None:
        if settings and (await sending.locate(self._connection, session)).is_open:
            # An input must not run under the old settings if the new ones, which may be restrictions, are refused.
            await self._control(session, inbox.ChangeSettings(settings=settings))
        await sending.deliver(self._connection, session, message, self._task_queue, settings)

    @_explained
    async def _control(self, session: str, control: inbox.Control) -> Answer:
        await sending.require_session(self._connection, session)
        message = sending.control(control)
        await sending.deliver(self._connection, session, message, self._task_queue)
        answer = await self.wait(session, message.id)
        if answer.state == "rejected":
            raise UsageError(answer.text)
        return answer
