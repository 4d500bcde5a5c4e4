"""What `dawam run` shows while it waits: a live display at a terminal, and plain lines otherwise."""

import asyncio
import os
import sys
import termios
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from .. import sending
from ..session import inbox
from ..session.items import Answered, Item, Responded
from ..store.follower import Follower
from ..store.live import Live
from .narration import Line, Narrator, activity, live_notice, usage_line
from .target import Target
from .text import command, note, out

if TYPE_CHECKING:
    from .display import Display


class Progress:
    def __init__(self, target: Target, follower: Follower, *, json: bool) -> None:
        self._target = target
        self._follower = follower
        self._json = json
        self._narrator = Narrator(follower.state)
        self._live = Live()
        self._display: Display | None = None
        self._can_ask = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
        self._asking: str | None = None
        self._told: set[str] = set()
        self._sending: set[asyncio.Task[str]] = set()

    def __enter__(self) -> Self:
        if sys.stderr.isatty() and not (self._json and sys.stdout.isatty()):
            from .display import Display

            self._display = Display(self._now)
            self._display.start()
        self._seek_approvals()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._end_question()
        if self._display:
            self._display.stop()

    def introduce(self) -> None:
        session = self._target.session
        link = self._target.connection.link(session)
        note(f"Session {session}" + (f" · Temporal UI: {link}" if link else ""))

    def say(self, text: str, style: str = "dim") -> None:
        self._print(Line(text, style))

    def show(self, items: Sequence[Item], own_input: str | None = None) -> None:
        # The answer is printed once, on stdout.
        final = any(
            isinstance(item, Answered) and item.state == "answered" and own_input in item.inputs for item in items
        )
        for item in items:
            if self._json:
                out(item.to_json().decode())
            lines = self._narrator.tell(item, own_input)
            if not (final and isinstance(item, Responded)):
                for line in lines:
                    self._print(line)
        self._seek_approvals()

    def update(self, live: Live) -> None:
        if (notice := live_notice(live)) and (live.waiting_for, live.retry_at) != (
            self._live.waiting_for,
            self._live.retry_at,
        ):
            self._print(notice)
        self._live = live

    def answer(self, text: str) -> None:
        if self._follower.state.turns:
            note(usage_line(self._follower.state))
        if self._json:
            return
        configuration = self._follower.state.configuration
        if sys.stdout.isatty() and not (configuration and configuration.settings.output_schema):
            from .display import print_markdown

            print_markdown(text)
        else:
            out(text)

    def _now(self) -> tuple[str, list[Line]]:
        state, live = self._follower.state.draft(), self._live
        return live.text if state.turn and state.turn.number == live.turn else "", activity(state)

    def _print(self, line: Line) -> None:
        if self._display:
            self._display.print(line)
        else:
            note(line.text)

    def _seek_approvals(self) -> None:
        session = self._target.session
        held = [call_id for call_id, call in self._follower.state.calls.items() if call.held]
        if self._asking and self._asking not in held:
            self._end_question()
        for call_id in held:
            if call_id in self._told or self._asking:
                continue
            self._told.add(call_id)
            self._print(self._narrator.request(call_id, self._target.tail.items))
            if self._can_ask:
                self._ask(call_id)
            else:
                approve, deny = command("approve", session, call_id), command("deny", session, call_id)
                self.say(f"  Answer with: {approve}\n           or: {deny} --reason TEXT")

    def _ask(self, call_id: str) -> None:
        self._asking = call_id
        if self._display:
            self._display.stop()
        # What was typed before the question was shown is no answer to it.
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        self.say(f"Run {call_id}? Type y, or n, or a reason to deny it, then Enter.", "bold yellow")
        asyncio.get_running_loop().add_reader(sys.stdin, self._read_reply, call_id)

    def _read_reply(self, call_id: str) -> None:
        typed = os.read(sys.stdin.fileno(), 65536)
        reply = typed.decode(errors="replace").strip()
        if not typed:
            self._can_ask = False
            self._told.discard(call_id)
        elif not reply:
            return
        else:
            reason = None if reply.lower() in ("n", "no") else reply
            yes = reply.lower() in ("y", "yes")
            message = sending.control(
                inbox.Approve(call_id=call_id) if yes else inbox.Deny(call_id=call_id, reason=reason)
            )
            target = self._target
            self._sending.add(
                asyncio.create_task(sending.deliver(target.connection, target.session, message, target.queue))
            )
        self._end_question()
        self._seek_approvals()

    def _end_question(self) -> None:
        if self._asking:
            self._asking = None
            asyncio.get_running_loop().remove_reader(sys.stdin)
            if self._display:
                self._display.start()
