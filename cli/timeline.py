"""A chart of a session's turns and calls over time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from rich.cells import set_cell_size

from ..session import items as log
from ..session.items import Item
from ..session.text import preview
from .narration import duration
from .text import safe

_LONGEST_PAUSE = 1.0
"""Time in which nothing runs is drawn as no more than this many seconds."""


@dataclass
class _Span:
    label: str
    start: float
    mark: str
    end: float | None = None


def chart(items: Sequence[Item], width: int, now: float) -> list[str]:
    spans = _spans(items)
    if not spans:
        return ["No turn has started yet."]
    ends = [now if span.end is None else span.end for span in spans]
    place = _scale([(span.start, end) for span, end in zip(spans, ends, strict=True)])
    labels = max(min(width // 3, 40), 8)
    columns, total = max(width - labels - 11, 10), max(max(place.values()), 0.001)
    rows = []
    for span, end in zip(spans, ends, strict=True):
        first = min(int(place[span.start] / total * columns), columns - 1)
        length = max(round(place[end] / total * columns) - first, 1)
        bar = (" " * first + span.mark * length).ljust(columns)
        took = duration(end - span.start) + ("+" if span.end is None else "")
        rows.append(f"{set_cell_size(safe(span.label), labels)} │{bar}│ {took:>7}")
    axis = "0".ljust(columns - 8) + duration(total).rjust(8)
    return [*rows, f"{'':{labels}}  {axis}", "█ turn  ▒ call running  · call held  (idle time is cut out)"]


def _spans(items: Sequence[Item]) -> list[_Span]:
    spans: list[_Span] = []
    running: dict[str, _Span] = {}
    labels: dict[str, str] = {}

    def switch(key: str, at: float, span: _Span | None = None) -> None:
        if key in running:
            running.pop(key).end = at
        if span:
            running[key] = span
            spans.append(span)

    for item in items:
        match item:
            case log.Turn():
                switch("", item.at, _Span(f"{'compaction' if item.compaction else 'turn'} {item.number}", item.at, "█"))
            case log.Responded():
                switch("", item.at)
                labels |= {call.id: f"  {call.name}: {preview(call.arguments)}" for call in item.calls or ()}
            case log.Compacted() | log.Aborted() | log.Forked():
                switch("", item.at)
            case log.Translated(error=None):
                switch(item.call_id, item.at, _Span(labels[item.call_id], item.at, "·" if item.held else "▒"))
            case log.OperationChanged(state="running") if running[item.call_id].mark == "·":
                switch(item.call_id, item.at, _Span(labels[item.call_id], item.at, "▒"))
            case log.Resulted():
                switch(item.call_id, item.at)
    return spans


def _scale(spans: Sequence[tuple[float, float]]) -> dict[float, float]:
    """Where each moment lies on the axis, in seconds."""
    edges = sorted([*((start, 1) for start, _ in spans), *((end, -1) for _, end in spans)])
    place, depth = {edges[0][0]: 0.0}, 0
    for (moment, change), (following, _) in pairwise(edges):
        depth += change
        gap = following - moment
        place[following] = place[moment] + (gap if depth > 0 else min(gap, _LONGEST_PAUSE))
    return place
