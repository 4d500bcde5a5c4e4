"""A recorded session as the script of a test: what its senders, its model and its approvers did, in order.

How many turns a session takes depends on how long its calls take, and a test's calls take other times. So the script
leaves out the replies that only wait for a call. Each other reply names the results and inputs that the model had seen,
and is given only once the test's model has seen them too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from dawam.session.calls.operations import CANCEL, Result
from dawam.session.context.messages import ToolCall
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.log.forks import current_branch
from dawam.session.log.items import Item
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State
from dawam.session.subagents.protocol import TASK

from .deploys import Chosen, chosen_settings, moments

_PORTABLE = frozenset({
    "system_prompt", "tools", "client_tools", "approvals", "allow", "context", "labels", "output_schema", "max_turns",
    "max_agents", "max_depth", "plan",
})  # fmt: skip
"""The settings that hold in a test. The others name a model, a machine or a budget."""


@dataclass
class Send:
    """An input. Those that no reply came between are sent as one, since they could not be made to share a turn."""

    id: str
    items: list[log.Received | log.Dequeued | log.Crashed]
    """Empty for the control `continue`."""
    settings: SettingsPatch = field(default_factory=dict)
    overrides: SettingsPatch = field(default_factory=dict)

    @property
    def interim(self) -> bool:
        return any(isinstance(item, log.Received) and item.interim for item in self.items)


@dataclass
class Say:
    """A response, or the error with which the task failed."""

    response: log.Responded | str
    after: frozenset[str]
    """The ids of the calls whose results, and of the inputs, that the model saw for the first time."""
    turn: int = 0
    meanwhile: list[Send] = field(default_factory=list)
    """The inputs that came later in this task. They are sent during this turn, so that the task cannot end first."""


@dataclass
class Interrupt:
    """An interrupt, a stop or a fork that ended a task."""

    after: frozenset[str]
    """The ids of the calls that had their results by then, and so must not be cancelled."""


@dataclass
class RecordedCall:
    call: ToolCall
    turn: int
    status: log.Translated | None = None
    result: log.Resulted | None = None
    amendment: str | None = None
    waits: bool = False
    """Its result is given by a step, since it came from outside, or since the call ran until it was cancelled."""
    runs_on: bool = False
    was_reviewed: bool = False
    """The result is what the hook `after_call` made of it."""
    depends_on_timing: bool = False
    """It was cancelled or lost, or it cancels another call, so its result says nothing of the tool."""

    @property
    def own_result(self) -> Result | None:
        """The result without what the session says of the approver's changes."""
        if self.result is None:
            return None
        text = self.result.text.removeprefix(f"{self.amendment}\n") if self.amendment else self.result.text
        return Result(
            text=text, is_error=bool(self.result.is_error), images=self.result.images, files=self.result.files
        )


Step = Send | Say | inbox.CallControl | Interrupt


class Script:
    def __init__(self, items: Sequence[Item]) -> None:
        self.steps: list[Step] = []
        self.sends: list[Send] = []
        self.calls: dict[str, RecordedCall] = {}
        self._joined: list[Send] = []
        """The inputs that no turn has seen yet. Where they go depends on whether the task ends before one does."""
        self._unanswered: set[str] = set()
        self._unseen: set[str] = set()
        self._seen: set[str] = set()
        self._last_say: Say | None = None
        self._settings: SettingsPatch = {}
        self._reminded_of: set[str] = set()
        self._turn_begins = 0
        """A reply's place among the steps is where its turn began."""
        branch = {item.seq for item in current_branch(items)}
        for item, state, chosen in moments(items):
            if item.seq in branch:
                self._read(item, state, chosen)
        self._place_inputs()

    @classmethod
    def giving(cls, result: log.Resulted | None) -> Self:
        """The script of a subagent whose log is missing, as it is from a fork's export: it only gives this result."""
        script = cls([])
        if result:
            response = result.text if result.is_error else log.Responded(model="", text=result.text, tokens=0)
            script.steps = [Send(TASK, []), Say(response, frozenset())]
        return script

    def _read(self, item: Item, state: State, chosen: Chosen) -> None:
        match item:
            case log.Received(delivery="queue"):
                pass  # A `dequeued` item follows when it joins.
            case log.Received() | log.Dequeued() | log.Crashed():
                self._joined.append(Send(item.id, [item]))
            case log.Controlled(refusal=None):
                self._control(item)
            case log.Turn(compaction=None):
                self._begin_turn(state, chosen)
            case log.Responded():
                self.calls |= {call.id: RecordedCall(call, state.turns.count) for call in item.calls or ()}
                only_waits = not (item.calls or item.stop) and (state.own_calls or state.turns.has_unseen_results)
                if not only_waits:
                    self._say(item, state.turns.count)
            case log.Answered():
                if any(send.id in item.inputs for send in self._joined):
                    self._place_inputs()
                if item.state in ("failed", "limit") and self._unanswered.intersection(item.inputs):
                    self._turn_begins = len(self.steps)
                    self._say(item.text, state.turns.count)
                self._unanswered -= set(item.inputs)
            case log.Note(cause="heartbeat"):
                self._reminded_of.update(state.calls.open)
            case log.Forked():
                self._interrupt()
                for call_id in self.calls.keys() & (item.open_calls or ()):
                    self.calls[call_id].waits = True
            case log.Translated() | log.Waiting() | log.Backgrounded() | log.Resulted() if item.call_id in self.calls:
                self._update_call(item, state)

    def _place_inputs(self) -> None:
        for send in self._joined:
            if self._unanswered and not self._last_say:
                self.sends[-1].items += send.items
            elif self._unanswered and self._last_say:
                self._last_say.meanwhile.append(send)
                self.sends.append(send)
            else:
                self.steps.append(send)
                self.sends.append(send)
                self._last_say = None
            self._unseen.add(send.id)
            self._unanswered.add(send.id)
        self._joined = []

    def _control(self, item: log.Controlled) -> None:
        match item.control:
            case inbox.Continue():
                self._joined.append(Send(item.id, []))
            case inbox.Stop() | inbox.Interrupt():
                self._interrupt()
            case inbox.Approve() | inbox.Deny() | inbox.CancelCall() if item.control.call_id in self.calls:
                self.steps.append(item.control)

    def _interrupt(self) -> None:
        self._place_inputs()
        for call in self.calls.values():
            call.depends_on_timing |= call.result is None
        if self._unanswered:
            self.steps.append(Interrupt(frozenset(self.calls.keys() & (self._seen | self._unseen))))
            self._unanswered = set()

    def _begin_turn(self, state: State, chosen: Chosen) -> None:
        assert state.configuration
        self._place_inputs()
        for send in self.sends[-len(self._unseen) :]:
            if send.id in self._unseen:
                settings = _portable(chosen_settings(state.configuration, chosen))
                send.settings, self._settings = dict.fromkeys(self._settings) | settings, settings
                send.overrides = _portable(state.overrides)
        self._seen, self._unseen = self._seen | self._unseen, set()
        self._turn_begins = len(self.steps)

    def _say(self, response: log.Responded | str, turn: int) -> None:
        self._last_say = Say(response, frozenset(self._seen), turn)
        self.steps.insert(self._turn_begins, self._last_say)
        self._seen = set()

    def _update_call(self, item: log.Translated | log.Waiting | log.Backgrounded | log.Resulted, state: State) -> None:
        call = self.calls[item.call_id]
        match item:
            case log.Translated():
                call.status = call.status or item
            case log.Waiting():
                call.waits = item.wait.on != "agent"
            case log.Backgrounded():
                call.runs_on = True
            case log.Resulted():
                open_call = state.calls.open.get(item.call_id)
                call.result, call.amendment = item, open_call.amendment if open_call else None
                self._unseen.add(item.call_id)
                was_cancelled = open_call and open_call.cancelling and not open_call.child
                call.was_reviewed = "after_call" in state.hooks.names
                cancels = open_call and any(one.operation.type == CANCEL for one in open_call.operations)
                call.depends_on_timing |= bool(was_cancelled or cancels) or item.cause in ("cancelled", "lost")
                # If a reminder made the model cancel it, the call must not wait, since a test has no reminders.
                call.waits |= bool(was_cancelled) and item.call_id not in self._reminded_of
                if call.waits and (result := call.own_result):
                    text, error = (None, result.text) if result.is_error else (result.text, None)
                    self.steps.append(inbox.Complete(call_id=item.call_id, text=text, error=error))


def _portable(settings: SettingsPatch) -> SettingsPatch:
    return {name: value for name, value in settings.items() if name in _PORTABLE}
