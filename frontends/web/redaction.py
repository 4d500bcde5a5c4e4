"""Redacts items, answers, statuses and summaries down to what a caller may see.

Raw items hold `context` and the system prompt in many places, so a field is sent only if it is listed here. An item of
a kind that is not listed still gets an event, which has only its version, `seq`, time and kind.

The grant `details` adds what an operator needs and a customer should not see: paths, queues, approvers' names, and
error messages from providers and from the application's own code, which may quote a prompt or a context.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from dawam import Live
from dawam.session.inputs import inbox
from dawam.session.inputs.state import Answer
from dawam.session.log import items as log
from dawam.session.status import Status
from dawam.session.subagents.protocol import AGENT_TOOL, CallStatus, Diff
from dawam.session.summary import Summary

from .access import Access

_ATTACHED = [f"{kind}.*.{name}" for kind in ("images", "files") for name in ("name", "media_type", "size")]
FIELDS = {
    "opened": "cut_off",
    "settings": "configuration.model configuration.context_window",
    "arrived": " ".join(f"input.{name}" for name in ("id", "type", "delivery", *_ATTACHED)),
    "accepted": "id after_answers",
    "input": f"id text typed delivery interim {' '.join(_ATTACHED)}",
    "dequeued": "id text",
    "control": "id refusal cause under_way control.action control.call_id control.arguments control.replace "
    "control.reason control.at",
    "crash": "id",
    "rejected": "id reason cause",
    "note": "cause text",
    "turn": "number compaction model",
    "response": "model text calls stop usage cost tokens attempts cut_off",
    "compaction": "keep_from usage cost tokens cut_off",
    "recovery": "action remedy model",
    "aborted": "cause attempts turn text cut_off",
    "call": "call_id tool error held arguments reason why_held always unsandboxed wants_diff",
    "diff": "call_id diff",
    "operation": "call_id id state",
    "cancelling": "call_id reason",
    "waiting": "call_id id wait",
    "grant": "call_id refusal",
    "child": "call_id session",
    "bulletin": " ".join(
        f"bulletin.{name}" for name in ("call_id", "session", "spent", "turns", "doing", "calls", "rests")
    ),
    "bounds": "parent.session parent.call_id parent.agent parent.depth",
    "result": f"call_id tool text is_error cause {' '.join(_ATTACHED)}",
    "background": "call_id",
    "exit": "call_id text is_error",
    "answer": "inputs state text cause files",
    "fork": "point.seq point.unseen point.unfinished parent open_calls",
    "closed": "reason",
}
DETAILS = {
    "opened": "task_queue",
    "settings": "warnings configuration.workspace",
    "control": "allow control.by control.task_queue",
    "crash": "reason",
    "compaction": "summary failure",
    "recovery": "text",
    "aborted": "message",
}
_STATUS = {
    "state",
    "seq",
    "model",
    "turn",
    "running_calls",
    "pending_approvals",
    "usage",
    "retries",
    "parent",
    "agents",
    "title",
    "failure",
}
_SUMMARY = {"session", "state", "parent", "held", "usage", "updated", "title", "failure"}
_GENERIC_FAILURE = "The agent could not answer. The session's log has the cause"
_NOTES = {
    "call": "The provider could not read the model's tool call, so nothing ran",
    "gap": "Part of this session is missing. Work from that time may have taken effect",
    "reset": "The session was reset to this point. What happened afterwards was not undone",
}
"""These replace the text of notes that quote a provider or the results of calls."""
_REFUSALS: dict[log.RefusalCause | None, str] = {
    "context": "context: the host's tools refused it",
    "approved": "the call was already approved",
    "denied": "the call was already denied",
}
_WORKER = "the server"
_NO_DIFF = Diff(state="partial", text="[No diff could be made]")
_REFUSED = Diff(state="partial", refused=True, text="[No diff: as the file is now, the call would be refused]")


def _included(*lists: str) -> dict[str, Any]:
    """Convert lists of dotted paths into the nested form that pydantic's `include` takes."""
    tree: dict[str, Any] = {}
    for path in " ".join(["v seq at kind", *lists]).split():
        *parents, leaf = path.replace("*", "__all__").split(".")
        branch = tree
        for name in parents:
            branch = branch.setdefault(name, {})
        branch[leaf] = True
    return tree


_INCLUDED = {
    (kind, details): _included(FIELDS.get(kind, ""), DETAILS.get(kind, "") if details else "")
    for kind in FIELDS | DETAILS
    for details in (False, True)
}


def reworded(raw: log.Item, *, details: bool) -> log.Item:
    """Without `details`, replace text that says why a subagent failed, what a provider said, or why a diff failed."""
    if details:
        return raw
    match raw:
        case log.Resulted(is_error=True, cause=None | "failed") if raw.tool == AGENT_TOOL:
            return raw.model_copy(update={"text": _GENERIC_FAILURE})
        case log.Note() if raw.cause in _NOTES:
            return raw.model_copy(update={"text": _NOTES[raw.cause]})
        case log.Previewed():
            return raw.model_copy(update={"diff": _diff(raw.diff)})
        case log.Heard(bulletin=bulletin) if bulletin.calls:
            return raw.model_copy(update={"bulletin": bulletin.model_copy(update={"calls": _calls(bulletin.calls)})})
    return raw


def _calls(calls: Sequence[CallStatus]) -> tuple[CallStatus, ...]:
    return tuple(call.model_copy(update={"diff": call.diff and _diff(call.diff)}) for call in calls)


def _diff(diff: Diff) -> Diff:
    """If no diff could be made, the text gives the reason, which may name a path on the host."""
    if diff.refused:
        return _REFUSED
    has_failed = diff.state == "partial" and not diff.truncated
    return _NO_DIFF if has_failed else diff


def item(raw: log.Item, *, details: bool) -> dict[str, Any]:
    include = _INCLUDED.get((raw.kind, details)) or _included()
    shown = reworded(raw, details=details).model_dump(mode="json", exclude_none=True, include=include)
    match raw:
        case log.Arrived(input=inbox.ExternalInput(text=text)):
            shown["input"]["text"] = text
        case log.Answered():
            shown["text"] = answer(Answer.of(raw), details=details).text
        case log.Rejected():
            shown["reason"] = _refusal(raw.reason, raw.cause, details)
        case log.Controlled(refusal=str(refusal)):
            shown["refusal"] = _refusal(refusal, raw.cause, details)
    return shown


def answer(raw: Answer, *, details: bool) -> Answer:
    if raw.state == "rejected":
        return Answer(state=raw.state, text=_refusal(raw.text, raw.cause, details), cause=raw.cause)
    # The reason that a hook gives for refusing is written for the sender.
    if raw.state == "failed" and raw.cause != "hook" and not details:
        return raw.model_copy(update={"text": _GENERIC_FAILURE})
    return raw


def live(raw: Live, *, details: bool) -> dict[str, Any]:
    """The fields of a `live` event. The text is not among them, since it is sent as `delta` events."""
    shown = raw.model_dump(mode="json", exclude_none=True, include={"error", "retry_at", "waiting_for", "output"})
    if details:
        return shown
    replacements = {"error": "the model's provider failed", "waiting_for": _WORKER}
    return {name: replacements.get(name, value) for name, value in shown.items()}


def status(raw: Status, access: Access, link: str | None) -> dict[str, Any]:
    if access.details:
        return raw.model_dump(mode="json") | {"temporal_ui": link}
    plain = raw.model_copy(update={"pending_approvals": _calls(raw.pending_approvals)})
    return plain.model_dump(mode="json", include=_STATUS) | {
        "waiting_for": raw.waiting_for and _WORKER,
        "labels": labels(raw.labels, access),
        **dict.fromkeys(("workspace", "task_queue", "lineage", "temporal_ui")),
    }


def summary(raw: Summary, access: Access) -> dict[str, Any]:
    return raw.model_dump(mode="json", include=_SUMMARY) | {"labels": labels(raw.labels, access)}


def labels(raw: Mapping[str, str], access: Access) -> dict[str, str]:
    sees_all = access.details or "labels" in access.grants
    return {key: value for key, value in raw.items() if sees_all or key in access.labels}


def _refusal(reason: str, cause: log.RefusalCause | None, details: bool) -> str:
    return reason if details else _REFUSALS.get(cause, reason)
