"""What the workflow and its activities pass to each other. Open histories hold these: see docs/versions.md."""

from ..session.inbox import SettingsPatch
from ..session.items import CompactionCause, Item
from ..session.operations import Assignment
from ..session.record import Record, Versioned
from ..session.settings import Settings, Site
from ..session.state import State

WORKFLOW = "Session"
SIGNAL = "input"
DEFAULT_TASK_QUEUE = "dawam"
INLINE_BYTES = 64 * 1024
"""A larger payload goes to the blob store, and history holds a reference."""


class Activity:
    """The names of the activities."""

    OPEN = "Open"
    REGISTER = "Register"
    SCREEN = "Screen"
    RECORD = "Record"
    SEAL = "Seal"
    REWIND = "Rewind"
    CONFIGURE = "Configure"
    ASK = "Ask"
    SURVEY = "Survey"
    LOCATE = "Locate"
    OPERATE = "Operate"


HANDOVER = "Handover"
"""The type of the error with which a worker leaves work to the next."""


def host_queue(task_queue: str, host: str) -> str:
    """The queue that only the workers of one host poll."""
    return f"{task_queue}@{host}"


class Batch(Record):
    """Items that are recorded together, in one marker."""

    items: tuple[Item, ...]
    parent: str
    head: str
    """A hash of `parent` and the items, by which a worker knows that its cached log is this one."""


class Opening(Record):
    settings: SettingsPatch
    gap: bool = False


class Checkpoint(Versioned):
    """All that a run starts from. The log up to `state.seq` is sealed in `segment` and those before it."""

    state: State
    segment: str | None = None
    mail: tuple[str, ...] = ()
    """Signals that are not in the log yet."""
    opening: Opening | None = None
    """How the session was started or resumed, if that is not in the log yet."""


class Limits(Record):
    """The worker's settings that workflow code acts on. They are recorded, since workers may differ."""

    rollover_events: int
    host_timeout: float


class Registration(Record):
    limits: Limits
    task_queue: str
    """The run's own. Temporal's replayer tells the workflow another, so it too is recorded."""


class Resumption(Registration):
    checkpoint: Checkpoint


class Screening(Record):
    segment: str | None = None
    ids: tuple[str, ...]
    blob: str | None = None


class Screened(Record):
    seen: tuple[str, ...]
    fetched: str | None = None
    error: str | None = None


class Position(Record):
    """A point in the running session's log. An activity gets this in place of a transcript."""

    segment: str | None = None
    seq: int
    head: str


class Compacting(Record):
    cause: CompactionCause
    tokens: int
    open_calls: tuple[str, ...]


class Question(Position):
    compacting: Compacting | None = None


class Progress(Record):
    """The heartbeat details of a request in flight."""

    turn: int
    attempt: int
    text: str = ""
    """The latest text of this attempt, from character `offset` on."""
    offset: int = 0
    error: str | None = None
    """Why the attempt failed, if another will follow."""
    retry_at: float | None = None
    failures: int = 0
    failing_since: float | None = None


class Configuring(Record):
    current: Settings | None = None
    patch: SettingsPatch
    host: str | None = None
    site: Site | None = None


class Survey(Record):
    """Asks the worker that holds a workspace what is there."""

    queue: str | None = None
    host: str | None = None
    workspace: str | None = None


class Order(Record):
    assignment: Assignment
    host: str
    cancel: bool | None = None
