"""`Client`, the public API for sessions. The docstrings here are for users, and the other modules do the work.

The client reads the log from Temporal's histories and from the blob store, so reading a session needs no worker.
"""

import asyncio
import hashlib
import os
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from datetime import timedelta
from functools import partial, wraps
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

from pydantic import JsonValue
from temporalio.client import Client as TemporalClient
from temporalio.client import Interceptor

from dawam.activities.tools.images.attachments import Image as Image
from dawam.activities.tools.images.attachments import as_parts as as_parts
from dawam.config import Config
from dawam.session.context.builder import ContextBuilder, build_context
from dawam.session.errors import DawamError, UsageError
from dawam.session.files import FileRef as FileRef
from dawam.session.inputs import inbox
from dawam.session.inputs.content import FilePart as FilePart
from dawam.session.inputs.state import Answer
from dawam.session.log.forks import current_branch
from dawam.session.log.items import Item
from dawam.session.settings.fields import Settings
from dawam.session.status import Phase, Status
from dawam.session.subagents.protocol import check_session_id
from dawam.session.summary import Summary
from dawam.store.blobs.base import BlobStore
from dawam.store.blobs.files import File as File
from dawam.store.live import Live
from dawam.store.log.follower import Stage
from dawam.store.log.reader import SessionView
from dawam.workflows.payloads import DEFAULT_TASK_QUEUE as DEFAULT_TASK_QUEUE

from . import building, copying, erasing, files, removing, schedules, sending
from .answers.predicting import use_of_id
from .answers.typed import ModelT, TypedAnswer, ask_typed, schema_of
from .answers.waiting import answer_so_far, unless_rejected, unless_wrong, wait_for_answer, wait_for_close
from .building import Message
from .connection import Connection, borrow, connect
from .files import Download as Download
from .presence import is_polled
from .reading import finding, following, inspecting
from .reading.requests import PastRequest as PastRequest
from .reading.requests import past_request
from .schedules import Schedule

P = ParamSpec("P")
T = TypeVar("T")


class _AskOptions(TypedDict, total=False):
    input_id: str | None
    delivery: inbox.Delivery | None
    settings: Settings | None
    overrides: Settings | None
    interim: bool


def _explained(
    method: Callable[Concatenate["Client", P], Awaitable[T]],
) -> Callable[Concatenate["Client", P], Awaitable[T]]:
    """Make a method raise ServerError in place of Temporal's own errors."""

    @wraps(method)
    async def explained(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._connection.explaining():
            return await method(self, *args, **kwargs)

    return explained


class Client:
    """Sends inputs to sessions, controls them and reads them. Create one with `connect` or `from_temporal`.

    Methods raise DawamError for a problem that a person must fix. Where a method takes `input_id`, pass one to make
    retries safe: a session ignores an input whose id it has already accepted.
    """

    def __init__(self, connection: Connection, task_queue: str | None = None) -> None:
        self._connection = connection
        self._logs = connection.logs
        self._explicit_queue = task_queue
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
        """Connect to the Temporal server at TEMPORAL_ADDRESS, or to the embedded server if none is configured.

        New sessions, forks and imports go on `task_queue`. Without it, a new session goes on the queue `dawam`, and a
        fork goes on its parent's queue.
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
        """Create a client that shares the connection and namespace of your own Temporal client.

        Your client is not changed. The new one uses Dawam's data converter.
        """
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
        """Send text and any images or files to a session, and return the input's id without waiting for the answer.

        The session is started or resumed if necessary. `settings` stay with the session, while `overrides` apply to
        this input only. If you pass either to an open session, this waits for a worker to check them, and raises
        UsageError if they are rejected.

        To get the answer, pass the id to `wait`. Or give `reply_to` a `workflow_id` and a `signal`, and the answer is
        sent to that workflow.
        """
        message = await building.from_message(
            text,
            input_id,
            delivery,
            settings,
            building.patch(overrides),
            partial(self._upload, session),
            reply_to=reply_to,
        )
        has_settings = bool(message.settings or message.overrides)
        awaits_check = has_settings and (await sending.locate(self._connection, session)).is_open
        queue = await self._deliver(session, message)
        if awaits_check:
            view = await self._view(session)
            # Senders may race to start a session that no worker serves yet. The winner does not wait for a worker, so
            # the loser should not either.
            if view.state.seq or await is_polled(self._connection, queue):
                unless_wrong(await wait_for_answer(self._connection, session, message.id, until="checked", view=view))
        return message.id

    @overload
    async def ask(
        self, session: str, text: Message, *, output: None = None, **options: Unpack[_AskOptions]
    ) -> Answer: ...
    @overload
    async def ask(
        self, session: str, text: Message, *, output: type[ModelT], **options: Unpack[_AskOptions]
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
        """Send text and any images or files to a session, as `send` does, and wait for the answer.

        With `interim`, this also returns when a call is held for approval or waits for a person, a result or a timer.
        The answer then has the state `waiting`, and its text is the reply so far.

        With `output`, a pydantic model class, the answer's `output` is an instance of that class.
        """

        async def ask(message: inbox.ExternalInput) -> Answer:
            await self._deliver(session, message)
            if interim:
                return await self._wait(session, message.id, until="interim")
            return await wait_for_answer(self._connection, session, message.id, is_new=input_id is None)

        patch = building.patch(overrides)
        if output is not None:
            patch = patch | {"output_schema": schema_of(output)}
        message = await building.from_message(
            text, input_id, delivery, settings, patch, partial(self._upload, session), interim=interim or None
        )
        with self._connection.explaining():
            answer = await (ask(message) if output is None else ask_typed(message, output, ask))
        return unless_wrong(answer) if settings or patch else answer

    @_explained
    async def wait(self, session: str, input_id: str) -> Answer:
        """Wait for the answer to an input, however long ago it was sent.

        The answer's state is `unknown` if the session closes without having seen the id.
        """
        return await self._wait(session, input_id, until="settled")

    @_explained
    async def answer(self, session: str, input_id: str, *, wait: float = 0, interim: bool = False) -> Answer:
        """Return an input's answer so far, after waiting up to `wait` seconds for the final one.

        The state is `pending` if the input was delivered but has no answer yet. `interim` works as it does for `ask`.
        """
        if wait:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    return await self._wait(session, input_id, until="interim" if interim else "settled")
        return await answer_so_far(self._connection, session, input_id, interim=interim)

    @_explained
    async def deliver(self, session: str, signal: Mapping[str, JsonValue]) -> None:
        """Deliver any kind of input, given as the JSON of the `input` signal.

        This returns as soon as the input is durable, and does not wait for a worker.
        """
        message = await building.from_signal(signal)
        if not isinstance(message, inbox.ExternalInput):
            await sending.require_session(self._connection, session)
        await self._deliver(session, message)

    async def check(self, signal: Mapping[str, JsonValue], session: str | None = None) -> None:
        """Check an input for `deliver` without sending it.

        This raises UsageError if the input is malformed or has an image or a file that cannot be used. With `session`,
        it also checks that the files which the input refers to were uploaded to that session.
        """
        message = await building.from_signal(signal)
        if session is not None:
            await sending.check_references(self._connection, session, message)

    @_explained
    async def create(self, session: str, settings: Settings, *, input_id: str | None = None) -> bool:
        """Start a session with these settings and no input. An existing session is left unchanged, even in a race.

        Returns True if the session was started by this call, or by an earlier call with the same `input_id`.
        """
        return await sending.create(self._connection, session, building.patch(settings), self._task_queue, input_id)

    async def extract(
        self, text: str, output: type[ModelT], *, session: str | None = None, settings: Settings | None = None
    ) -> ModelT:
        """Ask the model about `text`, and return its answer as an instance of the pydantic model `output`.

        The model gets no tools unless `settings` name some. Without `session`, a new session is used. An existing
        session keeps its own settings, since `settings` then act as overrides. The session is stopped afterwards unless
        it was already open.
        """
        session = session or f"extract-{uuid.uuid4().hex[:12]}"
        before, given = await sending.locate(self._connection, session), building.patch(settings)
        tools = {"tools": given.get("tools", ())}
        has_settings = before.exists and (await self.status(session)).model is not None
        session_settings, overrides = given, tools
        if has_settings:
            session_settings = {}
            overrides = {name: value for name, value in given.items() if name != "labels"} | tools
        try:
            answer = await self.ask(
                session,
                text,
                input_id=hashlib.sha256(text.encode(errors="replace")).hexdigest(),
                settings=Settings.model_validate(session_settings),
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
        """Tell the model about a failure that your application saw, and return the input's id."""
        await sending.require_session(self._connection, session)
        report = building.checked(inbox.CrashInput, id=input_id or building.new_id(), payload={"reason": reason})
        await self._deliver(session, report)
        return report.id

    # Files

    async def upload(
        self,
        session: str,
        source: files.Source,
        *,
        name: str | None = None,
        media_type: str | None = None,
        size: int | None = None,
    ) -> FilePart:
        """Store a file, and return a part to put in a message to this session. It is of no use in any other session.

        `source` is bytes, a path or an async stream of bytes, and is read a few megabytes at a time. A file over the
        limit raises UsageError. Pass a stream's `size`, if you know it, to have it refused before it is read.
        """
        return await files.upload(self._connection, session, source, name, media_type, size)

    @_explained
    async def download(self, session: str, file: FileRef | int, index: int = 0) -> Download:
        """Open a file for streaming. `file` is one of an answer's `files`, or the seq of a log item that has files."""
        seq, index = (file.seq, file.index) if isinstance(file, FileRef) else (file, index)
        return await files.download(self._connection, session, seq, index)

    async def file(self, session: str, file: FileRef | int, index: int = 0) -> File:
        """Return a whole file. The arguments are those of `download`."""
        found = await self.download(session, file, index)
        return File(b"".join([chunk async for chunk in found.chunks]), found.name, found.media_type)

    # Controls. Each waits until it takes effect, and raises UsageError if the session refuses it.

    async def stop(self, session: str, *, when_idle: bool = False) -> None:
        """Close the session, and wait until it has closed.

        This cancels its model request and tool calls. With `when_idle`, the session finishes its work first.
        """
        with self._connection.explaining():
            found, view = await sending.require_session(self._connection, session), await self._view(session)
            if not found.is_open and view.state.closed:
                return
            message = building.control(inbox.StopWhenIdle() if when_idle else inbox.Stop())
            await self._deliver(session, message)
            await wait_for_close(self._connection, session, view, message.id)

    async def interrupt(self, session: str) -> None:
        """Cancel the session's model request and tool calls, and leave the session open."""
        await self._control(session, inbox.Interrupt())

    async def resume(self, session: str, *, settings: Settings | None = None) -> Answer:
        """Continue the session's work after a failure, a limit, a stop or a fork, and wait for the answer."""
        return await self._control(session, inbox.Continue(), settings)

    async def configure(self, session: str, settings: Settings) -> None:
        """Change the given settings of a session, and keep the others.

        A setting that is explicitly None goes back to the worker's default.
        """
        await self._control(session, inbox.ChangeSettings(settings=building.patch(settings)))

    async def compact(self, session: str) -> None:
        """Summarize the session's earlier turns to shorten its context, and wait until that is done.

        If the compaction fails, this raises DawamError and the context is unchanged.
        """
        answer = await self._control(session, inbox.Compact())
        if answer.state == "failed":
            raise DawamError(f"the session was not compacted: {answer.text}")

    async def cancel(self, session: str, call_id: str) -> None:
        """Cancel one tool call of the session."""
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
        """Approve a held tool call, so that it runs.

        `arguments` replace the call's arguments of the same names, and the model is told of the change. With `replace`,
        the call gets only `arguments`, and its other arguments are dropped. With `always`, the permission rules that
        the call's status suggests are added to the session's `allow`.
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
        """Refuse a held tool call, so that it does not run. The model is told the `reason`."""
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
        """Give a waiting tool call its result, or an error. A retry with the same `input_id` is harmless."""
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
        """Fork a session, so that it continues from the log item whose seq is `at`.

        Without `new`, the session itself goes back to that item. With `new`, the fork is a new session with that id,
        and creating it needs no worker. The new session goes on `task_queue`, or else on the queue that this client was
        given, or else on its parent's queue.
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
        """Send a prompt to the session on a schedule, and return the schedule. A session can have only one.

        Pass either a `cron` expression, which is in UTC unless you give `time_zone`, or an interval as `every`.
        """
        timing = schedules.Timing(cron, every, time_zone)
        return await schedules.add(
            self._connection, session, prompt, timing, building.patch(settings), self._task_queue
        )

    async def schedules(self) -> list[Schedule]:
        """List the schedules of all sessions."""
        found, errors = await schedules.list_all(self._connection)
        if errors:
            raise errors[0]
        return found

    async def unschedule(self, session: str) -> None:
        """Remove the session's schedule. The session remains, and keeps the prompts that it has already received."""
        await schedules.remove(self._connection, session)

    # Reading

    @_explained
    async def log(self, session: str, *, abandoned: bool = False) -> list[Item]:
        """Return the log items of the session's current branch. With `abandoned`, also those that forks left behind."""
        items = await self._logs.read(await self._view(session))
        return items if abandoned else current_branch(items)

    async def follow(self, session: str, *, after: int = 0, live: bool = False) -> AsyncGenerator[Item | Live, None]:
        """Yield each log item after the seq `after`, once and in order, until the session closes.

        With `live`, this also yields `Live` values, which have the text that is being streamed.
        """
        with self._connection.explaining():
            async with aclosing(following.follow(self._connection, session, after, live=live)) as updates:
                async for update in updates:
                    yield update

    async def watch(self, session: str, *, after: int = 0) -> AsyncGenerator[list[Item] | Live, None]:
        """Yield a session's log items and live text indefinitely.

        Unlike `follow`, this can begin before the session exists, and carries on when the session closes and resumes.
        Items come in lists that end where a step ends. The first list has all the items after `after` so far, and may
        be empty.
        """
        check_session_id(session)
        with self._connection.explaining():
            async with aclosing(following.watch(self._connection, session, after)) as updates:
                async for update in updates:
                    yield update

    @_explained
    async def image(self, session: str, seq: int, index: int = 0) -> Image:
        """Return an image of the log item `seq`, as the model was shown it. `index` picks one of several."""
        return await inspecting.image(self._connection, session, seq, index)

    async def request(
        self, session: str, turn: int | None = None, *, context_builder: ContextBuilder = build_context
    ) -> PastRequest:
        """Return what the model was sent in a turn, by default the latest. Pass the worker's `context_builder`."""
        items = await self.log(session, abandoned=True)
        return await past_request(session, items, turn, self._connection.store, context_builder)

    def link(self, session: str) -> str | None:
        """Return the URL of the session's page in the Temporal UI, or None if the UI's address is not known."""
        return self._connection.link(session)

    @_explained
    async def status(self, session: str, *, output: bool = False) -> Status:
        """Return the session's current status.

        With `output`, each running command comes with its latest lines of output, which takes about a second.
        """
        return await inspecting.status(self._connection, session, output=output)

    @_explained
    async def sessions(self, *, descendants: bool = False) -> list[str]:
        """List the ids of open and closed sessions, most recently started or resumed first.

        Subagents' sessions are included only with `descendants`.
        """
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
        failed: bool | None = None,
        text: str = "",
        descendants: bool = False,
    ) -> AsyncGenerator[Summary, None]:
        """Yield a summary of each session that has all these labels and matches the other filters, newest first.

        `held=True` selects sessions that have a held call or an open question, their own or a subagent's, and
        `failed=True` those whose last task failed or reached a limit. Each word of `text` must be in the id or the
        title. `descendants` includes subagents' sessions. The results come from Temporal's index, which may lag.
        """
        page, seen = None, set()
        while True:
            found = await self.find_page(
                labels=labels, state=state, held=held, failed=failed, text=text, descendants=descendants, page=page
            )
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
        failed: bool | None = None,
        text: str = "",
        descendants: bool = False,
        where: Callable[[Summary], Awaitable[bool]] | None = None,
        order: finding.Order = "newest",
        size: int = 50,
        page: str | None = None,
    ) -> finding.Page:
        """Return one page of the results of `find`.

        For the next page, call this again with the same filters, and pass the result's `next` as `page`.
        The order `activity` puts the latest active first, and `cost` the costliest. Both sort only the newest 1,000
        sessions, and the result's `is_partial` says if there are more. `where` leaves out the summaries for which it
        gives False. Use it for those that a reader may not see, since `next` would otherwise tell of them.
        """
        wanted = finding.Filter(labels, state, held, descendants, failed, text, where)
        return await finding.find_page(self._connection, wanted, order, size, page)

    @_explained
    async def labels(self, session: str) -> dict[str, str]:
        """Return one session's labels. Unlike `find`, this is always up to date, and works for every session."""
        return await finding.labels(self._connection, session)

    # Whole sessions

    @_explained
    async def export(self, session: str, path: str | os.PathLike[str]) -> None:
        """Write a session and its descendants to one ZIP file, which is not encrypted. `restore` imports it."""
        check_session_id(session)
        await copying.export(self._connection, session, Path(path))

    @_explained
    async def restore(
        self, path: str | os.PathLike[str], *, session: str | None = None, task_queue: str | None = None
    ) -> str:
        """Import a file that `export` wrote, and return the session's id.

        The session keeps its original id unless you pass `session`, and its descendants get ids under that id. They all
        go on `task_queue`, or else on the queue that this client was given, or else on the queue of their first input.
        """
        if session is not None:
            check_session_id(session)
        return await copying.restore(self._connection, Path(path), session, self._queue_for_copy(task_queue))

    @_explained
    async def remove(self, session: str) -> list[str]:
        """Delete a closed session and its descendants, with their schedules, histories and all that hosts have of them.

        Their blobs are deleted too, unless another session shares them. Returns the ids of the hosts that have not
        deleted their part yet. Each host does so once a worker runs on it.
        """
        return await removing.remove(self._connection, session)

    async def erase(self, *, labels: Mapping[str, str]) -> erasing.Erasure:
        """Stop and remove every session that has all these labels, however old it is, and report what is left.

        This needs no worker. If it is cut off, call it again. See docs/erasure.md.
        """
        return await erasing.erase(self._connection, labels)

    def _queue_for_copy(self, given: str | None) -> str | None:
        """The queue that the caller has named for a fork or an import, if any."""
        if given is None:
            return self._explicit_queue
        return building.checked(inbox.Move, task_queue=given).task_queue

    async def _view(self, session: str) -> SessionView:
        return await self._connection.existing_view(session)

    async def _upload(self, session: str, file: File) -> FilePart:
        return await self.upload(session, file.data, name=file.name, media_type=file.media_type)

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
            # Unread inputs are not looked at. That can take seconds, and the control must become durable at once.
            view = await self._connection.existing_view(session)
            if await use_of_id(self._connection, view, message, exact=False) == "taken":
                raise UsageError(
                    f"input_id: {input_id!r} is already used by another input of this session. Choose another id"
                )
        await self._deliver(session, message)
        return unless_rejected(await wait_for_answer(self._connection, session, message.id))
