"""`!command` in `chat`: a shell command that the user runs. Its output goes to the model with their next message."""

import asyncio
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dawam.activities.credentials import Credentials
from dawam.frontends.cli.text import Line
from dawam.session.errors import UsageError
from dawam.session.inputs.content import TextPart
from dawam.session.text import clean

_KEPT_BYTES = 16_000


class ShellCommands:
    """Runs one command at a time, with the user's rights. No rule or sandbox applies, since no model chose it."""

    def __init__(self, folder: Path, credentials: Credentials, show: Callable[[Line], None]) -> None:
        self._folder = folder
        self._credentials = credentials
        self._show = show
        self._running: asyncio.Task[None] | None = None
        self._unsent: list[TextPart] = []
        self.command: str | None = None
        """The command that is running."""

    def start(self, command: str) -> None:
        if not command:
            raise UsageError("write a command after the !, as in !git status")
        if self.command:
            raise UsageError("your last command still runs. Esc ends it")
        self.command = command
        self._show(Line(f"\n! {command}", "bold magenta"))
        self._running = asyncio.create_task(self._run(command))

    def stop(self) -> bool:
        """Stop the running command, and return whether there was one."""
        return bool(self._running and self._running.cancel())

    async def aclose(self) -> None:
        if self.stop() and self._running:
            await asyncio.wait([self._running])

    def take_output(self) -> list[TextPart]:
        """The output that the model has not been sent yet, as a text for each command."""
        outputs, self._unsent = self._unsent, []
        return outputs

    def put_back(self, outputs: list[TextPart]) -> None:
        self._unsent[:0] = outputs

    async def _run(self, command: str) -> None:
        output, ending = bytearray(), "stopped"
        try:
            ending = f"exit code {await self._collect(command, output)}"
        except (OSError, ValueError) as error:
            ending = f"not run: {error}"
        finally:
            self.command = None
            cut = "[Only the end is kept]\n" if len(output) > _KEPT_BYTES else ""
            text = f"{cut}{clean(output[-_KEPT_BYTES:].decode(errors='replace')).rstrip()}\n[{ending}]".lstrip("\n")
            self._show(Line("\n".join(f"    {row}" for row in text.split("\n"))))
            told = self._credentials.redact(clean(f"[I ran this myself: {command}]\n{text}"))
            self._unsent.append(TextPart(text=told, attached=True))

    async def _collect(self, command: str, output: bytearray) -> int:
        process = await asyncio.create_subprocess_exec(
            *("bash", "-c", command),
            cwd=self._folder,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )
        assert process.stdout
        try:
            while chunk := await process.stdout.read(_KEPT_BYTES):
                # The one extra byte shows that the start was dropped.
                output[:] = (output + chunk)[-_KEPT_BYTES - 1 :]
            return await process.wait()
        except asyncio.CancelledError:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
            raise
