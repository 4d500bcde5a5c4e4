"""The chat's commands that look at or return to an earlier point: `/diff`, `/undo`, `/redo` and `/fork`."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from dawam.client import building
from dawam.client.connection import ServerError
from dawam.frontends.cli.render.changes import diff_lines, diff_remarks
from dawam.frontends.cli.sessions.checkpoints import Read, Show, choose, restore_and_report
from dawam.frontends.cli.text import Line, command
from dawam.local.actions import control
from dawam.local.attached import AttachedSession
from dawam.local.checkpoints import undo
from dawam.local.checkpoints.fork_points import prompts
from dawam.local.target import Target
from dawam.session.errors import DawamError, UnknownSessionError, UsageError
from dawam.session.inputs import inbox
from dawam.session.text import one_line

COMMANDS = {
    "/diff": ("[--all]", "show what the last task changed in the files, or the whole session"),
    "/undo": ("[--force]", "undo the last task, in both the files and the conversation"),
    "/redo": ("[--force]", "reverse the last undo"),
    "/fork": ("[SEQ [NEW|--files]]", "go back: in place, as a new session, or with the files"),
}
_DIFF_LINES = 1000
_POINTS = 20


def action(attached: AttachedSession, words: Sequence[str], show: Show, read: Read) -> Callable[[], Awaitable[None]]:
    """Parse one of COMMANDS, and return a function that runs it. That prints with `show`, and asks with `read`."""
    target = attached.target
    connection, session, force = target.connection, target.session, words[-1] == "--force"
    undoing = partial(undo.undo, connection, session, force=force, choose=partial(choose, show, read))
    work: Callable[[], Awaitable[list[Line]]]
    match words:
        case ["/diff"] | ["/diff", "--all"]:
            work = partial(_diff, target, words[1:])
        case ["/undo"] | ["/undo", "--force"]:
            work = partial(restore_and_report, undoing, "Took back", "/redo")
        case ["/redo"] | ["/redo", "--force"]:
            work = partial(restore_and_report, partial(undo.redo, connection, session, force=force), "Brought back")
        case ["/fork"]:
            work = partial(_points, target)
        case ["/fork", seq] if seq.isdecimal():
            fork = building.checked(inbox.ForkAt, at=int(seq), keep_settings=True)
            return partial(attached.send, attached.control(fork))
        case ["/fork", seq, "--files"] | ["/fork", seq, "--files", "--force"] if seq.isdecimal():
            work = partial(restore_and_report, partial(undoing, at=int(seq)), "Took back", "/redo")
        case ["/fork", seq, new] if seq.isdecimal() and not new.startswith("-"):
            work = partial(_fork_to_new_session, target, int(seq), new)
        case _:
            raise UsageError(f"write {words[0]} {COMMANDS[words[0]][0]}".strip())

    async def act() -> None:
        try:
            show(*await work())
        except UnknownSessionError:
            raise UsageError(f"{words[0]} needs an earlier prompt, and there is none yet") from None
        except (ServerError, OSError) as error:
            # The chat retries an action after a ServerError, and a retried undo could undo a second task.
            raise DawamError(f"{words[0]} did not finish: {error}") from None

    return act


async def _diff(target: Target, flags: Sequence[str]) -> list[Line]:
    found = await undo.diff(target.connection, target.session, everything=bool(flags))
    lines = diff_lines(found.patch)
    if len(lines) > _DIFF_LINES:
        lines[_DIFF_LINES:] = [Line(f"… the rest is in: {command('diff', target.session, *flags)}", "dim")]
    return [*lines, *diff_remarks(found, everything=bool(flags))]


async def _points(target: Target) -> list[Line]:
    points = prompts(await target.client.log(target.session))
    rows = [f"/fork {seq}  before: {one_line(prompt, 60)}" for seq, prompt in points]
    if len(rows) > _POINTS:
        rows[1 : 1 - _POINTS] = [f"… the rest is in: {command('log', target.session)}"]
    hint = "Add --files to take the files back too." if rows else "There is no prompt to go back to."
    return [Line("\n".join([*rows, hint]), "dim")]


async def _fork_to_new_session(target: Target, seq: int, new: str) -> list[Line]:
    await control.fork(target.connection, target.session, seq, new=new, keep_settings=True)
    return [
        Line(
            f"· The new session has the conversation up to there. To open it: {command('chat', '--session', new)}",
            "dim",
        )
    ]
