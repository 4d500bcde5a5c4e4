"""One session that an editor has open. A background worker does its work, so that goes on when the editor closes."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack, suppress

from acp import Client, schema

from dawam.activities.tools.images.attachments import Image, as_parts
from dawam.client import sending
from dawam.local import background, halts
from dawam.local.target import Target
from dawam.session.errors import DawamError, UsageError
from dawam.session.inputs import inbox, queue
from dawam.session.inputs.content import Parts
from dawam.session.log.forks import current_branch
from dawam.session.status import calls_of
from dawam.store.live import Live, with_live
from dawam.store.log.follower import UNSETTLED, Follower

from .permissions import Permissions
from .refusals import point_before
from .updates import Update, Updates, notice, saying, usage

_CANCEL_SECONDS = 10
_RESTART_SECONDS = 10
_STOP_REASONS: dict[str, schema.StopReason] = {
    "limit": "max_turn_requests",
    "stopped": "cancelled",
}
"""By the answer's state."""


class Conversation:
    def __init__(self, editor: Client, target: Target, workspace: str) -> None:
        self._editor = editor
        self._target = target
        self._follower = Follower(target.connection.logs, target.session, target.view)
        self._updates = Updates(workspace)
        self._permissions = Permissions(editor, target, self._updates, self._control)
        self._settings = target.settings
        """Each prompt carries these until one has been accepted, so that none can run without them."""
        self._shown = target.view.state.draft()
        """The state as of the last update that the editor was sent. A prompt ends only on what it has seen."""
        self._questions: list[str] = []
        self._open_prompts = 0
        """Those that have been sent, and have not ended."""
        self._changed = asyncio.Condition()
        self._sending = asyncio.Lock()
        self._cancels: list[str] = []
        self._failure: DawamError | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._stack = AsyncExitStack()

    async def open(self) -> None:
        """Replay the session, and from then on keep the editor up with it."""
        target = self._target
        self._stack.enter_context(background.attached(target))
        await target.prepare(needs_key=True)
        for item in current_branch(await target.connection.logs.read(target.view)):
            await self._tell(self._updates.of_item(item))
        if self._settings and not self._shown.idle:
            await self._control(inbox.ChangeSettings(settings=self._settings))
        if not self._shown.idle:
            self._start()

    async def aclose(self) -> None:
        self._failure = DawamError("the session was loaded again. Its work goes on")
        await self._wake()
        self._permissions.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._stack.aclose()
        with suppress(DawamError):
            await background.forget_if_unused(self._target)

    async def prompt(self, content: Sequence[str | Image]) -> schema.StopReason:
        """It ends with the answer, or with a question of the model's. The next prompt then answers that."""
        cancels, self._failure = len(self._cancels), None
        async with self._sending:
            messages = self._inputs(await as_parts(content))
            awaited = [*(self._shown.inputs.unanswered if self._questions else ()), *(one.id for one in messages)]
            for message in messages:
                await self._send(message)
        self._start()
        self._permissions.ask_again(self._shown)

        def has_settled(ids: Iterable[str]) -> bool:
            return all(self._shown.inputs.answer(one).state not in UNSETTLED for one in ids)

        def is_over() -> bool:
            state = self._shown
            is_taken = state.inputs.answer(messages[-1].id).state != "unknown"
            has_more_to_say = state.turns.current or state.wants_turn or queue.next_to_join(state)
            has_question = self._questions and is_taken and not has_more_to_say
            return bool(self._failure or self._cancels[cancels:] or has_settled(awaited) or has_question)

        async with self._changed:
            self._open_prompts += 1
            try:
                await self._changed.wait_for(is_over)
            finally:
                self._open_prompts -= 1
            if self._cancels[cancels:]:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CANCEL_SECONDS):
                        await self._changed.wait_for(lambda: has_settled(self._cancels[-1:]))
                return "cancelled"
        if self._failure and not has_settled(awaited):
            raise self._failure
        answer = self._shown.inputs.answer(awaited[0])
        if answer.state == "rejected":
            raise UsageError(answer.text)
        if isinstance(messages[0], inbox.ExternalInput):
            self._settings = {}
        if answer.state != "failed":
            return _STOP_REASONS.get(answer.state, "end_turn")
        if self._updates.stop == "refusal":
            return "refusal" if await self._drop(messages[0].id) else "end_turn"
        if self._updates.stop == "length":
            return "max_tokens"
        raise DawamError(answer.text)

    async def _drop(self, input_id: str) -> bool:
        """Go back to before a prompt, if nothing else is lost by that, and say whether the session did."""
        async with self._sending:
            at = point_before(await self._target.client.log(self._target.session, abandoned=True), input_id)
            if at is None:
                return False
            fork = sending.control(inbox.ForkAt(at=at, keep_settings=True))
            await self._send(fork)
        async with self._changed:
            await self._changed.wait_for(
                lambda: self._failure or self._shown.inputs.answer(fork.id).state not in UNSETTLED
            )
        return self._shown.inputs.answer(fork.id).state == "answered"

    def _inputs(self, parts: str | Parts) -> list[inbox.Input]:
        """A question's result can hold no image, so a prompt that has one is sent as an input too."""
        message = sending.external(parts, settings=self._settings)
        if not self._questions:
            return [message]
        result = sending.control(inbox.Complete(call_id=self._questions[0], text=message.text))
        return [message, result] if inbox.has_raw_images(message) else [result]

    async def cancel(self) -> None:
        message = sending.control(inbox.Interrupt())
        async with self._sending:
            # An interrupt would start a session that has not begun, without the settings that were chosen for it.
            if self._tasks:
                await self._send(message)
                self._cancels.append(message.id)
        await self._wake()

    def _start(self) -> None:
        """Editors open sessions that they never use, so nothing runs for one until it has work."""
        if not self._tasks:
            self._tasks = [asyncio.create_task(job()) for job in (self._follow, self._notice_halts, self._keep_served)]

    async def _control(self, control: inbox.Control) -> None:
        await self._send(sending.control(control))

    async def _send(self, message: inbox.Input) -> None:
        self._updates.own.add(message.id)
        await self._target.send(message)

    async def _follow(self) -> None:
        connection = self._target.connection
        history, interval = connection.logs.history, connection.config.stream_interval
        while True:
            try:
                await self._catch_up()
                with connection.explaining():
                    async for update in with_live(self._follower, history, interval, forever=True):
                        if isinstance(update, Live):
                            await self._tell(self._updates.of_live(update))
                        else:
                            await self._tell(one for item in update for one in self._updates.of_item(item))
                            await self._catch_up()
            except DawamError as error:
                await self._fail(error)

    async def _catch_up(self) -> None:
        state = self._follower.state.draft()
        if (state.context.tokens, state.budget.spent) != (self._shown.context.tokens, self._shown.budget.spent):
            await self._tell(usage(state))
        calls = calls_of(state)
        questions = {call.call_id: call.detail for call in calls if call.waits_for == "question"}
        if questions and list(questions)[:1] != self._questions[:1]:
            await self._tell([saying(f"\n\n{next(iter(questions.values()))}\n\n")])
        self._shown, self._questions = state, list(questions)
        self._permissions.keep_up(state)
        await self._wake()

    async def _notice_halts(self) -> None:
        async for is_halted in halts.halts(self._target.connection, self._follower, lambda: self._open_prompts):
            # What is being sent resumes the session.
            if is_halted and not self._sending.locked():
                self._questions, has_prompt = [], self._open_prompts > 0
                await self._tell([*self._updates.of_halt(), *([] if has_prompt else [notice(halts.NOTICE)])])
                if has_prompt:
                    self._failure = DawamError(halts.NOTICE)
                    await self._wake()

    async def _keep_served(self) -> None:
        while True:
            try:
                await background.keep_served(self._target)
            except background.BackgroundWorkerError as error:
                if not error.killed:
                    await self._fail(error)

    async def _fail(self, error: DawamError) -> None:
        self._failure = error
        await self._wake()
        await asyncio.sleep(_RESTART_SECONDS)

    async def _wake(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    async def _tell(self, updates: Iterable[Update]) -> None:
        for update in updates:
            await self._editor.session_update(self._target.session, update)
