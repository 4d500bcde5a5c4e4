"""The `dawam` command: where it starts, and how it reports an error."""

import gc
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Exit, Option, Typer

from dawam.session.errors import DawamError, UnknownSessionError, UsageError

from .commands import calls, checkpoints, schedules, serving, sessions, talking
from .telemetry.streams import patient_streams
from .text import Code, note, out

app = Typer(
    name="dawam",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for group in (talking, calls, checkpoints, sessions, serving):
    app.add_typer(group.app)
app.add_typer(schedules.app, name="schedule")


def main(arguments: Sequence[str] | None = None) -> None:
    # A fifth of the start went to collecting garbage during imports, and to httpx loading its own command line.
    gc.set_threshold(50_000)
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    try:
        _check_folder()
        arguments = sys.argv[1:] if arguments is None else arguments
        _check_arguments(arguments)
        with patient_streams():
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


def _check_arguments(arguments: Sequence[str]) -> None:
    """In such a locale, each letter of a prompt that is not ASCII would reach the model as U+FFFD."""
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
