"""The invariants, over random interleavings. The simulation itself checks each item and each request."""

import random
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dawam.session.calls.operations import Outcome
from dawam.session.commands import HostAway
from dawam.session.context.messages import Usage
from dawam.session.coordinator import REMINDER
from dawam.session.log.forks import current_branch
from dawam.session.log.items import input_id
from dawam.session.state import State
from support.simulation import BUILT_IN, Simulation, call, image

TEXTS = ["text", "more text", '{"a": 1}', "a\0b\ud83d", " ", "long " * 300, "longer " * 1500]
CALLS = [
    *[call("Bash", command="sleep 5")] * 4,
    call("Bash", command="echo " * 900),
    call("ViewImage", path="a.png"),
    call("ViewImage", path="b.png"),
    call("Bash", "{"),
    call("Bash", '{"command": "\\u0000\\ud83d", "timeout": NaN}'),
    call("Bash", '{"command": "\\u0000\\ud83d"}'),
    call("no such tool\0", "[]"),
    call("", ""),
]
PATCHES = [
    {},
    {"model": "test:second"},
    {"model": None},
    {"fallback_models": ["test:third"]},
    {"system_prompt": "Be brief."},
    {"system_prompt": "Be thorough."},
    {"tools": ["Bash"]},
    {"tools": None},
    {"approvals": {"*": "ask"}},
    {"approvals": None},
    {"context_window": 1000},
    {"context_window": 3000},
    {"max_turns": 2},
    {"max_seconds": 30},
    {"max_tokens": 5000},
    {"output_schema": {"type": "object"}},
    {"max_turns": "many"},
]
ERRORS = [("overflow", None), ("transient", None), ("transient", "content")]
ERRORS += [
    ("permanent", cause)
    for cause in ("setup", "doubtful", "content", "content", "reasoning", "images", "order", "call")
]
HOOKS = ("on_input", "instructions", "before_call", "after_call", "on_event")
DECISIONS = [*[{}] * 8, {"hold": "large"}, {"refusal": "no"}, {"refusal": "it broke", "failed": True}]
ASK = {"approvals": {"*": "ask"}}
UNLIMITED = dict.fromkeys(["max_turns", "max_seconds", "max_tokens", "output_schema"])


class World:
    """Senders, a model, workers and a clock that act in any order."""

    def __init__(self, hooks=None):
        self.hooks, self.session = hooks, Simulation(context_window=3000, hooks=hooks)
        self.dice = random.Random(0)

    def act(self, action, seed):
        self.dice.seed(seed)
        getattr(self, action)()
        self.hook()

    def send(self):
        redelivered = self.pick([None] * 4 + [input_id(self.pick(self.session.log))])
        delivery, number = self.pick([None, None, "interrupt", "queue"]), len(self.session.log)
        match self.pick([None, None, "settings", "overrides", "overrides"]):
            case None:
                self.session.send(self.pick(TEXTS), redelivered, delivery=delivery)
            case field:
                user = self.pick(["ann", "bob"])
                own = {field: self.pick([*PATCHES, *[ASK] * 6]) | {"context": user}}
                self.session.send(f"From {user}, {number}", redelivered, delivery=delivery, **own)

    def deploy(self):
        hooks = self.hooks and self.pick([HOOKS, HOOKS, HOOKS[:2], HOOKS[2:], (), None])
        self.session.deploy(*BUILT_IN, system_prompt=self.pick(["One default.", "Another."]), hooks=hooks)

    def hook(self):
        while self.session.asked_of_hooks and self.dice.random() < 0.8:
            self.session.hooks_answer(self.pick([None, "One text", "Another"]), **self.pick(DECISIONS))

    def crash(self):
        self.session.send({"reason": self.pick(TEXTS)}, type="crash")

    def control(self):
        self.session.control(self.pick(["stop", "stop-when-idle", "interrupt", "continue", "continue"]))

    def compact(self):
        self.session.control("compact")

    def change_settings(self):
        self.session.control("settings", settings=self.pick(PATCHES))

    def decide(self):
        self.session.control(self.pick(["approve", "approve", "deny", "cancel"]), call_id=self.some_call())

    def fork(self):
        self.session.control("fork", at=self.some_seq(), settings=self.pick(PATCHES))

    def fork_beside(self):
        self.session = self.session.fork_beside(self.some_seq(), **self.pick(PATCHES))

    def respond(self):
        session = self.session
        if session.compacting:
            session.model_summarizes(self.pick(["short", "long " * 900]), self.pick([None, None, "refused"]))
        elif session.asking:
            choices = [*CALLS, call("Cancel", call_id=self.some_call())]
            calls = self.dice.choices(choices, k=self.pick([0, 1, 1, 2, 4]))
            stop, usage = self.pick([None] * 8 + ["length", "refusal"]), Usage(input_tokens=500)
            session.model_says(self.pick(TEXTS), *calls, stop=stop, usage=self.pick([None, usage]))

    def fail(self):
        if self.session.asking or (self.session.compacting and self.session.summary_request):
            self.session.model_fails("it failed", *self.pick(ERRORS))

    def finish(self):
        if not (calls := sorted(self.session.running + self.session.cancelling)):
            return
        call_id = self.pick(calls)
        if self.dice.random() < 0.15:
            result = HostAway(f"host-{self.session.state.seq}", may_have_started=True)
        elif self.session.state.calls.open[call_id].tool == "ViewImage":
            result = Outcome(images=[image(f"{call_id}-{n}", 2**20) for n in range(self.pick([1, 9]))])
        else:
            result = Outcome(output={"text": self.pick(TEXTS).replace("\ud83d", ""), "exit_code": 0})
        self.session.end(call_id, result)

    def worker(self):
        if self.session.awaits_worker:
            self.session.worker_answers(self.pick([None, None, None, "the worker failed"]))
        self.session.slow_worker = self.pick([True, False])

    def wait(self):
        self.session.advance(self.pick([0.4, 1.1, 1.1, 40, REMINDER + 1]))

    def roll_over(self):
        self.session.roll_over()

    def resume(self):
        self.session.resume(**self.pick(PATCHES))

    def at_once(self):
        with self.session.at_once():
            for action in self.dice.sample(["send", "control", "decide", "respond", "finish", "compact", "fork"], 3):
                getattr(self, action)()

    def pick(self, choices):
        return self.dice.choice(choices)

    def some_call(self):
        return self.pick([*self.session.state.calls.open, f"call{self.session.state.calls.made + 1:05}"])

    def some_seq(self):
        seq = self.session.state.seq
        return self.dice.randint(self.pick([1, max(1, seq - 8)]), seq)


WEIGHTS = {"respond": 9, "finish": 6, "send": 4, "wait": 3, "worker": 3, "change_settings": 2, "decide": 2, "fail": 4}
ACTIONS = [*Counter(WEIGHTS).elements(), "crash", "control", "compact", "fork", "fork_beside"]
ACTIONS += ["roll_over", "resume", "at_once", "deploy"]
interleavings = st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 2**16)), min_size=25, max_size=70)


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def settle(session, model):
    """Let all work end, with no further input but approvals."""
    session.slow_worker = False
    for _ in range(200):
        if session.awaits_worker:
            session.worker_answers()
        elif session.asked_of_hooks:
            session.hooks_answer()
        elif session.asking or session.compacting:
            model(session)
        elif calls := session.running + session.cancelling:
            session.end(calls[0], Outcome(state="failed", error="it broke"))
        elif held := session.status.pending_approvals:
            session.control("approve", call_id=held[0].call_id)
        elif due := session.step_loop.due:
            session.advance(max(due - session.now, 0.001))
        else:
            assert session.status.state in ("idle", "closed"), "the session is stuck"
            return
    raise AssertionError("the session never comes to rest")


def good_model(session):
    session.model_summarizes() if session.compacting else session.model_says("Done.")


def broken_model(session):
    session.model_fails()


def check_log(session):
    used = Counter(filter(None, map(input_id, session.log)))
    assert set(used.values()) <= {1}, "an input id took effect twice"
    answered = Counter(one for item in session.items("answer") for one in item.inputs)
    assert set(answered.values()) <= {1}, "an input was answered twice"
    pending = {one for one, answer in session.state.inputs.answers.items() if answer.state == "pending"}
    assert pending <= session.state.settings.changes.keys(), "an input was never answered"

    branch = current_branch(session.log)
    calls = Counter(one.id for item in branch if item.kind == "response" for one in item.calls or ())
    assert calls == Counter(item.call_id for item in branch if item.kind == "result"), "not one result for each call"

    turns = {sent.turn: sent for sent in session.requests}
    for joined in (item for item in branch if item.kind == "input" and item.text.startswith("From ")):
        later = (item for item in branch if item.seq > joined.seq)
        first = next((item for item in later if item.kind in ("fork", "answer") or item.seq in turns), None)
        if first and first.kind == "turn":
            assert turns[first.seq].settings.context == joined.text[5:8], "an input ran as another user"

    approved = {item.control.call_id for item in session.items("control") if item.control.action == "approve"}
    statuses = {item.call_id: item for item in session.items("call")}
    for call_id, starts in session.starts.items():
        (operation,) = statuses[call_id].operations
        assert starts == 1 or operation.retry_safe, "an operation with side effects started twice"
        assert call_id in approved or not statuses[call_id].held, "a held call ran without approval"


@pytest.mark.parametrize("examples", [40, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("hooks", [None, HOOKS], ids=["no hooks", "hooks"])
def test_whatever_happens_the_invariants_hold_and_the_session_goes_on(examples, hooks):
    models = st.sampled_from([good_model, broken_model])
    seeded(examples)(given(interleavings, models, st.just(hooks))(check_invariants))()


def check_invariants(actions, model, hooks):
    world = World(hooks)
    for action, seed in actions:
        world.act(action, seed)
        awaited = [call.overrides for call in world.session.state.calls.open.values()]
        assert all(overrides in awaited for overrides in world.session.state.inputs.suspended.values()), (
            "an input is suspended with no open call to wait for"
        )
        assert State.model_validate_json(world.session.state.to_json()) == world.session.state
    session = world.session
    assert State.of(session.log) == session.state
    settle(session, model)
    check_log(session)
    assert not session.step_loop.pending_inputs.unread or session.state.closed

    session.control("settings", settings=UNLIMITED)
    last = session.send("One more thing")
    settle(session, good_model)
    assert session.answer(last) == ("answered", "Done.")
    assert "One more thing" in session.last_request.user_texts


@seeded(30)
@given(interleavings)
def test_rollovers_leave_no_mark_on_the_log(actions):
    steady, rolling = World(), World()
    for action, seed in actions:
        if action != "worker":  # A new run asks a slow worker again, which changes when it answers.
            steady.act(action, seed)
            rolling.act(action, seed)
            # A compaction that starts again is planned anew, and so no longer lists a call that was denied meanwhile.
            if not rolling.session.compacting:
                rolling.roll_over()
    assert rolling.session.log == steady.session.log
    assert rolling.session.requests == steady.session.requests
