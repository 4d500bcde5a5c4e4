"""`dawam chat`: a client that follows a session and sends to it. A background worker does the work."""

import asyncio
import os
import re
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from .. import sending
from ..connection import ServerError
from ..presence import holding
from ..session import inbox
from ..session.errors import DawamError, UsageError
from ..session.forks import current_branch
from ..session.items import Answered, Item, Received, input_id
from ..session.state import State
from ..session.text import one_line
from ..store.follower import Follower
from ..store.live import Live, with_live
from .chat_screen import Screen
from .flags import Flags
from .hosting import Hosting, local_file
from .narration import Line, Narrator, activity, live_notice
from .serving import WATCH_INTERVAL, background_log, is_served, start_background_worker
from .target import Target, find_target
from .text import command, note

COMMANDS = {
    "/approve": ("[CALL]", "let a held call run (or type y)"),
    "/deny": ("[CALL] [REASON]", "refuse it (or type n)"),
    "/cancel": ("CALL", "cancel one call"),
    "/continue": ("", "carry on after a failure, limit or fork"),
    "/model": ("PROVIDER:NAME", "change the model"),
    "/compact": ("", "summarize earlier turns"),
    "/fork": ("[SEQ [NEW]]", "go back to an item, in place or as a new session"),
    "/detach": ("", "leave, and let the work go on (or Ctrl-D)"),
    "/help": ("", "show this"),
}
_KEYS = {"Esc": "cancel the request and all calls", "Alt-Enter": "begin a new line"}
_RECALLED_LINES = 200
_DELIVERY_SECONDS = 10
_RESTART_SECONDS = 10


async def chat(flags: Flags) -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("chat needs a terminal. In a script, use: dawam run")
    target = await find_target(flags)
    connection, session = target.connection, target.session
    with connection.explaining(), holding(local_file(connection.config, session, "attached"), shared=True):
        await target.prepare(needs_key=True)
        await _Chat(target).run()
        if not (await sending.locate(connection, session)).exists:
            local_file(connection.config, session, "json").unlink(missing_ok=True)
            return
    note(f"Any work goes on in the background. To come back: {command('chat', '--session', session)}")


def _call_id(word: str) -> str:
    """`3` is short for `call00003`."""
    return f"call{word:0>5}" if word.isdecimal() else word


class _Chat:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._follower = Follower(target.connection.logs, target.session, target.tail)
        self._narrator = Narrator(State())
        self._screen = Screen(self._now, self._interrupt, list(COMMANDS))
        self._live = Live()
        self._settings = target.settings
        self._outbox: asyncio.Queue[Callable[[], Awaitable[object]]] = asyncio.Queue()
        self._unlogged: dict[str, str] = {}
        self._shown_requests: set[str] = set()

    async def run(self) -> None:
        target = self._target
        link = target.connection.link(target.session)
        self._screen.print(Line(f"Session {target.session}" + (f" · Temporal UI: {link}" if link else ""), "dim"))
        self._show(current_branch(await target.connection.logs.read(target.tail)), _RECALLED_LINES)
        with self._screen:
            if self._settings and not self._follower.state.idle:
                settings, self._settings = self._settings, {}
                self._control(inbox.ChangeSettings(settings=settings))
            tasks = [asyncio.create_task(job()) for job in (self._read, self._follow, self._deliver, self._keep_served)]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def _read(self) -> None:
        while (text := await self._screen.read()) not in (None, "/detach", "/quit", "/exit"):
            try:
                self._take(text or "")
            except DawamError as error:
                self._screen.print(Line(f"! {error}", "red"))
        try:
            await asyncio.wait_for(self._outbox.join(), _DELIVERY_SECONDS)
        except TimeoutError:
            raise DawamError("not all was delivered:\n" + "\n".join(self._unlogged.values())) from None

    async def _follow(self) -> None:
        connection = self._target.connection
        history, interval = connection.logs.history, connection.config.stream_interval
        async for update in with_live(self._follower, history, interval, forever=True):
            if isinstance(update, Live):
                self._live = update
            else:
                self._show(update)
            self._screen.refresh()

    async def _deliver(self) -> None:
        """One at a time, so that inputs arrive in the order they were typed."""
        while True:
            action = await self._outbox.get()
            while True:
                try:
                    await action()
                except ServerError:
                    await asyncio.sleep(WATCH_INTERVAL)
                    continue
                except DawamError as error:
                    self._screen.print(Line(f"! {error}", "red"))
                break
            self._outbox.task_done()

    async def _keep_served(self) -> None:
        target, worker = self._target, None
        while True:
            if worker and worker.poll():
                log = background_log(target.connection, target.session)
                self._screen.print(Line(f"! The background worker ended, and will be restarted. {log}", "red"))
                await asyncio.sleep(0 if worker.returncode < 0 else _RESTART_SECONDS)
            if target.hosting and not (worker and worker.returncode is None):
                worker = None
                with suppress(ServerError):
                    if not await is_served(target.connection, target.session, target.queue):
                        worker = start_background_worker(target.connection, target.session, target.queue)
            await asyncio.sleep(WATCH_INTERVAL)

    def _show(self, items: list[Item], most: int | None = None) -> None:
        lines: list[Line] = []
        for item in items:
            lines += [Line("")] * isinstance(item, Received) + self._narrator.tell(item)
        if most and len(lines) > most:
            lines = [Line(f"… the rest is in: {command('log', self._target.session)}", "dim"), *lines[-most:]]
        for item in items:
            self._unlogged.pop(input_id(item) or "", None)
        lines += [self._narrator.request(call_id) for call_id in self._held() if call_id not in self._shown_requests]
        self._shown_requests = set(self._held())
        self._screen.print(*lines)

    def _now(self) -> tuple[str, list[Line]]:
        state, live = self._follower.state, self._live
        lines = [Line(f"> {one_line(text, 200)}", "dim") for text in self._unlogged.values()]
        if self._target.hosting and live.waiting_for == f"a worker on the queue {self._target.queue}":
            lines.append(Line("Starting a background worker…", "dim"))
        elif notice := live_notice(live):
            lines.append(notice)
        model = state.configuration.model if state.configuration else self._target.model
        hints = [model, None if state.idle else "Esc interrupts", "Ctrl-D leaves", "/help"]
        lines += [*activity(state), Line(" · ".join(filter(None, hints)), "dim")]
        if held := self._held():
            lines.append(Line(f"Run {held[0]}? Type y or n, or /deny REASON", "bold yellow"))
        return live.text if state.turn and state.turn.number == live.turn else "", lines

    def _held(self) -> list[str]:
        return [call_id for call_id, call in self._follower.state.calls.items() if call.held]

    def _take(self, text: str) -> None:
        held, words = self._held(), text.split()
        if held and text.lower() in ("y", "yes", "n", "no"):
            words = ["/approve" if text.lower().startswith("y") else "/deny"]
        match words:
            case []:
                pass
            case ["/approve" | "/deny" as name, *rest]:
                if not held:
                    raise UsageError("no call awaits approval")
                call_id = held[0]
                if rest and (name == "/approve" or re.fullmatch(r"call\d+", rest[0]) or _call_id(rest[0]) in held):
                    call_id = _call_id(rest.pop(0))
                denial = inbox.Deny(call_id=call_id, reason=" ".join(rest) or None)
                self._control(inbox.Approve(call_id=call_id) if name == "/approve" else denial)
            case ["/cancel", call_id]:
                self._control(inbox.CancelCall(call_id=_call_id(call_id)))
            case ["/continue"]:
                self._control(inbox.Continue())
            case ["/model", model]:
                self._control(inbox.ChangeSettings(settings={"model": model}))
            case ["/compact"]:
                self._control(inbox.Compact())
            case ["/fork"]:
                self._outbox.put_nowait(self._list_fork_points)
            case ["/fork", seq] if seq.isdecimal():
                self._control(sending.checked(inbox.ForkAt, at=int(seq)))
            case ["/fork", seq, new] if seq.isdecimal():
                self._outbox.put_nowait(partial(self._fork_beside, int(seq), new))
            case ["/help"]:
                rows = {f"{name} {arguments}": does for name, (arguments, does) in COMMANDS.items()} | _KEYS
                self._screen.print(Line("\n".join(f"{usage:<24}{does}" for usage, does in rows.items()), "dim"))
            case [name, *_] if name in COMMANDS:
                raise UsageError(f"write {name} {COMMANDS[name][0]}".strip())
            case [name, *_] if name.startswith("/") and name[1:].isalpha() and not os.path.lexists(name):
                raise UsageError(f"there is no command {name}. See /help")
            case _:
                message = sending.external(text)
                self._unlogged[message.id] = text
                self._outbox.put_nowait(partial(self._send, message))

    def _interrupt(self) -> None:
        if not self._follower.state.idle or self._unlogged:
            self._control(inbox.Interrupt())

    def _control(self, control: inbox.Control) -> None:
        self._outbox.put_nowait(partial(self._send, sending.control(control)))

    async def _send(self, message: inbox.Input) -> None:
        target = self._target
        try:
            await target.client._deliver(target.session, message, self._settings)
        except UsageError as error:
            raise UsageError(f"{error}\nNot sent: {self._unlogged.pop(message.id, 'the command')}") from None
        self._settings = {}

    async def _list_fork_points(self) -> None:
        items = await self._target.client.log(self._target.session)
        answers = [item for item in items if isinstance(item, Answered) and item.state == "answered" and item.text]
        rows = [f"/fork {item.seq}  after: {one_line(item.text, 60)}" for item in answers[-10:]]
        self._screen.print(Line("\n".join(rows) or "There is no answer to go back to. See: dawam log", "dim"))

    async def _fork_beside(self, seq: int, new: str) -> None:
        target = self._target
        await target.client.fork(target.session, seq, new=new)
        if hosting := Hosting.load(target.connection.config, target.session):
            hosting.model_copy(update={"session": new}).save(target.connection.config)
        self._screen.print(Line(f"· Forked at {seq}. To open it: {command('chat', '--session', new)}", "dim"))
