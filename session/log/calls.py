"""The tool calls in a log, each with everything that the log says about it.

A log spreads one call over many items, which share the call's id: the response that makes it, its `call` item, the
changes of its operations, its waits, its child and its result. `LoggedCalls` gathers them, so that no other reader has
to match items by id. Give it a whole log with `of`, or a growing one item by item with `apply`. `State` is no
substitute, since it forgets a call as soon as the call has its result.

A call goes through these statuses, and may skip any of them:

    made ──▶ held ──▶ running ──▶ waiting ◀──▶ agent ──▶ ended
              ▲        │   │                               ▲
              └────────┘   └──▶ background ────────────────┘

A running call goes back to `held` if a stricter permission rule arrives before its operations have really started.

Three things make a log less regular than that:

- Forks. Call ids are never used twice in a log, so the calls of abandoned branches can be read together with the rest.
  To leave them out, pass `current_branch(items)`. A fork gives a result to each call that was open at its point. If the
  abandoned branch had already given that call a result, the first one is kept, since it says what really happened.
- Missing items. A reader may start in the middle of a log, and a gap may have lost a part of one. A call whose response
  was not read is still listed, with what its later items say.
- Amendments. An approver may change a held call's arguments, and the call then gets new operations.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, Self

from dawam.session.calls.operations import Operation

from . import items as log
from .items import Item

ActiveStatus = Literal["held", "running", "waiting", "agent", "background"]
"""`agent` means that the call's subagent is working. While the subagent itself only waits, the call is `waiting`."""


@dataclass
class Period:
    """A time that a call spent in one status. Each bulletin of its subagent begins a new period."""

    status: ActiveStatus
    seq: int
    """The item that began it."""
    start: float
    end: float | None = None


@dataclass(frozen=True)
class OperationStart:
    operation: Operation
    seq: int


@dataclass
class LoggedCall:
    id: str
    tool: str = ""
    model_arguments: str = ""
    """The arguments as the model wrote them, which need not be valid JSON. Empty if the response was not read."""
    amended_arguments: str | None = None
    """The arguments that an approver put in their place."""
    turn: int | None = None
    """The number of the turn that made the call, if that turn was read."""
    made_at: float | None = None
    ended_at: float | None = None
    """The time of its result or, for a command in the background, of its exit."""
    periods: list[Period] = field(default_factory=list)
    """Oldest first. A call that could not be translated has none."""
    operations: tuple[Operation, ...] = ()
    """Its latest operations. An amendment or a second hold replaces the earlier ones."""
    starts: list[OperationStart] = field(default_factory=list)
    """Each time that one of its operations was set running, including replaced operations and moves to another host."""
    waiting: log.Waiting | None = None
    """Its latest wait. This stays set after the wait has ended."""
    child: log.Spawned | None = None
    result: log.Resulted | None = None
    exit: log.Exited | None = None

    @property
    def arguments(self) -> str:
        """The arguments that the call runs with."""
        return self.model_arguments if self.amended_arguments is None else self.amended_arguments

    @property
    def status(self) -> ActiveStatus | Literal["made", "ended"]:
        if self.ended_at is not None:
            return "ended"
        return self.periods[-1].status if self.periods else "made"

    @property
    def is_open(self) -> bool:
        """Whether its result is still to come. A command in the background has had its result."""
        return self.result is None

    def apply(self, item: Item) -> None:
        """Take in an item that is about this call."""
        match item:
            case log.Translated():
                self._translate(item)
            case log.OperationChanged(state="running"):
                self.starts += [OperationStart(one, item.seq) for one in self.operations if one.id == item.id]
                if self.status == "held":
                    self._enter("running", item)
            case log.Waiting():
                self.waiting = item
                self._enter("agent" if item.wait.on == "agent" else "waiting", item)
            case log.Spawned():
                self.child = item
            case log.Heard():
                self._enter("waiting" if item.bulletin.rests else "agent", item)
            case log.Backgrounded():
                self._enter("background", item)
            case log.Resulted():
                self.tool, self.result = item.tool, self.result or item
                if self.status != "background":
                    self._end(item)
            case log.Exited():
                self.exit = self.exit or item
                self._end(item)

    def _translate(self, item: log.Translated) -> None:
        self.tool, self.operations = item.tool, item.operations or ()
        if not item.held:
            self.starts += [OperationStart(operation, item.seq) for operation in self.operations]
        if item.arguments is not None:
            # The call stays held until the `operation` items that follow.
            self.amended_arguments = item.arguments
        elif item.error is None:
            self._enter("held" if item.held else "running", item)

    def _enter(self, status: ActiveStatus, item: Item) -> None:
        if self.status != "ended":
            self._end_period(item)
            self.periods.append(Period(status, item.seq, item.at))

    def _end(self, item: Item) -> None:
        if self.status != "ended":
            self._end_period(item)
            self.ended_at = item.at

    def _end_period(self, item: Item) -> None:
        if self.periods:
            self.periods[-1].end = item.at


class LoggedCalls:
    """Iterating gives the calls in the order in which they were made."""

    def __init__(self) -> None:
        self._calls: dict[str, LoggedCall] = {}
        self._turn: int | None = None

    @classmethod
    def of(cls, items: Iterable[Item]) -> Self:
        calls = cls()
        for item in items:
            calls.apply(item)
        return calls

    def __iter__(self) -> Iterator[LoggedCall]:
        return iter(self._calls.values())

    def __getitem__(self, call_id: str) -> LoggedCall:
        return self._calls[call_id]

    def get(self, call_id: str) -> LoggedCall | None:
        return self._calls.get(call_id)

    def apply(self, item: Item) -> None:
        """Take in the log's next item, of any kind."""
        match item:
            case log.Turn():
                self._turn = item.number
            case log.Responded():
                for call in item.calls or ():
                    self._calls[call.id] = LoggedCall(
                        call.id, call.name, model_arguments=call.arguments, turn=self._turn, made_at=item.at
                    )
            case log.Translated() | log.OperationChanged() | log.Waiting() | log.Spawned() | log.Backgrounded():
                self._find_or_add(item.call_id).apply(item)
            case log.Heard():
                self._find_or_add(item.bulletin.call_id).apply(item)
            case log.Resulted():
                self._find_or_add(item.call_id).apply(item)
            # An exit follows its call's result. A call that was added for the exit alone would look open for ever.
            case log.Exited() if item.call_id in self._calls:
                self._calls[item.call_id].apply(item)

    def _find_or_add(self, call_id: str) -> LoggedCall:
        if call_id not in self._calls:
            self._calls[call_id] = LoggedCall(call_id)
        return self._calls[call_id]
