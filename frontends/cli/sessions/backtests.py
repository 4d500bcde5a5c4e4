"""`dawam backtest`: its progress on stderr, and its report on stdout."""

import asyncio
import sys
import time
from collections.abc import Sequence
from typing import Any

from rich.console import Console

from dawam.backtests import text
from dawam.backtests.report import Report
from dawam.backtests.running import backtest
from dawam.client.client import Client
from dawam.frontends.cli.arguments.flags import Flags
from dawam.frontends.cli.quiet import connect_quietly, warnings_shown
from dawam.frontends.cli.render.display import Display, renderable
from dawam.frontends.cli.text import ExitCode, Line, note, out
from dawam.session.errors import DawamError, UsageError
from dawam.session.replay.differences import Difference
from dawam.session.settings.fields import Settings

_IN_REQUESTS = ("model", "system_prompt", "effort", "max_output_tokens", "context_window")
_NOTE_SECONDS = 5
_STYLES = {"    -": "red", "    +": "green", "    ~": "dim", "    $": "dim"}


async def run(sessions: Sequence[str], flags: Flags, options: dict[str, Any], *, override: bool, json: bool) -> int:
    given = Settings.model_validate({name: value for name, value in flags.settings().items() if name in _IN_REQUESTS})
    options = options | {"defaults": given, "settings": given if override else None}
    progress = _Progress(is_redrawn=sys.stderr.isatty() and not json)

    def found(difference: Difference) -> None:
        if json:
            out(difference.to_json().decode())

    try:
        client = Client(await connect_quietly(flags.config()))
        with warnings_shown():
            report = await backtest(client, sessions, **options, on_progress=progress.show, on_difference=found)
    except DawamError as error:
        # Any other error exits with 1, which here means that something differs.
        raise UsageError(str(error)) from None
    except asyncio.CancelledError:
        if options["requests"]:
            note("Interrupted. The replies so far are kept: to go on, run the same command again.")
        raise
    finally:
        progress.end()

    if json:
        note("\n".join(text.summary(report)))
    else:
        console = Console(soft_wrap=True)
        for line in text.differences(report):
            console.print(renderable(Line(line, _STYLES.get(line[:5], "") if line.startswith(" ") else "bold")))
        out("\n".join(text.summary(report)))
    for message in (*report.warnings, *report.problems):
        note(f"dawam: {message}")
    if report.problems:
        return ExitCode.USAGE
    if report.counts:
        return ExitCode.FAILED
    return ExitCode.LIMIT if report.stopped else ExitCode.OK


class _Progress:
    """One line that is redrawn at a terminal, and otherwise a line every few seconds."""

    def __init__(self, *, is_redrawn: bool) -> None:
        self._line = ""
        self._stage = "reading"
        self._noted_at = time.monotonic()
        self._display = Display(lambda: ("", [Line(self._line, "dim")])) if is_redrawn else None
        if self._display:
            self._display.start()

    def show(self, report: Report) -> None:
        self._line = text.progress(report)
        if report.stage != self._stage:
            self._stage = report.stage
            note(text.plan(report))
        elif not self._display and time.monotonic() > self._noted_at + _NOTE_SECONDS:
            self._noted_at = time.monotonic()
            note(self._line)

    def end(self) -> None:
        if self._display:
            self._display.stop()
