"""What passes between a session and its children. Open histories hold these: see docs/versions.md.

A child is started with a brief. From then on it sends bulletins up, and its parent sends terms and controls down. Each
bulletin and each set of terms is a whole picture, so one that is repeated or skipped does no harm. A session speaks for
all its descendants, and names their calls by a path such as `call00001/call00004`.
"""

import re
from typing import ClassVar, Literal

from pydantic import Field, JsonValue

from dawam.session.budget.spent import Estimate, Spent
from dawam.session.calls.operations import Outcome
from dawam.session.errors import UsageError
from dawam.session.record import Record
from dawam.session.settings.configuration import RuleLists
from dawam.session.settings.fields import SettingsPatch
from dawam.session.text import digest

MAX_SESSION_ID = 200
AGENT_TOOL = "Agent"
TASK = "task"
"""The id of the input that a child answers for its parent."""
FROM_PARENT = "parent:"
"""How the ids of a parent's controls begin."""

WaitsFor = Literal["approval", "result", "question", "timer", "slot", "agent", "client"]


class Diff(Record):
    """What a held call would do to its file. Only the host can tell, so this comes a moment after the call is held."""

    state: Literal["pending", "whole", "partial"]
    """With `partial`, the text says why, and the call's arguments must be shown too."""
    text: str = ""
    truncated: Literal[True] | None = Field(None, exclude_if=lambda truncated: truncated is None)
    """The text is the start of a diff. Any other that is `partial` only gives a cause."""
    refused: Literal[True] | None = Field(None, exclude_if=lambda refused: refused is None)
    """As the file is now, the call would fail and change nothing."""


class CallStatus(Record):
    call_id: str
    """For a descendant's call, a path that the controls of this session accept."""
    tool: str
    preview: str
    """The arguments in one line. The log has them whole."""
    started: float
    waits_for: WaitsFor | None = None
    """None while it runs. With `slot`, the root has yet to allow its agent."""
    detail: str | None = None
    """The question, what the result is to be, or what the agent did last."""
    doing: str | None = None
    """The latest call of its agent."""
    until: float | None = None
    """When the wait runs out."""
    session: str | None = None
    """The descendant whose call this is."""
    child: str | None = None
    """The session that it has started."""
    arguments: dict[str, JsonValue] | None = None
    """Of a held call, unless they are over 20,000 characters."""
    background: Literal[True] | None = None
    """The call has had its result, and its command runs on."""
    output: str | None = None
    """The latest lines of a running command, if they were asked for."""
    always: tuple[str, ...] | None = None
    """Of a held call: the rules that `approve` with `always` adds to the session's `allow`. None if it cannot."""
    unsandboxed: Literal[True] | None = None
    """Of a held call: it would run outside the sandbox, with all the rights of the worker's user."""
    diff: Diff | None = None
    """Of a held `Edit` or `Write`."""


class Parent(Record):
    """A child's tie to the call that started it."""

    session: str
    call_id: str
    operation: str
    """Tells this child from any other session that has had its id."""
    child: str
    agent: str | None = None
    depth: int
    root: str | None = None
    """The session at the top of the tree, if that is not the parent."""


class ChildArguments(Record):
    parent: Parent
    bounds: SettingsPatch
    """The settings that the child inherits and cannot loosen or change."""
    host: str | None = None
    worker_rules: RuleLists | None = None
    began: float | None = None
    """When the root began. A file that has changed since then must be read before it is replaced."""
    task: str


class PlannedRequest(Record):
    """A model request that a subagent under a budget wants to make, or is making. See `spending.py`."""

    estimate: Estimate
    if_large: Estimate | None = None
    """What a large request to its model would come to. The root's own have none."""
    started: Literal[True] | None = None
    """It began before there was a budget to reserve it in."""


class Bulletin(Record):
    """How a child and its descendants stand. It is no mail, since a stop holds mail up and yet waits for this."""

    type: Literal["bulletin"] = "bulletin"
    seq: int = 0
    """Of the child's log. The parent also reads that log itself, and must know which picture is the later."""
    call_id: str
    operation: str
    session: str
    spent: Spent
    turns: int
    doing: str | None = None
    calls: tuple[CallStatus, ...] | None = None
    """Those that are held or wait."""
    rests: Literal[True] | None = None
    """Nothing will happen until one of those calls ends."""
    requests: dict[str, PlannedRequest] | None = None
    """By the number of the turn, which for a descendant's follows the path of its call."""
    verdicts: dict[str, str] | None = None
    """Why each of the parent's controls was refused. Empty text says that it took effect."""
    outcome: Outcome | None = None
    """The child has closed, and this is its last bulletin."""

    def says_the_same(self, other: object) -> bool:
        return isinstance(other, Bulletin) and other.model_copy(update={"seq": self.seq}) == self


class ChildLimits(Record):
    """What a parent now requires of a child."""

    id: ClassVar[None] = None
    reply_to: ClassVar[None] = None

    type: Literal["terms"] = "terms"
    operation: str
    bounds: SettingsPatch
    tentative: SettingsPatch | None = None
    """Tighter ones, from settings that a worker may yet reject. They hold only until the next terms."""
    task_queue: str
    grants: dict[str, str]
    """For each call that waits for a slot, why the root refused it. Empty text lets it start."""
    reserved: tuple[str, ...] | None = None
    """Those of the bulletin's requests that the budget has room for."""


def check_session_id(session: str) -> None:
    if not session.strip() or not session.isprintable() or len(session.encode()) > MAX_SESSION_ID:
        raise UsageError(f"a session id must be 1 to {MAX_SESSION_ID} bytes of printable text")


def child_id(parent: str, call_id: str) -> str:
    whole = f"{parent}/{call_id}"
    if len(whole.encode()) <= MAX_SESSION_ID:
        return whole
    end = f"~{digest(parent)}/{call_id}"
    return parent.encode()[: MAX_SESSION_ID - len(end)].decode(errors="ignore") + end


def root_id(session: str) -> str:
    """The top of a session's tree, as far as its id tells. An id that `child_id` had to cut does not lead back."""
    return re.sub(r"(/call\d{5,})+$", "", session)
