"""The `dawam` command: where it starts, and how it reports an error."""

import gc
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Exit, Option, Typer

from dawam.session.errors import DawamError, UnknownSessionError, UsageError

from .commands import backtests, calls, checkpoints, schedules, serving, sessions, work
from .telemetry.streams import retrying_streams
from .text import ExitCode, note, out

app = Typer(
    name="dawam",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for group in (work, calls, checkpoints, sessions, backtests, serving):
    app.add_typer(group.app)
app.add_typer(schedules.app, name="schedule")


def main(arguments: Sequence[str] | None = None) -> None:
    # Collect garbage less often. At the default threshold, collections take about 10% of the CPU time in which
    # `dawam run` imports its modules. At this one they take 4%.
    gc.set_threshold(50_000)
    try:
        _check_folder()
        arguments = sys.argv[1:] if arguments is None else arguments
        _check_arguments(arguments)
        with retrying_streams():
            app(arguments, prog_name="dawam")
    except DawamError as error:
        note(f"dawam: {error}")
        sys.exit(ExitCode.USAGE if isinstance(error, UsageError | UnknownSessionError) else ExitCode.FAILED)
    except OSError as error:
        note(f"dawam: {error.filename}: {error.strerror}" if error.filename else f"dawam: {error}")
        sys.exit(ExitCode.FAILED)


def _check_folder() -> None:
    try:
        Path.cwd()
    except FileNotFoundError:
        raise UsageError("the current folder has been deleted. Change to another folder") from None


def _check_arguments(arguments: Sequence[str]) -> None:
    """In an ASCII locale, a prompt's other characters would reach the model as U+FFFD."""
    if sys.getfilesystemencoding() == "ascii" and not "".join(arguments).isascii():
        raise UsageError("an argument is not ascii text, as this locale needs. Set PYTHONUTF8=1")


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
