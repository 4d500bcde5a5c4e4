"""What the workflow and its activities pass to each other. Open histories hold these: see docs/versions.md.

An activity's argument is `Versioned` if a worker that is too old must not act on it. Such a worker fails to decode it.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import AliasChoices, Field, field_validator
from temporalio.api.common.v1 import Payload

from dawam.session.calls.operations import Assignment
from dawam.session.commands import PlaceUploads
from dawam.session.coordinator import Opening
from dawam.session.files import LoggedFile
from dawam.session.hooks.protocol import SessionInfo
from dawam.session.record import Record, Versioned
from dawam.session.settings.configuration import Isolation
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State
from dawam.session.step_loop import Step, check_workflow_version
from dawam.session.subagents.protocol import Bulletin
from dawam.session.turns.asking import Compacting

WORKFLOW = "Session"
RELAY = "DawamRelay"
EVENT = "DawamEvent"
SIGNAL = "input"
BULLETIN = "bulletin"
LOOK = "look"
"""The signal by which a worker tells a parent to look for a child whose workflow has died."""
STORE_MEMO = "store"
DEFAULT_TASK_QUEUE = "dawam"
OWN_QUEUE = "session-"
"""The prefix of a queue on which a `dawam` command serves only the session that it started."""
INLINE_BYTES = 64 * 1024
"""A larger payload goes to the blob store, and history holds a reference."""

MOST_FILE_TEXT = 200_000
"""The most characters of new uploads that are shown to a model which has neither `Bash` nor `Read`."""


class Update:
    """The names of the Updates."""

    ASK = "ask"
    ANSWER = "answer"


class Activity:
    """The names of the activities."""

    OPEN = "Open"
    REGISTER = "Register"
    PREFETCH = "Screen"
    RECORD = "Record"
    SEAL = "Seal"
    REWIND = "Rewind"
    CONFIGURE = "Configure"
    ASK = "Ask"
    CHECK = "Check"
    INSPECT = "Survey"
    LOCATE = "Locate"
    OPERATE = "Operate"
    PREVIEW = "Preview"
    PLACE = "PlaceUploads"
    DELIVER = "Deliver"
    PLUGIN_DELIVER = "DawamDeliver"
    FIRE = "Fire"
    FIND = "Find"
    PROBE = "Probe"
    REVIEW = "Review"
    REVIEW_RESULT = "ReviewResult"
    INSTRUCTIONS = "Instructions"
    NOTIFY = "Notify"


HANDOVER = "Handover"
"""The type of the error with which a worker leaves work to the next."""
WORKER_DIED = "WorkerDied"
"""The type of the error with which a worker fails the work of a dead one."""


def host_queue(task_queue: str, host: str) -> str:
    """The queue that only the workers of one host poll."""
    return f"{task_queue}@{host}"


def schedule_id(session: str) -> str:
    """The id of the session's Temporal Schedule. The ids of its relays begin with it."""
    return f"dawam-schedule:{session}"


def firing_prefix(session: str) -> str:
    """The prefix of the id of each input from the session's schedule. The time of the firing follows it."""
    return f"{schedule_id(session)}@"


def event_prefix(session: str) -> str:
    """The prefix of the ids of the workflows that deliver the session's events."""
    return f"dawam-event:{hashlib.sha256(session.encode()).hexdigest()[:32]}:"


_DIGEST = AliasChoices("digest", "head")  # The first release's name.


class Batch(Step):
    """A step as one marker holds it."""

    parent: str | None = None
    """The digest of the batch before. Only the Record activity needs it, so the marker leaves it out."""
    segment: str | None = None
    """The segment that the run began from. The marker leaves it out too."""
    digest: str = Field(validation_alias=_DIGEST)
    """A hash of `parent` and the items, by which a worker knows that its cached log is this one."""
    attributes: Literal[True] | None = None
    """Set by the Record activity if search attributes may be published with the summary."""
    head_is_old: Literal[True] | None = None
    """Record found that a restored head does not name this run. The run then rolls over, which writes the head."""


class RunStart(Versioned):
    """All that a run starts from. The log up to `state.seq` is sealed in `segment` and those before it."""

    state: State
    segment: str | None = None
    pending: tuple[str, ...] = Field((), alias="mail")
    """Signals that are not in the log yet."""
    opening: Opening | None = None
    """How the session was started or resumed, if that is not in the log yet."""
    unsent: tuple[str, ...] | None = None
    """Open operations that no run has sent to a host. It holds only for the run that follows this one directly."""


class Limits(Record):
    """The worker's settings that workflow code acts on. They are recorded, since workers may differ."""

    rollover_events: int
    host_timeout: float
    workflow_version: int = Field(1, alias="rules")

    _known_version = field_validator("workflow_version")(check_workflow_version)


class Registration(Record):
    """What a run learns from its worker as it starts."""

    limits: Limits
    task_queue: str
    """The run's own queue. It is recorded because Temporal's replayer gives the workflow a different one."""


class Resumption(Registration):
    """The result of the Open activity, for a run that was not given its run start."""

    run_start: RunStart = Field(alias="checkpoint")
    store: str | None = None
    """The id of the blob store, for the memo."""


class Position(Versioned):
    """A point in the running session's log. An activity gets this in place of a transcript."""

    segment: str | None = None
    seq: int
    digest: str = Field(validation_alias=_DIGEST)


class ForkPosition(Position):
    """The argument of the Rewind activity."""

    recap: Literal[True] | None = None


class AskRequest(Position):
    """The argument of the Ask activity."""

    compacting: Compacting | None = None
    skip_retries: bool | None = Field(None, alias="hasty")
    """Do not retry an error that the content may cause: the previous request already used all of `retry_for`."""
    budgeted: Literal[True] | None = None
    """The turn is under a budget, which has room for only a few attempts that are cut off."""
    session: SessionInfo | None = None
    """This is set if the session has any hooks."""


class InspectWorkspace(Versioned):
    """Asks the worker that holds a workspace what is there."""

    queue: str | None = None
    host: str | None = None
    workspace: str | None = None
    make_workspace: bool | None = None
    confined: bool | None = None
    """The session has no shell, as in `Assignment.confined`."""
    agents: Literal[True] | None = None
    """Whether to read agent files too."""
    host_description: Literal[True] | None = Field(None, alias="surroundings")
    """Whether to find the date, the system and the repository's state too."""
    sandbox: Isolation | None = None
    """The loosest sandbox that the session may have, if it needs one."""
    host_is_away: Literal[True] | None = None
    """`host` is known to be away, so it is not asked first."""
    if_away: Literal["move", "keep"] | None = None
    """If this is set, another host may answer at once. The session then moves to that one, or keeps `host`."""
    root: str | None = None
    """The folder of `host`'s worker."""
    headers_for: SessionInfo | None = None
    """If the session has the hook `mcp_headers`: what that hook is told."""


class LocateHost(Versioned):
    """Asks when a host was last seen."""

    host: str
    was_missed: bool
    """The host has just failed to take a task."""


class OperationRequest(Record):
    """Tells a host to start an operation or attach to it, or to cancel it."""

    assignment: Assignment
    host: str
    cancel: bool | None = None
    withhold: Literal[True] | None = None
    """The permission rules no longer allow the operation, so the host attaches to it only if it has started."""
    sandbox: Isolation | None = None
    """The loosest sandbox in which it may start."""
    strict: Literal[True] | None = None
    """No call of the session may leave its sandbox."""
    read_only: Literal[True] | None = None
    """The session is in a plan. A host that is too old to enforce that cannot decode this field, and starts nothing."""
    may_leave: Literal[True] | None = None
    """A person or a rule has allowed this operation to run outside the sandbox."""
    make_workspace: bool | None = None
    """The setting of that name. The operation may have moved to a host that lacks the folder."""
    judged_path: str | None = None
    """Rules judged this path as it is spelt, so the operation must not start if a link leads elsewhere."""
    store: str | None = None
    root: str | None = None
    """If the operation has left the workspace's host: the id of the store with its claim, and that host's folder."""


class PlaceRequest(Record):
    """Tells a host to put new uploads in a workspace. Any other host only describes them."""

    host: str | None = None
    workspace: str
    files: tuple[LoggedFile, ...]
    listing: str | None = None
    """The key of the blob that lists the earlier uploads."""
    text_limit: int
    """How many characters of the files' text the model is to get."""

    @classmethod
    def of(cls, command: PlaceUploads, state: State) -> "PlaceRequest":
        """A model that cannot read the workspace gets the text, in about a quarter of its window at most."""
        configuration = state.configuration
        assert configuration
        can_read = any(tool.name in ("Bash", "Read") for tool in configuration.tools)
        return cls(
            host=state.host,
            workspace=configuration.workspace,
            files=command.files,
            listing=state.files.listing,
            text_limit=0 if can_read else min(configuration.context_window, MOST_FILE_TEXT),
        )


class AddressedInput(Record):
    """What `Deliver` is called with."""

    session: str
    input: dict[str, Any]
    task_queue: str | None = Field(None, min_length=1, max_length=200)
    """For a session that does not exist yet. By default the activity's own."""


class Delivered(Record):
    """What `Deliver` returns: the input's id, and the queue whose workers serve its session."""

    foreign = True

    id: str
    task_queue: str


class ScheduledInput(Versioned):
    """What a schedule sends at each firing. Temporal keeps it for as long as the schedule, as the relay's argument."""

    session: str
    prompt: str
    settings: SettingsPatch
    cron: str | None = None
    """The schedule as it was written, since Temporal keeps only its parsed form."""


class Firing(Record):
    id: str
    scheduled: ScheduledInput


class StoredEvent(Versioned):
    """The argument of an event's workflow, and of its activity."""

    blob: str


class FindChild(Versioned):
    """Asks for the child that an operation has started, or is about to."""

    session: str
    operation: str


class ChildStatus(Record):
    state: Literal["absent", "taken", "ours", "halted"]
    """`taken`: another session has the id. `halted`: the child's workflow has ended, but its session has not closed."""
    bulletin: Bulletin | None = None


def signal_text(payloads: Sequence[Payload]) -> str:
    """A signal's one JSON argument. For any other signal, a text that reads as a malformed input."""
    if len(payloads) != 1 or payloads[0].metadata.get("encoding") != b"json/plain":
        return json.dumps(f"{len(payloads)} arguments, or one that is not JSON")
    return payloads[0].data.decode(errors="replace")
