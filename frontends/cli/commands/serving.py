"""The commands that run workers and the server, and check them."""

import os
from pathlib import Path
from typing import Annotated, Literal

from typer import Context, Option, Typer

from dawam.frontends.cli.arguments import options as o
from dawam.frontends.cli.text import note, out

from . import finish

app = Typer()


@app.command(cls=o.TakesSettings)
def worker(
    context: Context,
    task_queue: Annotated[
        str | None, Option(metavar="Q", help="[default: dawam, or dawam-operations for that role]")
    ] = None,
    workspace: Annotated[Path, Option(metavar="DIR", help="Sessions work in or under this folder.")] = Path(),
    role: Annotated[Literal["all", "sessions", "operations"], Option(help="What this worker runs.")] = "all",
) -> None:
    """Serve a queue until SIGTERM or Ctrl-C. The model and limits are defaults for its sessions."""
    from dawam.frontends.cli.arguments.flags import Flags
    from dawam.frontends.cli.service.workers import serve_queue

    finish(serve_queue(task_queue, workspace, role, Flags(context.obj)))


@app.command(cls=o.TakesWorkerSettings)
def serve(
    context: Context,
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8400,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name that a proxy sends as Host. May be repeated.")
    ] = None,
    task_queue: Annotated[
        str | None, Option(metavar="Q", help="Run no worker, and put new sessions on this queue.")
    ] = None,
    workspace: Annotated[Path | None, Option(metavar="DIR", help="Sessions work in or under this folder.")] = None,
    codec: Annotated[
        bool, Option("--codec", help="Let Temporal's UI and CLI read payloads, with the token in DAWAM_CODEC_TOKEN.")
    ] = False,
) -> None:
    """Serve the page and HTTP API, with a worker for the queue dawam.

    Clients need the token in DAWAM_SERVE_TOKEN. If that is not set, a new token is printed.
    """
    from dawam.frontends.cli.arguments.flags import Flags
    from dawam.frontends.cli.service.web import serve

    finish(serve(host, port, allow_host or [], task_queue, workspace, Flags(context.obj), codec=codec))


@app.command(hidden=True)
def background_worker(session: str, queue: str) -> None:
    """The background worker of one session."""
    from dawam.frontends.cli.service.workers import serve_session

    finish(serve_session(session, queue))


@app.command()
def up() -> None:
    """Start the embedded Temporal server. Other commands do so when they need it."""
    from dawam import embedded
    from dawam.config import Config

    server = embedded.start(Config.load().folder("server"))
    out(f"TEMPORAL_ADDRESS={server.address}\nTemporal UI: {server.ui}")
    if os.environ.get("TEMPORAL_ADDRESS", "") not in ("", server.address):
        note("TEMPORAL_ADDRESS names another server, which commands will use until you unset it.")


@app.command()
def down() -> None:
    """Stop the embedded Temporal server. Its sessions are kept."""
    from dawam import embedded
    from dawam.config import Config

    stopped = embedded.stop(Config.load().folder() / "server")
    note("The embedded server is stopped." if stopped else "The embedded server was not running.")


@app.command()
def doctor(
    task_queue: Annotated[str | None, Option(metavar="Q", help="Require a worker on this queue.")] = None,
) -> None:
    """Check the server, worker, store, model and sandbox, and say how to fix any problem."""
    from dawam.frontends.cli.service.doctor import doctor

    finish(doctor(task_queue))
