"""What `dawam run` shows while it waits: a live display at a terminal, and plain lines otherwise."""

import asyncio
import os
import sys
import termios
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from dawam.frontends.cli.text import command, note, out
from dawam.local.actions.calls import is_run_by_a_person
from dawam.local.attached import AttachedSession
from dawam.session.errors import DawamError, UsageError
from dawam.session.inputs import inbox
from dawam.session.log.items import Answered, Heard, Item, Responded
from dawam.store.live import Live

from .line import Line
from .narration import Narrator, activity, live_notice, usage_line
from .requests import READING_SECONDS, Request, Requests

if TYPE_CHECKING:
    from .display import Display

_NOBODY_TO_ASK = "Leaving the sandbox takes a person's approval, and this run has no terminal to ask at."
_HOW_TO_ALLOW = (
    "To allow it, run at a terminal, add --detach and use `dawam approve`, or add --allow 'Unsandboxed(COMMAND)'."
)


class Progress:
    def __init__(self, attached: AttachedSession, *, json: bool) -> None:
        self._attached = attached
        self._json = json
        self._narrator = Narrator(attached.state, lambda _: command("log", attached.session))
        self._requests = Requests(attached, self._put_requests)
        self._live = Live()
        self._display: Display | None = None
        self.can_ask = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty() and is_run_by_a_person()
        self._refuses_to_leave = not self.can_ask
        self._asking: Request | None = None
        self._reading: asyncio.TimerHandle | None = None
        self._told: set[Request] = set()
        self._sending: set[asyncio.Task[None]] = set()

    def __enter__(self) -> Self:
        if sys.stderr.isatty() and not (self._json and sys.stdout.isatty()):
            from .display import Display

            self._display = Display(self._now)
            self._display.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._requests.diff_wait.close()
        self._end_question()
        if self._display:
            self._display.stop()

    def introduce(self) -> None:
        session, link = self._attached.session, self._attached.link
        note(f"Session {session}" + (f" · Temporal UI: {link}" if link else ""))

    def say(self, text: str, style: str = "dim") -> None:
        self._print(Line(text, style))

    def show(self, items: Sequence[Item], own_input: str | None = None) -> None:
        # The answer is printed once, on stdout.
        final = any(
            isinstance(item, Answered) and item.state == "answered" and own_input in item.inputs for item in items
        )
        self._requests.reopen(items)
        for item in items:
            if self._json:
                out(item.to_json().decode())
            lines = self._narrator.tell(item, own_input)
            # Busy agents would push a question off the screen, and break up the answer as it is typed.
            if not (final and isinstance(item, Responded)) and not (self._asking and isinstance(item, Heard)):
                for line in lines:
                    self._print(line)
        request = self._asking if self._asking in self._requests.open else None
        if request and any(isinstance(item, Responded) and item.text for item in items):
            # The model's text may have pushed the card away, or may look like a card.
            self._show_card(request)

    async def attend(self) -> None:
        """Put the held calls and the questions to the person, or else say how to answer them."""
        await self._requests.refresh()
        self._put_requests()

    def stop_asking(self) -> None:
        self.can_ask = False
        self._end_question()

    def update(self, live: Live) -> None:
        if (notice := live_notice(live)) and (live.waiting_for, live.retry_at) != (
            self._live.waiting_for,
            self._live.retry_at,
        ):
            self._print(notice)
        self._live = live

    def answer(self, text: str) -> None:
        if self._attached.state.turns.count:
            note(usage_line(self._attached.state))
        if self._json:
            return
        configuration = self._attached.state.configuration
        if sys.stdout.isatty() and not (configuration and configuration.settings.output_schema):
            from .display import print_markdown

            print_markdown(text)
        else:
            out(text)

    def _now(self) -> tuple[str, list[Line]]:
        state, live = self._attached.state.draft(), self._live
        return live.text if state.turns.current and state.turns.current.number == live.turn else "", activity(
            state, live.output
        )

    def _print(self, line: Line) -> None:
        if self._display:
            self._display.print(line)
        else:
            note(line.text)

    def _put_requests(self) -> None:
        requests = self._requests.open
        self._told &= set(requests)
        if self._asking and self._asking not in requests:
            self._end_question()
        if self._asking:
            return
        if self.can_ask and requests:
            self._ask(requests[0])
            return
        new = [request for request in requests if request not in self._told]
        self._told.update(new)
        for request in new:
            for line in request.lines:
                self._print(line)
            if self._refuses_to_leave and self._asks_to_leave(request):
                self._refuse(request)
            else:
                self.say(_how_to_answer(self._attached.session, request))

    def _asks_to_leave(self, request: Request) -> bool:
        """Where there is no sandbox at all, this command runs only because its rules ask for approvals."""
        configuration = self._attached.state.configuration
        return request.unsandboxed and not (configuration and configuration.no_sandbox)

    def _refuse(self, request: Request) -> None:
        """A script must not hang on a question that it has not asked for."""
        self.say(f"  Refused: {_NOBODY_TO_ASK} {_HOW_TO_ALLOW}", "yellow")
        self._requests.answered.add(request)
        denial = inbox.Deny(call_id=request.call_id, reason=f"{_NOBODY_TO_ASK} Do without, or say what you need.")
        self._sending.add(asyncio.create_task(self._send(request, denial, "the refusal")))

    def _ask(self, request: Request) -> None:
        """One at a time, so that the card above the prompt is the one that it asks about."""
        self._asking = request
        if self._display:
            self._display.stop()
        self._reading = asyncio.get_running_loop().call_later(READING_SECONDS, self._listen, request)
        self._show_card(request)

    def _show_card(self, request: Request) -> None:
        for line in request.lines:
            self._print(line)
        if not self._reading:
            self._prompt(request)

    def _listen(self, request: Request) -> None:
        self._reading = None
        # What was typed before the request could be read is no answer to it.
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        self._prompt(request)
        asyncio.get_running_loop().add_reader(sys.stdin, self._read_reply, request)

    def _prompt(self, request: Request) -> None:
        how = f"Type your answer to {request.call_id}" if request.is_question else request.prompt
        self.say(f"{how}, then Enter.", "bold yellow")

    def _read_reply(self, request: Request) -> None:
        typed = os.read(sys.stdin.fileno(), 65536)
        reply = typed.decode(errors="replace").strip()
        if not typed:
            self.can_ask = False
        elif not reply:
            return
        else:
            try:
                is_answer = request.is_question
                control = inbox.Complete(call_id=request.call_id, text=reply) if is_answer else request.decision(reply)
            except UsageError as error:
                self.say(f"! {error}", "red")
                return
            self._requests.answered.add(request)
            self._sending.add(asyncio.create_task(self._send(request, control, reply)))
        self._end_question()
        self._put_requests()

    async def _send(self, request: Request, control: inbox.Control, reply: str) -> None:
        try:
            await self._attached.send(self._attached.control(control))
        except DawamError as error:
            self.say(f"! {error}\nNot sent: {reply}", "red")
            self._requests.answered.discard(request)
            self._put_requests()

    def _end_question(self) -> None:
        if self._reading:
            self._reading.cancel()
        if self._asking:
            self._asking = None
            asyncio.get_running_loop().remove_reader(sys.stdin)
            if self._display:
                self._display.start()


def _how_to_answer(session: str, request: Request) -> str:
    if request.is_question:
        return f"  Answer with: {command('complete', session, request.call_id)} TEXT"
    approve, deny = command("approve", session, request.call_id), command("deny", session, request.call_id)
    return f"  Answer with: {approve}\n           or: {deny} --reason TEXT"
