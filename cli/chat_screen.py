"""The terminal of `dawam chat`: lines that scroll, then what is live, then a prompt that is always usable."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from prompt_toolkit import ANSI, PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.shortcuts import CompleteStyle
from rich.console import Console

from .display import current, drawn
from .narration import Line

_ESCAPE_SECONDS = 0.1
"""How long Esc waits to see whether it begins another key."""


class Screen:
    def __init__(
        self, now: Callable[[], tuple[str, list[Line]]], interrupt: Callable[[], None], commands: list[str]
    ) -> None:
        self._now = now
        self._interrupt = interrupt
        self._console = Console(force_terminal=True)
        self._stack = ExitStack()
        keys = KeyBindings()
        keys.add("escape")(lambda _: interrupt())
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._prompt: PromptSession[str] = PromptSession(
            self._message,
            key_bindings=keys,
            completer=WordCompleter(commands, sentence=True),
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

    def _message(self) -> ANSI:
        with self._console.capture() as captured:
            self._console.line()
            self._console.print(current(self._console, *self._now()))
        return ANSI(captured.get() + "> ")
