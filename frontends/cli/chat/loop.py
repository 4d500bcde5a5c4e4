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
from dawam.client import building
from dawam.client.connection import ServerError
from dawam.frontends.cli.render.cards import DECISIONS, Card, Cards
from dawam.frontends.cli.render.feed import Feed, in_progress_lines, live_notice, streamed_text
from dawam.frontends.cli.starting import prepare, target_of
from dawam.frontends.cli.text import Line, command, note
from dawam.local.attached import HALT_NOTICE, AttachedSession, first_to_end
from dawam.local.background import BackgroundWorkerError
from dawam.local.serving import POLL_SECONDS
from dawam.local.target import Choices
from dawam.local.uploads import check_files, uploaded, with_file_names
from dawam.session.context.messages import Effort
from dawam.session.errors import DawamError, UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.content import text_of
from dawam.session.log.items import Answered, Item, Received, Rejected
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State
from dawam.session.status import calls_of
from dawam.session.text import one_line
from dawam.store.live import Live

from . import rewind
from .attachments import Attachments
from .inspecting import call_lines, status_lines
from .messages import WaitingMessages
from .screen import ChatCompleter, Screen
from .shell import ShellCommands

COMMANDS = {
    "/approve": ("[CALL]", "let a held call run (or type y)"),
    "/deny": ("[CALL] [REASON]", "refuse it (or type n)"),
    "/answer": ("CALL TEXT", "answer a question other than the first, or end a call that waits"),
    "/say": ("TEXT", "send a message while a call is held or a question is open"),
    "/attach": ("[PATH]", "send a file with your next message. With no path, drop the attached files"),
    "/cancel": ("CALL", "cancel one call"),
    "/continue": ("", "carry on after a failure, limit or fork"),
    "/model": ("PROVIDER:NAME", "change the model"),
    "/effort": ("LEVEL", "change how hard it thinks"),
    "/show": ("[CALL]", "show a held call, or all of a result (Ctrl-O: the last)"),
    "/status": ("", "show the session's model, tools, rules and cost"),
    "/clear": ("", "begin a new conversation, with the same settings"),
    "/compact": ("", "summarize earlier turns"),
    **rewind.COMMANDS,
    "/detach": ("", "leave, and let the work go on (or Ctrl-D)"),
    "/help": ("", "show this"),
}
_KEYS = {
    "!COMMAND": "run it yourself. The model sees its output with your next message",
    "@PATH, then Tab": "complete a path",
    "Ctrl-S": "send now, cutting off the model's request",
    "Esc": "cancel the request and all calls, except commands in the background",
    "Alt-Enter": "begin a new line",
}
_HURRY = "Read what I just wrote."
_CALL_PATH = re.compile(r"call\d+(/.*)?|\d+(/\w+)+")
_RECALLED_LINES = 200
_DELIVERY_SECONDS = 10


async def chat(chosen: Choices, latest: bool, prompt: str | None, files: Sequence[Path]) -> None:
    check_files(files)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("chat needs a terminal. In a script, use: dawam run")
    target = await target_of(replace(chosen, attended=True), latest)
    attached = AttachedSession(target)
    with attached.keeping_open():
        await prepare(target, needs_key=True)
        await _Chat(attached, files).run(prompt)
        if await attached.forget_if_unused():
            return
    note(f"Any work goes on in the background. To come back: {command('chat', '--session', target.session)}")


def _call_id(word: str) -> str:
    """`3` is short for `call00003`, and `3/1` for `call00003/call00001`."""
    return "/".join(f"call{part:0>5}" if part.isdecimal() else part for part in word.split("/"))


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
        completer = ChatCompleter(list(COMMANDS), folder)
        self._screen = Screen(self._live_region, lambda: self._cards.open, self._interrupt, self._show_call, completer)
        self._shell = ShellCommands(folder, Credentials(config.pass_env, config.encryption_keys), self._screen.print)
        self._attachments = Attachments(folder, files)
        self._messages = WaitingMessages()
        self._live = Live()
        self._outbox: asyncio.Queue[Callable[[], Awaitable[object]]] = asyncio.Queue()
        """The actions that `_deliver` is to run, in order."""
        self._unlogged: dict[str, str] = {}
        """What was typed and is not in the log yet, by input id."""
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
                self._say(prompt)
            try:
                await first_to_end(self._read(), self._deliver(), attached.stay(self))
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
        try:
            await asyncio.wait_for(self._outbox.join(), _DELIVERY_SECONDS)
        except TimeoutError:
            raise DawamError("some input was not delivered:\n" + "\n".join(self._unlogged.values())) from None

    async def _deliver(self) -> None:
        """Run the outbox's actions one at a time, so that inputs arrive in the order in which they were typed.

        Every server error is retried, and not only an outage, since what was typed must not be lost.
        """
        while True:
            action = await self._outbox.get()
            while True:
                try:
                    await action()
                except ServerError:
                    await asyncio.sleep(POLL_SECONDS)
                    continue
                except DawamError as error:
                    self._screen.print(Line(f"! {error}", "red"))
                break
            self._outbox.task_done()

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
            if not isinstance(item, Received):  # A user's message is printed when it stops waiting.
                lines += self._feed.lines_for(item)
        if max_lines and len(lines) > max_lines:
            lines = [Line(f"… the rest is in: {command('log', self._target.session)}", "dim"), *lines[-max_lines:]]
        for item in items:
            if isinstance(item, Received | Rejected) and item.id in self._unlogged:
                del self._unlogged[item.id]
            elif isinstance(item, Answered):
                self._unlogged = {key: text for key, text in self._unlogged.items() if key not in item.inputs}
        self._cards.reopen(items)
        self._screen.print(*lines)

    def _print_cards(self) -> None:
        cards = self._cards.open
        self._screen.print(*(line for card in cards if card not in self._printed for line in card.lines))
        self._printed = {*cards, *self._cards.answered}

    def _live_region(self) -> tuple[str, list[Line]]:
        """The reply that is being streamed, and the lines below it."""
        state, live = self._attached.state, self._live
        lines = self._messages.rows() + self._attachments.rows()
        if self._shell.command:
            lines.append(Line(f"! {one_line(self._shell.command, 60)} runs. Esc ends it", "magenta"))
        if self._target.hosting and live.unserved_queue == self._target.queue:
            lines.append(Line("Starting a background worker…", "dim"))
        elif notice := live_notice(live):
            lines.append(notice)
        model = state.configuration.model if state.configuration else self._target.model
        if self._cards.is_halted:
            return "", [*lines, Line(f"stopped · {model} · Ctrl-D leaves · /help", "dim")]
        hurry = "Ctrl-S sends now" if self._messages and state.turns.current else None
        hints = [model, hurry, None if state.idle else "Esc interrupts", "Ctrl-D leaves", "/help"]
        lines += [*in_progress_lines(state, live.output), Line(" · ".join(filter(None, hints)), "dim")]
        return streamed_text(state, live), lines

    # What the user types

    def _handle_line(self, text: str) -> None:
        if text and self._answer_undo(text):
            return
        answering, words = self._screen.answering, text.split()
        question = answering if answering and answering.is_question else None
        if not answering and self._held() and text.lower() in DECISIONS:
            raise UsageError(f"{self._held()[0]} came up after you began to type. Read it, and answer again")
        match words:
            case []:
                if self._screen.is_urgent and self._messages and self._attached.state.turns.current:
                    # A waiting message cannot be made urgent, so send an urgent one. The next turn has both.
                    self._say(_HURRY)
            case _ if text.startswith("!") and not question:
                self._shell.start(text[1:].strip())
            case ["/approve" | "/deny" as name, *rest]:
                self._decide(rest, approve=name == "/approve")
            case ["/answer", call_id, _, *_]:
                self._answer(_call_id(call_id), text.split(maxsplit=2)[2])
            case ["/say", _, *_]:
                self._say(text.split(maxsplit=1)[1])
            case ["/attach"]:
                self._attachments.take()
            case ["/attach", *_]:
                self._attachments.add(text.split(maxsplit=1)[1])
            case ["/cancel", call_id]:
                self._control(inbox.CancelCall(call_id=_call_id(call_id)))
            case ["/continue"]:
                self._control(inbox.Continue())
            case ["/model", model]:
                self._change({"model": model})
            case ["/effort", level]:
                if level not in get_args(Effort):
                    raise UsageError(f"an effort is one of: {', '.join(get_args(Effort))}")
                self._change({"effort": level})
                self._screen.print(Line(f"· The effort is now {level}", "dim"))
            case ["/show", *call] if len(call) < 2:
                self._show_call(*map(_call_id, call))
            case ["/status"]:
                attached = self._attached
                self._screen.print(*status_lines(attached.session, attached.state, attached.link, self._target.model))
            case ["/clear"]:
                self._clear()
            case ["/compact"]:
                self._control(inbox.Compact())
            case [name, *_] if name in rewind.COMMANDS:
                self._outbox.put_nowait(rewind.action(self._attached, words, self._screen.print, self._read_answer))
            case ["/help"]:
                rows = {f"{name} {arguments}": does for name, (arguments, does) in COMMANDS.items()} | _KEYS
                self._screen.print(Line("\n".join(f"{usage:<24}{does}" for usage, does in rows.items()), "dim"))
            case [name, *_] if name in COMMANDS:
                raise UsageError(f"write {name} {COMMANDS[name][0]}".strip())
            case [name, *_] if name.startswith("/") and name[1:].isalpha() and not os.path.lexists(name):
                raise UsageError(f"there is no command {name}. See /help")
            case _ if question:
                self._answer(question.call_id, text)
            case _ if answering and not self._screen.is_urgent:
                self._reply(answering, text)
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

    def _held(self) -> list[str]:
        return [card.call_id for card in self._cards.open if not card.is_question]

    def _reply(self, held: Card, text: str) -> None:
        if held not in self._cards.open:
            raise UsageError(f"{self._cards.why_closed(held.call_id)}\nNot sent: {text}")
        self._control(held.decision(text))
        self._cards.answered.add(held)

    def _decide(self, words: list[str], *, approve: bool) -> None:
        answering, held = self._screen.answering, self._held()
        # After /deny, the first word may be either a call or the start of the reason.
        names_a_call = bool(words) and (approve or _CALL_PATH.fullmatch(words[0]) or _call_id(words[0]) in held)
        if names_a_call:
            call_id = _call_id(words.pop(0))
        elif answering and not answering.is_question:
            call_id = answering.call_id
        elif held and approve and not answering:
            raise UsageError(f"{held[0]} came up after you began to type. Read it, and answer again")
        elif held:
            call_id = held[0]
        else:
            raise UsageError("no call awaits approval")
        denial = inbox.Deny(call_id=call_id, reason=" ".join(words) or None)
        self._control(inbox.Approve(call_id=call_id) if approve else denial)
        self._cards.answered |= {one for one in self._cards.open if one.call_id == call_id and not one.is_question}

    def _answer(self, call_id: str, text: str) -> None:
        asked = {one for one in self._cards.open if one.call_id == call_id and one.is_question}
        if not any(call.call_id == call_id for call in calls_of(self._attached.state)):
            raise UsageError(f"no call {call_id} waits for an answer\nNot sent: {text}")
        message = self._attached.control(building.checked(inbox.Complete, call_id=call_id, text=text))

        async def send() -> None:
            try:
                await self._send(message)
            except UsageError:
                self._cards.answered -= asked
                raise

        self._cards.answered |= asked
        self._outbox.put_nowait(send)

    def _say(self, text: str) -> None:
        delivery: inbox.Delivery | None = "interrupt" if self._screen.is_urgent else None
        files = self._attachments.take()
        message = self._attached.prompt(with_file_names(self._shell.with_output(text), files), delivery)
        self._unlogged[message.id] = shown = text_of(with_file_names(text, files))
        self._messages.typed(message.id, shown)
        self._outbox.put_nowait(partial(self._send, message, files))

    def _change(self, patch: SettingsPatch) -> None:
        self._outbox.put_nowait(partial(self._send, self._attached.change_of_settings(patch)))

    def _clear(self) -> None:
        """Begin a new conversation, by forking at the first item."""
        if self._attached.state.seq:
            self._control(inbox.ForkAt(at=1, keep_settings=True))

    def _show_call(self, call_id: str | None = None) -> None:
        async def show() -> None:
            items = await self._target.client.log(self._target.session) if self._attached.state.seq else []
            self._screen.print(*call_lines(items, call_id))

        if card := next((one for one in self._cards.open if one.call_id == call_id), None):
            self._screen.print(*card.lines)
        else:
            self._outbox.put_nowait(show)

    def _interrupt(self) -> None:
        """Cancel the first of these that there is: the undo's question, the user's command, the session's work."""
        if self._answer_undo(None):
            return
        if self._shell.stop():
            return
        has_work = not self._attached.state.idle or self._unlogged
        if has_work:
            self._control(inbox.Interrupt())

    def _control(self, control: inbox.Control) -> None:
        self._outbox.put_nowait(partial(self._send, self._attached.control(control)))

    async def _send(self, message: inbox.Input, files: Sequence[Path] = ()) -> None:
        try:
            if isinstance(message, inbox.ExternalInput):
                message = await uploaded(self._target.client, self._target.session, message, files)
            await self._attached.send(message)
        except ServerError:
            raise
        except DawamError as error:
            self._messages.drop(message.id)
            raise UsageError(f"{error}\nNot sent: {self._unlogged.pop(message.id, 'the command')}") from None
