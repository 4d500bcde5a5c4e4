"""The commands that answer a call."""

from typing import Annotated

from typer import Argument, Option, Typer

from dawam.frontends.cli.arguments import options as o

from . import finish

app = Typer()

_By = Annotated[str | None, Option(metavar="WHO", help="Who decided. The name is logged, and is not checked.")]
_InputId = Annotated[str | None, Option("--input-id", "--id", metavar="ID", help="An id that makes a retry harmless.")]


@app.command()
def approve(
    session: o.SessionId,
    call: o.CallId,
    arguments: Annotated[
        str | None,
        Option(metavar="JSON", help="A JSON object. Its values replace the call's arguments of the same names."),
    ] = None,
    always: Annotated[bool, Option("--always", help="Also allow calls like it for the rest of the session.")] = False,
    keep: Annotated[bool, Option("--keep", help="As --always, and for later sessions in this workspace too.")] = False,
    reason: Annotated[
        str | None, Option(metavar="TEXT", help="Why. It is logged, and with --arguments the model is told too.")
    ] = None,
    by: _By = None,
    input_id: _InputId = None,
) -> None:
    """Let a held call run."""
    from dawam.frontends.cli.sessions import calls

    finish(calls.approve(session, call, arguments, always=always, keep=keep, reason=reason, by=by, input_id=input_id))


@app.command()
def deny(
    session: o.SessionId,
    call: o.CallId,
    reason: Annotated[str | None, Option(metavar="TEXT", help="The model is told this.")] = None,
    by: _By = None,
    input_id: _InputId = None,
) -> None:
    """Refuse a held call."""
    from dawam.frontends.cli.sessions import calls

    finish(calls.deny(session, call, reason=reason, by=by, input_id=input_id))


@app.command()
def complete(
    session: o.SessionId,
    call: o.CallId,
    text: Annotated[str, Argument(metavar="TEXT", help="'-' reads stdin.")],
    error: Annotated[bool, Option("--error", help="The call has failed, and TEXT says why.")] = False,
    input_id: _InputId = None,
) -> None:
    """Give a waiting call its result, or a question its answer."""
    from dawam.frontends.cli.sessions import calls

    finish(calls.complete(session, call, text, input_id, error=error))
