"""A chart of a session's turns and calls over time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from rich.cells import set_cell_size

from dawam.frontends.cli.text import safe
from dawam.session.context.messages import ToolCall
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.log.calls import ActiveStatus, LoggedCall, LoggedCalls
from dawam.session.log.items import Item

from .formatting import decision, duration, short_arguments

_LONGEST_PAUSE = 1.0
"""Time in which nothing runs is drawn as no more than this many seconds."""

_Status = ActiveStatus | Literal["turn"]
_MARKS: dict[_Status, tuple[str, str]] = {
    "turn": ("█", "turn"),
    "running": ("▒", "call running"),
    "agent": ("▓", "agent"),
    "held": ("·", "call held"),
    "waiting": ("~", "waiting"),
    "background": ("░", "in the background"),
}
"""The character that draws each status, and its words in the legend."""


@dataclass
class _Span:
    status: _Status
    start: float
    end: float | None = None

    @property
    def is_work(self) -> bool:
        return self.status in ("turn", "running", "agent")

    def end_or(self, now: float) -> float:
        return now if self.end is None else self.end


@dataclass
class _Row:
    seq: int
    """The seq of the item that began the row."""
    label: str
    spans: list[_Span] = field(default_factory=list)
    decisions: list[str] = field(default_factory=list)
    """The approvals and denials of the row's call, or of its subagents' calls."""


def chart(items: Sequence[Item], width: int, now: float) -> list[str]:
    rows = sorted([*_turn_rows(items), *_call_rows(items)], key=lambda row: row.seq)
    if not rows:
        return ["No turn has started yet."]

    position = _positions([span for row in rows for span in row.spans], now)
    total = max(max(position.values()), 0.001)
    label_width = max(min(width // 3, 40), 8)
    columns = max(width - label_width - 11, 10)
    lines, bars = [], []
    for row in rows:
        bar = ""
        for span in row.spans:
            first = min(int(position[span.start] / total * columns), columns - 1)
            last = round(position[span.end_or(now)] / total * columns)
            mark, _ = _MARKS[span.status]
            bar = bar[:first].ljust(first) + mark * max(last - first, 1)
        bars.append(bar)
        took = duration(row.spans[-1].end_or(now) - row.spans[0].start)
        if row.spans[-1].end is None:
            took += "+"
        lines.append(f"{set_cell_size(safe(row.label), label_width)} │{bar.ljust(columns)}│ {took:>7}")
        lines += [safe(f"    {words}") for words in row.decisions]
    axis = "0".ljust(columns - 8) + duration(total).rjust(8)
    legend = [f"{mark} {meaning}" for mark, meaning in _MARKS.values() if any(mark in bar for bar in bars)]
    return [*lines, f"{'':{label_width}}  {axis}", "  ".join([*legend, "(idle time is cut out)"])]


def _turn_rows(items: Sequence[Item]) -> list[_Row]:
    rows: list[_Row] = []
    for item in items:
        ends_turn = isinstance(item, log.Turn | log.Responded | log.Compacted | log.Trial | log.Aborted | log.Forked)
        if ends_turn and rows and rows[-1].spans[0].end is None:
            rows[-1].spans[0].end = item.at
        if isinstance(item, log.Turn):
            label = f"{'compaction' if item.compaction else 'turn'} {item.number}"
            rows.append(_Row(item.seq, label, [_Span("turn", item.at)]))
    return rows


def _call_rows(items: Sequence[Item]) -> list[_Row]:
    rows = {call.id: _rows_of(call) for call in LoggedCalls.of(items)}
    for seq, control in _decisions(items):
        own_call = control.call_id.partition("/")[0]
        row_at_the_time = next(row for row in reversed(rows[own_call]) if row.seq < seq)
        row_at_the_time.decisions.append(decision(control))
    return [row for own_rows in rows.values() for row in own_rows]


def _rows_of(call: LoggedCall) -> list[_Row]:
    """The time that a call was held has its own row. Otherwise the call keeps one row, whether it works or waits."""
    rows: list[_Row] = []
    was_held = False
    for period in call.periods:
        is_held = period.status == "held"
        if not rows or is_held or was_held:
            arguments = call.arguments if was_held else call.model_arguments
            rows.append(
                _Row(period.seq, f"  {call.tool}: {short_arguments(ToolCall(name=call.tool, arguments=arguments))}")
            )
        rows[-1].spans.append(_Span(period.status, period.start, period.end))
        was_held = is_held
    return rows


def _decisions(items: Sequence[Item]) -> Iterator[tuple[int, inbox.Approve | inbox.Deny]]:
    """The approvals and denials that took effect, each with its seq."""
    # A control for a subagent's call is logged as it is passed down. If the subagent refuses it, an answer says so.
    rejections = [item for item in items if isinstance(item, log.Answered) and item.state == "rejected"]
    rejected = {input_id for item in rejections for input_id in item.inputs}
    for item in items:
        match item:
            case log.Controlled(control=inbox.Approve() | inbox.Deny() as control, refusal=None):
                if item.id not in rejected:
                    yield item.seq, control


def _positions(spans: Sequence[_Span], now: float) -> dict[float, float]:
    """Where the start and the end of each span lie on the axis, in seconds, once long pauses have been shortened."""
    starts = [(span.start, int(span.is_work)) for span in spans]
    ends = [(span.end_or(now), -int(span.is_work)) for span in spans]
    edges = sorted(starts + ends)
    position, working = {edges[0][0]: 0.0}, 0
    for (moment, change), (following, _) in pairwise(edges):
        working += change
        seconds = following - moment
        position[following] = position[moment] + (seconds if working > 0 else min(seconds, _LONGEST_PAUSE))
    return position
