"""`diff`, `undo` and `redo`, and `fork --files`."""

import sys
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from prompt_toolkit import PromptSession
from prompt_toolkit.output import create_output
from rich.console import Console
from rich.text import Text

from dawam.frontends.cli.arguments.flags import Flags
from dawam.frontends.cli.connecting import connected
from dawam.frontends.cli.render.changes import ANSWERS, diff_lines, names, question_lines, restored_lines
from dawam.frontends.cli.render.line import Line
from dawam.frontends.cli.text import command, note, safe
from dawam.local.checkpoints import undo as local
from dawam.session.errors import UsageError

UNCHANGED = "The last task changed no file's content."

Show = Callable[..., None]
"""Prints lines."""
Read = Callable[[], Awaitable[str | None]]
"""Gives the next line that the person types, or None if they cancel."""


async def diff(session: str) -> None:
    if not (patch := await local.diff(await connected(), session)):
        note(UNCHANGED)
    elif sys.stdout.isatty():
        Console().print(Text("\n").join(Text(safe(one.text), one.style) for one in diff_lines(patch)), soft_wrap=True)
    else:
        # A line keeps its carriage return, without which the patch would not apply.
        parts = patch.decode(errors="backslashreplace").split("\r\n")
        sys.stdout.buffer.write("\r\n".join(map(safe, parts)).encode())


async def undo(session: str, *, force: bool) -> None:
    undoing = partial(local.undo, await connected(), session, force=force, choose=_at_terminal())
    await _tell(undoing, "Took back", command("redo", session))


async def redo(session: str, *, force: bool) -> None:
    await _tell(partial(local.redo, await connected(), session, force=force), "Brought back")


async def fork(session: str, at: int, new: str | None, flags: Flags, *, force: bool) -> None:
    if new is not None or flags.workspace:
        raise UsageError("--files rewinds the session's own workspace, so it cannot go with --as or --workspace")
    choices = {"settings": flags.settings(), "worker_settings": flags.worker_settings()}
    forking = partial(local.undo, await connected(), session, at=at, force=force, choose=_at_terminal(), **choices)
    await _tell(forking, "Took back", command("redo", session))


async def reported(restore: Callable[[], Awaitable[local.Restored]], did: str, way_back: str = "") -> list[Line]:
    try:
        lines = restored_lines(await restore(), did)
    except local.ConflictError as error:
        raise UsageError(
            f"no file was touched, since later changes would be overwritten in: {names(error.paths)}. To do that "
            "anyway, add --force"
        ) from None
    except local.MovedError as error:
        raise UsageError(f"no file was touched, since {error}. To put the files back anyway, add --force") from None
    return [*lines, Line(f"To bring it back: {way_back}", "dim")] if way_back else lines


async def choose(show: Show, read: Read, question: local.Question) -> Collection[str]:
    """Ask which of the files that changed during a command are to stay."""
    paths = question.paths
    show(*question_lines(question))
    while (answer := await read()) is not None and answer.lower() not in ("c", "cancel"):
        numbers = answer.replace(",", " ").split()
        if answer.lower() in ("y", "yes"):
            return ()
        if answer.lower() in ("n", "no"):
            return paths
        if numbers and all(one.isdecimal() and 0 < int(one) <= len(paths) for one in numbers):
            return [paths[int(one) - 1] for one in numbers]
        show(Line(f"That is no answer. {ANSWERS}", "yellow"))
    raise UsageError("the undo was cancelled, and no file was touched")


def _at_terminal() -> local.Choose | None:
    async def read() -> str | None:
        prompt: PromptSession[str] = PromptSession(output=create_output(sys.stderr))
        try:
            return (await prompt.prompt_async("> ", handle_sigint=False)).strip()
        except (EOFError, KeyboardInterrupt):
            return None

    return partial(choose, _note, read) if sys.stdin.isatty() and sys.stderr.isatty() else None


def _note(*lines: Line) -> None:
    note("\n".join(line.text for line in lines))


async def _tell(restore: Callable[[], Awaitable[local.Restored]], did: str, way_back: str = "") -> None:
    _note(*await reported(restore, did, way_back))
