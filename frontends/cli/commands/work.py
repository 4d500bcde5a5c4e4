"""The commands that give a session work, fetch its files, or stop it."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option, Typer

from dawam.frontends.cli.arguments import options as o

from . import finish

app = Typer()
Files = Annotated[list[Path] | None, Option("--file", metavar="PATH", help="Send a file too. May be repeated.")]


@app.command(cls=o.TakesSettings)
def run(
    context: Context,
    prompt: Annotated[
        str | None,
        Argument(metavar="[PROMPT]", help="'-' reads stdin. Without a prompt, the session continues its work."),
    ] = None,
    stdin: o.Stdin = False,
    images: o.Images = None,
    files: Files = None,
    session: o.Session = None,
    latest: o.Latest = False,
    input_id: o.InputId = None,
    detach: Annotated[bool, Option("--detach", "-d", help="Leave the task to a background worker.")] = False,
    json: Annotated[bool, Option("--json", help="Print log items as JSON Lines, in place of the answer.")] = False,
    task_queue: o.TaskQueue = None,
    checkpoints: o.Checkpoints = None,
) -> None:
    """Send a prompt, and follow the session until it is idle.

    The answer goes to stdout and progress to stderr. Exit codes: 0 answered, 1 failed, 2 wrong usage, 3 a limit was
    reached, 130 interrupted.
    """
    from dawam.frontends.cli.arguments.message import message_text, with_attachments
    from dawam.frontends.cli.run import run
    from dawam.frontends.cli.starting import choices

    chosen = choices(context.obj, session, task_queue, latest=latest, checkpoints=checkpoints)
    content = with_attachments(message_text(prompt, stdin=stdin), images or (), files or ())
    finish(run(chosen, latest, content, files or (), input_id, detach=detach, json=json))


@app.command(cls=o.TakesSettings)
def chat(
    context: Context,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="The first message.")] = None,
    files: Files = None,
    session: o.Session = None,
    latest: o.Latest = False,
    resume: Annotated[bool, Option("--resume", help="Pick one of this workspace's sessions from a list.")] = False,
    task_queue: o.TaskQueue = None,
    checkpoints: o.Checkpoints = None,
) -> None:
    """Talk with a session while it works. The work goes on when you leave."""
    from dawam.frontends.cli.chat.loop import chat
    from dawam.frontends.cli.chat.picker import pick_session
    from dawam.frontends.cli.starting import choices
    from dawam.local.target import latest_session
    from dawam.session.errors import UsageError

    if resume and (latest or session is not None):
        raise UsageError("--resume picks a session, so it cannot go with --session or --continue")
    chosen = choices(context.obj, session, task_queue, latest=latest, checkpoints=checkpoints)
    pick = latest_session if latest else None
    finish(chat(chosen, pick_session if resume else pick, prompt, files or ()))


@app.command(cls=o.TakesSettings)
def acp(context: Context, task_queue: o.TaskQueue = None, checkpoints: o.Checkpoints = None) -> None:
    """Serve an editor that speaks ACP, on stdin and stdout. The work goes on when the editor closes."""
    from dataclasses import replace
    from importlib.util import find_spec

    from dawam.frontends.cli.starting import choices, target_of
    from dawam.session.errors import UsageError

    chosen = choices(context.obj, None, task_queue, latest=False, checkpoints=checkpoints)
    if find_spec("acp") is None:
        raise UsageError("acp needs its extra. In a clone of Dawam, run: pip install '.[acp]'")
    if chosen.workspace:
        raise UsageError("--workspace cannot apply, since the editor names each session's folder")
    from dawam.frontends.acp.agent import serve
    from dawam.frontends.cli.quiet import connect_quietly

    finish(serve(replace(chosen, attended=True), target_of, connect_quietly))


@app.command()
def demo(
    web: Annotated[bool, Option("--web", help="Show the web page, with a few sessions to try it on.")] = False,
) -> None:
    """Watch a session outlive its worker. Needs no key: the model is scripted."""
    from dawam.frontends.cli.demo.page import demo_web
    from dawam.frontends.cli.demo.terminal import demo

    finish(demo_web() if web else demo())


@app.command(cls=o.TakesSettings)
def send(
    context: Context,
    session: o.SessionId,
    text: Annotated[str, Argument(metavar="TEXT", help="'-' reads stdin.")],
    stdin: o.Stdin = False,
    images: o.Images = None,
    files: Files = None,
    input_id: o.InputId = None,
    delivery: Annotated[
        Literal["next-turn", "interrupt", "queue"] | None,
        Option(help="Join the next turn, interrupt the request in flight, or wait until the session is idle."),
    ] = None,
    task_queue: Annotated[str | None, Option(metavar="Q", help="The queue of a new session. [default: dawam]")] = None,
) -> None:
    """Deliver an input and print its id. It does not wait for the answer."""
    from dawam.frontends.cli.arguments.flags import Flags
    from dawam.frontends.cli.arguments.message import message_text, with_attachments
    from dawam.frontends.cli.sessions import control

    content = with_attachments(message_text(text, stdin=stdin), images or (), files or ()) or ""
    finish(control.send(session, content, input_id, delivery, task_queue, Flags(context.obj), files or ()))


@app.command("files")
def list_files(
    session: o.SessionId,
    wanted: Annotated[
        list[str] | None, Argument(metavar="[FILE]...", help="A file's name, or its number in the list. [default: all]")
    ] = None,
    save: Annotated[
        Path | None, Option(metavar="DIR", help="Save the files in this folder. Nothing there is replaced.")
    ] = None,
    json: o.Json = False,
) -> None:
    """List or save the files that a session was sent and has handed back. Needs no worker."""
    from dawam.frontends.cli.sessions.files import files

    finish(files(session, wanted or (), save, json=json))


@app.command()
def stop(
    session: o.SessionId,
    when_idle: Annotated[bool, Option("--when-idle", help="Let the work finish first.")] = False,
) -> None:
    """Cancel a session's request and calls, and close it. Any input resumes it."""
    from dawam.frontends.cli.sessions import control

    finish(control.stop(session, when_idle))
