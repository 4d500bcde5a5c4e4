"""`dawam chat`: a client that follows a session and sends to it. A background worker does the work."""

import asyncio
import os
import re
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

from dawam.activities.credentials import Credentials
from dawam.frontends.cli.render.cards import DECISIONS, Card, Cards
from dawam.frontends.cli.render.feed import Feed, in_progress_lines, live_notice, streamed_text
from dawam.frontends.cli.starting import PickSession, prepare, target_of
from dawam.frontends.cli.text import Line, command, note
from dawam.local.attached import HALT_NOTICE, AttachedSession, first_to_end
from dawam.local.background import BackgroundWorkerError
from dawam.local.named_files import NamedFiles
from dawam.local.skills import called_skill, user_skills
from dawam.local.target import Choices
from dawam.local.uploads import check_files
from dawam.session.context.messages import Effort
from dawam.session.errors import DawamError, UsageError
from dawam.session.inputs import inbox
from dawam.session.log.items import Item, Received
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State
from dawam.session.text import one_line
from dawam.store.live import Live

from . import inspecting, permissions, rewind
from .attachments import Attachments
from .completion import ChatCompleter
from .decisions import Decisions, full_call_id
from .help import COMMANDS, help_lines
from .messages import WaitingMessages
from .outbox import Outbox
from .screen import Screen
from .shell import ShellCommands

_HURRY = "Read what I just wrote."
_COMMAND_NAME = re.compile(r"/[\w:-]+")
_RECALLED_LINES = 200


async def chat(chosen: Choices, pick: PickSession | None, prompt: str | None, files: Sequence[Path]) -> None:
    check_files(files)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("chat needs a terminal. In a script, use: dawam run")
    target = await target_of(replace(chosen, attended=True), pick)
    attached = AttachedSession(target)
    with attached.keeping_open():
        await prepare(target, needs_key=True)
        await _Chat(attached, files).run(prompt)
        if await attached.forget_if_unused():
            return
    note(f"Any work goes on in the background. To come back: {command('chat', '--session', target.session)}")


class _Chat:
    """Reads lines and turns them into inputs. As the session's `Viewer`, it also draws what the session does."""

    expects_work = False

    def __init__(self, attached: AttachedSession, files: Sequence[Path]) -> None:
        self._attached = attached
        self._target = target = attached.target
        self._feed = Feed(target.session, State(), lambda call_id: f"/show {call_id.removeprefix('call').lstrip('0')}")
        self._cards = Cards(attached, self._print_cards)
        self._printed: set[Card] = set()
        folder, config = Path(target.hosting.workspace if target.hosting else ""), target.connection.config
        credentials = Credentials(config.pass_env, config.encryption_keys)
        self._skills = {f"/{name}": does for name, does in user_skills(target).items() if f"/{name}" not in COMMANDS}
        named_files = NamedFiles(folder, credentials)
        completer = ChatCompleter({name: does for name, (_, does) in COMMANDS.items()} | self._skills, named_files)
        self._screen = Screen(self._live_region, lambda: self._cards.open, self._interrupt, self._show_call, completer)
        self._shell = ShellCommands(folder, credentials, self._screen.print)
        self._attachments = Attachments(named_files, files)
        self._messages = WaitingMessages()
        self._outbox = Outbox(attached, self._messages, self._screen.print)
        self._decisions = Decisions(attached, self._cards, self._outbox)
        self._live = Live()
        self._answer_to_undo: asyncio.Future[str | None] | None = None
        """Set while `/undo` has asked a question, which the next line answers."""
        self._is_leaving = False

    async def run(self, prompt: str | None) -> None:
        attached, link = self._attached, self._attached.link
        self._screen.print(Line(f"Session {attached.session}" + (f" · Temporal UI: {link}" if link else ""), "dim"))
        self._show(await attached.earlier_items(), _RECALLED_LINES)
        with self._screen:
            if change := attached.settings_for_unfinished_work():
                await attached.send(change)
            if prompt:
                # It may be a script's or a stranger's text, and no row shows beforehand what it would attach.
                self._say(prompt, attaches_outside=False)
            try:
                await first_to_end(self._read(), self._outbox.deliver(), attached.stay(self))
            finally:
                self._cards.diff_wait.close()
                await self._shell.aclose()

    async def _read(self) -> None:
        while (text := await self._screen.read()) not in (None, "/detach", "/quit", "/exit"):
            try:
                self._handle_line(text or "")
            except DawamError as error:
                self._screen.print(Line(f"! {error}", "red"))
        self._is_leaving = True
        self._answer_undo(None)
        await self._outbox.until_empty()

    # What the session does

    async def on_items(self, items: Sequence[Item]) -> None:
        self._show(items)
        await self._cards.refresh()
        self._print_cards()
        self._screen.refresh()

    async def on_live(self, live: Live) -> None:
        self._live = live
        self._screen.refresh()

    async def on_halt(self, is_halted: bool) -> None:
        self._cards.is_halted = is_halted
        if is_halted:
            self._screen.print(*self._messages.release_all(), Line(f"! {HALT_NOTICE}", "red"))
        self._print_cards()
        self._screen.refresh()

    async def on_error(self, error: DawamError) -> None:
        if not isinstance(error, BackgroundWorkerError):
            raise error
        # The log of a worker that was killed says nothing of the cause.
        cause = "It was killed" if error.killed else error.log
        self._screen.print(Line(f"! The background worker ended, and will be restarted. {cause}", "red"))

    def _show(self, items: Sequence[Item], max_lines: int | None = None) -> None:
        lines: list[Line] = []
        for item in items:
            lines += self._messages.lines_for(item)
            # A user's message is printed when it stops waiting, and not by the feed.
            lines += self._feed.lines_for(item, item.id if isinstance(item, Received) else None)
        if max_lines and len(lines) > max_lines:
            lines = [Line(f"… the rest is in: {command('log', self._target.session)}", "dim"), *lines[-max_lines:]]
        self._outbox.note_logged(items)
        self._cards.reopen(items)
        self._screen.print(*lines)

    def _print_cards(self) -> None:
        cards = self._cards.open
        self._screen.print(*(line for card in cards if card not in self._printed for line in card.lines))
        self._printed = {*cards, *self._cards.answered}

    def _live_region(self) -> tuple[str, list[Line]]:
        """The reply that is being streamed, and the lines below it."""
        state, live = self._attached.state, self._live
        lines = self._messages.rows() + self._attachments.rows(self._message_being_typed)
        if self._shell.command:
            lines.append(Line(f"! {one_line(self._shell.command, 60)} runs. Esc ends it", "magenta"))
        if self._target.hosting and live.unserved_queue == self._target.queue:
            lines.append(Line("Starting a background worker…", "dim"))
        elif notice := live_notice(live):
            lines.append(notice)
        model = self._attached.next_settings.model or self._target.model
        if self._cards.is_halted:
            return "", [*lines, Line(f"stopped · {model} · Ctrl-D leaves · /help", "dim")]
        hurry = "Ctrl-S sends now" if self._messages and state.turns.current else None
        plan = "plan: read-only" if self._attached.is_planning else None
        hints = [plan, model, hurry, None if state.idle else "Esc interrupts", "Ctrl-D leaves", "/help"]
        lines += [*in_progress_lines(state, live.output), Line(" · ".join(filter(None, hints)), "dim")]
        return streamed_text(state, live), lines

    # What the user types

    @property
    def _message_being_typed(self) -> str:
        """Empty if the line is a command, an answer or the reason for a denial, none of which attaches a file."""
        line = self._screen.typed.strip()
        name = next(iter(line.split()), "")
        is_other = self._screen.answering or name in COMMANDS or name.startswith("!")
        return "" if is_other and name not in ("/say", *self._skills) else line

    def _handle_line(self, text: str) -> None:
        if text and self._answer_undo(text):
            return
        answering, words = self._screen.answering, text.split()
        question = answering if answering and answering.is_question else None
        unfold, decisions = self._screen.pastes.unfold, self._decisions
        if not answering and decisions.held and text.lower() in DECISIONS:
            raise decisions.too_early()
        match words:
            case []:
                if self._screen.is_urgent and self._messages and self._attached.state.turns.current:
                    # A waiting message cannot be made urgent, so send an urgent one. The next turn has both.
                    self._say(_HURRY)
            case _ if text.startswith("!") and not question:
                self._shell.start(unfold(text[1:]).strip())
            case ["/approve" | "/deny" as name, *_]:
                decisions.decide(unfold(text).split()[1:], answering, approve=name == "/approve")
            case ["/answer", call_id, _, *_]:
                decisions.answer(full_call_id(call_id), unfold(text.split(maxsplit=2)[2]))
            case ["/say", _, *_]:
                self._say(text.split(maxsplit=1)[1])
            case ["/attach"]:
                self._attachments.drop()
            case ["/attach", *_]:
                self._attachments.add(unfold(text.split(maxsplit=1)[1]))
            case ["/cancel", call_id]:
                self._outbox.control(inbox.CancelCall(call_id=full_call_id(call_id)))
            case ["/continue"]:
                self._outbox.control(inbox.Continue())
            case ["/model", model] if ":" in model:
                self._change({"model": model})
            case ["/model", *word] if len(word) < 2:
                self._print_later(partial(inspecting.model_lines, self._attached, *word))
            case ["/effort", level] if level in get_args(Effort):
                self._change({"effort": level})
                self._screen.print(Line(f"· The effort is now {level}", "dim"))
            case ["/effort", *_]:
                raise UsageError(f"an effort is one of: {', '.join(get_args(Effort))}")
            case ["/show", *call] if len(call) < 2:
                self._show_call(*map(full_call_id, call))
            case ["/status"]:
                self._print_later(partial(inspecting.status_lines, self._attached))
            case ["/clear"]:
                self._clear()
            case ["/compact"]:
                self._outbox.control(inbox.Compact())
            case [name, *_] if name in rewind.COMMANDS:
                self._outbox.put(rewind.action(self._attached, words, self._screen.print, self._read_answer))
            case [name, *_] if name in permissions.COMMANDS:
                self._outbox.put(permissions.action(self._attached, unfold(text), self._screen.print))
            case ["/help"]:
                self._screen.print(*help_lines(self._skills))
            case [name, *_] if name in COMMANDS:
                raise UsageError(f"write {name} {COMMANDS[name][0]}".strip())
            case [name, *_] if name.startswith("/") and name[1:] in user_skills(self._target):
                self._say(text)
            case [name, *_] if _COMMAND_NAME.fullmatch(name) and not os.path.lexists(name):
                raise UsageError(f"there is no command {name}. See /help")
            case _ if question:
                decisions.answer(question.call_id, unfold(text))
            case _ if answering and not self._screen.is_urgent:
                decisions.reply(answering, unfold(text))
            case _:
                self._say(text)

    async def _read_answer(self) -> str | None:
        if self._is_leaving:
            return None
        self._answer_to_undo = asyncio.get_running_loop().create_future()
        return await self._answer_to_undo

    def _answer_undo(self, text: str | None) -> bool:
        """Give `/undo` its answer, and return whether it was waiting for one. None cancels the undo."""
        waiting, self._answer_to_undo = self._answer_to_undo, None
        if waiting:
            waiting.set_result(text)
        return waiting is not None

    def _say(self, typed: str, *, attaches_outside: bool = True) -> None:
        text = self._screen.pastes.unfold(typed)
        message = self._attached.prompt(text, "interrupt" if self._screen.is_urgent else None)
        skill = called_skill(self._target, text) if typed.startswith("/") else []
        added = self._attachments.added
        files, outputs = self._attachments.take(typed, outside=attaches_outside), self._shell.take_output()

        def put_back() -> None:
            self._attachments.put_back(added)
            self._shell.put_back(outputs)

        self._outbox.say(message, [*skill, *files, *outputs], put_back)

    def _change(self, patch: SettingsPatch) -> None:
        self._outbox.put(partial(self._outbox.send, self._attached.change_of_settings(patch)))

    def _clear(self) -> None:
        """Begin a new conversation, by forking at the first item."""
        if self._attached.state.seq:
            self._outbox.control(inbox.ForkAt(at=1, keep_settings=True))

    def _show_call(self, call_id: str | None = None) -> None:
        if card := next((one for one in self._cards.open if one.call_id == call_id), None):
            self._screen.print(*card.lines)
        else:
            self._print_later(partial(inspecting.call_lines, self._attached, call_id))

    def _print_later(self, lines: Callable[[], Awaitable[list[Line]]]) -> None:
        """Print something that has to be looked up, once what was typed before it has been sent."""

        async def show() -> None:
            self._screen.print(*await lines())

        self._outbox.put(show)

    def _interrupt(self) -> None:
        """Cancel the first of these that there is: the undo's question, the user's command, the session's work."""
        if self._answer_undo(None):
            return
        if self._shell.stop():
            return
        has_work = not self._attached.state.idle or self._outbox.has_unlogged_messages
        if has_work:
            self._outbox.control(inbox.Interrupt())
