"""One session that an editor has open. A background worker serves it, so the work outlives the editor."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

from acp import Client, schema

from dawam.local.attached import HALT_NOTICE, AttachedSession
from dawam.local.background import BackgroundWorkerError
from dawam.local.done import are_settled, has_finished_speaking
from dawam.local.file_list import how_to_save
from dawam.local.skills import content_with_skill, user_skills
from dawam.local.target import Target
from dawam.session.errors import DawamError, UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.content import Parts
from dawam.session.log.items import Answered, Item
from dawam.session.status import calls_of
from dawam.store.live import Live

from .content import Piece, embedded, parts_of
from .permissions import Permissions
from .refusals import point_before
from .updates import Update, Updates, agent_text, commands, notice, usage

_CANCEL_SECONDS = 10
_COMMANDS_DELAY = 0.1
"""Editors drop an update that comes before they have handled the response which gives them the session's id."""
_STOP_REASONS: dict[str, schema.StopReason] = {
    "limit": "max_turn_requests",
    "stopped": "cancelled",
}
"""ACP's stop reason, by the state of the answer."""
_MODES = [
    schema.SessionMode(id="act", name="Act", description="The model may change the workspace"),
    schema.SessionMode(id="plan", name="Plan", description="The workspace is read-only"),
]


class Conversation:
    """Turns the editor's prompts into inputs. As the session's `Viewer`, it also sends the editor its updates."""

    def __init__(self, editor: Client, target: Target, workspace: str) -> None:
        self._editor = editor
        self._attached = AttachedSession(target)
        self._updates = Updates(workspace)
        self._permissions = Permissions(editor, self._attached, self._updates, self._control)
        self._shown = target.view.state.draft()
        """The state as of the last update that the editor was sent. Only this state can end a prompt."""
        self._questions: list[str] = []
        """The ids of the calls that wait for an answer. The next prompt answers the first."""
        self._open_prompts = 0
        """How many prompts have been sent and have not ended."""
        self._changed = asyncio.Condition()
        self._sending = asyncio.Lock()
        self._cancels: list[str] = []
        """The id of the interrupt that was sent for each cancel."""
        self._failure: DawamError | None = None
        self._following: asyncio.Task[None] | None = None
        self._offering: asyncio.Task[None] | None = None
        self._stack = ExitStack()
        self._shown_mode = self.modes.current_mode_id

    async def open(self) -> None:
        """Send the editor the conversation so far, and follow the session if it is at work."""
        attached = self._attached
        self._stack.enter_context(attached.keeping_open())
        await attached.target.prepare(needs_key=True)
        for item in await attached.earlier_items():
            await self._show(item)
        if self._shown.title:
            await self._send_updates([schema.SessionInfoUpdate(title=self._shown.title)])
        if change := attached.settings_for_unfinished_work():
            await self._send(change)
        if not self._shown.idle:
            self._start_following()
        self._offering = asyncio.create_task(self._offer_skills())

    async def _offer_skills(self) -> None:
        await asyncio.sleep(_COMMANDS_DELAY)
        await self._send_updates(commands(user_skills(self._attached.target)))

    async def aclose(self) -> None:
        await self._fail(DawamError("the session was loaded again. Its work goes on"))
        self._permissions.close()
        for task in filter(None, (self._offering, self._following)):
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        self._stack.close()
        with suppress(DawamError):
            await self._attached.forget_if_unused()

    # What the editor asks for

    @property
    def modes(self) -> schema.SessionModeState:
        current = "plan" if self._attached.is_planning else "act"
        return schema.SessionModeState(current_mode_id=current, available_modes=_MODES)

    async def set_mode(self, mode: str) -> None:
        if all(one.id != mode for one in _MODES):
            raise UsageError(f"there is no mode {mode[:80]!r}. There are: {', '.join(one.id for one in _MODES)}")
        async with self._sending:
            self._shown_mode = mode
            await self._send(self._attached.change_of_settings({"plan": mode == "plan"}))
        self._start_following()

    async def prompt(self, content: Sequence[Piece]) -> schema.StopReason:
        """Send a prompt, and return when it is answered or the model asks a question, which the next prompt answers."""
        earlier_cancels = len(self._cancels)
        self._failure = None
        async with self._sending:
            messages = self._inputs(await parts_of(self._attached.target.client, self._attached.session, content))
            # A prompt that answers a question also waits for the inputs that led to the question.
            resumed = self._shown.inputs.unanswered if self._questions else []
            awaited = [*resumed, *(one.id for one in messages)]
            for message in messages:
                await self._send(message)
        self._start_following()
        self._permissions.ask_again(self._shown)

        def is_cancelled() -> bool:
            return len(self._cancels) > earlier_cancels

        def is_over() -> bool:
            has_question = self._questions and has_finished_speaking(self._shown, messages[-1].id)
            return bool(self._failure or is_cancelled() or are_settled(self._shown, awaited) or has_question)

        async with self._changed:
            self._open_prompts += 1
            try:
                await self._changed.wait_for(is_over)
            finally:
                self._open_prompts -= 1
            if is_cancelled():
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CANCEL_SECONDS):
                        await self._changed.wait_for(lambda: are_settled(self._shown, self._cancels[-1:]))
                return "cancelled"
        if self._failure and not are_settled(self._shown, awaited):
            raise self._failure
        answer = self._shown.inputs.answer(awaited[0])
        if answer.state == "rejected":
            raise UsageError(answer.text)
        if answer.state != "failed":
            return _STOP_REASONS.get(answer.state, "end_turn")
        if self._updates.stop == "refusal":
            return "refusal" if await self._drop(messages[0].id) else "end_turn"
        if self._updates.stop == "length":
            return "max_tokens"
        raise DawamError(answer.text)

    async def _drop(self, input_id: str) -> bool:
        """Fork the session to before a prompt, unless that would lose anything else. Returns whether it forked."""
        async with self._sending:
            at = point_before(await self._attached.target.client.log(self._attached.session, abandoned=True), input_id)
            if at is None:
                return False
            fork = self._attached.control(inbox.ForkAt(at=at, keep_settings=True))
            await self._send(fork)
        async with self._changed:
            await self._changed.wait_for(lambda: self._failure or are_settled(self._shown, [fork.id]))
        return self._shown.inputs.answer(fork.id).state == "answered"

    def _inputs(self, parts: str | Parts) -> list[inbox.Input]:
        """The inputs for a prompt. An answer to a question holds only text, so attachments need a message too."""
        if not self._questions:
            return [self._attached.prompt(content_with_skill(self._attached.target, parts))]
        message = self._attached.prompt(parts)
        result = self._attached.control(inbox.Complete(call_id=self._questions[0], text=message.text))
        return [message, result] if inbox.has_attachments(message) else [result]

    async def cancel(self) -> None:
        message = self._attached.control(inbox.Interrupt())
        async with self._sending:
            # An interrupt would start a session that has not begun, without the settings that were chosen for it.
            if self._following:
                await self._send(message)
                self._cancels.append(message.id)
        await self._wake()

    def _start_following(self) -> None:
        """Editors open sessions that they never use, so nothing runs for one until it has work."""
        if not self._following:
            self._following = asyncio.create_task(self._follow())

    async def _follow(self) -> None:
        """After an unexpected error, fail the open prompts rather than leave them waiting. The next one starts anew."""
        try:
            await self._attached.stay(self)
        except Exception as error:
            self._following = None
            await self._fail(DawamError(f"the session can no longer be followed: {error!r}"))

    async def _control(self, control: inbox.Control) -> None:
        await self._send(self._attached.control(control))

    async def _send(self, message: inbox.Input) -> None:
        self._updates.own.add(message.id)
        await self._attached.send(message)

    # What the session does

    @property
    def expects_work(self) -> bool:
        return self._open_prompts > 0

    async def on_live(self, live: Live) -> None:
        await self._send_updates(self._updates.of_live(live))

    async def on_items(self, items: Sequence[Item]) -> None:
        for item in items:
            await self._show(item)
        state = self._attached.state.draft()
        shown = self._shown
        has_new_usage = state.context.tokens != shown.context.tokens or state.budget.spent != shown.budget.spent
        if has_new_usage:
            await self._send_updates(usage(state))
        if (mode := self.modes.current_mode_id) != self._shown_mode:
            self._shown_mode = mode
            await self._send_updates([schema.CurrentModeUpdate(current_mode_id=mode)])
        if state.title != shown.title:
            await self._send_updates([schema.SessionInfoUpdate(title=state.title)])
        calls = calls_of(state)
        questions = {call.call_id: call.detail for call in calls if call.waits_for == "question"}
        first = next(iter(questions), None)
        if first is not None and first not in self._questions[:1]:
            await self._send_updates([agent_text(f"\n\n{questions[first]}\n\n")])
        self._shown, self._questions = state, list(questions)
        self._permissions.ask_about_new(state)
        await self._wake()

    async def _show(self, item: Item) -> None:
        await self._send_updates(self._updates.of_item(item))
        if isinstance(item, Answered):
            client, session = self._attached.target.client, self._attached.session
            for file in item.files or ():
                await self._send_updates([notice(how_to_save(session, file))])
                if resource := await embedded(client, session, file):
                    await self._send_updates([schema.AgentMessageChunk(content=resource)])

    async def on_halt(self, is_halted: bool) -> None:
        # An input that is being sent will resume the session.
        if not is_halted or self._sending.locked():
            return
        self._questions = []
        has_prompt = self.expects_work
        await self._send_updates(self._updates.of_halt())
        if has_prompt:
            await self._fail(DawamError(HALT_NOTICE))
        else:
            await self._send_updates([notice(HALT_NOTICE)])

    async def on_error(self, error: DawamError) -> None:
        """A worker that was killed is replaced at once, so a prompt need not fail for that."""
        was_killed = isinstance(error, BackgroundWorkerError) and error.killed
        if not was_killed:
            await self._fail(error)

    async def _fail(self, error: DawamError) -> None:
        """End the open prompts with this error."""
        self._failure = error
        await self._wake()

    async def _wake(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    async def _send_updates(self, updates: Iterable[Update]) -> None:
        for update in updates:
            await self._editor.session_update(self._attached.session, update)
