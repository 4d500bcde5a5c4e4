"""A session's items and state in a few words each, for a person who is watching it work."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ..session import inbox
from ..session import items as log
from ..session.items import Item
from ..session.state import State
from ..session.status import Status, UsageStatus
from ..session.text import one_line, parse_arguments, preview
from ..store.live import Live

_SHOWN_CALLS = 8


@dataclass(frozen=True)
class Line:
    text: str
    style: str = ""
    """One of rich's, or `markdown`."""
    clipped: bool = False
    """A terminal shows only what fits in one row."""


class Narrator:
    def __init__(self, state: State) -> None:
        self._calls = {call_id: (call.preview, call.started) for call_id, call in state.calls.items()}
        self._arguments: dict[str, str] = {}
        self._model = state.configuration.model if state.configuration else None

    def tell(self, item: Item, own_input: str | None = None) -> list[Line]:
        """What is worth saying of an item. The watcher knows the text and the fate of their own input."""
        match item:
            case log.Received() if item.id != own_input:
                return [Line(f"> {item.text}", "bold")]
            case log.Crashed():
                return [Line(f"! The host reported: {item.reason}", "red")]
            case log.Rejected():
                return [Line(f"! An input was rejected: {item.reason}", "red")]
            case log.Configured():
                earlier, self._model = self._model, item.configuration.model if item.configuration else self._model
                changed = (
                    [Line(f"· The model is now {self._model}", "dim")] if earlier not in (None, self._model) else []
                )
                return changed + [Line(f"! {warning}", "yellow") for warning in item.warnings or ()]
            case log.Responded():
                for call in item.calls or ():
                    self._calls[call.id], self._arguments[call.id] = (preview(call.arguments), item.at), call.arguments
                return [Line(item.text, "markdown")] if item.text else []
            case log.Translated():
                return [Line(f"→ {item.call_id} {item.tool}: {self._calls[item.call_id][0]}", "cyan", clipped=True)]
            case log.Resulted():
                _, started = self._calls.pop(item.call_id, ("", item.at))
                self._arguments.pop(item.call_id, None)
                mark, style = ("✗", "red") if item.is_error else ("✓", "green")
                text = f"{mark} {item.call_id} after {duration(item.at - started)}: {one_line(item.text, 200)}"
                return [Line(text, style, clipped=True)]
            case log.Compacted():
                outcome = f"left out earlier turns: {item.failure}" if item.failure else "summarized earlier turns"
                return [Line(f"· Compaction {outcome}", "dim")]
            case log.Note(cause="gap" | "correction"):
                return [Line(f"! {one_line(item.text, 300)}", "yellow")]
            case log.Answered(state="failed" | "limit" | "rejected") if own_input not in item.inputs:
                return [Line(f"! {item.text}", "red")]
            case log.Answered(state="stopped") if own_input not in item.inputs:
                return [Line("· Stopped", "dim")]
            case log.Forked():
                return [Line(f"· Forked {f'from {item.parent} ' if item.parent else ''}at {item.point.seq}", "dim")]
            case log.Controlled(refusal=str(refusal)):
                return [] if item.id == own_input else [Line(f"! {refusal}", "red")]
            case log.Controlled(control=inbox.Approve(call_id=call_id)):
                return [Line(f"· {call_id} approved", "dim")]
        return []

    def request(self, call_id: str, earlier: Sequence[Item] = ()) -> Line:
        """A held call's arguments in full, since a person must see all that they approve."""
        calls = (call for item in earlier if isinstance(item, log.Responded) for call in item.calls or ())
        arguments = self._arguments.get(call_id) or next((call.arguments for call in calls if call.id == call_id), None)
        if arguments is None:
            return Line(f"? {call_id} awaits approval: {self._calls[call_id][0]} (whole in: dawam log)", "yellow")
        rows = [f"? {call_id} awaits approval"]
        for name, value in parse_arguments(arguments).items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            rows.append(f"    {name}: {text}".replace("\n", "\n      "))
        return Line("\n".join(rows), "yellow")


def activity(state: State) -> list[Line]:
    """What is under way, a row each, and the usage so far."""
    now, lines = time.time(), []
    for call_id, call in list(state.calls.items())[:_SHOWN_CALLS]:
        doing = "awaits approval" if call.held else "cancelling" if call.cancelling else duration(now - call.started, 0)
        lines.append(Line(f"  {call_id} {doing} · {call.tool}: {call.preview}", "yellow" if call.held else "cyan"))
    if len(state.calls) > _SHOWN_CALLS:
        lines.append(Line(f"  and {len(state.calls) - _SHOWN_CALLS} more", "cyan"))
    if state.turn:
        doing = f"{'compacting' if state.turn.compaction else 'thinking'} {duration(now - state.turn.at, 0)}"
    else:
        doing = "idle" if state.idle else "waiting"
    return [*lines, Line(f"{doing} · {usage_line(state)}", "dim")]


def live_notice(live: Live) -> Line | None:
    if live.waiting_for:
        return Line(f"! Waiting for {live.waiting_for}", "yellow")
    if live.error and live.retry_at:
        return Line(f"! {live.error}. Retrying in {duration(max(live.retry_at - time.time(), 0))}", "yellow")
    return None


def usage_line(state: State) -> str:
    return usage(Status.of(state).usage)


def usage(used: UsageStatus) -> str:
    turns = f"{used.turns} turn{'' if used.turns == 1 else 's'}"
    return f"{turns} · {used.input_tokens:,} tokens in, {used.output_tokens:,} out · {cost(used.cost)}"


def cost(dollars: float | None) -> str:
    return "cost unknown" if dollars is None else f"${dollars:.4f}"


def duration(seconds: float, digits: int = 1) -> str:
    if seconds < 60:
        return f"{max(seconds, 0):.{digits}f}s"
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if hours >= 48:
        return f"{hours // 24}d"
    return f"{hours}h{minutes % 60:02}m" if hours else f"{minutes}m{int(seconds % 60):02}s"
