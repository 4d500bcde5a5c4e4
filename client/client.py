"""`Client`, the public way to reach sessions. Each method says what it promises, and other modules do the work.

The client reads the log from Temporal's history and from the blob store, so only answers need a worker.
"""

import asyncio
import hashlib
import os
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from datetime import timedelta
from functools import wraps
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

from pydantic import JsonValue
from temporalio.client import Client as TemporalClient
from temporalio.client import Interceptor

from dawam.activities.tools.images.attachments import Image as Image
from dawam.activities.tools.images.attachments import as_parts as as_parts
from dawam.config import Config
from dawam.session.errors import DawamError, UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.state import Answer
from dawam.session.log.forks import current_branch
from dawam.session.log.items import Item
from dawam.session.settings.fields import Settings
from dawam.session.status import Phase, Status
from dawam.session.subagents.protocol import check_session_id
from dawam.session.summary import Summary
from dawam.store.blobs.base import BlobStore
from dawam.store.live import Live
from dawam.store.log.follower import Stage
from dawam.store.log.reader import SessionView
from dawam.workflows.payloads import DEFAULT_TASK_QUEUE as DEFAULT_TASK_QUEUE

from . import building, copying, removing, schedules, sending
from .answers.predicting import use_of_id
from .answers.typed import ModelT, TypedAnswer, ask_typed, schema_of
from .answers.waiting import answer_so_far, unless_rejected, wait_for_answer, wait_for_close
from .building import Message
from .connection import Connection, borrow, connect
from .presence import is_polled
from .reading import finding, following, inspecting
from .schedules import Schedule

P = ParamSpec("P")
T = TypeVar("T")


class _Asking(TypedDict, total=False):
    input_id: str | None
    delivery: inbox.Delivery | None
    settings: Settings | None
    overrides: Settings | None
    interim: bool


def _explained(
    method: Callable[Concatenate["Client", P], Awaitable[T]],
) -> Callable[Concatenate["Client", P], Awaitable[T]]:
    """Have a method raise ServerError in place of Temporal's own errors."""

    @wraps(method)
    async def explained(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._connection.explaining():
            return await method(self, *args, **kwargs)

    return explained


class Client:
    """Every method raises DawamError for what a person must mend. Give `input_id` to make a retry harmless."""

    def __init__(self, connection: Connection, task_queue: str | None = None) -> None:
        self._connection = connection
        self._logs = connection.logs
        self._named_queue = task_queue
        self._task_queue = task_queue or DEFAULT_TASK_QUEUE

    @classmethod
    async def connect(
        cls,
        config: Config | None = None,
        *,
        task_queue: str | None = None,
        store: BlobStore | None = None,
        interceptors: Sequence[Interceptor] = (),
    ) -> Self:
        """Connect to TEMPORAL_ADDRESS, or else to the embedded server.

        New sessions, forks and imports go on `task_queue`. Without it, a new session goes on `dawam`, and a fork on
        its parent's queue.
        """
        return cls(await connect(config or Config.load(), store, interceptors), task_queue)

    @classmethod
    def from_temporal(
        cls,
        temporal_client: TemporalClient,
        config: Config | None = None,
        *,
        task_queue: str | None = None,
        store: BlobStore | None = None,
        interceptors: Sequence[Interceptor] = (),
    ) -> Self:
        """Use the connection and namespace of your own client, which stays as it is, with Dawam's converter."""
        return cls(borrow(temporal_client, config or Config.load(), store, interceptors), task_queue)

    # Inputs

    @_explained
    async def send(
        self,
        session: str,
        text: Message,
        *,
        input_id: str | None = None,
        delivery: inbox.Delivery | None = None,
        settings: Settings | None = None,
        overrides: Settings | None = None,
        reply_to: Mapping[str, str] | None = None,
    ) -> str:
        """Deliver text and any images, starting or resuming the session if need be, and return the input's id.

        `settings` stay with the session, and `overrides` are for this input alone. If the session is open, this waits
        for a worker to check them. `reply_to` has the `workflow_id` and `signal` to which the answer is sent.
        """
        message = await building.from_message(
            text, input_id, delivery, settings, building.patch(overrides), reply_to=reply_to
        )
        has_settings = message.settings or message.overrides
        awaits_check = has_settings and (await sending.locate(self._connection, session)).is_open
        queue = await self._deliver(session, message)
        if awaits_check:
            view = await self._view(session)
            # Senders may race to start a session that no worker serves yet. The loser waits no more than the winner.
            if view.state.seq or await is_polled(self._connection, queue):
                unless_rejected(
                    await wait_for_answer(self._connection, session, message.id, until="checked", view=view)
                )
        return message.id

    @overload
    async def ask(self, session: str, text: Message, *, output: None = None, **options: Unpack[_Asking]) -> Answer: ...
    @overload
    async def ask(
        self, session: str, text: Message, *, output: type[ModelT], **options: Unpack[_Asking]
    ) -> TypedAnswer[ModelT]: ...
    async def ask(
        self,
        session: str,
        text: Message,
        *,
        input_id: str | None = None,
        delivery: inbox.Delivery | None = None,
        settings: Settings | None = None,
        overrides: Settings | None = None,
        interim: bool = False,
        output: type[ModelT] | None = None,
    ) -> Answer:
        """Send, and wait for the answer.

        With `interim`, a call that is held or waits gives the state `waiting` and the reply so far. With `output`, a
        pydantic model, the answer's own `output` is an instance of it.
        """

        async def ask(message: inbox.ExternalInput) -> Answer:
            await self._deliver(session, message)
            if interim:
                return await self._wait(session, message.id, until="interim")
            return await wait_for_answer(self._connection, session, message.id, is_new=input_id is None)

        patch = building.patch(overrides) | ({} if output is None else {"output_schema": schema_of(output)})
        message = await building.from_message(text, input_id, delivery, settings, patch, interim=interim or None)
        with self._connection.explaining():
            answer = await (ask(message) if output is None else ask_typed(message, output, ask))
        return unless_rejected(answer) if settings or patch else answer

    @_explained
    async def wait(self, session: str, input_id: str) -> Answer:
        """The answer to an input of any age. It is `unknown` if the session closes without having seen the id."""
        return await self._wait(session, input_id, until="settled")

    @_explained
    async def answer(self, session: str, input_id: str, *, wait: float = 0, interim: bool = False) -> Answer:
        """What is known of an input, once it is settled or `wait` seconds have passed. `interim` is as for `ask`."""
        if wait:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    return await self._wait(session, input_id, until="interim" if interim else "settled")
        return await answer_so_far(self._connection, session, input_id, interim=interim)

    @_explained
    async def deliver(self, session: str, signal: Mapping[str, JsonValue]) -> None:
        """Deliver any input, given as the signal's JSON. It returns once that is durable, and awaits no worker."""
        message = await building.from_signal(signal)
        if not isinstance(message, inbox.ExternalInput):
            await sending.require_session(self._connection, session)
        await self._deliver(session, message)

    async def check(self, signal: Mapping[str, JsonValue]) -> None:
        """Raise UsageError if an input is malformed, or has an image that cannot be used. Nothing is sent."""
        await building.from_signal(signal)

    @_explained
    async def create(self, session: str, settings: Settings, *, input_id: str | None = None) -> bool:
        """Start a session with these settings and no input. One that exists is left as it is, even in a race.

        It says whether this call started the session, or an earlier one with the same `input_id` did.
        """
        return await sending.create(self._connection, session, building.patch(settings), self._task_queue, input_id)

    async def extract(
        self, text: str, output: type[ModelT], *, session: str | None = None, settings: Settings | None = None
    ) -> ModelT:
        """Have the model answer in the shape of a pydantic model. It gets no tools unless `settings` name some.

        A session that exists is left as it was: `settings` are then overrides, and an open session stays open.
        """
        session = session or f"extract-{uuid.uuid4().hex[:12]}"
        before, given = await sending.locate(self._connection, session), building.patch(settings)
        shape = {"tools": given.get("tools", ())}
        has_settings = before.exists and (await self.status(session)).model is not None
        for_input = {name: value for name, value in given.items() if name != "labels"}
        own, overrides = ({}, for_input | shape) if has_settings else (given, shape)
        try:
            answer = await self.ask(
                session,
                text,
                input_id=hashlib.sha256(text.encode(errors="replace")).hexdigest(),
                settings=Settings.model_validate(own),
                overrides=Settings.model_validate(overrides),
                output=output,
            )
        except UsageError as error:
            answer = TypedAnswer(state="rejected", text=str(error))
        if not before.is_open and (await sending.locate(self._connection, session)).is_open:
            await self._deliver(session, building.control(inbox.StopWhenIdle()))
        if answer.state == "rejected":
            raise UsageError(answer.text)
        if answer.output is None:
            raise DawamError(f"session {session!r} gave no answer ({answer.state}): {answer.text}")
        return answer.output

    @_explained
    async def report_crash(self, session: str, reason: str, *, input_id: str | None = None) -> str:
        """Tell the model of a failure that the application saw, and return the input's id."""
        await sending.require_session(self._connection, session)
        report = building.checked(inbox.CrashInput, id=input_id or building.new_id(), payload={"reason": reason})
        await self._deliver(session, report)
        return report.id

    # Controls. Each waits for its effect, and raises UsageError if the session refuses it.

    async def stop(self, session: str, *, when_idle: bool = False) -> None:
        """Close the session. Unless `when_idle`, its request and its calls are cancelled."""
        with self._connection.explaining():
            found, view = await sending.require_session(self._connection, session), await self._view(session)
            if not found.is_open and view.state.closed:
                return
            message = building.control(inbox.StopWhenIdle() if when_idle else inbox.Stop())
            await self._deliver(session, message)
            await wait_for_close(self._connection, session, view, message.id)

    async def interrupt(self, session: str) -> None:
        """Cancel the request and the calls, and leave the session open."""
        await self._control(session, inbox.Interrupt())

    async def resume(self, session: str, *, settings: Settings | None = None) -> Answer:
        """Carry on after a failure, limit, stop or fork, and wait for the answer."""
        return await self._control(session, inbox.Continue(), settings)

    async def configure(self, session: str, settings: Settings) -> None:
        """Change the settings that are given. An explicit None restores the worker's default."""
        await self._control(session, inbox.ChangeSettings(settings=building.patch(settings)))

    async def compact(self, session: str) -> None:
        """Summarize earlier turns, and wait until that is done. If it fails, the context stays whole."""
        answer = await self._control(session, inbox.Compact())
        if answer.state == "failed":
            raise DawamError(f"the session was not compacted: {answer.text}")

    async def cancel(self, session: str, call_id: str) -> None:
        await self._control(session, inbox.CancelCall(call_id=call_id))

    async def approve(
        self,
        session: str,
        call_id: str,
        *,
        arguments: Mapping[str, JsonValue] | None = None,
        replace: bool = False,
        reason: str | None = None,
        by: str | None = None,
        always: bool = False,
        input_id: str | None = None,
    ) -> None:
        """Let a held call run. `arguments` replace its own of the same names, and the model is told.

        With `replace`, they are all that the call is to have, and any other is dropped. With `always`, the rules in the
        call's status are added to the session's `allow`.
        """
        approval = building.checked(
            inbox.Approve,
            call_id=call_id,
            arguments=arguments,
            replace=replace or None,
            reason=reason,
            by=by,
            always=always or None,
        )
        await self._control(session, approval, input_id=input_id)

    async def deny(
        self,
        session: str,
        call_id: str,
        reason: str | None = None,
        *,
        by: str | None = None,
        input_id: str | None = None,
    ) -> None:
        denial = building.checked(inbox.Deny, call_id=call_id, reason=reason, by=by)
        await self._control(session, denial, input_id=input_id)

    async def complete(
        self,
        session: str,
        call_id: str,
        text: str | None = None,
        *,
        error: str | None = None,
        input_id: str | None = None,
    ) -> None:
        """Give a waiting call its result, or an error. A retry under the same `input_id` is no repeat."""
        result = building.checked(inbox.Complete, call_id=call_id, text=text, error=error)
        await self._control(session, result, input_id=input_id)

    @_explained
    async def fork(
        self,
        session: str,
        at: int,
        *,
        new: str | None = None,
        settings: Settings | None = None,
        task_queue: str | None = None,
    ) -> None:
        """Keep the items through `at` and go on: in place, or as the session `new`, which needs no worker.

        `new` goes on `task_queue`, or else on the queue that this client was given, or else on its parent's.
        """
        patch = building.patch(settings)
        if new is None:
            if task_queue is not None:
                raise UsageError("task_queue: a fork in place stays on its queue. Fork as a new session instead")
            await self._control(session, building.checked(inbox.ForkAt, at=at, settings=patch or None))
            return
        check_session_id(new)
        await copying.fork_beside(self._connection, session, at, new, patch, self._queue_for_copy(task_queue))

    # Schedules

    async def schedule(
        self,
        session: str,
        prompt: str,
        *,
        cron: str | None = None,
        every: timedelta | None = None,
        time_zone: str | None = None,
        settings: Settings | None = None,
    ) -> Schedule:
        """Send the prompt at each time that `cron` names, in UTC unless `time_zone` is given, or at an interval."""
        timing = schedules.Timing(cron, every, time_zone)
        return await schedules.add(
            self._connection, session, prompt, timing, building.patch(settings), self._task_queue
        )

    async def schedules(self) -> list[Schedule]:
        found, errors = await schedules.every_one(self._connection)
        if errors:
            raise errors[0]
        return found

    async def unschedule(self, session: str) -> None:
        """Remove the session's schedule. The session stays, with the firings that it has received."""
        await schedules.remove(self._connection, session)

    # Reading

    @_explained
    async def log(self, session: str, *, abandoned: bool = False) -> list[Item]:
        """The current branch, or with `abandoned` every item."""
        items = await self._logs.read(await self._view(session))
        return items if abandoned else current_branch(items)

    async def follow(self, session: str, *, after: int = 0, live: bool = False) -> AsyncGenerator[Item | Live, None]:
        """Each item after a seq, once and in order, until the session closes. `live` adds streamed text."""
        with self._connection.explaining():
            async with aclosing(following.follow(self._connection, session, after, live=live)) as updates:
                async for update in updates:
                    yield update

    async def watch(self, session: str, *, after: int = 0) -> AsyncGenerator[list[Item] | Live, None]:
        """As `follow` with `live`, but from before the session exists, and through each close and resume.

        Items come in lists that end where a step ends. The first has all that the log holds so far, and may be empty.
        """
        check_session_id(session)
        with self._connection.explaining():
            async with aclosing(following.watch(self._connection, session, after)) as updates:
                async for update in updates:
                    yield update

    @_explained
    async def image(self, session: str, seq: int, index: int = 0) -> Image:
        """One of the images of the item `seq`, as the model was shown it."""
        return await inspecting.image(self._connection, session, seq, index)

    def link(self, session: str) -> str | None:
        """The session's page in the Temporal UI, if the UI's address is known."""
        return self._connection.link(session)

    @_explained
    async def status(self, session: str, *, output: bool = False) -> Status:
        """With `output`, running commands come with their latest lines, which takes a second."""
        return await inspecting.status(self._connection, session, output=output)

    @_explained
    async def sessions(self, *, descendants: bool = False) -> list[str]:
        """The ids of open and closed sessions, the latest to start or resume first. `descendants` adds subagents'."""
        parents, errors = await self._logs.sessions()
        if errors:
            raise errors[0]
        return [session for session, parent in parents.items() if descendants or not parent]

    async def find(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        state: Phase | None = None,
        held: bool | None = None,
        descendants: bool = False,
    ) -> AsyncGenerator[Summary, None]:
        """The sessions with all these labels, newest first. `held` asks for a held call or a question in the tree."""
        page, seen = None, set()
        while True:
            found = await self.find_page(labels=labels, state=state, held=held, descendants=descendants, page=page)
            for summary in found.summaries:
                # A session that closes meanwhile moves to a later page.
                if summary.session not in seen:
                    seen.add(summary.session)
                    yield summary
            if (page := found.next) is None:
                return

    @_explained
    async def find_page(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        state: Phase | None = None,
        held: bool | None = None,
        descendants: bool = False,
        size: int = 50,
        page: str | None = None,
    ) -> finding.Page:
        """One page of `find`. For the following one, give the same filters, and this one's `next` as `page`."""
        return await finding.find_page(self._connection, finding.Filter(labels, state, held, descendants), size, page)

    @_explained
    async def labels(self, session: str) -> dict[str, str]:
        """One session's labels. Unlike `find`, this does not lag, and knows every session."""
        return await finding.labels(self._connection, session)

    # Whole sessions

    @_explained
    async def export(self, session: str, path: str | os.PathLike[str]) -> None:
        """Write a session and its descendants to one file."""
        check_session_id(session)
        await copying.export(self._connection, session, Path(path))

    @_explained
    async def restore(
        self, path: str | os.PathLike[str], *, session: str | None = None, task_queue: str | None = None
    ) -> str:
        """Import an export, under its own id or another, and return the id. Descendants get ids under that one.

        All go on `task_queue`, or else on the queue that this client was given, or else on that of their first input.
        """
        if session is not None:
            check_session_id(session)
        return await copying.restore(self._connection, Path(path), session, self._queue_for_copy(task_queue))

    @_explained
    async def remove(self, session: str) -> list[str]:
        """Delete a closed session and its descendants: schedules, histories, operations' records and unshared blobs.

        Returns the hosts that have not deleted their part yet. Each does once a worker runs on it.
        """
        return await removing.remove(self._connection, session)

    def _queue_for_copy(self, given: str | None) -> str | None:
        """The queue that the caller has named for a fork or an import, if any."""
        if given is None:
            return self._named_queue
        return building.checked(inbox.Move, task_queue=given).task_queue

    async def _view(self, session: str) -> SessionView:
        return await self._connection.existing_view(session)

    async def _deliver(self, session: str, message: inbox.Input) -> str:
        return await sending.deliver(self._connection, session, message, self._task_queue)

    async def _wait(self, session: str, input_id: str, until: Stage) -> Answer:
        return await wait_for_answer(self._connection, session, input_id, until=until, view=await self._view(session))

    @_explained
    async def _control(
        self, session: str, control: inbox.Control, settings: Settings | None = None, input_id: str | None = None
    ) -> Answer:
        await sending.require_session(self._connection, session)
        message = building.control(control, input_id, settings=building.patch(settings))
        if input_id:
            # The session would drop a control that has another input's id, and we would report that input's answer.
            view = await self._connection.existing_view(session, with_pending=True)
            if await use_of_id(self._connection, view, message, exact=False) == "taken":
                raise UsageError(
                    f"input_id: {input_id!r} is that of another input of this session. Give this one its own"
                )
        await self._deliver(session, message)
        return unless_rejected(await wait_for_answer(self._connection, session, message.id))
