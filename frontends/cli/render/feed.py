"""What `run` and `chat` show of a session at work: a few lines for each item, and the calls in progress."""

import time
from collections.abc import Callable, Mapping

from dawam.frontends.cli.text import Line
from dawam.local.approval_card import UNSANDBOXED_MARK, visible
from dawam.local.file_list import how_to_save
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.log.items import Item
from dawam.session.state import State
from dawam.session.status import calls_of
from dawam.session.subagents.protocol import Bulletin, CallStatus
from dawam.session.text import one_line
from dawam.store.live import Live

from .formatting import decision, duration, short_arguments, usage_line
from .results import output_lines, result_lines

_SHOWN_CALLS = 12
_SHOWN_OUTPUTS = 2
_MESSAGE_LINES = 10
_MESSAGE_CHARACTERS = 2000
_NOTE_TEXTS = {
    "cut-off": "The reply reached the output limit. Asking the model to go on",
    "empty": "The reply was empty. Asking the model again",
    "call": "The provider could not read the model's tool call. Asking the model again",
    "repeat": "The model repeats a call that fails, and is told so",
}


class Feed:
    """Turns items into the lines that scroll by. It must be given every item, in order."""

    def __init__(self, session: str, state: State, where: Callable[[str], str] | None = None) -> None:
        """`where` takes a call's id, and returns the command that shows its whole result."""
        self._session = session
        self._where = where
        self._calls = {call_id: (call.preview, call.started) for call_id, call in state.calls.open.items()}
        """The short arguments and the start time of each open call."""
        self._last_bulletins: dict[str, set[Line]] = {}
        """The lines of each subagent's last bulletin, so that they are not repeated."""
        self._model = state.configuration.model if state.configuration else None
        self._prompts: dict[int, str] = {}
        """The start of each message that was shown and that no fork has left out since, by seq."""
        self._left_out: list[range] = []
        """The seqs that each fork has left out."""
        self._seq = state.seq

    def lines_for(self, item: Item, own_input: str | None = None) -> list[Line]:
        """The lines for an item, if any. The text and outcome of `own_input` are left out: the caller reports those."""
        lines, self._seq = self._lines_for(item, own_input), item.seq
        return lines

    def _lines_for(self, item: Item, own_input: str | None) -> list[Line]:
        match item:
            case log.Received():
                self._prompts[item.seq] = one_line(log.as_typed(item), 60)
                return [] if item.id == own_input else message_lines(log.as_typed(item))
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
                return self._configured(item)
            case log.Responded():
                for call in item.calls or ():
                    self._calls[call.id] = short_arguments(call), item.at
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
                lines, shown = _bulletin_lines(bulletin), self._last_bulletins.get(bulletin.call_id, ())
                self._last_bulletins[bulletin.call_id] = set(lines)
                return [line for line in lines if line not in shown]
            case log.Resulted():
                self._last_bulletins.pop(item.call_id, None)
                _, started = self._calls.pop(item.call_id, ("", item.at))
                mark, style = ("✗", "red") if item.is_error else ("✓", "green")
                head = Line(f"{mark} {item.call_id} after {duration(item.at - started)}", style)
                return self._result(head, item.tool, item) + _instruction_lines(item)
            case log.Exited():
                return self._result(Line(f"· {item.call_id} has ended", "dim"), "Bash", item)
            case log.Compacted():
                outcome = f"left out earlier turns: {item.failure}" if item.failure else "summarized earlier turns"
                return [Line(f"· Compaction {outcome}", "dim")]
            case log.Recovery():
                return [Line(f"! {item.text}", "yellow")]
            case log.Note(cause="uploads"):
                return [Line(f"· {one_line(item.text, 1000)}", "dim")]
            case log.Note() if item.cause not in ("heartbeat", "interrupt", "date", "plan", "plan-lifted"):
                return [Line(f"! {_NOTE_TEXTS.get(item.cause) or one_line(item.text, 300)}", "yellow")]
            case log.Answered() if own_input not in item.inputs:
                return self._answered(item)
            case log.Forked():
                return [Line(f"· {change}", "dim")] if (change := self._forked(item)) else []
            case log.Controlled(refusal=str(refusal)):
                return [] if item.id == own_input else [Line(f"! {refusal}", "red")]
            case log.Controlled(control=inbox.Approve() as approval):
                return [Line(f"· {decision(approval)}", "dim")]
            # A denial usually shows as the call's result. But a descendant's result is in another log.
            case log.Controlled(control=inbox.Deny(call_id=path) as denial) if "/" in path or denial.by:
                return [Line(f"· {decision(denial)}", "dim")]
            case log.Controlled(control=inbox.Complete(call_id=path, text=str(text))) if "/" in path:
                return [Line(f"· {path} answered: {one_line(text, 200)}", "dim", clipped=True)]
        return []

    def _forked(self, item: log.Forked) -> str | None:
        """What a fork did to the conversation. The log does not say whether an undo or a redo made it."""
        point = item.point.seq
        is_redo = any(point in seqs for seqs in self._left_out)
        self._left_out.append(range(point + 1, item.seq))
        dropped = [self._prompts.pop(seq) for seq in list(self._prompts) if seq > point]
        if item.parent:
            return f"This session goes on from a copy of {item.parent}"
        if point == 1:
            return "The conversation is empty again. `dawam log --all` has the earlier one"
        if dropped:
            return f"The conversation is back to before: {dropped[0]}"
        if is_redo:
            return "The conversation has again what was taken back"
        # A chat that opens later is not shown what was left out, and so needs no word of it.
        return "The conversation is back at an earlier step" if self._seq > point else None

    def _answered(self, item: log.Answered) -> list[Line]:
        lines = [Line(how_to_save(self._session, file), "green") for file in item.files or ()]
        if item.state in ("failed", "limit", "rejected"):
            lines.append(Line(f"! {item.text}", "red"))
        elif item.state == "stopped":
            lines.append(Line("· Stopped", "dim"))
        return lines

    def _configured(self, item: log.Configured) -> list[Line]:
        earlier, lines = self._model, []
        if item.configuration:
            self._model = item.configuration.model
        if earlier not in (None, self._model):
            lines.append(Line(f"· The model is now {self._model}", "dim"))
        return lines + [Line(f"! {warning}", "yellow") for warning in item.warnings or ()]

    def _result(self, head: Line, tool: str, item: log.Resulted | log.Exited) -> list[Line]:
        where = self._where(item.call_id) if self._where else None
        return result_lines(head, tool, item.text, bool(item.is_error), where)


def message_lines(text: str) -> list[Line]:
    """A user's message. Only the start of a long one shows, or it would push all else off the screen."""
    start = "\n".join(text.split("\n", _MESSAGE_LINES)[:_MESSAGE_LINES])[:_MESSAGE_CHARACTERS]
    rest = [Line(f"  … {len(text) - len(start):,} more characters", "dim")] if text[len(start) :].strip() else []
    return [Line(f"> {start}", "bold"), *rest]


def _instruction_lines(item: log.Resulted) -> list[Line]:
    """A folder's name may hold a line break, with which it could pass for a line of Dawam's."""
    files = item.instructions
    given = [Line(f"· The model was given {one_line(file.path, 300)}", "dim") for file in files if file.text]
    return given + [Line(f"! {one_line(file.warning, 1000)}", "yellow") for file in files if file.warning]


def _bulletin_lines(bulletin: Bulletin) -> list[Line]:
    """What a subagent and its descendants did last, and what they wait for. Approvals and questions get cards."""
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
    is_today = end[:3] == time.localtime()[:3]
    return f"{doing} until {time.strftime('%H:%M:%S' if is_today else '%Y-%m-%d %H:%M', end)}"


def _call_row(call: CallStatus, state: State) -> Line:
    own = state.calls.open.get(call.call_id)  # None for a descendant's call, and for one in the background.
    what = f"{call.tool}: {call.preview}"
    runs_unsandboxed = own and any(open_op.operation.unsandboxed for open_op in own.operations)
    if call.unsandboxed or runs_unsandboxed:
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


def in_progress_lines(state: State, output: Mapping[str, str] | None = None) -> list[Line]:
    """A row for each call in progress, with a subagent's calls under it, and then the usage so far."""
    now, calls = time.time(), calls_of(state)
    printed = {call.call_id: output[call.call_id] for call in calls if output and call.call_id in output}
    lines = []
    for call in calls[:_SHOWN_CALLS]:
        lines.append(_call_row(call, state))
        if call.call_id in printed:
            # Only the newest commands get more than a line, or they would fill the screen.
            is_newest = call.call_id in list(printed)[-_SHOWN_OUTPUTS:]
            rows = output_lines(printed[call.call_id])
            lines += rows if is_newest else rows[-1:]
    if len(calls) > _SHOWN_CALLS:
        lines.append(Line(f"  and {len(calls) - _SHOWN_CALLS} more", "cyan"))
    if state.turns.current:
        turn = state.turns.current
        doing = f"{'compacting' if turn.compaction else 'thinking'} {duration(now - turn.at, 0)}"
    else:
        doing = "idle" if state.idle else "waiting"
    return [*lines, Line(f"{doing} · {usage_line(state)}", "dim")]


def streamed_text(state: State, live: Live) -> str:
    """The reply so far, unless the live text belongs to a turn other than the current one."""
    turn = state.turns.current
    return live.text if turn and turn.number == live.turn else ""


def live_notice(live: Live) -> Line | None:
    if live.waiting_for:
        return Line(f"! Waiting for {live.waiting_for}", "yellow")
    if live.error and live.retry_at:
        return Line(f"! {live.error}. Retrying in {duration(max(live.retry_at - time.time(), 0))}", "yellow")
    if live.notice:
        return Line(f"! {live.notice}", "yellow")
    return None
