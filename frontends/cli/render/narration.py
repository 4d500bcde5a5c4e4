"""A session's items and state in a few words each, for a person who is watching it work."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from dawam.local.approval_card import UNSANDBOXED_MARK, visible
from dawam.session.context.messages import ToolCall
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.log.items import Item
from dawam.session.state import State
from dawam.session.status import Status, calls_of
from dawam.session.subagents.protocol import AGENT_TOOL, Bulletin, CallStatus
from dawam.session.text import one_line, parse_arguments, preview
from dawam.store.live import Live

from .line import Line
from .results import output_lines, result_lines

_SHOWN_CALLS = 12
_SHOWN_OUTPUTS = 2
_MAIN_ARGUMENT = {"Bash": "command", "Read": "path", "Edit": "path", "Write": "path"}
_NUDGES = {
    "cut-off": "The reply reached the output limit. Asking the model to go on",
    "empty": "The reply was empty. Asking the model again",
    "call": "The provider could not read the model's tool call. Asking the model again",
    "repeat": "The model repeats a call that fails, and is told so",
}


class Narrator:
    def __init__(self, state: State, where: Callable[[str], str] | None = None) -> None:
        """`where` says how to see all of a call's result."""
        self._where = where
        self._calls = {call_id: (call.preview, call.started) for call_id, call in state.calls.open.items()}
        self._heard: dict[str, set[Line]] = {}
        """What the last bulletin of each agent said."""
        self._model = state.configuration.model if state.configuration else None

    def tell(self, item: Item, own_input: str | None = None) -> list[Line]:
        """What is worth saying of an item. The watcher knows the text and the fate of their own input."""
        match item:
            case log.Received() if item.id != own_input:
                return [Line(f"> {item.text}", "bold")]
            case log.Crashed():
                return [Line(f"! A crash was reported: {item.reason}", "red")]
            case log.Rejected() if item.id is None or item.id != own_input:
                return [Line(f"! An input was rejected: {item.reason}", "red")]
            case log.Accepted(after_answers=True):
                return [
                    Line(
                        "· An input waits until earlier ones are answered, since its settings must not reach them",
                        "dim",
                    )
                ]
            case log.Configured():
                earlier, self._model = self._model, item.configuration.model if item.configuration else self._model
                changed = (
                    [Line(f"· The model is now {self._model}", "dim")] if earlier not in (None, self._model) else []
                )
                return changed + [Line(f"! {warning}", "yellow") for warning in item.warnings or ()]
            case log.Responded():
                for call in item.calls or ():
                    self._calls[call.id] = gist(call), item.at
                return [Line(item.text, "markdown")] if item.text else []
            case log.Aborted(text=str(text)) if text.strip():
                return [Line(text, "markdown"), Line("· The reply was cut off here", "dim")]
            case log.Translated(arguments=None):
                what = visible(self._calls[item.call_id][0])
                return [Line(f"→ {item.call_id} {item.tool}: {what}", "cyan", clipped=True)]
            case log.Waiting(wait=wait) if wait.on in ("result", "client", "timer"):
                until = None if wait.seconds is None else item.at + wait.seconds
                return [Line(f"· {item.call_id} {_waiting(wait.on, wait.what, until)}", "dim")]
            case log.Heard(bulletin=bulletin):
                lines, told = _news(bulletin), self._heard.get(bulletin.call_id, ())
                self._heard[bulletin.call_id] = set(lines)
                return [line for line in lines if line not in told]
            case log.Resulted():
                self._heard.pop(item.call_id, None)
                _, started = self._calls.pop(item.call_id, ("", item.at))
                mark, style = ("✗", "red") if item.is_error else ("✓", "green")
                head = Line(f"{mark} {item.call_id} after {duration(item.at - started)}", style)
                return self._result(head, item.tool, item)
            case log.Exited():
                return self._result(Line(f"· {item.call_id} has ended", "dim"), "Bash", item)
            case log.Compacted():
                outcome = f"left out earlier turns: {item.failure}" if item.failure else "summarized earlier turns"
                return [Line(f"· Compaction {outcome}", "dim")]
            case log.Recovery():
                return [Line(f"! {item.text}", "yellow")]
            case log.Note() if item.cause not in ("heartbeat", "interrupt", "date"):
                return [Line(f"! {_NUDGES.get(item.cause) or one_line(item.text, 300)}", "yellow")]
            case log.Answered(state="failed" | "limit" | "rejected") if own_input not in item.inputs:
                return [Line(f"! {item.text}", "red")]
            case log.Answered(state="stopped") if own_input not in item.inputs:
                return [Line("· Stopped", "dim")]
            case log.Forked(parent=None) if item.point.seq == 1:
                return [Line("\n· The conversation begins anew. `dawam log --all` has the earlier one", "dim")]
            case log.Forked():
                return [Line(f"· Forked {f'from {item.parent} ' if item.parent else ''}at {item.point.seq}", "dim")]
            case log.Controlled(refusal=str(refusal)):
                return [] if item.id == own_input else [Line(f"! {refusal}", "red")]
            case log.Controlled(control=inbox.Approve() as approval):
                return [Line(f"· {decision(approval)}", "dim")]
            # A descendant's call has no result in this log to tell what became of it.
            case log.Controlled(control=inbox.Deny(call_id=path) as denial) if "/" in path or denial.by:
                return [Line(f"· {decision(denial)}", "dim")]
            case log.Controlled(control=inbox.Complete(call_id=path, text=str(text))) if "/" in path:
                return [Line(f"· {path} answered: {one_line(text, 200)}", "dim", clipped=True)]
        return []

    def _result(self, head: Line, tool: str, item: log.Resulted | log.Exited) -> list[Line]:
        return result_lines(head, tool, item.text, bool(item.is_error), self._where and self._where(item.call_id))


def gist(call: ToolCall) -> str:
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
    """In one line: what was decided of a held call, by whom, with what changes and why."""
    words = f"{control.call_id} {'approved' if isinstance(control, inbox.Approve) else 'denied'}"
    if isinstance(control, inbox.Approve) and control.always:
        words += " always"
    if control.by:
        words += f" by {one_line(control.by)}"
    if isinstance(control, inbox.Approve) and control.changes_arguments:
        arguments = one_line(json.dumps(control.arguments, ensure_ascii=False), 200)
        words += f" with only {arguments}" if control.replace else f" with {arguments}"
    return f"{words}: {one_line(control.reason, 200)}" if control.reason else words


def _news(bulletin: Bulletin) -> list[Line]:
    """What an agent and its descendants did last, and what they wait for. Approvals and questions are put apart."""
    rows = [(bulletin.call_id, bulletin.doing)]
    for call in bulletin.calls or ():
        path = f"{bulletin.call_id}/{call.call_id}"
        if call.waits_for == "agent":
            rows.append((path, call.doing))
        elif call.waits_for in ("result", "client", "timer"):
            rows.append((path, _waiting(call.waits_for, call.detail, call.until)))
    return [Line(f"{_indent(path)}↳ {path} {text}", "dim", clipped=True) for path, text in rows if text]


def _indent(path: str) -> str:
    return "  " * (1 + path.count("/"))


def _waiting(on: str, what: str | None, until: float | None) -> str:
    words = {"approval": "awaits approval", "question": "awaits an answer", "slot": "waits to start", "timer": "sleeps"}
    doing = words.get(on) or f"waits for {one_line(what or 'a result', 60)}"
    if until is None:
        return doing
    end = time.localtime(until)
    return f"{doing} until {time.strftime('%H:%M:%S' if end[:3] == time.localtime()[:3] else '%Y-%m-%d %H:%M', end)}"


def _call_row(call: CallStatus, state: State) -> Line:
    own, what = state.calls.open.get(call.call_id), f"{call.tool}: {call.preview}"
    if call.unsandboxed or (own and any(open_op.operation.unsandboxed for open_op in own.operations)):
        what = f"{call.tool}: {UNSANDBOXED_MARK} {call.preview}"
    doing = duration(time.time() - call.started, 0)
    if call.waits_for == "agent":
        task, agent = own.subagent_task if own else (call.preview, None)
        what = " · ".join(filter(None, [f"{agent or call.tool}: {one_line(task, 24)}", call.detail]))
    elif call.waits_for:
        doing = _waiting(call.waits_for, call.detail, call.until)
    elif call.background:
        doing += " in the background"
    if own and own.cancelling:
        doing = "cancelling"
    style = "yellow" if call.waits_for in ("approval", "question") else "cyan"
    return Line(f"{_indent(call.call_id)}{call.call_id} {doing} · {visible(what)}", style)


def activity(state: State, output: Mapping[str, str] | None = None) -> list[Line]:
    """What is under way, a row each and a descendant's under its agent, and the usage so far."""
    now, calls = time.time(), calls_of(state)
    printed = {call.call_id: output[call.call_id] for call in calls if output and call.call_id in output}
    lines = []
    for call in calls[:_SHOWN_CALLS]:
        lines.append(_call_row(call, state))
        if call.call_id in printed:
            # Only the newest commands get more than a line, or they would fill the screen.
            is_newest = call.call_id in list(printed)[-_SHOWN_OUTPUTS:]
            lines += output_lines(printed[call.call_id])[0 if is_newest else -1 :]
    if len(calls) > _SHOWN_CALLS:
        lines.append(Line(f"  and {len(calls) - _SHOWN_CALLS} more", "cyan"))
    if state.turns.current:
        turn = state.turns.current
        doing = f"{'compacting' if turn.compaction else 'thinking'} {duration(now - turn.at, 0)}"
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
