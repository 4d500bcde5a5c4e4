"""How a session describes itself in the Temporal UI, which shows summaries as they are and details as Markdown."""

import re
from collections.abc import Sequence
from itertools import groupby

from dawam.session.log.items import Item
from dawam.session.status import Status

_LABEL_BYTES = 200
_ROUTINE = (["response", "call"], ["operation", "result", "turn"])
"""The two steps of an ordinary turn. The activity that follows each has a summary that says more."""
_STATES: dict[str | None, str] = {
    "approval": "awaits approval",
    "result": "awaits a result",
    "question": "awaits an answer",
    "client": "awaits the client",
    "timer": "sleeps",
}


def label(text: str) -> str:
    """Text from a user or the model, made short enough for an event's summary."""
    return " ".join(text.encode()[:_LABEL_BYTES].decode(errors="ignore").split())


def _literal(text: str) -> str:
    """A code span, in which no markup or link takes effect."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {label(text)} {fence}"


def batch_label(items: Sequence[Item]) -> str | None:
    if not items:
        return "nothing to log"
    kinds = [kind for kind, _ in groupby(item.kind for item in items)]
    if kinds in _ROUTINE:
        return None
    return f"log {items[0].seq}: {', '.join(kinds[:6])}{', …' if kinds[6:] else ''}"


def details(status: Status) -> str:
    usage = status.usage
    cost = "cost unknown" if usage.cost is None else f"${usage.cost:.4f}"
    lines = [
        f"**{status.state}** · {_literal(status.model or 'no model yet')} · {usage.turns} turns · "
        f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out · {cost}",
        "",
    ]
    for call in (*status.running_calls[:20], *status.pending_approvals[:20]):
        state = _STATES.get(call.waits_for, "running")
        lines.append(f"- {call.call_id} {state}: {_literal(f'{call.tool}: {call.preview}')}")
    return "\n".join(lines)


def memo(status: Status) -> dict[str, object]:
    return {"forked_from": status.lineage.parent, "forked_at": status.lineage.seq} if status.lineage else {}
