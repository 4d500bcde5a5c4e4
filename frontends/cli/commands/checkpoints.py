"""The commands that use a session's checkpoints."""

from typing import Annotated

from typer import Option, Typer

from dawam.frontends.cli.arguments import options as o

from . import finish

app = Typer()


@app.command()
def diff(
    session: o.SessionId,
    everything: Annotated[bool, Option("--all", help="Show what the whole session changed.")] = False,
) -> None:
    """Show what the last task changed in the workspace. Needs checkpoints."""
    from dawam.frontends.cli.sessions import checkpoints

    finish(checkpoints.diff(session, everything=everything))


@app.command()
def undo(session: o.SessionId, force: o.Overwrite = False) -> None:
    """Undo the last task, in both the files and the conversation. Repeat it to go further back."""
    from dawam.frontends.cli.sessions import checkpoints

    finish(checkpoints.undo(session, force=force))


@app.command()
def redo(session: o.SessionId, force: o.Overwrite = False) -> None:
    """Reverse the last undo. If there have been inputs since, only the files come back."""
    from dawam.frontends.cli.sessions import checkpoints

    finish(checkpoints.redo(session, force=force))
