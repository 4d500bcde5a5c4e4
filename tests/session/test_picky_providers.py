"""Random conversations with random providers: each input gets an answer, or a failure that names its cause, soon."""

import os
import random
from collections import Counter
from itertools import pairwise

import pytest

from dawam.activities.llm.failures import classify
from dawam.session.calls.operations import Outcome
from dawam.session.context.messages import AssistantMessage, ToolMessage
from dawam.session.context.sizes import CHARACTERS_PER_TOKEN
from dawam.session.state import State
from support.picky import POISON, Picky
from support.provider_script import Fail, Msg
from support.simulation import Simulation, call, image

SEEDS = int(os.environ.get("PICKY_SEEDS", 16))
MODELS = ["test:first", "test:second", "test:third"]
MOST_REQUESTS = 15
"""From one response to the next, or to a failure. docs/recovery.md promises this number."""
OTHER_CAUSES = [Fail(400, "E999: try later"), Fail(401, "Incorrect API key provided"), Fail(529, "Overloaded")]


def as_sent(context):
    """The messages as Chat Completions has them, where a result's images follow as a user's message."""
    messages = []
    for one in context.messages:
        if isinstance(one, AssistantMessage):
            messages.append(Msg("assistant", one.text, reasoning=one.replay is not None))
        elif isinstance(one, ToolMessage):
            messages += [Msg("tool", one.text), *([Msg("user", images=len(one.images))] if one.images else [])]
        else:
            messages.append(Msg("user", one.text, images=len(one.images)))
    return messages


class World:
    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.providers = {model: Picky(f"{seed}{model}", [2500, 5000, 12_000, 10**6]) for model in MODELS}
        self.session = Simulation(context_window=self.dice.choice([8000, 100_000]))
        self.outage = None
        self.said = set()
        self.requests = self.turns = 0

    def ask(self, text):
        session, self.requests, self.turns = self.session, 0, 0
        sent = session.send(text)
        while session.answer(sent)[0] == "pending":
            if session.running and self.dice.random() < 0.5:
                self.finish(self.dice.choice(session.running))
            elif session.asking or session.compacting:
                self.serve()
            else:
                assert session.running, "the session is stuck"
                session.advance(1.1)
            if self.dice.random() < 0.03:
                session.roll_over()
        return session.answer(sent)

    def serve(self):
        session = self.session
        context = session.summary_request if session.compacting else session.last_request.context
        if context is None:
            return session.model_summarizes()
        self.requests += 1
        assert self.requests <= MOST_REQUESTS
        provider = self.providers[session.state.next_model]
        if fail := self.outage or provider.refusal(as_sent(context), context.characters // CHARACTERS_PER_TOKEN):
            error = classify({"error": {"message": fail.message}}, fail.status)
            self.said.add(fail.message)
            return session.model_fails(str(error), error.kind, error.cause)
        if session.compacting:
            return session.model_summarizes("what happened " * self.dice.choice([2, 40]))
        self.requests, self.turns = 0, self.turns + 1
        count = self.dice.choice([0, 1, 1, 2, 3]) if self.turns < 6 else 0
        calls = [self.some_call(number) for number in range(count)]
        return session.model_says("Text.", *calls, **self.dice.choice([{}, {"replay": None}]))

    def some_call(self, number):
        name = f"{self.session.state.seq}-{number}"
        return call("ViewImage", path=name) if self.dice.random() < 0.25 else call("Bash", command=f"cat {name}")

    def finish(self, call_id):
        if self.session.state.calls.open[call_id].tool == "ViewImage":
            self.session.end(call_id, Outcome(output="an image", images=[image(call_id)]))
        else:
            self.session.finish(call_id, self.dice.choice(["ok", "ok", "x" * 2000, "y" * 6000, "z" * 30_000, POISON]))

    def between_inputs(self):
        session = self.session
        match self.dice.choice(["model", "compact", "fork", "fork beside", None, None]):
            case "model":
                session.control("settings", settings={"model": self.dice.choice(MODELS)})
            case "compact":
                session.control("compact")
            case "fork":
                session.control("fork", at=self.dice.randint(1, session.state.seq))
                session.confirm_cancels()
            case "fork beside":
                self.session = session.fork_beside(self.dice.randint(1, session.state.seq))
        while self.session.compacting:
            self.requests = 0
            self.serve()

    def other_cause(self):
        """Every request fails for a while. Afterwards the session is as it was."""
        session, self.outage = self.session, self.dice.choice(OTHER_CAUSES)
        seq, recovery = session.state.seq, session.state.turns.recovery
        state, text = self.ask("During the outage")
        assert state == "failed" and self.outage.message in text
        assert self.requests == 1 or self.outage.status == 400
        # A context that is nearly full may have had its long messages cut, which takes no request.
        new = [(before, item) for before, item in pairwise(session.log) if item.seq > seq]
        assert all(before.compaction == "usage" for before, item in new if item.kind == "compaction")
        assert session.state.turns.recovery.remedies in (None, recovery.remedies)
        self.outage = None


def converse(seed):
    world, fates = World(seed), Counter()
    for number in range(8):
        text = f"Task {number}. " + world.dice.choice(["", "", "", "long " * 400, "longer " * 4000, POISON])
        state, why = world.ask(text)
        fates[state] += 1
        if state != "answered":
            assert state == "failed" and any(message in why for message in world.said)
            # Only a text that the provider forbids can fail an input, and never a next one that brings no more of it.
            assert not world.providers[world.session.state.next_model].takes_poison
            world.turns = 0
            last = world.session.send("Never mind. Just say hello")
            world.requests = 0
            while world.session.answer(last)[0] == "pending":
                world.turns = 10
                world.serve() if not world.session.running else world.finish(world.session.running[0])
            assert world.session.answer(last)[0] == "answered"
        if world.dice.random() < 0.2:
            world.other_cause()
        world.between_inputs()
    assert State.of(world.session.log) == world.session.state or world.session.state.inputs.has_ids_in_store
    return fates + Counter(item.remedy for item in world.session.items("recovery") if item.action == "keep")


@pytest.mark.slow
@pytest.mark.timeout(60 + 3 * SEEDS)
def test_every_input_is_answered_or_fails_by_name_in_a_bounded_number_of_requests():
    total = Counter()
    for seed in range(SEEDS):
        try:
            total += converse(seed)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    print(total)
    # Or the providers were too easy to prove anything.
    assert {"reasoning", "images", "order", "shrink-1", "shrink-2", "last-trial", "unseen"} <= total.keys()
