"""Says in short phrases what happened in a stored history. It reads the history alone, and nothing of Dawam's."""

import json
from itertools import pairwise

from temporalio.api.enums.v1 import EventType, TimeoutType

_ITEM_DETAILS = ("cause", "compaction", "delivery", "state", "action", "remedy")
_ITEM_FIELDS = (
    *("held", "error", "open_calls", "refusal", "failure", "arguments", "always", "allow", "interim", "images"),
    *("after_answers", "parent"),
)
_CARRIED = ("calls", "turn", "malformed", "background", "parent")


def facts_of(history):
    events = list(history.events)
    yield from _activities(events)
    yield from _timers(events)
    yield from _markers(events)
    yield from _silent_steps(events)
    yield from _other_workflows(events)
    yield from _updates(events)
    yield from _run(events)


def _kind(event):
    return EventType.Name(event.event_type).removeprefix("EVENT_TYPE_").lower().replace("_", " ")


def _attributes(event):
    return getattr(event, event.WhichOneof("attributes"))


def _value(payloads):
    return json.loads(payloads[0].data) if payloads and payloads[0].data else None


def _activities(events):
    names = {}
    for event in events:
        kind, attributes = _kind(event), _attributes(event)
        if kind == "activity task scheduled":
            name = attributes.activity_type.name
            if name == "Operate" and _value(attributes.input.payloads).get("cancel"):
                name = "Operate to cancel"
            names[event.event_id] = f"{name} at a host" if "@" in attributes.task_queue.name else name
        elif kind.startswith("activity task"):
            name = names[attributes.scheduled_event_id]
            if kind == "activity task completed":
                has_result = _value(attributes.result.payloads) is not None
                yield f"{name}: completed" if has_result else f"{name}: gave nothing"
            elif kind == "activity task failed":
                yield f"{name}: {attributes.failure.application_failure_info.type}"
            elif kind == "activity task timed out":
                timeout = TimeoutType.Name(attributes.failure.timeout_failure_info.timeout_type)
                yield f"{name}: {timeout.removeprefix('TIMEOUT_TYPE_').lower()} timeout"
            elif kind == "activity task cancel requested":
                yield f"{name}: cancelled"
            elif kind == "activity task started" and attributes.attempt > 1:
                yield f"{name}: retried"


def _timers(events):
    summaries = {}
    for event in events:
        kind = _kind(event)
        if kind == "timer started":
            summaries[event.event_id] = _value([event.user_metadata.summary])
        elif kind.startswith("timer"):
            yield f"{kind}: {summaries[_attributes(event).started_event_id]}"


def _markers(events):
    for event in events:
        if _kind(event) != "marker recorded" or "result" not in (details := _attributes(event).details):
            continue
        name, result = _value(details["data"].payloads)["activity_type"], _value(details["result"].payloads)
        yield f"local: {name}"
        if name == "Screen":
            yield from (f"local: Screen, {field}" for field in ("seen", "error", "blob") if result.get(field))
        if name == "Record":
            yield from (fact for item in result.get("items", ()) for fact in _item(item))


def _item(item):
    kind = item["kind"]
    yield f"item: {kind}"
    yield from (f"item: {kind}, {item[detail]}" for detail in _ITEM_DETAILS if isinstance(item.get(detail), str))
    yield from (f"item: {kind} with {field}" for field in _ITEM_FIELDS if item.get(field))
    if kind == "control":
        yield f"{'refused' if 'refusal' in item else 'control'}: {item['control']['action']}"
    if kind == "operation" and "host" in item:
        yield f"reassigned: {item['state']}"
    if kind == "rejected":
        yield f"rejected: {item.get('id', 'no id')}"
    if kind == "call":
        yield f"tool: {item['tool']}"
    if kind == "waiting":
        yield f"wait: {item['wait']['on']}"
    if kind == "settings":
        configuration = item.get("configuration", {})
        yield from (f"overrides: {name}" for name in configuration.get("overrides", ()))
        if configuration.get("settings", {}).get("sandbox") is True:
            yield "setting: sandbox"


def _other_workflows(events):
    for event in events:
        kind = _kind(event)
        if kind.startswith("child workflow execution"):
            yield f"child: {kind.removeprefix('child workflow execution ')}"
        elif kind == "signal external workflow execution initiated":
            yield f"sends: {_attributes(event).signal_name}"
        elif kind == "signal external workflow execution failed":
            yield "sends: in vain"


def _updates(events):
    unfinished = {}
    for event in events:
        kind, attributes = _kind(event), _attributes(event)
        if kind == "workflow execution update accepted":
            unfinished[event.event_id] = attributes.accepted_request.input.name
        elif kind == "workflow execution update completed":
            answer = _value(attributes.outcome.success.payloads)
            yield f"Update {unfinished.pop(attributes.accepted_event_id)}: {answer['state']}"
    yield from (f"Update {name}: unfinished" for name in unfinished.values())


def _silent_steps(events):
    """What woke the workflow for a task in which it recorded and started nothing."""
    causes = []
    for event, following in pairwise(events):
        kind = _kind(event)
        if kind == "workflow execution signaled":
            causes.append(f"the signal {_attributes(event).signal_name}")
        elif kind == "timer fired":
            causes.append("a timer")
        elif kind == "workflow task completed":
            if _kind(following) not in ("marker recorded", "activity task scheduled"):
                yield from (f"nothing recorded for {cause}" for cause in causes)
            causes = []


def _run(events):
    started, last = _attributes(events[0]), events[-1]
    if "workflow properties modified" in map(_kind, events):
        yield "run: sets a memo"
    if _kind(last) == "workflow execution continued as new":
        continued = _attributes(last)
        run_start = _value(continued.input.payloads[1:])
        state = run_start.get("state", {})
        if continued.task_queue.name != started.task_queue.name:
            yield "run: continues on another queue"
        if run_start.get("mail"):
            yield f"run: continues {'closed' if state.get('closed') else 'open'}, with pending inputs"
        yield from (f"run: continues with {field}" for field in _CARRIED if state.get(field))
    elif _kind(last).startswith("workflow execution") and _kind(last) != "workflow execution signaled":
        yield f"run: {_kind(last).removeprefix('workflow execution ')}"
