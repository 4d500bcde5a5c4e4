"""The invariants of trees and waits: no child twice, no orphan, and no result, decision or reply lost."""

import json
import re
from collections import Counter

from dawam.session.state import State
from dawam.session.subagents.messages import relayed_id
from dawam.session.subagents.protocol import TASK

from .responder import SENT

_CALL_ACTIONS = ("approve", "deny", "result")


def check_children(session, records, planned):
    """`records` has a record for each root, and for each child that Temporal or its parent knows of."""
    record = records[session]
    parent, _, call_id = session.rpartition("/")
    if parent:
        items = [*records[parent].own_items, *records[parent].lost]
        if not any(item.kind == "call" and (item.call_id, item.tool) == (call_id, "Agent") for item in items):
            yield "no call of its parent started it"
        if record.starts != 1:
            yield f"it was started {record.starts} times"
        if not has_closed(record):
            yield "it is an orphan: its log was never closed"
    # Workers stop every descendant of a terminated session, and may reach the deepest first.
    terminated = any(one.terminated for name, one in records.items() if f"{session}/".startswith(f"{name}/"))
    cancelled = {item.call_id for item in record.own_items if item.kind == "cancelling"}
    for call_id, (tool, arguments) in record.calls.items():
        if tool != "Agent" or call_id in record.lost_calls or not (result := record.results.get(call_id)):
            continue
        if child := records.get(f"{session}/{call_id}"):
            problems = _check_child(child, json.loads(arguments)["task"], result, planned)
            yield from (f"the child of {call_id} {problem}" for problem in problems)
            was_stopped = any(answer.state == "stopped" for answer in child.answers(TASK))
            if was_stopped and not (call_id in cancelled or terminated or child.terminated):
                yield f"the child of {call_id} was stopped for no reason"
        elif not re.search("max_depth|max_agents|raise max_(tokens|cost)|Cancelled while it waited", result.text):
            yield f"{call_id} started no child, and has the result {result.text[:80]!r}"


def has_closed(child):
    """A child that was terminated before its first step has no log to close."""
    return State.of(child.log).closed if child.log else child.terminated


def _check_child(child, task, result, planned):
    if child.terminated and (not child.log or TASK in child.lost_ids):
        return
    if (tasks := [item.text for item in child.log if item.kind == "input"]) != [task]:
        yield f"had the tasks {tasks}"
    closed = next((item for item in child.log if item.kind == "closed"), None)
    # A child that was terminated is resumed to stop its descendants, and its parent does not wait for that.
    if closed is None or (closed.at > result.at and not child.terminated):
        yield "is an orphan: it had not closed when its call ended"
    if len(answers := child.answers(TASK)) != 1:
        yield f"has {len(answers)} answers"
    elif result.is_error and child.terminated:
        return
    elif answers[0].state == "answered":
        if result.is_error or result.text != answers[0].text:
            yield f"answered {answers[0].text!r}, but the result is {result.text[:80]!r}"
    elif not result.is_error or "terminated" in result.text:
        yield f"ended as {answers[0].state}, but the result is {result.text[:80]!r}"
    elif answers[0].state == "failed" and not re.search(planned, answers[0].text):
        yield f"failed of no planned cause: {answers[0].text}"


def check_waits(record, effects):
    """In the session that made a call: one decision and one result count, and the call ends as they say."""
    taken, lost = (
        [item.control for item in items if item.kind == "control" and not item.refusal]
        for items in (record.own_items, record.lost)
    )
    approved = {one.call_id for one in lost if one.action == "approve"}
    cancelled = {item.call_id for item in record.own_items if item.kind == "cancelling"}
    for call_id, result in record.results.items():
        if call_id not in record.calls:
            continue
        tool, arguments = record.calls[call_id]
        answers = [one for one in taken if one.action in _CALL_ACTIONS and one.call_id == call_id]
        decisions = [one.action for one in answers if one.action != "result"]
        sent = [one.text for one in answers if one.action == "result"]
        ended = f"{call_id} has the result {result.text[:80]!r}"
        if len(decisions) > 1 or len(sent) > 1:
            yield f"{call_id} took {len(decisions)} decisions and {len(sent)} results"
        elif tool == "pay" and effects[json.loads(arguments)["nonce"]] and decisions != ["approve"]:
            if call_id not in approved:
                yield f"{call_id} ran with no approval"
        elif result.text.startswith(SENT) and sent != [result.text]:
            yield f"{ended}, though it took {sent}"
        elif sent:
            # A result that came early is dropped if the tool is then cancelled, or returns something of its own.
            is_dropped = (result.is_error and call_id in cancelled) or (tool == "pay" and "out-" in result.text)
            if sent != [result.text] and not is_dropped:
                yield f"{ended}, though it took {sent}"
        elif tool in ("hook", "AskUser") and not re.search("Timed out|(?i:cancel)|Outcome unknown", result.text):
            yield f"{ended}, though it took none"
        elif tool == "Sleep" and not result.is_error:
            began = next(item for item in record.own_items if item.kind == "waiting" and item.call_id == call_id)
            if result.at < began.at + json.loads(arguments)["seconds"]:
                yield f"{call_id} woke early"


def check_verdicts(root, records):
    """For a control that is meant for a descendant, the root's answer must match what the descendant did."""
    record = records[root]
    refused = {item.id for item in record.own_items if item.kind == "control" and item.refusal}
    unjudged = record.lost_ids | {one for item in record.lost if item.kind == "answer" for one in item.inputs}
    for input_id, control in record.controls.items():
        if control.action not in _CALL_ACTIONS or "/" not in control.call_id or input_id in unjudged:
            continue
        session, relayed, was_cut_off = root, input_id, False
        for call_id in control.call_id.split("/")[:-1]:
            session, relayed = f"{session}/{call_id}", relayed_id(relayed)
            was_cut_off = was_cut_off or records[session].terminated
        items = [*records[session].log, *records[session].lost]
        took_effect = any(one.kind == "control" and one.id == relayed and not one.refusal for one in items)
        verdicts = ["rejected"] if input_id in refused else [answer.state for answer in record.answers(input_id)]
        # A terminated child may have obeyed, and never said so.
        if verdicts != ["answered" if took_effect else "rejected"] and not (was_cut_off and verdicts == ["rejected"]):
            yield f"{input_id} for {control.call_id} has the verdicts {verdicts}, and took effect: {took_effect}"


def check_replies(record):
    counts = Counter(reply["id"] for reply in record.replies)
    unowed = record.lost_ids.union(*(one.wanted_replies for one in record.losses))
    # A reply whose record was deleted is owed again.
    again = record.replies_in_flight + Counter(item.id for item in record.lost if item.kind == "reply")
    for input_id in counts.keys() | record.wanted_replies.keys():
        if not (input_id not in unowed) <= counts[input_id] <= record.wanted_replies[input_id] + again[input_id]:
            yield f"{input_id} has {counts[input_id]} replies for {record.wanted_replies[input_id]} deliveries"
    for reply in record.replies:
        lost = [item for item in record.lost if item.kind == "answer" and reply["id"] in item.inputs]
        if (reply["state"], reply["text"]) not in [(one.state, one.text) for one in record.answers(reply["id"]) + lost]:
            yield f"the reply {reply} is not its input's answer"


def summary(records):
    """Counts that show how much of these invariants the campaign has exercised."""
    counts = Counter()
    for session, record in records.items():
        depth, waiting = session.count("/"), set()
        counts.update({"children": depth == 1, "grandchildren": depth == 2})
        counts.update({"children terminated": bool(depth and record.terminated), "replies": len(record.replies)})
        for item in record.own_items:
            if item.kind == "waiting" and item.wait.on != "agent":
                waiting.add(item.call_id)
            elif item.kind == "control" and item.control.action == "result" and item.refusal:
                counts["results refused"] += 1
            elif (
                item.kind == "control" and item.control.action in _CALL_ACTIONS and not (item.refusal or item.under_way)
            ):
                if item.control.action == "result":
                    counts["results in time" if item.control.call_id in waiting else "results early"] += 1
                else:
                    counts["decisions for descendants" if depth else "decisions for roots"] += 1
        counts["waits"] += len(waiting)
    return ", ".join(f"{count} {name}" for name, count in counts.items())
