"""The commands that go over recorded sessions: `request` and `backtest`."""

from typing import Annotated

from typer import Argument, Context, Option, Typer

from dawam.frontends.cli.arguments import options as o

from . import finish

app = Typer()


@app.command()
def request(
    session: Annotated[str, Argument(metavar="ID", help="The session, or the file of its export.")],
    turn: Annotated[int | None, Option(metavar="N", min=1, help="[default: the latest]")] = None,
    subagent: Annotated[str | None, Option(metavar="ID", help="For an export: a subagent's session in it.")] = None,
    json: Annotated[bool, Option("--json", help="Print JSON, with the body that the provider was posted.")] = False,
) -> None:
    """Show what the model was sent in a turn, and what broke the provider's cache. Needs no worker."""
    from dawam.frontends.cli.sessions import requests

    finish(requests.show(session, turn, subagent, json=json))


@app.command(cls=o.TakesBacktestSettings)
def backtest(
    context: Context,
    sessions: Annotated[list[str] | None, Argument(metavar="[ID|EXPORT...]")] = None,
    label: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Try every session with this label. May be repeated.")
    ] = None,
    requests: Annotated[bool, Option("--requests", help="Also ask each turn again, which costs money.")] = False,
    baseline: Annotated[bool, Option("--baseline", help="Also ask each turn with nothing changed.")] = False,
    budget: Annotated[float | None, Option(metavar="DOLLARS", help="Stop before spending more.")] = None,
    override: Annotated[
        bool, Option("--override", help="Use --model, --system-prompt and the like even where a session chose its own.")
    ] = False,
    json: Annotated[bool, Option("--json", help="Print each difference as a line of JSON.")] = False,
    # These three are here so that the flags of `dawam worker` can be pasted.
    workspace: Annotated[str | None, Option(hidden=True)] = None,
    task_queue: Annotated[str | None, Option(hidden=True)] = None,
    role: Annotated[str | None, Option(hidden=True)] = None,
) -> None:
    """Find what a worker with these flags would have done differently in recorded sessions. No tool runs.

    Exits with 0 if nothing differs, 1 if something does, 2 if a session could not be tried, and 3 if the budget ran out
    before anything differed. To go on after that, or after a kill, run the same command again.
    """
    from dawam.frontends.cli.arguments.flags import Flags, read_labels
    from dawam.frontends.cli.sessions import backtests

    options = {"labels": read_labels(label or ()), "requests": requests, "baseline": baseline, "budget": budget}
    finish(
        backtests.run(
            sessions or [], Flags(context.obj), options | {"workspace": workspace}, override=override, json=json
        )
    )
