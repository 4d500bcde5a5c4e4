"""What the fault campaign knows of each session, apart from what the session says of itself."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from dawam.session.log.items import used_ids


@dataclass
class Deletion:
    """What a run's history held when it was deleted."""

    run: object
    items: list
    ids: set
    """The ids of the inputs and controls that had reached this run, and were in no earlier part of the log."""
    wanted_replies: set
    """The ids of the run's signals that asked for a reply."""
    malformed: int
    was_sealed: bool = False

    def compare_with(self, log):
        self.was_sealed = bool(self.items) and self.items[-1] in log


@dataclass
class SessionRecord:
    """What was sent to one session, and what came back. A child's record has only what is read at the end."""

    sent: list = field(default_factory=list)
    controls: dict = field(default_factory=dict)
    wanted_replies: Counter = field(default_factory=Counter)
    """How often each input was sent with `reply_to`."""
    replies: list = field(default_factory=list)
    replies_in_flight: Counter = field(default_factory=Counter)
    """For each input, how often a reset went back to a point where its reply was in flight, and so is sent again."""
    budget: int | None = None
    """The budget of the whole tree, in requests."""
    budget_is_spent: bool = False
    inherited: int = 0
    reset_runs: list = field(default_factory=list)
    """The runs that resets made."""
    resets: list = field(default_factory=list)
    """The reset runs that were made after the log had begun, which the log must therefore record."""
    deletions: list = field(default_factory=list)
    sending: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Each send takes this lock, so a fault can hold it to stop all sending."""
    terminated: bool = False
    starts: int = 0
    """How often Temporal started it as a child."""
    malformed: int = 0
    settled_unaided: bool = False
    """Whether its inputs were settled with no further one to wake it."""
    followed: list = field(default_factory=list)
    settled: set = field(default_factory=set)
    running: dict = field(default_factory=dict)
    """For each open call, the paths of the calls that are open with it, each with the child that it has started."""
    log: list = field(default_factory=list)
    ends_in_gap: bool = False
    """Whether Dawam knows that the last run is lost, and will note that when the session is resumed."""
    status: object = None

    def see(self, item):
        self.followed.append(item)
        if item.kind == "answer":
            self.settled.update(item.inputs)
            self.budget_is_spent |= item.state == "limit" and bool(self.budget)
        elif item.kind == "call":
            self.running[item.call_id] = {item.call_id: None}
        elif item.kind == "child":
            self.running[item.call_id] = {item.call_id: item.session}
        elif item.kind == "bulletin":
            own, below = item.bulletin.call_id, item.bulletin.calls or ()
            self.running[own] = {own: item.bulletin.session} | {f"{own}/{one.call_id}": one.child for one in below}
        elif item.kind == "result":
            self.running.pop(item.call_id, None)

    def forget(self, after):
        kept = self.followed[:after]
        self.followed, self.settled, self.running = [], set(), {}
        for item in kept:
            self.see(item)

    @cached_property
    def own_items(self):
        """The log's items, without those that a fork inherited."""
        start = max((item.seq for item in self.log if item.kind == "fork" and item.parent), default=0)
        return self.log[start:]

    @cached_property
    def calls(self):
        """The tool and arguments of each of its own calls."""
        responses = (item for item in self.own_items if item.kind == "response")
        return {call.id: (call.name, call.arguments) for item in responses for call in item.calls or ()}

    @cached_property
    def results(self):
        """The first result of each call. A fork to a point at which the call was open gives it another."""
        return {item.call_id: item for item in reversed(self.own_items) if item.kind == "result"}

    @property
    def losses(self):
        """The deletions of histories that had not been sealed, so that the log lacks what was in them."""
        return [one for one in self.deletions if not one.was_sealed]

    @cached_property
    def lost(self):
        return [item for one in self.losses for item in one.items]

    @property
    def lost_ids(self):
        """The ids of the inputs and controls that only deleted histories held. A signal can come just after a seal."""
        sealed = used_ids([item for one in self.deletions if one.was_sealed for item in one.items])
        return {input_id for one in self.deletions for input_id in one.ids} - sealed.keys()

    @cached_property
    def lost_calls(self):
        """The calls of which the lost histories held a part."""
        named = (item.control if item.kind == "control" else item for item in self.lost)
        return {getattr(one, "call_id", None) for one in named} - {None}

    def answers(self, input_id):
        return [item for item in self.own_items if item.kind == "answer" and input_id in item.inputs]
