"""The invariants as an outsider sees them: in the logs, the provider's record and the workspace."""

import re
from collections import Counter
from dataclasses import dataclass, field

from dawam.session.forks import current_branch


@dataclass
class Witness:
    """What was sent to one session, and what came back."""

    sent: list = field(default_factory=list)
    controls: list = field(default_factory=list)
    malformed: int = 0
    settled_unaided: bool = False
    """Whether its inputs were settled with no further one to wake it."""
    followed: list = field(default_factory=list)
    settled: set = field(default_factory=set)
    running: dict = field(default_factory=dict)
    log: list = field(default_factory=list)
    status: object = None

    def see(self, item):
        self.followed.append(item)
        if item.kind == "answer":
            self.settled.update(item.inputs)
        elif item.kind == "call":
            self.running[item.call_id] = item
        elif item.kind == "result":
            self.running.pop(item.call_id, None)

    @property
    def own_items(self):
        """Those that it did not inherit from a parent."""
        start = max((item.seq for item in self.log if item.kind == "fork" and item.parent), default=0)
        return self.log[start:]


def check(witnesses, effects, provider):
    """Each thing that is lost, doubled or stuck."""
    yield from (f"the provider refused a request: {reason}" for reason in provider.refused)
    yield from (f"the side effect {nonce} happened {count} times" for nonce, count in effects.items() if count > 1)
    told = {text for seen in provider.requests for text in seen.user_texts}
    if any("A duplicate" in text for text in told):
        yield "a duplicate input reached the model"
    recorded = set()
    for session, witness in witnesses.items():
        problems = [*_check_log(witness), *_check_inputs(witness, told), *_check_calls(witness, effects, recorded)]
        yield from (f"{session}: {problem}" for problem in problems)
    yield from (f"the side effect {nonce} is of no recorded call" for nonce in effects.keys() - recorded)


def _check_log(witness):
    if witness.status.state != "closed" or not witness.settled_unaided:
        yield f"stuck: {witness.status}"
    if [item.seq for item in witness.log] != list(range(1, len(witness.log) + 1)):
        yield "the log has a hole or a repeat"
    if witness.followed != witness.log:
        yield f"the follower saw {len(witness.followed)} items that are not the log's {len(witness.log)}"
    if any(item.kind == "note" and item.cause == "gap" for item in witness.log):
        yield "the log reports a gap"


def _check_inputs(witness, told):
    items = witness.own_items
    if (received := [item.id for item in items if item.kind == "input"]) != witness.sent:
        differences = (Counter(witness.sent) - Counter(received), Counter(received) - Counter(witness.sent))
        yield "inputs differ from those sent: lost {}, extra {}, or out of order".format(*map(list, differences))
    controls = Counter(item.id for item in items if item.kind == "control")
    yield from (
        f"the control {one} took effect {controls[one]} times" for one in witness.controls if controls[one] != 1
    )
    if (rejected := sum(item.kind == "rejected" for item in items)) < witness.malformed:
        yield f"{rejected} of {witness.malformed} malformed inputs are recorded"
    answers = [(one, item) for item in items if item.kind == "answer" for one in item.inputs]
    counts = Counter(one for one, _ in answers)
    yield from (f"the input {one} has {counts[one]} answers" for one in received if counts[one] != 1)
    for one, answer in answers:
        if answer.state == "answered" and one in received and f"Task {one}." not in told:
            yield f"the input {one} was answered, though no request held it"
        if answer.state == "failed" and not re.search("scripted failure|too long", answer.text):
            yield f"the input {one} failed of no planned cause: {answer.text}"


def _check_calls(witness, effects, recorded):
    branch = current_branch(witness.log)
    results = Counter(item.call_id for item in branch if item.kind == "result")
    calls = [call.id for item in branch if item.kind == "response" for call in item.calls or ()]
    yield from (f"{call_id} has {results[call_id]} results" for call_id in calls if results[call_id] != 1)
    nonces, tools, completed, lost = {}, {}, set(), set()
    for item in witness.log:
        if item.kind == "response":
            for call in item.calls or ():
                nonce = re.search("[0-9a-f]{32}", call.arguments)
                nonces[call.id], tools[call.id] = nonce[0] if nonce else "from a cut stream", call.name
        elif item.kind == "operation" and item.state == "completed":
            completed.add(item.call_id)
        elif item.kind == "operation" and item.state == "failed":
            yield f"{item.call_id} failed"
        elif item.kind == "operation" and item.state == "lost":
            lost.add(item.call_id)
            # A command outlives its worker. It is lost only if the worker dies between claiming and starting it.
            if tools[item.call_id] == "Bash" and effects[nonces[item.call_id]]:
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
            if effects[nonce] != 1 or f"out-{nonce}" not in item.text:
                yield f"{item.call_id} completed with {effects[nonce]} effects and the result {item.text[:80]!r}"
    recorded.update(nonces.values())
