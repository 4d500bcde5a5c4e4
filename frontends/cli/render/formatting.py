"""Plain text for the values that several commands show: arguments, decisions, usage, durations and tables."""

import json
from collections.abc import Sequence
from contextlib import suppress

from rich.cells import cell_len

from dawam.local.approval_card import UNSANDBOXED_MARK
from dawam.session.context.messages import ToolCall
from dawam.session.inputs import inbox
from dawam.session.state import State
from dawam.session.status import Status
from dawam.session.subagents.protocol import AGENT_TOOL
from dawam.session.text import one_line, parse_arguments, preview

_MAIN_ARGUMENT = {"Bash": "command", "Read": "path", "Edit": "path", "Write": "path"}


def short_arguments(call: ToolCall) -> str:
    """A call's arguments in one short line."""
    with suppress(ValueError, KeyError):
        given = parse_arguments(call.arguments)
        if call.name == AGENT_TOOL and given["agent"]:
            return one_line(f"({given['agent']}) {given['task']}")
        if call.name == "Bash" and given.get("unsandboxed"):
            return one_line(f"{UNSANDBOXED_MARK} {given['command']}", 200)
        if call.name in _MAIN_ARGUMENT:
            return one_line(str(given[_MAIN_ARGUMENT[call.name]]), 200)
    return preview(call.arguments)


def decision(control: inbox.Approve | inbox.Deny) -> str:
    """An approval or denial in one line, with who made it, any changed arguments, and the reason."""
    words = f"{control.call_id} {'approved' if isinstance(control, inbox.Approve) else 'denied'}"
    if isinstance(control, inbox.Approve) and control.always:
        words += " always"
    if control.by:
        words += f" by {one_line(control.by)}"
    if isinstance(control, inbox.Approve) and control.changes_arguments:
        arguments = one_line(json.dumps(control.arguments, ensure_ascii=False), 200)
        words += f" with only {arguments}" if control.replace else f" with {arguments}"
    return f"{words}: {one_line(control.reason, 200)}" if control.reason else words


def usage_line(state: State) -> str:
    return usage(Status.of(state))


def usage(status: Status) -> str:
    used = status.usage
    turns = f"{used.turns} turn{'' if used.turns == 1 else 's'}"
    if status.retries:
        turns += f", {status.retries} sent again"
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


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    )
