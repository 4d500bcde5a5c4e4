"""A tree of simulated sessions. It plays Temporal's part in starting children and carrying signals between them."""

from dawam.session.commands import Spawn, Started
from dawam.session.coordinator import Opening
from dawam.session.signals import TreeSignal
from dawam.session.subagents.inheritance import inheritance
from dawam.session.subagents.protocol import Bulletin
from dawam.translators.tools.in_workflow import AgentTranslator, AskUserTranslator, SleepTranslator

from .simulation import Simulation, call


def agent(task="Help", **fields):
    return call("Agent", task=task, **fields)


class Tree:
    """`tree["call00001/call00002"]` is a descendant.

    Signals are carried only by `settle`, which such a lookup calls.
    """

    def __init__(self, *translators, policy=None, agents=(), agent_models=(), hooks=None, **settings):
        self.hooks = hooks
        self._translators = (AgentTranslator(), AskUserTranslator(), SleepTranslator(), *translators)
        self._policy, self._offer = policy, {"agents": agents, "agent_models": agent_models}
        self.sessions, self._carried = {}, {}
        self.root = self._add("root", Opening(settings=settings))
        self.root.send("Do the task", id="task")

    def __getitem__(self, path):
        self.settle()
        return self.sessions[f"root/{path}"]

    @property
    def open(self):
        self.settle()
        return [name.removeprefix("root/") for name, one in self.sessions.items() if not one.state.closed]

    def settle(self):
        while self.carry_one():
            pass
        return self.root

    def carry_one(self, pick=lambda moves: moves[0]):
        """Start one child or deliver one signal, and say whether there was any."""
        moves = [(name, key) for name, one in self.sessions.items() for key in one._of(Spawn)]
        moves += [(name, None) for name, one in self.sessions.items() if one.outgoing[self._carried[name] :]]
        if not moves:
            return False
        name, key = pick(moves)
        if key:
            self._spawn(name, key)
        else:
            self._carried[name] += 1
            self._deliver(self.sessions[name], self.sessions[name].outgoing[self._carried[name] - 1])
        return True

    def _add(self, name, opening):
        session = Simulation(*self._translators, policy=self._policy, unopened=True, hooks=self.hooks)
        session.offer, session.step_loop.opening = self._offer, opening
        self.sessions[name], self._carried[name] = session, 0
        session._run()
        return session

    def _spawn(self, name, key):
        parent = self.sessions[name]
        settings, child_arguments = inheritance(parent.state, name, parent._of(Spawn)[key].call_id)
        assert child_arguments.parent.child not in self.sessions, "a child was started twice"
        self._add(child_arguments.parent.child, Opening(settings=settings, child_arguments=child_arguments))
        parent._end(key, Started(child_arguments.parent.child))

    def _deliver(self, sender, signal):
        if not isinstance(signal, TreeSignal):
            return
        target, text = self.sessions.get(signal.session), signal.message.to_json().decode()
        if target is None or target.state.closed:
            sender.step_loop.undelivered.append((signal, "not found"))
            sender._run()
        elif isinstance(signal.message, Bulletin):
            target.step_loop.bulletins.append(text)
            target._run()
        else:
            target.signal(text)
