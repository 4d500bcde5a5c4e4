"""The turns' part of a session's state: the request in flight, the model's last reply, and the current task."""

from dawam.session.calls.state import OpenCall
from dawam.session.context.messages import ToolDefinition
from dawam.session.log import items as log
from dawam.session.record import StatePart

from .recovery import RecoveryState
from .repeats import Repeats


class TurnsState(StatePart):
    count: int = 0
    """The number of the latest turn."""
    retries: int = 0
    """Attempts beyond the first of each turn."""
    current: log.Turn | None = None
    """The request in flight."""
    shown_tools: tuple[ToolDefinition, ...] | None = None
    """The tools that the latest request offered, if the configuration has changed them since."""
    has_unseen_results: bool = False
    """The model has yet to respond to a result or a note, or to finish work that a failure or a stop broke off."""
    quiet_since: float = 0
    """When the model last responded, or an operation was last sent to its host. Reminders count from here."""

    reply: str = ""
    """The text of the last response."""
    is_cut_off: bool = False
    """The output limit cut `reply` off, so the next response continues it."""
    checking: int | None = None
    """While `reply` is being checked against the output schema: the seq at which that began."""

    recovery: RecoveryState = RecoveryState()
    is_stuck: bool = False
    """An input has failed, and the model has not responded since."""
    is_retrying: bool = False
    """The next turn only sends a failed request again."""
    fallback: str | None = None
    """The model that is asked in place of the session's, until the inputs being worked on are settled."""

    # Changes, which only `State` makes

    def start(self, item: log.Turn) -> None:
        self.current, self.count = item, item.number
        self.shown_tools = self.checking = None

    def end(self, attempts: int | None) -> None:
        self.current = None
        self.retries += (attempts or 1) - 1

    def respond(self, item: log.Responded) -> None:
        self.end(item.attempts)
        text = item.text or ""
        self.reply = self.reply + text if self.is_cut_off else text
        if item.calls or text.strip():
            self.is_cut_off = False
        self.quiet_since = item.at
        self.is_stuck = False

    def abort(self, item: log.Aborted) -> None:
        # The model never responded to what this request showed it, unless the request only asked for a summary.
        self.has_unseen_results |= not (self.current and self.current.compaction)
        self.end(item.attempts)

    def recover(self, item: log.Recovery) -> None:
        self.fallback = item.model or self.fallback
        self.is_retrying = item.action in ("try", "fallback") and (self.is_retrying or self.has_unseen_results)

    def end_task(self) -> None:
        self.recovery = self.recovery.settled()
        self.checking = None
        self.is_cut_off = self.is_retrying = False

    def rewind(self, point: log.ForkPoint) -> None:
        self.current = None
        self.recovery = RecoveryState()
        self.has_unseen_results = point.unfinished
        self.reply = point.reply


class TaskState(StatePart):
    """The counters of the current task, which is the work since the latest input. Each input starts them again."""

    started: float = 0
    turns: int = 0
    corrections: int = 0
    """How often the model was told that its answer does not meet the output schema."""
    nudges: int = 0
    """How often in a row the model was asked to correct a reply that was cut off, empty or unreadable."""
    cut_off_turns: int = 0
    """How many turns in a row have ended because their attempts broke off."""
    repeats: Repeats = Repeats()

    def count_note(self, item: log.Note) -> None:
        self.corrections += item.cause == "correction"
        self.nudges += item.cause in ("cut-off", "empty", "call")
        if item.cause == "repeat":
            self.repeats = self.repeats.model_copy(update={"told": True})

    def count_result(self, item: log.Resulted, call: OpenCall) -> None:
        seconds, is_valid = item.at - call.started, bool(call.operations)
        self.repeats = self.repeats.after(item, call.digest, call.turn, seconds, is_valid=is_valid)
