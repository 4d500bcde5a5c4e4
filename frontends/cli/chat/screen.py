"""The terminal of `dawam chat`: scrolling lines, a live region below them, and a prompt that always works."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Self

from prompt_toolkit import ANSI, PromptSession
from prompt_toolkit.buffer import CompletionState
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.filters import Condition, has_completions
from prompt_toolkit.input.vt100 import Vt100Input
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.validation import Validator
from rich.console import Console

from dawam.frontends.cli.render.cards import READING_SECONDS, Card
from dawam.frontends.cli.render.display import draw_live_region, renderable
from dawam.frontends.cli.text import Line

from .completion import ChatCompleter
from .pastes import Pastes

_ESCAPE_SECONDS = 0.1
"""How long Esc waits to see whether it begins another key."""
_CUT_MARKER = "A paste's marker is cut. Delete the rest, or undo with Ctrl-_"


class _RawInput(Vt100Input):
    """Stays raw while a line is printed. A terminal in cooked mode turns Enter into Ctrl-J, which would not send."""

    def cooked_mode(self) -> AbstractContextManager[None]:
        return nullcontext()


class Screen:
    """Draws the chat and reads the user's lines.

    A card can appear while the user types, and what they typed must not approve a call that they have not read. So a
    line answers only the card whose prompt was showing when the line was begun. A card gets its prompt READING_SECONDS
    after it comes first in line, so that keys that are typed ahead or pressed twice answer nothing.
    """

    def __init__(
        self,
        live_region: Callable[[], tuple[str, list[Line]]],
        cards: Callable[[], list[Card]],
        interrupt: Callable[[], None],
        show_last: Callable[[], None],
        completer: ChatCompleter,
    ) -> None:
        self.answering: Card | None = None
        """The card that the current line answers."""
        self.is_urgent = False
        """Whether the last line was sent with Ctrl-S, which interrupts the model's request."""
        self.pastes = Pastes()
        self._first: Card | None = None
        self._first_since = 0.0
        self._behind: list[Card] = []
        self._live_region = live_region
        self._cards = cards
        self._interrupt = interrupt
        self._console = Console(force_terminal=True)
        self._stack = ExitStack()
        self._input = _RawInput(sys.stdin)
        self._prompt: PromptSession[str] = PromptSession(
            self._message,
            key_bindings=self._keys(show_last),
            completer=completer,
            # The library keeps room for its menu whenever this is true.
            complete_while_typing=Condition(lambda: completer.applies_to(self._prompt.default_buffer.document)),
            validator=Validator.from_callable(self.pastes.are_whole, _CUT_MARKER, move_cursor_to_end=True),
            validate_while_typing=False,
            erase_when_done=True,
            refresh_interval=0.5,
            input=self._input,
        )
        self._prompt.app.ttimeoutlen = self._prompt.app.timeoutlen = _ESCAPE_SECONDS

    def __enter__(self) -> Self:
        self._stack.enter_context(self._input.raw_mode())
        self._stack.enter_context(patch_stdout(raw=True))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def typed(self) -> str:
        """The line that is being typed."""
        return self._prompt.default_buffer.text

    async def read(self) -> str | None:
        """The next line typed, or None to leave. Ctrl-C clears a line, and on an empty one interrupts the work."""
        # A line that was typed ahead is read before the prompt is drawn again.
        self.answering = self._next_to_answer()
        self.is_urgent = False
        try:
            return (await self._prompt.prompt_async(handle_sigint=False)).strip()
        except EOFError:
            return None
        except KeyboardInterrupt:
            if not self.typed:
                self._interrupt()
                self.print(Line("To leave, press Ctrl-D.", "dim"))
            return ""

    def print(self, *lines: Line) -> None:
        with self._console:
            for line in lines:
                self._console.print(renderable(line))

    def refresh(self) -> None:
        self._prompt.app.invalidate()

    def _keys(self, show_last: Callable[[], None]) -> KeyBindings:
        keys = KeyBindings()

        def marker_before_cursor() -> str:
            return self.pastes.marker_at_end(self._prompt.default_buffer.document.text_before_cursor)

        @keys.add("c-j")
        @keys.add("escape", "enter")
        def begin_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        @keys.add("backspace", filter=Condition(lambda: bool(marker_before_cursor())))
        def delete_paste(event: KeyPressEvent) -> None:
            event.current_buffer.delete_before_cursor(len(marker_before_cursor()))

        keys.add(Keys.BracketedPaste)(lambda event: event.current_buffer.insert_text(self.pastes.fold(event.data)))
        keys.add("escape", filter=has_completions)(lambda event: event.current_buffer.cancel_completion())
        keys.add("escape", filter=~has_completions)(lambda _: self._interrupt())
        keys.add("c-s")(self._send_now)
        keys.add("c-o")(lambda _: show_last())
        keys.add("tab")(_complete)
        return keys

    def _send_now(self, event: KeyPressEvent) -> None:
        self.is_urgent = event.current_buffer.validate()
        event.current_buffer.validate_and_handle()

    def _next_to_answer(self) -> Card | None:
        """The first open card, once it has been first for long enough to be read."""
        cards = self._cards()
        first = next(iter(cards), None)
        if first != self._first:
            self._first, self._first_since = first, time.monotonic()
            # Print the card again, so that the one nearest to the prompt is the one that it asks about.
            is_among_others = len(cards) > 1 or first in self._behind
            if first and is_among_others:
                self.print(*first.lines)
        self._behind = cards[1:]
        return first if time.monotonic() - self._first_since >= READING_SECONDS else None

    def _message(self) -> ANSI:
        """The live region and the prompt. prompt_toolkit calls this at each redraw."""
        streamed, lines = self._live_region()
        first = self._next_to_answer()
        if not self.typed:
            self.answering = first
        card = self.answering
        if card and card.is_question:
            lines.append(Line(f"Answer {card.call_id}, or send a message with /say TEXT", "bold yellow"))
        elif card:
            lines.append(Line(f"{card.prompt}, or /say TEXT", "bold yellow"))
        elif first:
            lines.append(Line(f"To answer {first.call_id}, first send or clear this line", "yellow"))
        with self._console.capture() as captured:
            self._console.line()
            self._console.print(draw_live_region(self._console, streamed, lines))
        return ANSI(captured.get() + ("answer> " if card and card.is_question else "> "))


def _complete(event: KeyPressEvent) -> None:
    """Take the only match, or else go to the next. Once it is taken, a folder's own paths can be completed."""
    buffer = event.current_buffer
    if (menu := buffer.complete_state) and menu.current_completion and len(menu.completions) > 1:
        buffer.complete_next()
        return
    # The library searches in the background, and would lose a Tab that comes before it has the matches.
    matches = list(buffer.completer.get_completions(buffer.document, CompleteEvent()))
    if len(matches) == 1:
        buffer.apply_completion(matches[0])
    elif matches:
        buffer.complete_state = CompletionState(buffer.document, matches)
        buffer.complete_next()
