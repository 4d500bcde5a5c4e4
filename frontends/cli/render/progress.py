"""What `dawam run` shows while it waits: a live display at a terminal, and plain lines otherwise."""

import asyncio
import os
import sys
import termios
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from dawam.frontends.cli.text import Line, command, note, out
from dawam.local.actions.calls import is_run_by_a_person
from dawam.local.attached import AttachedSession
from dawam.session.errors import DawamError, UsageError
from dawam.session.inputs import inbox
from dawam.session.log.items import Answered, Heard, Item, Responded
from dawam.store.live import Live

from .cards import READING_SECONDS, Card, Cards
from .feed import Feed, in_progress_lines, live_notice, streamed_text
from .formatting import usage_line

if TYPE_CHECKING:
    from .display import Display

_NOBODY_TO_ASK = "Leaving the sandbox takes a person's approval, and this run has no terminal to ask at."
_HOW_TO_ALLOW = (
    "To allow it, run at a terminal, add --detach and use `dawam approve`, or add --allow 'Unsandboxed(COMMAND)'."
)


class Progress:
    """Prints what the session does, and handles its cards.

    With a user at a terminal, it asks about one card at a time and reads the reply from stdin. Otherwise it prints each
    card with the commands that answer it, except that it denies a call that asks to leave the sandbox.
    """

    def __init__(self, attached: AttachedSession, *, json: bool) -> None:
        self._attached = attached
        self._json = json
        self._feed = Feed(attached.session, attached.state, lambda _: command("log", attached.session))
        self._cards = Cards(attached, self._present_cards)
        self._last_notice: str | None = None
        self._live = Live()
        self._display: Display | None = None
        self.can_ask = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty() and is_run_by_a_person()
        self._denies_unsandboxed = not self.can_ask
        self._asking: Card | None = None
        self._reading_timer: asyncio.TimerHandle | None = None
        """Runs while the user reads a new card. No reply is taken until it fires."""
        self._announced: set[Card] = set()
        self._sending: set[asyncio.Task[None]] = set()

    def __enter__(self) -> Self:
        prints_json_to_terminal = self._json and sys.stdout.isatty()
        if sys.stderr.isatty() and not prints_json_to_terminal:
            from .display import Display

            self._display = Display(self._live_region)
            self._display.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cards.diff_wait.close()
        self._end_question()
        if self._display:
            self._display.stop()

    def print_heading(self) -> None:
        session, link = self._attached.session, self._attached.link
        note(f"Session {session}" + (f" · Temporal UI: {link}" if link else ""))

    def say(self, text: str, style: str = "dim") -> None:
        self._print(Line(text, style))

    def show(self, items: Sequence[Item], own_input: str | None = None) -> None:
        has_answer = any(
            isinstance(item, Answered) and item.state == "answered" and own_input in item.inputs for item in items
        )
        self._cards.reopen(items)
        for item in items:
            if self._json:
                out(item.to_json().decode())
            lines = self._feed.lines_for(item, own_input)
            # The answer is printed only once, on stdout.
            is_answer = has_answer and isinstance(item, Responded)
            # Subagents' bulletins would push a card off the screen, and break up the reply as it is typed.
            would_disturb = self._asking and isinstance(item, Heard)
            if not (is_answer or would_disturb):
                for line in lines:
                    self._print(line)
        card = self._asking if self._asking in self._cards.open else None
        if card and any(isinstance(item, Responded) and item.text for item in items):
            # The model's text may have pushed the card away, or may look like a card.
            self._show_card(card)

    async def refresh_cards(self) -> None:
        """Ask the user about held calls and questions, or else print how to answer them."""
        await self._cards.refresh()
        self._present_cards()

    def stop_asking(self) -> None:
        self.can_ask = False
        self._end_question()

    def update(self, live: Live) -> None:
        notice = live_notice(live)
        is_new = (live.waiting_for, live.retry_at) != (self._live.waiting_for, self._live.retry_at)
        is_new |= live.notice not in (None, self._last_notice)
        self._last_notice = live.notice or self._last_notice
        if notice and is_new:
            self._print(notice)
        self._live = live

    def answer(self, text: str) -> None:
        if self._attached.state.turns.count:
            note(usage_line(self._attached.state))
        if self._json:
            return
        configuration = self._attached.state.configuration
        is_structured = configuration and configuration.settings.output_schema
        if sys.stdout.isatty() and not is_structured:
            from .display import print_markdown

            print_markdown(text)
        else:
            out(text)

    def _live_region(self) -> tuple[str, list[Line]]:
        state, live = self._attached.state.draft(), self._live
        return streamed_text(state, live), in_progress_lines(state, live.output)

    def _print(self, line: Line) -> None:
        if self._display:
            self._display.print(line)
        else:
            note(str(line))

    def _present_cards(self) -> None:
        cards = self._cards.open
        self._announced &= set(cards)
        if self._asking and self._asking not in cards:
            self._end_question()
        if self._asking:
            return
        if self.can_ask and cards:
            self._ask(cards[0])
            return
        new = [card for card in cards if card not in self._announced]
        self._announced.update(new)
        for card in new:
            for line in card.lines:
                self._print(line)
            if self._denies_unsandboxed and self._asks_to_leave_sandbox(card):
                self._refuse(card)
            else:
                self.say(_how_to_answer(self._attached.session, card))

    def _asks_to_leave_sandbox(self, card: Card) -> bool:
        """With no sandbox at all, `run` starts only if its rules ask for approvals. Such calls stay held."""
        configuration = self._attached.state.configuration
        return card.unsandboxed and not (configuration and configuration.no_sandbox)

    def _refuse(self, card: Card) -> None:
        """Deny the call, since a script must not hang on an approval that its own rules did not ask for."""
        self.say(f"  Refused: {_NOBODY_TO_ASK} {_HOW_TO_ALLOW}", "yellow")
        self._cards.answered.add(card)
        denial = inbox.Deny(call_id=card.call_id, reason=f"{_NOBODY_TO_ASK} Do without, or say what you need.")
        self._sending.add(asyncio.create_task(self._send(card, denial, "the refusal")))

    def _ask(self, card: Card) -> None:
        """Only one card is asked about at a time, so the prompt always refers to the card just above it."""
        self._asking = card
        if self._display:
            self._display.stop()
        self._reading_timer = asyncio.get_running_loop().call_later(READING_SECONDS, self._listen, card)
        self._show_card(card)

    def _show_card(self, card: Card) -> None:
        for line in card.lines:
            self._print(line)
        if not self._reading_timer:
            self._prompt(card)

    def _listen(self, card: Card) -> None:
        self._reading_timer = None
        # Discard what was typed before the user could have read the card.
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        self._prompt(card)
        asyncio.get_running_loop().add_reader(sys.stdin, self._read_reply, card)

    def _prompt(self, card: Card) -> None:
        how = f"Type your answer to {card.call_id}" if card.is_question else card.prompt
        self.say(f"{how}, then Enter.", "bold yellow")

    def _read_reply(self, card: Card) -> None:
        typed = os.read(sys.stdin.fileno(), 65536)
        reply = typed.decode(errors="replace").strip()
        if not typed:  # Stdin has closed.
            self.can_ask = False
        elif not reply:
            return
        else:
            try:
                control = inbox.Complete(call_id=card.call_id, text=reply) if card.is_question else card.decision(reply)
            except UsageError as error:
                self.say(f"! {error}", "red")
                return
            self._cards.answered.add(card)
            self._sending.add(asyncio.create_task(self._send(card, control, reply)))
        self._end_question()
        self._present_cards()

    async def _send(self, card: Card, control: inbox.Control, reply: str) -> None:
        try:
            await self._attached.send(self._attached.control(control))
        except DawamError as error:
            self.say(f"! {error}\nNot sent: {reply}", "red")
            self._cards.answered.discard(card)
            self._present_cards()

    def _end_question(self) -> None:
        if self._reading_timer:
            self._reading_timer.cancel()
        if self._asking:
            self._asking = None
            asyncio.get_running_loop().remove_reader(sys.stdin)
            if self._display:
                self._display.start()


def _how_to_answer(session: str, card: Card) -> str:
    if card.is_question:
        return f"  Answer with: {command('complete', session, card.call_id)} TEXT"
    approve, deny = command("approve", session, card.call_id), command("deny", session, card.call_id)
    return f"  Answer with: {approve}\n           or: {deny} --reason TEXT"
