"""`diff`, `undo` and `redo`, and `fork --files`."""

import sys
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from prompt_toolkit import PromptSession
from prompt_toolkit.output import create_output
from rich.console import Console
from rich.text import Text

from dawam.frontends.cli.arguments.flags import Flags
from dawam.frontends.cli.quiet import connect_quietly
from dawam.frontends.cli.render.changes import ANSWERS, diff_lines, diff_remarks, names, question_lines, restored_lines
from dawam.frontends.cli.text import Line, command, note, safe
from dawam.local.checkpoints import undo as local
from dawam.session.errors import UsageError

Show = Callable[..., None]
"""Prints lines."""
Read = Callable[[], Awaitable[str | None]]
"""Returns the next line that the user types, or None if they cancel."""


async def diff(session: str, *, everything: bool) -> None:
    found = await local.diff(await connect_quietly(), session, everything=everything)
    patch = found.patch
    for line in diff_remarks(found, everything=everything):
        note(line.text)
    if patch and sys.stdout.isatty():
        Console().print(Text("\n").join(Text(safe(one.text), one.style) for one in diff_lines(patch)), soft_wrap=True)
    else:
        # A line keeps its carriage return, without which the patch would not apply.
        parts = patch.decode(errors="backslashreplace").split("\r\n")
        sys.stdout.buffer.write("\r\n".join(map(safe, parts)).encode())


async def undo(session: str, *, force: bool) -> None:
    undoing = partial(local.undo, await connect_quietly(), session, force=force, choose=_at_terminal())
    await _print_report(undoing, "Took back", command("redo", session))


async def redo(session: str, *, force: bool) -> None:
    await _print_report(partial(local.redo, await connect_quietly(), session, force=force), "Brought back")


async def fork(session: str, at: int, new: str | None, flags: Flags, *, force: bool) -> None:
    if new is not None or flags.workspace:
        raise UsageError("--files rewinds the session's own workspace, so it cannot go with --as or --workspace")
    choices = {"settings": flags.settings(), "worker_settings": flags.worker_settings()}
    forking = partial(
        local.undo, await connect_quietly(), session, at=at, force=force, choose=_at_terminal(), **choices
    )
    await _print_report(forking, "Took back", command("redo", session))


async def restore_and_report(
    restore: Callable[[], Awaitable[local.Restored]], verb: str, way_back: str = ""
) -> list[Line]:
    """Run an undo or redo, and return its report. `way_back` is the command that reverses it."""
    try:
        lines = restored_lines(await restore(), verb)
    except local.ConflictError as error:
        raise UsageError(
            f"no file was touched, since later changes would be overwritten in: {names(error.paths)}. To do that "
            "anyway, add --force"
        ) from None
    except local.MovedError as error:
        raise UsageError(f"no file was touched, since {error}. To put the files back anyway, add --force") from None
    return [*lines, Line(f"To bring it back: {way_back}", "dim")] if way_back else lines


async def choose(show: Show, read: Read, question: local.Question) -> Collection[str]:
    """Ask which of the files that changed while a command ran are to be kept, and return their paths."""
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
        show(Line(f"That is not one of the choices. {ANSWERS}", "yellow"))
    raise UsageError("the undo was cancelled, and no file was touched")


def _at_terminal() -> local.Choose | None:
    """`choose` on this terminal, or None if there is no terminal to ask at."""

    async def read() -> str | None:
        prompt: PromptSession[str] = PromptSession(output=create_output(sys.stderr))
        try:
            return (await prompt.prompt_async("> ", handle_sigint=False)).strip()
        except (EOFError, KeyboardInterrupt):
            return None

    return partial(choose, _note, read) if sys.stdin.isatty() and sys.stderr.isatty() else None


def _note(*lines: Line) -> None:
    note("\n".join(line.text for line in lines))


async def _print_report(restore: Callable[[], Awaitable[local.Restored]], verb: str, way_back: str = "") -> None:
    _note(*await restore_and_report(restore, verb, way_back))
