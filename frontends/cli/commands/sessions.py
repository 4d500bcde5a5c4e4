"""The commands that read, copy and remove sessions."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option, Typer

from dawam.frontends.cli.arguments import options as o

from . import finish

app = Typer()


@app.command()
def log(
    session: o.SessionId,
    json: o.Json = False,
    everything: Annotated[bool, Option("--all", help="Show abandoned branches too.")] = False,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing until the session closes.")] = False,
    timeline: Annotated[bool, Option("--timeline", help="Chart turns and calls over time.")] = False,
    atif: Annotated[
        bool, Option("--atif", help="Print one trajectory in Harbor's format, subagents included.")
    ] = False,
    images: Annotated[Path | None, Option(metavar="DIR", help="With --atif, write the images here.")] = None,
) -> None:
    """Print a session's log. Needs no worker."""
    from dawam.frontends.cli.sessions import reading
    from dawam.session.errors import UsageError

    if atif and (json or everything or follow or timeline):
        raise UsageError("--atif cannot be used with --json, --all, --follow or --timeline")
    if images and not atif:
        raise UsageError("--images needs --atif")
    if atif:
        finish(reading.log_as_atif(session, images))
    finish(reading.log(session, json=json, everything=everything, follow=follow, timeline=timeline))


@app.command()
def status(session: o.SessionId, json: o.Json = False) -> None:
    """Show a session's state, calls, usage, and what it waits for."""
    from dawam.frontends.cli.sessions import reading

    finish(reading.status(session, json=json))


@app.command()
def ls(
    tree: Annotated[bool, Option("--tree", help="Show subagents and forks under their parents.")] = False,
    limit: Annotated[int, Option(metavar="N", min=1, help="Show the first N.")] = 100,
    label: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Show only sessions with this label. May be repeated.")
    ] = None,
    failed: Annotated[bool, Option("--failed", help="Show only those whose last task failed or hit a limit.")] = False,
    order: Annotated[
        Literal["newest", "activity", "cost"], Option(help="Put the newest, the latest active or the costliest first.")
    ] = "newest",
    json: o.Json = False,
) -> None:
    """List sessions, open and closed."""
    from dawam.frontends.cli.arguments.flags import read_labels
    from dawam.frontends.cli.sessions import reading

    finish(reading.ls(tree=tree, limit=limit, json=json, labels=read_labels(label or ()), failed=failed, order=order))


@app.command(cls=o.TakesSettings)
def fork(
    context: Context,
    session: o.SessionId,
    at: Annotated[int, Option(metavar="SEQ", help="The last item to keep. See: dawam log")],
    new: Annotated[str | None, Option("--as", metavar="NEW", help="Make a second session.")] = None,
    files: Annotated[bool, Option("--files", help="Rewind the workspace's files too. Needs checkpoints.")] = False,
    force: o.Overwrite = False,
    task_queue: Annotated[
        str | None, Option(metavar="Q", help="The queue of the second session. [default: its parent's]")
    ] = None,
) -> None:
    """Go on from an earlier point, in place or as a new session. Files are rewound only with --files."""
    from dawam.frontends.cli.arguments.flags import Flags
    from dawam.frontends.cli.sessions import checkpoints, control
    from dawam.session.errors import UsageError

    if task_queue is not None and new is None:
        raise UsageError("a fork in place stays on its queue, so --task-queue needs --as")
    if files:
        finish(checkpoints.fork(session, at, new, Flags(context.obj), force=force))
    finish(control.fork(session, at, new, task_queue, Flags(context.obj)))


@app.command()
def export(
    session: o.SessionId,
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="[default: ID.dawam.zip]")] = None,
) -> None:
    """Write a session and its descendants to one self-contained file."""
    from dawam.frontends.cli.sessions import control

    finish(control.export(session, file))


@app.command("import")
def restore(
    file: Annotated[Path, Argument(metavar="FILE")],
    new: Annotated[str | None, Option("--as", metavar="NEW", help="Give the session another id.")] = None,
    task_queue: Annotated[
        str | None, Option(metavar="Q", help="The session's queue. [default: that of its first input]")
    ] = None,
) -> None:
    """Create a session from an exported file."""
    from dawam.frontends.cli.sessions import control

    finish(control.restore(file, new, task_queue))


@app.command()
def rm(
    sessions: Annotated[list[str] | None, Argument(metavar="[ID...]")] = None,
    force: Annotated[bool, Option("--force", help="Stop a session that is open.")] = False,
    label: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Stop and delete every session with this label. May be repeated."),
    ] = None,
) -> None:
    """Delete sessions, with their descendants, their schedules, and the blobs that no other session needs."""
    from dawam.frontends.cli.arguments.flags import read_labels
    from dawam.frontends.cli.sessions import control
    from dawam.session.errors import UsageError

    if bool(sessions) == bool(label):
        raise UsageError("name the sessions to remove either by their ids or by --label KEY=VALUE")
    finish(control.remove(sessions, force=force) if sessions else control.erase(read_labels(label or ())))
