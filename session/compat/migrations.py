"""Converting the JSON of states and items that earlier releases stored into today's form."""

from typing import Any

from dawam.session.record import Migration

Json = dict[str, Any]

_SETTINGS_FIELDS = ("configuration", "requested", "changes", "bounds", "tentative_bounds")
_PARTS = {
    "inputs": "answers malformed forgetful queued waiting working parked parked_replies under_way last_answer interim "
    "replies",
    "turns": "turns retries turn shown news quiet_since reply is_cut_off checking ladder stuck is_retrying fallback",
    "task": "task_started task_turns corrections nudges repeats",
    "context": "tokens unsent_tokens compaction just_compacted",
    "calls": "calls background calls_made",
    "budget": "spent",
    "tree": "parent task_answer has_returned doing changed_at agents agents_by_input descendants_turns",
}
"""The fields of version 2 that each part of today's state has taken."""
_NEW_NAMES = {
    "calls": "open",
    "calls_made": "made",
    "forgetful": "has_ids_in_store",
    "ladder": "recovery",
    "news": "has_unseen_results",
    "outdated": "has_old_deploy",
    "parked": "suspended",
    "parked_replies": "suspended_replies",
    "replies": "replies_owed",
    "shown": "shown_tools",
    "stuck": "is_stuck",
    "task_started": "started",
    "task_turns": "turns",
    "turn": "current",
    "turns": "count",
    "under_way": "open_controls",
}


def _state_from_version_1(state: Json) -> Json:
    """Version 1 kept only the text of a queued input, and only the reason of a rejection."""
    queued = {
        input_id: {
            "input": {"type": "external-input", "id": input_id, "payload": text, "delivery": "queue"},
            "received": True,
        }
        for input_id, text in state.get("queued", {}).items()
    }
    malformed = {input_id: {"reason": reason} for input_id, reason in state.get("malformed", {}).items()}
    kept = {name: value for name, value in state.items() if name != "overflows"}
    return kept | {"queued": queued, "malformed": malformed}


def _state_from_version_2(state: Json) -> Json:
    """Version 2 was flat, and kept the settings of a queued input only in that input."""
    old = dict(state)
    for name, text_field in (("answers", "text"), ("malformed", "reason")):
        old[name] = {input_id: _with_cause(one, text_field) for input_id, one in old.get(name, {}).items()}
    for name in ("calls", "background"):
        old[name] = {call_id: _call_from_version_2(call) for call_id, call in old.get(name, {}).items()}
    settings = {name: old.pop(name) for name in _SETTINGS_FIELDS if name in old}
    settings["of_inputs"] = {
        input_id: {"patch": patch, "accepted": entry.get("checked", True)}
        for input_id, entry in old.get("queued", {}).items()
        if (patch := entry["input"].get("settings"))
    }
    parts = {
        part: {_NEW_NAMES.get(name, name): old.pop(name) for name in names.split() if name in old}
        for part, names in _PARTS.items()
    }
    return {_NEW_NAMES.get(name, name): value for name, value in old.items()} | parts | {"settings": settings}


def _call_from_version_2(call: Json) -> Json:
    return {"operations" if name == "jobs" else name: value for name, value in call.items()}


STATE_MIGRATIONS: dict[int, Migration] = {1: _state_from_version_1, 2: _state_from_version_2}


def upgrade_item(item: Json) -> Json:
    """Items are all of version 1, but older refusals lack their `cause`."""
    match item.get("kind"):
        case "rejected":
            return _with_cause(item, "reason")
        case "control":
            return _with_cause(item, "refusal")
    return item


def _with_cause(refusal: Json, text_field: str) -> Json:
    """Releases through c5df38a marked the refusal of a `context` only by the first word of its text."""
    is_unmarked = refusal.get("state", "rejected") == "rejected" and "cause" not in refusal
    if is_unmarked and str(refusal.get(text_field)).startswith("context:"):
        return refusal | {"cause": "context"}
    return refusal
