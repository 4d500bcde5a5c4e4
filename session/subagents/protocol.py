"""The messages between a session and its children. Open histories hold these: see docs/versions.md.

A child is started with `ChildArguments`. From then on it sends a `Bulletin` up whenever its state changes in a way that
the parent cares about, and the parent sends `ChildLimits` and controls down.

A bulletin or a set of limits describes the whole present state, and not a change to it. So a message that is repeated,
or that is lost and followed by a later one, does no harm.

A session reports for all its descendants, and names their calls by a path such as `call00001/call00004`.
"""

import re
from typing import ClassVar, Literal

from pydantic import Field, JsonValue

from dawam.session.budget.spent import Estimate, Spent
from dawam.session.calls.operations import Outcome
from dawam.session.errors import UsageError
from dawam.session.hooks.protocol import HookName
from dawam.session.record import Record
from dawam.session.settings.configuration import RuleLists
from dawam.session.settings.fields import SettingsPatch
from dawam.session.text import digest

MAX_SESSION_ID = 200
AGENT_TOOL = "Agent"
TASK = "task"
"""The id of the input that a child answers for its parent."""
FROM_PARENT = "parent:"
"""The prefix of the ids of the controls that a parent sends."""

WaitsFor = Literal["approval", "result", "question", "timer", "slot", "agent", "client"]


class Diff(Record):
    """What a held call would do to its file.

    Only the host can read the file, so this comes just after the call is held.
    """

    state: Literal["pending", "whole", "partial"]
    """With `partial`, the text says why, and the call's arguments must be shown too."""
    text: str = ""
    truncated: Literal[True] | None = Field(None, exclude_if=lambda truncated: truncated is None)
    """The text is the start of a longer diff. In any other `partial` diff, the text only gives a cause."""
    refused: Literal[True] | None = Field(None, exclude_if=lambda refused: refused is None)
    """As the file is now, the call would fail and change nothing."""


class CallStatus(Record):
    """A call that is running, is held for approval, or waits."""

    call_id: str
    """For a descendant's call, a path that the controls of this session accept."""
    tool: str
    preview: str
    """The arguments in one line. The log has them whole."""
    started: float
    waits_for: WaitsFor | None = None
    """None while the call runs. With `slot`, the root session has yet to allow its subagent to start."""
    detail: str | None = None
    """The question that was asked, a description of the awaited result, the subagent's progress, or why a hook
    holds the call."""
    doing: str | None = None
    """The latest call of its subagent."""
    until: float | None = None
    """When the wait runs out."""
    session: str | None = None
    """The descendant that made this call."""
    child: str | None = None
    """The session that this call has started."""
    arguments: dict[str, JsonValue] | None = None
    """The arguments of a held call, unless they are over 20,000 characters."""
    background: Literal[True] | None = None
    """The call has had its result, and its command runs on."""
    output: str | None = None
    """The latest lines of a running command, if they were asked for."""
    always: tuple[str, ...] | None = None
    """For a held call: the rules that `approve` with `always` adds to the session's `allow`, if that is offered."""
    unsandboxed: Literal[True] | None = None
    """For a held call: it would run outside the sandbox, with all the rights of the worker's user."""
    diff: Diff | None = None
    """For a held `Edit` or `Write`: what it would change."""


class Parent(Record):
    """A child's link to the call that started it."""

    session: str
    call_id: str
    operation: str
    """The id of that call's operation. It tells this child from any other session that has had the same id."""
    child: str
    agent: str | None = None
    depth: int
    root: str | None = None
    """The session at the top of the tree, if that is not the parent."""
    uploads: str | None = None
    """The key of the blob that lists the parent's uploads."""


class ChildArguments(Record):
    """What a child starts with, besides its settings."""

    parent: Parent
    bounds: SettingsPatch
    """The settings that the child inherits and cannot loosen or change."""
    host: str | None = None
    worker_rules: RuleLists | None = None
    workspace_rules: RuleLists | None = None
    hooks: tuple[HookName, ...] | None = None
    began: float | None = None
    """When the root began. A file that has changed since then must be read before it is replaced."""
    task: str


class PlannedRequest(Record):
    """A model request that a subagent under a budget wants to make, or is making."""

    estimate: Estimate
    if_large: Estimate | None = None
    """What a large request to the same model would cost. The root's own requests have none."""
    started: Literal[True] | None = None
    """The request began before there was a budget, and so has no reservation."""


class Bulletin(Record):
    """A child's report to its parent on itself and its descendants.

    It has a signal of its own: a stopping session reads no inputs, but must learn that its children have closed.
    """

    type: Literal["bulletin"] = "bulletin"
    seq: int = 0
    """The seq of the child's log. The parent may also read that log directly, and must know which report is newer."""
    call_id: str
    operation: str
    session: str
    spent: Spent
    turns: int
    doing: str | None = None
    calls: tuple[CallStatus, ...] | None = None
    """The calls that are held or wait."""
    rests: Literal[True] | None = None
    """Nothing will happen until one of those calls ends."""
    requests: dict[str, PlannedRequest] | None = None
    """By the turn's number. For a descendant's request, the path of the call that leads to it comes first."""
    verdicts: dict[str, str] | None = None
    """For each of the parent's controls, why it was refused. Empty text means that it took effect."""
    outcome: Outcome | None = None
    """The child has closed, and this is its last bulletin."""

    def says_the_same(self, other: object) -> bool:
        return isinstance(other, Bulletin) and other.model_copy(update={"seq": self.seq}) == self


class ChildLimits(Record):
    """What a parent now requires of a child, and what it allows."""

    id: ClassVar[None] = None
    reply_to: ClassVar[None] = None

    type: Literal["terms"] = "terms"
    operation: str
    bounds: SettingsPatch
    tentative: SettingsPatch | None = None
    """Tighter bounds, from settings that a worker may yet reject. They hold only until the next limits arrive."""
    task_queue: str
    grants: dict[str, str]
    """For each call that waits for a slot, why the root refused it. Empty text means that it may start."""
    reserved: tuple[str, ...] | None = None
    """The requests of the child's bulletin that the budget has room for."""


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
    """The id of the root of a session's tree, judged by the id alone.

    This fails for an id that `child_id` cut short.
    """
    return re.sub(r"(/call\d{5,})+$", "", session)
