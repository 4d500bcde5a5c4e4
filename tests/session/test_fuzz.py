"""Whatever a signal or a stored log holds, its reader gives a sound value or a known error."""

import json
import math
from functools import cache

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from dawam.session.calls.operations import Outcome
from dawam.session.context.messages import Usage
from dawam.session.errors import VersionError
from dawam.session.inputs import inbox
from dawam.session.log.items import Dequeued
from dawam.session.text import clean
from dawam.store.log.segments import item_adapter, parse_items
from dawam.translators.tools.files import WriteTranslator
from support.simulation import BUILT_IN, call, image, working
from support.tree import Tree, agent

seeded = settings(
    max_examples=250, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
SCALARS = [None, True, 0, -1, 2, 2**70, 10**400, 1.5, float("nan"), float("inf"), "", " ", "1", "inf", "\0", "\ud83d"]
WORDS = ["id", "type", "payload", "action", "v", "kind", "control", "stop", "fork", "input", "\u2028", "x" * 300]
VALUES = st.recursive(
    st.sampled_from(SCALARS + WORDS),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*WORDS, "\0\ud83d"]), inner, max_size=2)
    ),
    max_leaves=3,
)
CONTROLS = [
    *[{"action": action} for action in ("stop", "stop-when-idle", "interrupt", "continue", "compact")],
    {"action": "settings", "settings": {"context": {"tenant": 7}, "max_turns": 3}},
    {"action": "continue", "settings": {"approvals": {"Bash": "ask"}}},
    {"action": "deny", "call_id": "call00001", "reason": "no"},
    {"action": "fork", "at": 2, "settings": {"model": "test:second"}},
    {"action": "move", "task_queue": "other"},
]
INPUTS = [
    {"id": "a", "type": "external-input", "payload": "Hi", "delivery": "interrupt"},
    {"id": "a", "type": "external-input", "payload": "Hi", "settings": {"max_turns": 3}, "overrides": {"context": 7}},
    {"id": "a", "type": "crash", "payload": {"reason": "out of memory"}},
    {"id": "a", "type": "stored", "payload": f"payloads/{'0' * 32}/{'0' * 64}"},
    *[{"id": "a", "type": "control", "payload": control} for control in CONTROLS],
]


@cache
def sample_lines():
    session = working(tools=["Bash", "ViewImage"], system_prompt="Be brief.")
    _, view = session.model_calls("sleep 9999", call("ViewImage", path="a.png"), usage=Usage(), cost=0.1)
    session.end(view, Outcome(images=[image("a.png")]))
    session.send("Later", delivery="queue")
    session.send("As staff", settings={"context": "staff"})
    session.deploy(*BUILT_IN, system_prompt="Another default.")
    session.send({"reason": "out of memory"}, type="crash")
    session.signal("{")
    session.advance(seconds=2)
    session.control("compact")
    session.model_says("Waiting.")
    session.model_summarizes()
    session.advance(seconds=601)
    session.control("fork", at=6)
    session.confirm_cancels()
    session.send("Once more", overrides={"output_schema": {"type": "object"}})
    session.provider_refuses(cause="size")
    session.model_summarizes()
    session.model_says("{}")
    session.send("Serve")
    (server,) = session.model_calls(call("Bash", command="serve", background=True))
    session.end(server, Outcome(runs_on=True))
    session.control("stop")
    session.confirm_cancels()
    tree = Tree(max_cost=1)
    tree.root.send("Tell me", reply_to={"workflow_id": "order", "signal": "answer"})
    tree.root.model_calls(agent())
    tree["call00001"].model_says("Done")
    tree.settle().control("stop")
    writing = working(WriteTranslator(), approvals={"Write": "ask"})
    writing.model_calls(call("Write", path="a", content="b"))
    hooked = working(hooks=("on_input", "before_call", "after_call"))
    hooked.hooks_answer()
    (listing,) = hooked.model_calls("ls")
    hooked.hooks_answer()
    hooked.finish(listing)
    items = [item for one in (session, writing, hooked, *tree.sessions.values()) for item in one.log]
    only_in_older_logs = Dequeued(id="a", text="Later")
    return [json.loads(item.to_json()) for item in (*items, only_in_older_logs)]


def changed(draw, value):
    """A JSON value with one part, at any depth, replaced, removed or added."""
    if not value or not isinstance(value, dict | list) or draw(st.integers(0, 7)) == 7:
        return draw(VALUES)
    value = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    match draw(st.integers(0, 5)):
        case 4:
            del value[key]
        case 5 if isinstance(value, dict):
            value[draw(st.sampled_from(WORDS))] = draw(VALUES)
        case _:
            value[key] = changed(draw, value[key])
    return value


@st.composite
def damaged(draw, samples):
    value = draw(st.sampled_from(samples()))
    if draw(st.integers(0, 3)) < 3:
        return json.dumps(changed(draw, value)).encode()
    data = json.dumps(value).encode()
    at = draw(st.integers(0, len(data)))
    return data[:at] + draw(st.binary(max_size=3)) + data[at + draw(st.sampled_from([0, 1, len(data)])) :]


@seeded
@given(damaged(lambda: INPUTS))
def test_any_signal_is_recorded_and_leaves_a_session_that_goes_on(data):
    text = data.decode(errors="replace")
    incoming = inbox.read(text)
    if isinstance(incoming, inbox.Malformed):
        assert incoming.reason and clean(incoming.reason) == incoming.reason
    else:
        assert inbox.read(incoming.to_json().decode()) == incoming
    session = working()
    before = len(session.log)
    session.signal(text)
    recorded = session.log[before]
    assert (recorded.input if recorded.kind == "arrived" else recorded).id == incoming.id
    session.control("interrupt")
    session.control("settings", settings={"max_turns": None, "model": None})
    session.send("Still there?")
    if session.compacting:
        session.model_summarizes()
    assert session.asking and session.last_request.user_texts[-1] == "Still there?"


def test_samples_have_every_kind_of_item():
    kinds = item_adapter().json_schema()["discriminator"]["mapping"]
    assert {line["kind"] for line in sample_lines()} == set(kinds)


def as_stored(value):
    """JSON has no NaN or Infinity, so where a field can be null, they are stored as that."""
    if isinstance(value, dict):
        return {key: as_stored(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(as_stored, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


@seeded
@given(damaged(sample_lines))
def test_damaged_line_is_refused_or_reads_as_items_that_can_be_stored_again(data):
    try:
        items = parse_items(data)
    except (ValidationError, VersionError):
        return
    again = parse_items(b"\n".join(item.to_json() for item in items))
    assert [item.model_dump() for item in again] == [as_stored(item.model_dump()) for item in items]


@seeded
@given(st.text(st.sampled_from('a\n\r\x0b\x0c\x1c\x85\u2028"\\😀'), min_size=1))
def test_no_text_splits_a_line(text):
    item = item_adapter().validate_python({"kind": "input", "id": text, "text": text})
    assert parse_items(item.to_json() + b"\n" + item.to_json() + b"\n") == [item, item]
