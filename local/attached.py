"""`AttachedSession`, through which `run`, `chat` and ACP work with a session. They only do the user interface.

It does four things for them:

1. It sends inputs. The settings that the user chose travel with each prompt until one prompt has joined the
   conversation, so that no prompt can run without them.
2. It follows the log. `state` always matches the items that the front end was last given.
3. It keeps the session served, unless that is left to the workers of a queue.
4. It notices when the session's workflow has gone in the middle of its work. The log cannot say so, since it just ends.

A front end stays attached in one of three ways:

- For one input: `send_first`, then `follow_until_done` inside `serving_here`. This process does the work.
- Only to start the work: `detach`. A background worker does it.
- While a person is there: `stay` inside `keeping_open`. A background worker does the work, which goes on afterwards.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import reduce
from operator import or_
from typing import Any, NoReturn, Protocol, TypeVar

from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError

from dawam.client import building, sending
from dawam.client.reading.live import with_live
from dawam.session.errors import DawamError
from dawam.session.inputs import inbox
from dawam.session.inputs.content import Parts
from dawam.session.inputs.state import Answer
from dawam.session.log.calls import LoggedCalls
from dawam.session.log.forks import current_branch
from dawam.session.log.items import Answered, Item, Received, Rejected
from dawam.session.settings.fields import Settings, SettingsPatch
from dawam.session.state import State
from dawam.store.live import Live
from dawam.store.locks import locked
from dawam.store.log.follower import Follower

from .background import BackgroundWorkerError, keep_served, serving_with_checkpoints
from .done import has_run_out_of_work
from .hosting import local_file
from .target import Target

T = TypeVar("T")
FirstInput = inbox.ExternalInput | inbox.ControlInput

HALT_NOTICE = "The work has stopped, since its workflow failed or was terminated or deleted. Send a message to go on"
_HALTED = (WorkflowExecutionStatus.FAILED, WorkflowExecutionStatus.TERMINATED, WorkflowExecutionStatus.TIMED_OUT)
_HALT_CHECK_SECONDS = 1
_RESTART_SECONDS = 10


class Viewer(Protocol):
    """A front end that stays attached. It is given no further items until `on_items` has returned."""

    @property
    def expects_work(self) -> bool:
        """Whether it waits for an input that the log may not have yet."""

    async def on_items(self, items: Sequence[Item]) -> None:
        """Receives the items of one step. Whenever following starts, this is first called with an empty list."""

    async def on_live(self, live: Live) -> None: ...

    async def on_halt(self, is_halted: bool) -> None:
        """Called when the session's workflow has gone in the middle of its work, and again when it is back."""

    async def on_error(self, error: DawamError) -> None:
        """Called when following or serving has failed. That is then started again, unless this raises."""


class AttachedSession:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.session = target.session
        self._connection = target.connection
        self._follower = Follower(target.connection.logs, target.session, target.view)
        self._settings = target.settings
        """The chosen settings, until a prompt or a change that carries them has taken effect."""
        self._inputs_with_settings: set[str] = set()
        self._changes: dict[str, SettingsPatch] = {}
        """The changes of settings that were built here and have no answer yet, by input id."""
        self._is_serving = asyncio.Event()

    # Reading

    @property
    def state(self) -> State:
        return self._follower.state

    @property
    def next_settings(self) -> Settings:
        """The settings that a prompt would have if it were sent now."""
        return self.state.settings.after_inputs(self._settings, *self._changes.values())

    @property
    def is_planning(self) -> bool:
        """Whether that prompt would find the workspace read-only."""
        return bool(self.next_settings.plan or self.state.settings.bounds.get("plan"))

    @property
    def _carried(self) -> SettingsPatch:
        """What travels with a prompt: the chosen settings as changed since, or the prompt would undo the changes.

        It names no others, since a change that takes effect while the prompt waits tightens each one that it names.
        """
        latest = reduce(or_, self._changes.values(), self._settings)
        return {name: latest[name] for name in self._settings}

    @property
    def is_served_here(self) -> bool:
        """Whether this very process is the session's worker."""
        return self._is_serving.is_set()

    @property
    def link(self) -> str | None:
        return self._connection.link(self.session)

    async def earlier_items(self) -> list[Item]:
        """The current branch, up to where following starts."""
        with self._connection.explaining():
            return current_branch(await self._connection.logs.read(self.target.view))

    async def answer(self, input_id: str) -> Answer:
        """The input's answer so far, however long ago it was sent."""
        with self._connection.explaining():
            return await self._follower.answer(input_id)

    async def look_up_call(self, session: str, call_id: str) -> tuple[str | None, str | None]:
        """The arguments of a call of this session or of a descendant, and the name of the agent that made it."""
        view = await self._connection.view(session)
        with self._connection.explaining():
            items = await self._connection.logs.read(view)
        call = LoggedCalls.of(items).get(call_id)
        parent = view.state.tree.parent
        return call.model_arguments if call else None, parent.agent if parent else None

    # Inputs. Building one and sending it are two steps, so that a front end knows its id at once.

    def prompt(self, content: str | Parts, delivery: inbox.Delivery | None = None) -> inbox.ExternalInput:
        message = building.external(content, delivery=delivery, settings=self._carried)
        if self._settings:
            self._inputs_with_settings.add(message.id)
        return message

    def control(self, control: inbox.Control) -> inbox.ControlInput:
        """Build a control. Only `continue` starts work, so only it carries the chosen settings."""
        return building.control(control, settings=self._carried if isinstance(control, inbox.Continue) else None)

    def change_of_settings(self, patch: SettingsPatch) -> inbox.ControlInput:
        """Build a settings change, which brings the chosen settings along."""
        message = self.control(inbox.ChangeSettings(settings=self._carried | patch))
        self._changes[message.id] = patch
        self._inputs_with_settings.add(message.id)
        return message

    def settings_for_unfinished_work(self) -> inbox.ControlInput | None:
        """If the session is busy, a control that applies the chosen settings to the work in progress too."""
        if self._settings and not self.state.idle:
            return self.change_of_settings({})
        return None

    async def send(self, message: inbox.Input) -> None:
        if self.target.checkpointer:
            await self.target.checkpointer.before_input(message)
        await sending.deliver(self._connection, self.session, message, self.target.queue)

    async def send_first(self, message: FirstInput) -> None:
        """Send a front end's only input, with the settings.

        Call this before any worker starts here, so that a tighter rule reaches calls that have not started.
        """
        # Settings that are chosen for a resume, or for a local worker, also apply to the unfinished task.
        is_for_unfinished_task = self.target.hosting or isinstance(message, inbox.ControlInput)
        if self._settings and self.state.inputs.unanswered and is_for_unfinished_task:
            await self.send(self.change_of_settings({}))
        await self.send(building.with_settings(message, self._settings))

    # Attached for one input

    @asynccontextmanager
    async def serving_here(self) -> AsyncIterator[None]:
        """Serve the session in this process whenever nothing else serves it, if the target allows that."""
        hosting, queue = self.target.hosting, self.target.queue
        with self._connection.explaining():
            if not hosting:
                yield
                return
            async with serving_with_checkpoints(self._connection, hosting, queue) as self._is_serving:
                yield

    async def follow_until_done(self, input_id: str) -> AsyncGenerator[Sequence[Item] | Live, None]:
        """Yield items and live text until the input is answered and the session has nothing left to do.

        A session that this process serves is then closed. One that other workers serve is left open.
        """
        is_closing = False
        async with aclosing(self._updates(forever=False)) as updates:
            async for update in updates:
                yield update
                if isinstance(update, Live) or is_closing:
                    continue
                is_rejected = any(isinstance(item, Rejected) and item.id == input_id for item in update)
                if not (is_rejected or has_run_out_of_work(self.state, input_id)):
                    continue
                if not (self.state.idle and self._is_serving.is_set()):
                    return
                # The updates end once the session has closed.
                is_closing = True
                await self.send(self.control(inbox.StopWhenIdle()))

    async def cancel_work(self) -> AsyncGenerator[Sequence[Item], None]:
        """Cancel the model request and the calls, and yield the items that are logged until they have ended."""
        if not (await sending.locate(self._connection, self.session)).is_open:
            return
        message = self.control(inbox.Stop() if self._is_serving.is_set() else inbox.Interrupt())
        await self.send(message)
        if not await self.target.is_served():
            return
        async with aclosing(self._follower.batches()) as batches:
            async for batch in batches:
                yield batch
                is_interrupted = self.state.inputs.has_seen(message.id) and not self.state.calls.open
                if is_interrupted and not self._is_serving.is_set():
                    return

    # Attached only to start the work

    async def detach(self, message: FirstInput) -> Answer | None:
        """Send an input, and wait until its settings are accepted, so that a missing key is reported at once.

        Returns the input's answer so far, or None if the input waits on a queue that has no worker.
        """
        with self.keeping_open():
            await self.send_first(message)
            if not (self.target.hosting or await self.target.is_served()):
                return None
            return await first_to_end(self._until_accepted(message.id), keep_served(self.target))

    async def _until_accepted(self, input_id: str) -> Answer:
        await self._follower.wait(input_id, "checked")
        # The input that opens a session joins it before the settings are resolved.
        async with aclosing(self._follower.batches()) as batches:
            while self.state.busy and self.state.settings.requested is not None:
                if await anext(batches, None) is None:
                    break
        return await self._follower.answer(input_id)

    # Attached while a person is there

    @contextmanager
    def keeping_open(self) -> Iterator[None]:
        """Keep any background worker from closing the session when it is idle."""
        lock = local_file(self._connection.config, self.session, "attached")
        with self._connection.explaining(), locked(lock, shared=True):
            yield

    async def stay(self, viewer: Viewer) -> None:
        """Follow the session through every close and resume, and keep it served, until this is cancelled."""
        await first_to_end(
            _restarting(lambda: self._show_to(viewer), viewer),
            _restarting(lambda: keep_served(self.target), viewer),
            self._report_halts(viewer),
        )

    async def forget_if_unused(self) -> bool:
        """If the session never began, delete its hosting record and return True."""
        if (await sending.locate(self._connection, self.session)).exists:
            return False
        local_file(self._connection.config, self.session, "json").unlink(missing_ok=True)
        return True

    async def _show_to(self, viewer: Viewer) -> None:
        await viewer.on_items([])
        async with aclosing(self._updates(forever=True)) as updates:
            async for update in updates:
                if isinstance(update, Live):
                    await viewer.on_live(update)
                else:
                    await viewer.on_items(update)

    async def _report_halts(self, viewer: Viewer) -> NoReturn:
        was_halted = False
        while True:
            await asyncio.sleep(_HALT_CHECK_SECONDS)
            state = self.state
            is_halted = False
            is_busy = state.inputs.unanswered or state.turns.current or state.calls.open or state.calls.background
            # While the follower polls an open run, it would hear of that run's end by itself.
            if (is_busy or viewer.expects_work) and not self._follower.is_polling:
                try:
                    latest = await self._connection.logs.history.describe(self.session)
                except RPCError:
                    continue
                is_halted = latest is None or latest.status in _HALTED
            if is_halted != was_halted:
                was_halted = is_halted
                await viewer.on_halt(is_halted)

    async def _updates(self, *, forever: bool) -> AsyncGenerator[list[Item] | Live, None]:
        with self._connection.explaining():
            async with aclosing(with_live(self._connection, self._follower, forever=forever)) as updates:
                async for update in updates:
                    if not isinstance(update, Live):
                        self._forget_settings_in(update)
                    yield update

    def _forget_settings_in(self, items: Sequence[Item]) -> None:
        """Stop carrying what the session has taken or refused. Sent again, it could undo a later "always"."""
        for item in items:
            match item:
                case Received() if item.id in self._inputs_with_settings:
                    self._settings = {}
                case Answered(state="answered") if self._inputs_with_settings.intersection(item.inputs):
                    self._settings = {}
        answer = self.state.inputs.answer
        self._changes = {key: one for key, one in self._changes.items() if answer(key).state in ("unknown", "pending")}


async def first_to_end(*jobs: Coroutine[Any, Any, T]) -> T:
    """Run the jobs until one returns or raises, and then cancel the others."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _restarting(job: Callable[[], Awaitable[None]], viewer: Viewer) -> NoReturn:
    while True:
        try:
            await job()
        except DawamError as error:
            await viewer.on_error(error)
            # A failure is likely to repeat, so wait before retrying. A worker that was killed can restart at once.
            was_killed = isinstance(error, BackgroundWorkerError) and error.killed
            await asyncio.sleep(0 if was_killed else _RESTART_SECONDS)
