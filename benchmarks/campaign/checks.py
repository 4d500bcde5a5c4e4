"""Checks the invariants from outside, using only the logs, the provider's record and the workspace."""

import re
from collections import Counter

from dawam.session.log.forks import current_branch

from .model import ENDLESS
from .responder import SENT
from .tree_checks import check_children, check_replies, check_verdicts, check_waits

PLANNED = "scripted failure|too long|hidden rule|connection to the provider broke"
"""Matches the errors that the campaign causes. The last comes from cut streams that outlast `retry_for`."""
WAITING_TOOLS = ("Agent", "AskUser", "Sleep", "hook")
"""`tree_checks.py` checks how calls of these tools end."""


def check(records, effects, provider):
    """Yields a sentence for each thing that is lost, doubled or stuck."""
    yield from (f"the provider refused a request: {reason}" for reason in provider.refused)
    yield from (f"the side effect {nonce} happened {count} times" for nonce, count in effects.items() if count > 1)
    told = {line for seen in provider.requests for text in seen.user_texts for line in text.splitlines()}
    if any("A duplicate" in text for text in told):
        yield "a duplicate input reached the model"
    yield from (f"the command {nonce} was left running" for nonce in provider.script.commands())
    for root, beyond in beyond_budgets(records, provider.script).items():
        if beyond > 2:
            yield f"{root}: it passed its budget of {records[root].budget} requests by {beyond}"
    responses = [item for record in records.values() for item in record.lost if item.kind == "response"]
    recorded = {_nonce(call) for item in responses for call in item.calls or ()}
    for session, record in records.items():
        problems = [*_check_log(record), *_check_calls(record, effects, recorded), *check_waits(record, effects)]
        problems += check_children(session, records, PLANNED)
        if "/" not in session:
            problems += [*_check_root(record), *_check_inputs(record, told)]
            problems += [*check_verdicts(session, records), *check_replies(record)]
        yield from (f"{session}: {problem}" for problem in problems)
    yield from (f"the side effect {nonce} is of no recorded call" for nonce in effects.keys() - recorded)


def beyond_budgets(records, model):
    """For each tree with a budget, by how many requests its provider's bill exceeds that."""
    return {root: len(model.billed[root]) - record.budget for root, record in records.items() if record.budget}


def _nonce(call):
    found = re.search("[0-9a-f]{32}", call.arguments)
    return found[0] if found else "from a cut stream"


def _check_root(record):
    if not record.settled_unaided:
        yield "stuck: its inputs were not settled"
    if record.followed != record.log:
        yield f"the follower saw {len(record.followed)} items that are not the log's {len(record.log)}"


def _check_log(record):
    if record.status and record.status.state != "closed":
        yield f"stuck: {record.status}"
    if [item.seq for item in record.log] != list(range(1, len(record.log) + 1)):
        yield "the log has a hole or a repeat"
    gaps = sum(item.kind == "note" and item.cause == "gap" for item in record.own_items)
    if gaps > len(record.losses) or (record.lost and record.log and not (gaps or record.ends_in_gap)):
        yield f"the log reports {gaps} gaps, and {len(record.losses)} histories were lost"
    forks = Counter(item.id for item in record.own_items if item.kind == "control" and not item.refusal)
    for name in (f"reset-{run}" for run in record.resets):
        if forks[name] != 1 and name not in record.lost_ids:
            yield f"the {name} is recorded {forks[name]} times"


def _in_order_of_arrival(items, inherited):
    """The ids of the messages. A queued one is logged as `arrived`, and again as `input` when it joins."""
    # A fork may inherit queued messages, which join in its own part of the log but were never sent to it.
    ids, queued = [], {item.input.id for item in inherited if item.kind == "arrived"}
    for item in items:
        if item.kind == "arrived" and item.input.type == "external-input":
            ids.append(item.input.id)
            queued.add(item.input.id)
        elif item.kind == "input" and item.id in queued:
            queued.remove(item.id)
        elif item.kind == "input":
            ids.append(item.id)
    return ids


def _check_inputs(record, told):
    items = record.own_items
    received = _in_order_of_arrival(items, record.log[: len(record.log) - len(items)])
    # An input that a deleted run may have taken over from a terminated one is answered, and is not run again.
    given_up = (item for item in items if item.kind == "answer" and "log was lost" in item.text and record.losses)
    excused = record.lost_ids.union(*(item.inputs for item in given_up))
    if received != (sent := [one for one in record.sent if one in received or one not in excused]):
        differences = (Counter(sent) - Counter(received), Counter(received) - Counter(sent))
        yield "inputs differ from those sent: lost {}, extra {}, or out of order".format(*map(list, differences))
    controls = Counter(item.id for item in items if item.kind == "control")
    for one in record.controls:
        if controls[one] > 1 or not (controls[one] or one in record.lost_ids):
            yield f"the control {one} took effect {controls[one]} times"
    malformed = record.malformed - sum(one.malformed for one in record.losses)
    if (rejected := sum(item.kind == "rejected" for item in items)) < malformed:
        yield f"{rejected} of {malformed} malformed inputs are recorded"
    answers = [(one, item) for item in items if item.kind == "answer" for one in item.inputs]
    counts = Counter(one for one, _ in answers)
    yield from (f"the input {one} has {counts[one]} answers" for one in received if counts[one] != 1)
    for one, answer in answers:
        if answer.state == "answered" and one in received and f"Task {one}." not in told:
            yield f"the input {one} was answered, though no request held it"
        is_over_budget = record.budget and one in record.controls and "raise max_" in answer.text
        if answer.state == "failed" and not (is_over_budget or re.search(PLANNED, answer.text)):
            yield f"the input {one} failed of no planned cause: {answer.text}"


def _check_calls(record, effects, recorded):
    branch = current_branch(record.log)
    results = Counter(item.call_id for item in branch if item.kind == "result")
    calls = [call.id for item in branch if item.kind == "response" for call in item.calls or ()]
    yield from (f"{call_id} has {results[call_id]} results" for call_id in calls if results[call_id] != 1)
    nonces, tools, completed, lost, endless = {}, {}, set(), set(), set()
    for item in record.log:
        if item.kind == "response":
            for call in item.calls or ():
                nonces[call.id], tools[call.id] = _nonce(call), call.name
                endless.update([call.id] if ENDLESS in call.arguments else [])
        elif item.kind == "operation" and item.state != "lost" and tools[item.call_id] in WAITING_TOOLS:
            continue
        elif item.kind == "operation" and item.state == "completed" and tools[item.call_id] != "ViewImage":
            completed.update({item.call_id} - endless)
        elif item.kind == "operation" and item.state == "failed":
            yield f"{item.call_id} failed"
        elif item.kind == "operation" and item.state == "lost":
            lost.add(item.call_id)
            # A command outlives its worker. It is lost only if the worker dies between claiming and starting it.
            if (
                tools[item.call_id] == "Bash"
                and effects[nonces[item.call_id]]
                and item.call_id not in record.lost_calls
            ):
                yield f"the command {item.call_id} ran, and its outcome was lost"
        elif item.kind == "result" and item.call_id in lost:
            lost.remove(item.call_id)
            if "Outcome unknown" not in item.text:
                yield f"{item.call_id} was lost, and has the result {item.text[:80]!r}"
        elif item.kind == "fork":
            # Its point may lie between an operation's end and the call's result.
            completed.clear()
        elif item.kind == "result" and item.call_id in completed:
            completed.remove(item.call_id)
            nonce = nonces[item.call_id]
            # A result from outside stands for an outcome that was lost. `check_waits` judges it.
            if not item.text.startswith(SENT) and (effects[nonce] != 1 or f"out-{nonce}" not in item.text):
                yield f"{item.call_id} completed with {effects[nonce]} effects and the result {item.text[:80]!r}"
    recorded.update(nonces.values())
