"""The `dawam` command. Each command imports what it needs only when it runs, so that `--help` is quick."""

import gc
import os
import sys
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

from typer import Argument, Exit, Option, Typer

from ..session.errors import DawamError, UnknownSessionError, UsageError
from . import options as o
from .text import Code, note, out

app = Typer(
    name="dawam",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def main(arguments: Sequence[str] | None = None) -> None:
    # A fifth of the start went to collecting garbage during imports, and to httpx loading its own command line.
    gc.set_threshold(50_000)
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    try:
        _check_folder()
        app(arguments, prog_name="dawam")
    except DawamError as error:
        note(f"dawam: {error}")
        sys.exit(Code.USAGE if isinstance(error, UsageError | UnknownSessionError) else Code.FAILED)
    except OSError as error:
        note(f"dawam: {error.filename}: {error.strerror}" if error.filename else f"dawam: {error}")
        sys.exit(Code.FAILED)


def _check_folder() -> None:
    try:
        Path.cwd()
    except FileNotFoundError:
        raise UsageError("the current folder has been deleted. Change to another") from None


def _finish(command: Coroutine[Any, Any, int | None]) -> NoReturn:
    import asyncio

    try:
        code = asyncio.run(command)
        sys.stdout.flush()
    except (KeyboardInterrupt, asyncio.CancelledError):
        code = Code.INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = Code.CLOSED_PIPE
    raise Exit(code or 0)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        out(f"dawam {version('dawam')}")
        raise Exit


@app.callback()
def dawam(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A durable, asynchronous agent harness on Temporal. To look around without a key, run: dawam demo"""


@app.command()
def run(
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="'-' reads stdin. Without one, the session carries on.")
    ] = None,
    session: o.Session = None,
    latest: o.Latest = False,
    input_id: o.InputId = None,
    detach: Annotated[bool, Option("--detach", "-d", help="Leave the task to a background worker.")] = False,
    json: Annotated[bool, Option("--json", help="Print log items as JSON Lines, in place of the answer.")] = False,
    model: o.Model = None,
    workspace: o.Workspace = None,
    system_prompt: o.SystemPrompt = None,
    effort: o.Effort = None,
    output_schema: Annotated[
        Path | None, Option(metavar="FILE", help="A JSON Schema that the answer must meet.")
    ] = None,
    context_window: o.ContextWindow = None,
    max_turns: o.MaxTurns = None,
    max_time: o.MaxTime = None,
    max_tokens: o.MaxTokens = None,
    max_cost: o.MaxCost = None,
    retry_for: o.RetryFor = None,
    expose: o.Expose = None,
    ask: o.Ask = None,
    deny: o.Deny = None,
    tools: o.Tools = None,
    mcp_config: o.McpConfig = None,
    sandbox: o.Sandbox = None,
    sandbox_network: o.SandboxNetwork = None,
    task_queue: o.TaskQueue = None,
    operations_queue: o.OperationsQueue = None,
) -> None:
    """Send a prompt, and follow the session until it is idle.

    The answer goes to stdout and progress to stderr. Exit codes: 0 answered, 1 failed, 2 wrong usage, 3 a limit was
    reached, 130 interrupted.
    """
    given = dict(locals())
    from .flags import Flags
    from .run import run

    _finish(run(Flags.of(given), prompt, input_id, detach=detach, json=json))


@app.command()
def chat(
    session: o.Session = None,
    latest: o.Latest = False,
    model: o.Model = None,
    workspace: o.Workspace = None,
    system_prompt: o.SystemPrompt = None,
    effort: o.Effort = None,
    context_window: o.ContextWindow = None,
    max_turns: o.MaxTurns = None,
    max_time: o.MaxTime = None,
    max_tokens: o.MaxTokens = None,
    max_cost: o.MaxCost = None,
    retry_for: o.RetryFor = None,
    expose: o.Expose = None,
    ask: o.Ask = None,
    deny: o.Deny = None,
    tools: o.Tools = None,
    mcp_config: o.McpConfig = None,
    sandbox: o.Sandbox = None,
    sandbox_network: o.SandboxNetwork = None,
    task_queue: o.TaskQueue = None,
    operations_queue: o.OperationsQueue = None,
) -> None:
    """Talk with a session while it works. The work goes on when you leave."""
    given = dict(locals())
    from .chat import chat
    from .flags import Flags

    _finish(chat(Flags.of(given)))


@app.command()
def demo() -> None:
    """Watch a session outlive its worker. Needs no key: the model is scripted."""
    from .demo import demo

    _finish(demo())


@app.command()
def worker(
    task_queue: Annotated[
        str | None, Option(metavar="Q", help="[default: dawam, or dawam-operations for that role]")
    ] = None,
    workspace: Annotated[Path, Option(metavar="DIR", help="Sessions work in or under this folder.")] = Path(),
    role: Annotated[Literal["all", "sessions", "operations"], Option(help="What this worker runs.")] = "all",
    operations_queue: o.OperationsQueue = None,
    model: o.Model = None,
    system_prompt: o.SystemPrompt = None,
    effort: o.Effort = None,
    context_window: o.ContextWindow = None,
    max_turns: o.MaxTurns = None,
    retry_for: o.RetryFor = None,
    expose: o.Expose = None,
    ask: o.Ask = None,
    deny: o.Deny = None,
    tools: o.Tools = None,
    mcp_config: o.McpConfig = None,
    sandbox: o.Sandbox = None,
    sandbox_network: o.SandboxNetwork = None,
) -> None:
    """Serve a queue until SIGTERM or Ctrl-C. The model and limits are defaults for its sessions."""
    given = dict(locals())
    from .service import serve_queue

    _finish(serve_queue(**given))


@app.command(hidden=True)
def serve(session: str, queue: str) -> None:
    """The background worker of one session."""
    from .service import serve_session

    _finish(serve_session(session, queue))


@app.command()
def send(
    session: o.SessionId,
    text: Annotated[str, Argument(metavar="TEXT", help="'-' reads stdin.")],
    input_id: o.InputId = None,
    delivery: Annotated[
        Literal["next-turn", "interrupt", "queue"] | None,
        Option(help="Join the next turn, interrupt the request in flight, or wait until the session is idle."),
    ] = None,
    task_queue: Annotated[str | None, Option(metavar="Q", help="The queue of a new session. [default: dawam]")] = None,
) -> None:
    """Deliver an input and print its id. It does not wait for the answer."""
    from . import control

    _finish(control.send(session, text, input_id, delivery, task_queue))


@app.command()
def stop(
    session: o.SessionId,
    when_idle: Annotated[bool, Option("--when-idle", help="Let the work finish first.")] = False,
) -> None:
    """Cancel a session's request and calls, and close it. Any input resumes it."""
    from . import control

    _finish(control.stop(session, when_idle))


@app.command()
def approve(session: o.SessionId, call: o.CallId) -> None:
    """Let a held call run."""
    from . import control

    _finish(control.decide(session, call, approve=True))


@app.command()
def deny(
    session: o.SessionId,
    call: o.CallId,
    reason: Annotated[str | None, Option(metavar="TEXT", help="The model is told this.")] = None,
) -> None:
    """Refuse a held call."""
    from . import control

    _finish(control.decide(session, call, approve=False, reason=reason))


@app.command()
def fork(
    session: o.SessionId,
    at: Annotated[int, Option(metavar="SEQ", help="The last item to keep. See: dawam log")],
    new: Annotated[str | None, Option("--as", metavar="NEW", help="Make a second session.")] = None,
    model: o.Model = None,
    system_prompt: o.SystemPrompt = None,
    effort: o.Effort = None,
    context_window: o.ContextWindow = None,
    max_turns: o.MaxTurns = None,
    expose: o.Expose = None,
    workspace: Annotated[Path | None, Option(metavar="DIR", help="Go on in another folder.")] = None,
) -> None:
    """Go on from an earlier point, in place or as a new session. Files in the workspace are not rewound."""
    given = dict(locals())
    from . import control
    from .flags import Flags

    _finish(control.fork(session, at, new, Flags.of(given)))


@app.command()
def log(
    session: o.SessionId,
    json: o.Json = False,
    everything: Annotated[bool, Option("--all", help="Show abandoned branches too.")] = False,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing until the session closes.")] = False,
    timeline: Annotated[bool, Option("--timeline", help="Chart turns and calls over time.")] = False,
) -> None:
    """Print a session's log. Needs no worker."""
    from . import reading

    _finish(reading.log(session, json=json, everything=everything, follow=follow, timeline=timeline))


@app.command()
def status(session: o.SessionId, json: o.Json = False) -> None:
    """Show a session's state, calls, usage, and what it waits for."""
    from . import reading

    _finish(reading.status(session, json=json))


@app.command()
def ls(
    tree: Annotated[bool, Option("--tree", help="Show forks under their parents.")] = False,
    limit: Annotated[int, Option(metavar="N", min=1, help="Show the latest N.")] = 100,
    json: o.Json = False,
) -> None:
    """List sessions, open and closed."""
    from . import reading

    _finish(reading.ls(tree=tree, limit=limit, json=json))


@app.command()
def export(
    session: o.SessionId,
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="[default: ID.dawam.zip]")] = None,
) -> None:
    """Write a session to one self-contained file."""
    from . import control

    _finish(control.export(session, file))


@app.command("import")
def restore(
    file: Annotated[Path, Argument(metavar="FILE")],
    new: Annotated[str | None, Option("--as", metavar="NEW", help="Give it another id.")] = None,
) -> None:
    """Make a session of an exported file."""
    from . import control

    _finish(control.restore(file, new))


@app.command()
def rm(
    sessions: Annotated[list[str], Argument(metavar="ID...")],
    force: Annotated[bool, Option("--force", help="Stop a session that is open.")] = False,
) -> None:
    """Delete sessions, and the blobs that no other session needs."""
    from . import control

    _finish(control.remove(sessions, force=force))


@app.command()
def up() -> None:
    """Start the embedded Temporal server. Other commands do so when they need it."""
    from .. import embedded
    from ..config import Config

    server = embedded.start(Config.load().folder("server"))
    out(f"TEMPORAL_ADDRESS={server.address}\nTemporal UI: {server.ui}")
    if os.environ.get("TEMPORAL_ADDRESS", "") not in ("", server.address):
        note("TEMPORAL_ADDRESS names another server, which commands will use until you unset it.")


@app.command()
def down() -> None:
    """End the embedded Temporal server. Its sessions are kept."""
    from .. import embedded
    from ..config import Config

    stopped = embedded.stop(Config.load().folder() / "server")
    note("The embedded server is stopped." if stopped else "The embedded server was not running.")


@app.command()
def doctor(
    task_queue: Annotated[str | None, Option(metavar="Q", help="Require a worker on this queue.")] = None,
) -> None:
    """Check the server, worker, store, model and sandbox. It says how to mend each."""
    from .doctor import doctor

    _finish(doctor(task_queue))
