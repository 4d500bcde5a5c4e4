"""`dawam schedule`."""

from typing import Annotated

from typer import Argument, Context, Option, Typer

from dawam.frontends.cli.arguments import options as o

from . import finish

app = Typer(no_args_is_help=True, rich_markup_mode=None, help="Send a prompt to a session at set times.")


@app.command("add", cls=o.TakesSessionSettings)
def schedule_add(
    context: Context,
    session: o.SessionId,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="'-' reads stdin.")],
    cron: Annotated[str | None, Option(metavar="EXPR", help="Five fields, as in '30 9 * * MON-FRI'.")] = None,
    every: Annotated[str | None, Option(metavar="DURATION", help="An interval from now, as in 30m.")] = None,
    time_zone: Annotated[
        str | None, Option(metavar="ZONE", help="For --cron, as in Europe/Berlin. [default: UTC]")
    ] = None,
    stdin: o.Stdin = False,
    task_queue: Annotated[str | None, Option(metavar="Q", help="The queue of a new session. [default: dawam]")] = None,
) -> None:
    """Give a session its schedule. A worker must be running when it fires, and this command starts none."""
    from dawam.frontends.cli.arguments.flags import Flags
    from dawam.frontends.cli.arguments.message import message_text
    from dawam.frontends.cli.sessions.schedules import add

    text = message_text(prompt, stdin=stdin) or ""
    flags = Flags(context.obj)
    finish(add(session, text, flags, cron=cron, every=every, time_zone=time_zone, task_queue=task_queue))


@app.command("ls")
def schedule_ls(json: o.Json = False) -> None:
    """List schedules, with how the last firing went and whether a worker serves them."""
    from dawam.frontends.cli.sessions.schedules import ls

    finish(ls(json=json))


@app.command("rm")
def schedule_rm(session: o.SessionId) -> None:
    """Remove a session's schedule. The session stays."""
    from dawam.frontends.cli.sessions.schedules import remove

    finish(remove(session))
