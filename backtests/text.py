"""A backtest's plan, progress and report, as text for a terminal."""

import difflib
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dawam.session.replay.differences import Difference, call_as_text
from dawam.session.replay.prefixes import common_length
from dawam.session.text import one_line, shorten

if TYPE_CHECKING:
    from .report import Report, Totals

_LONGEST_TEXT = 20_000
_MOST_DIFF_LINES = 16
_WIDTH = 300
_HEADINGS = {
    "invalid": "Calls of {tool} that would now be invalid",
    "denied": "Calls of {tool} that would now be denied",
    "held": "Calls of {tool} that would now be held for approval",
    "unasked": "Calls of {tool} that would now run unasked",
    "calls": "Turns with other calls",
    "answer": "Turns with another answer",
    "refused": "Requests that the provider now refuses",
}


def differences(report: "Report") -> Iterator[str]:
    """Only the headings are not indented, and each line of a diff begins with four spaces and its sign."""
    for (varies, _, tool), group in sorted(report.groups.items()):
        heading = _HEADINGS[group.first[0].kind].format(tool=one_line(tool))
        yield f"{heading}{', where the baseline differs too' if varies else ''}: {group.count:,}"
        for difference in group.first:
            yield from _lines_of(difference)
        if (more := group.count - len(group.first)) > 0:
            yield f"  … and {more:,} more, which --json lists"
        yield ""


def _lines_of(difference: Difference) -> Iterator[str]:
    session, turn, export = difference.session, str(difference.turn), difference.export
    about = f": {one_line(call_as_text(difference.call), _WIDTH)}" if difference.call else ""
    yield f"  {one_line(session, _WIDTH)}, turn {turn}{about}"
    yield from (f"    {row}" for row in _diff(difference.before, difference.after))
    if difference.baseline is not None:
        yield f"    ~ baseline: {one_line(difference.baseline, _WIDTH)}"
    source = [session] if export is None else [export, *(("--subagent", session) if "/" in session else ())]
    words = ["--turn", turn, "--", *source] if source[0].startswith("-") else [*source, "--turn", turn]
    yield f"    $ {shlex.join(['dawam', 'request', *words])}"


def _diff(before: str, after: str) -> list[str]:
    old, new = (shorten(text, _LONGEST_TEXT).splitlines() for text in (before, after))
    rows = [row for row in list(difflib.unified_diff(old, new, n=1, lineterm=""))[2:] if not row.startswith("@@")]
    shown = [f"{row[0]} {_around_change(row[1:], new if row[0] == '-' else old)}" for row in rows[:_MOST_DIFF_LINES]]
    return [*shown, f"  … {len(rows) - len(shown)} more lines"] if len(rows) > len(shown) else shown


def _around_change(line: str, others: list[str]) -> str:
    """A long line is cut so that the first place at which it differs from the other text stays."""
    if len(line) <= _WIDTH:
        return line
    same = max((common_length(line, other) for other in others if other != line), default=0)
    start = max(same - _WIDTH // 4, 0)
    return f"{'…' if start else ''}{line[start : start + _WIDTH]}{'…' if len(line) > start + _WIDTH else ''}"


def plan(report: "Report") -> str:
    """What the requests will cost. It is said before the first one."""
    estimate = report.estimate
    changes = ", ".join(f"the {name} in {turns:,}" for name, turns in report.changes.items())
    cost = "at an unknown price" if estimate.cost is None else f"or {_dollars(estimate.cost)}"
    lines = [
        f"Asking {_some(report.turns, 'turn')} again. "
        + (f"Changed: {changes}." if changes else "Nothing is changed."),
        f"{_some(report.requests, 'request')} will use about {estimate.tokens:,} tokens, {cost}, if nothing is cached.",
    ]
    for name, turns in report.kept.items():
        lines.append(
            f"{_some(turns, 'turn')} will keep the sender's own {name}, as in a deploy. --override replaces it."
        )
    if report.saved or report.spent:
        lines.append(f"An earlier run made {_some(report.saved, 'request')}, and spent {_dollars(report.spent)}.")
    return "\n".join([*lines, f"The budget is ${report.budget:g}."] if report.budget else lines)


def progress(report: "Report") -> str:
    found = _some(report.counts.total(), "difference")
    if report.stage == "reading":
        return f"Read {_some(report.sessions, 'session')} · {found}"
    spent = f" · {_dollars(report.spent)}" if report.spent else ""
    retrying = f" · retrying: {one_line(report.retrying, 100)}" if report.retrying else ""
    return f"Asked {report.compared:,} of {_some(report.turns, 'turn')} · {found}{spent}{retrying}"


def summary(report: "Report") -> Iterator[str]:
    if report.compared:
        yield from (*_table(report), "")
    tried = [_some(report.sessions, "session"), _some(report.calls, "call")]
    if report.turns:
        tried.append(f"{report.compared:,} of {_some(report.turns, 'turn')} asked again")
    if report.spent:
        tried.append(f"{_dollars(report.spent)} spent")
    found = _some(report.counts.total(), "difference") if report.counts else "Nothing differs"
    yield (f"{found} in {', '.join(tried)}." if report.sessions else "No session could be read.") + (
        f" {_some(len(report.problems), 'problem')}." * bool(report.problems)
    )
    if report.budget and report.spent > report.budget:
        yield "Replies were longer than any before them, and passed the budget. --max-output-tokens limits them."
    if report.stopped == "budget":
        yield f"The budget of ${report.budget:g} has no room for more. To go on, run this again with a higher one."
    elif report.stopped:
        yield "The provider keeps failing, so the rest was not asked. To go on, run this again."


def _table(report: "Report") -> list[str]:
    columns = {"recorded": report.recorded, "baseline": report.baseline, "changed": report.changed}
    cells = [[name, *_cells(totals, report.recorded)] for name, totals in columns.items() if totals]
    names = ["", "Other calls", "Other answers", "Input tokens", "  from the cache", "Output tokens", "Cost"]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in (names, *cells)]
    return ["   ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _cells(totals: "Totals", recorded: "Totals") -> list[str]:
    def beside(text: str, value: float | None, before: float | None) -> str:
        return (
            f"{text} ({value / before - 1:+.0%})" if before and value is not None and totals is not recorded else text
        )

    used, before = totals.usage, recorded.usage
    return [
        *("" if totals is recorded else _some(count, "turn") for count in (totals.other_calls, totals.other_answers)),
        beside(f"{used.input_tokens:,}", used.input_tokens, before.input_tokens),
        f"{used.cache_read_tokens:,}",
        beside(f"{used.output_tokens:,}", used.output_tokens, before.output_tokens),
        "unknown" if totals.cost is None else beside(_dollars(totals.cost), totals.cost, recorded.cost),
    ]


def _dollars(amount: float) -> str:
    return f"${amount:.4f}"


def _some(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
