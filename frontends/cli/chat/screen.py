"""The terminal of `dawam chat`: lines that scroll, then what is live, then a prompt that is always usable."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from prompt_toolkit import ANSI, PromptSession
from prompt_toolkit.completion import Completer
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.shortcuts import CompleteStyle
from rich.console import Console

from dawam.frontends.cli.render.display import current, drawn
from dawam.frontends.cli.render.line import Line
from dawam.frontends.cli.render.requests import READING_SECONDS, Request

_ESCAPE_SECONDS = 0.1
"""How long Esc waits to see whether it begins another key."""


class Screen:
    """A line can answer only the request whose prompt was on show when the line was begun. That is its addressee.

    A request gets its prompt a moment after its turn has come, so keys that are typed ahead or doubled answer nothing.
    """

    def __init__(
        self,
        now: Callable[[], tuple[str, list[Line]]],
        requests: Callable[[], list[Request]],
        interrupt: Callable[[], None],
        show_last: Callable[[], None],
        completer: Completer,
    ) -> None:
        self.addressee: Request | None = None
        self.is_urgent = False
        """Whether the last line was sent with the key that interrupts the request."""
        self._first: Request | None = None
        self._first_since = 0.0
        self._behind: list[Request] = []
        self._now = now
        self._requests = requests
        self._interrupt = interrupt
        self._console = Console(force_terminal=True)
        self._stack = ExitStack()
        keys = KeyBindings()
        keys.add("escape")(lambda _: interrupt())
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        keys.add("c-s")(self._send_now)
        keys.add("c-o")(lambda _: show_last())
        self._prompt: PromptSession[str] = PromptSession(
            self._message,
            key_bindings=keys,
            completer=completer,
            complete_while_typing=False,
            complete_style=CompleteStyle.READLINE_LIKE,
            erase_when_done=True,
            refresh_interval=0.5,
        )
        self._prompt.app.ttimeoutlen = self._prompt.app.timeoutlen = _ESCAPE_SECONDS

    def __enter__(self) -> Self:
        self._stack.enter_context(patch_stdout(raw=True))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    async def read(self) -> str | None:
        """The next line typed, or None to leave. Ctrl-C clears a line, and on an empty one interrupts the work."""
        # A line that was typed ahead is read before the prompt is drawn again.
        self.addressee = self._next_to_answer()
        self.is_urgent = False
        try:
            return (await self._prompt.prompt_async(handle_sigint=False)).strip()
        except EOFError:
            return None
        except KeyboardInterrupt:
            if not self._prompt.default_buffer.text:
                self._interrupt()
                self.print(Line("To leave, press Ctrl-D.", "dim"))
            return ""

    def print(self, *lines: Line) -> None:
        with self._console:
            for line in lines:
                self._console.print(drawn(line))

    def refresh(self) -> None:
        self._prompt.app.invalidate()

    def _send_now(self, event: KeyPressEvent) -> None:
        self.is_urgent = True
        event.current_buffer.validate_and_handle()

    def _next_to_answer(self) -> Request | None:
        requests = self._requests()
        first = next(iter(requests), None)
        if first != self._first:
            self._first, self._first_since = first, time.monotonic()
            # Of several cards, the one that is asked about must be the nearest to the prompt.
            if first and (requests[1:] or first in self._behind):
                self.print(*first.lines)
        self._behind = requests[1:]
        return first if time.monotonic() - self._first_since >= READING_SECONDS else None

    def _message(self) -> ANSI:
        (streamed, lines), first = self._now(), self._next_to_answer()
        if not self._prompt.default_buffer.text:
            self.addressee = first
        request = self.addressee
        if request and request.is_question:
            lines.append(Line(f"Answer {request.call_id}, or send a message with /say TEXT", "bold yellow"))
        elif request:
            lines.append(Line(f"{request.prompt}, or /say TEXT", "bold yellow"))
        elif first:
            lines.append(Line(f"To answer {first.call_id}, first send or clear this line", "yellow"))
        with self._console.capture() as captured:
            self._console.line()
            self._console.print(current(self._console, streamed, lines))
        return ANSI(captured.get() + ("answer> " if request and request.is_question else "> "))
