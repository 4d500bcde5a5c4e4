"""A chart of a session's turns and calls over time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product

from rich.cells import set_cell_size

from dawam.frontends.cli.text import safe
from dawam.session.context.messages import ToolCall
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.log.items import Item

from .narration import decision, duration, gist

_LONGEST_PAUSE = 1.0
"""Time in which nothing runs is drawn as no more than this many seconds."""
_TURN, _RUNNING, _AGENT, _HELD, _WAITING, _BACKGROUND = "█▒▓·~░"
_LEGEND = {
    _TURN: "turn",
    _RUNNING: "call running",
    _AGENT: "agent",
    _HELD: "call held",
    _WAITING: "waiting",
    _BACKGROUND: "in the background",
}


@dataclass
class _Span:
    start: float
    mark: str
    end: float | None = None


@dataclass
class _Row:
    label: str
    spans: list[_Span]
    decisions: dict[str, str] = field(default_factory=dict)
    """On the call, or on those of its descendants, by the id of the control."""


def chart(items: Sequence[Item], width: int, now: float) -> list[str]:
    if not (rows := _rows(items)):
        return ["No turn has started yet."]

    def end(span: _Span) -> float:
        return now if span.end is None else span.end

    spans = [span for row in rows for span in row.spans]
    place = _scale([(span.start, end(span), span.mark not in (_HELD, _WAITING, _BACKGROUND)) for span in spans])
    labels = max(min(width // 3, 40), 8)
    columns, total = max(width - labels - 11, 10), max(max(place.values()), 0.001)
    lines, bars = [], []
    for row in rows:
        bar = ""
        for span in row.spans:
            first = min(int(place[span.start] / total * columns), columns - 1)
            bar = bar[:first].ljust(first) + span.mark * max(round(place[end(span)] / total * columns) - first, 1)
        bars.append(bar)
        took = duration(end(row.spans[-1]) - row.spans[0].start) + ("+" if row.spans[-1].end is None else "")
        lines.append(f"{set_cell_size(safe(row.label), labels)} │{bar.ljust(columns)}│ {took:>7}")
        lines += [safe(f"    {words}") for words in row.decisions.values()]
    axis = "0".ljust(columns - 8) + duration(total).rjust(8)
    legend = [f"{mark} {meaning}" for mark, meaning in _LEGEND.items() if any(mark in bar for bar in bars)]
    return [*lines, f"{'':{labels}}  {axis}", "  ".join([*legend, "(idle time is cut out)"])]


def _rows(items: Sequence[Item]) -> list[_Row]:
    rows: list[_Row] = []
    running: dict[str, _Row] = {}
    labels: dict[str, str] = {}

    def finish(key: str, at: float) -> None:
        if key in running:
            running.pop(key).spans[-1].end = at

    def begin(key: str, at: float, mark: str) -> None:
        finish(key, at)
        running[key] = _Row(labels[key], [_Span(at, mark)])
        rows.append(running[key])

    def go_on(call_id: str, at: float, mark: str) -> None:
        """A call keeps its row however often it passes between working and waiting."""
        spans = running[call_id].spans
        spans[-1].end = at
        spans.append(_Span(at, mark))

    for item in items:
        match item:
            case log.Turn():
                labels[""] = f"{'compaction' if item.compaction else 'turn'} {item.number}"
                begin("", item.at, _TURN)
            case log.Responded():
                finish("", item.at)
                labels |= {call.id: f"  {call.name}: {gist(call)}" for call in item.calls or ()}
            case log.Compacted() | log.Trial() | log.Aborted() | log.Forked():
                finish("", item.at)
            case log.Controlled(control=inbox.Approve() | inbox.Deny() as control, refusal=None):
                running[control.call_id.partition("/")[0]].decisions[item.id] = decision(control)
            case log.Answered(state="rejected"):
                # A descendant's refusal comes only after the control was passed down.
                for row, input_id in product(rows, item.inputs):
                    row.decisions.pop(input_id, None)
            case log.Translated(arguments=str(arguments)):
                labels[item.call_id] = f"  {item.tool}: {gist(ToolCall(name=item.tool, arguments=arguments))}"
            case log.Translated(error=None):
                begin(item.call_id, item.at, _HELD if item.held else _RUNNING)
            case log.OperationChanged(state="running") if running[item.call_id].spans[-1].mark == _HELD:
                begin(item.call_id, item.at, _RUNNING)
            case log.Waiting():
                go_on(item.call_id, item.at, _AGENT if item.wait.on == "agent" else _WAITING)
            case log.Heard(bulletin=bulletin):
                go_on(bulletin.call_id, item.at, _WAITING if bulletin.rests else _AGENT)
            case log.Backgrounded():
                go_on(item.call_id, item.at, _BACKGROUND)
            case log.Resulted() if item.call_id in running and running[item.call_id].spans[-1].mark == _BACKGROUND:
                pass
            case log.Resulted() | log.Exited():
                finish(item.call_id, item.at)
    return rows


def _scale(spans: Sequence[tuple[float, float, bool]]) -> dict[float, float]:
    """Where each moment lies on the axis, in seconds. Each span has its start, its end, and whether it is work."""
    edges = sorted(edge for start, end, works in spans for edge in ((start, int(works)), (end, -int(works))))
    place, depth = {edges[0][0]: 0.0}, 0
    for (moment, change), (following, _) in pairwise(edges):
        depth += change
        gap = following - moment
        place[following] = place[moment] + (gap if depth > 0 else min(gap, _LONGEST_PAUSE))
    return place
