"""The calls' part of a session's state: the calls that are open, their operations and their children.

A call is open from the response that makes it until its result. Each of its operations goes through these stages:

    held        It has no host yet, because the call awaits approval.
    running     It has been sent to its host.
    waiting     Its host is done with it, or it never needed one. It awaits a result, a timer, a person or a child.
    ended       It has an outcome.

Once every operation has ended, the call's result follows as soon as the model may see it. A command that outlives that
result moves to `background`, where no answer waits for it: see `background.py`.
"""

import json
from typing import Literal

from pydantic import JsonValue

from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.record import Record, StatePart
from dawam.session.settings.fields import SettingsPatch
from dawam.session.subagents.protocol import Bulletin, Diff
from dawam.session.text import digest, parse_arguments, preview

from .files_read import FilesRead
from .operations import BASH, Operation, Outcome, Wait, Work

REMEMBERED_DECISIONS = 50
KEPT_ARGUMENTS = 20_000
"""The most characters of a call's arguments that the state keeps, for an approver to see and change."""


class OpenOperation(Record):
    """An operation of an open call."""

    operation: Operation
    workspace: str
    context: JsonValue = None
    """The workspace and the context are those of when the call was made, however long it is held."""
    queue: str | None = None
    """The operations queue, if it is not the session's own."""
    host: str | None = None
    """None while the call is held."""
    since: int
    """The seq of the item that sent the operation to that host."""
    moves: int = 0
    """How often it has gone to another host, because the last stayed away."""
    outcome: Outcome | None = None
    outcome_blob: str | None = None
    """Holds the real outcome, until the hook `after_call` has seen it. `outcome` then has nothing but its state."""
    wait: Wait | None = None
    until: float | None = None
    """When the wait runs out."""

    @property
    def id(self) -> str:
        return self.operation.id


class Child(Record):
    """What an `Agent` call knows of its child."""

    granted: int | None = None
    """The seq at which the root gave the call its slot."""
    session: str | None = None
    """None until the child has started."""
    bulletin: Bulletin | None = None
    grants: dict[str, str] = {}
    """The root's decisions on slots for calls below this one, as in `ChildLimits.grants`."""


class OpenCall(Record):
    tool: str
    preview: str
    started: float
    released: float | None = None
    """When it was approved, if it was held."""
    turn: int
    digest: str = ""
    """A digest of the tool's name and the arguments."""
    operations: tuple[OpenOperation, ...] = ()
    cancelling: bool = False
    approved: bool | None = None
    """None if the call was stored by the first release, which did not record this."""
    overrides: SettingsPatch = {}
    """The overrides of the turn that made the call."""
    input_id: str | None = None
    """The latest input of that turn."""
    arguments: str | None = None
    """None if the arguments are too long to keep."""
    long_arguments: str | None = None
    """Such arguments, if the session has hooks that may be shown them."""
    unreviewed: tuple[Work, ...] | None = None
    """The work that awaits the hook `before_call`. The call has no operations yet."""
    why_held: str | None = None
    amendment: str | None = None
    """Tells the model how an approver changed the arguments, and what the approver said."""
    child: Child | None = None
    early: Outcome | None = None
    """A `result` that came before the call began to wait."""
    early_blob: str | None = None
    """Holds that result, as `outcome_blob` does an operation's."""
    told: str = ""
    """The last `awaits` that the model was shown."""
    why_cancelled: str | None = None
    always: tuple[str, ...] | None = None
    """The rules that an approval with `always` would add, as they were offered when the call was held."""
    unsandboxed: Literal[True] | None = None
    """It was held as a call that would run outside the sandbox."""
    diff: Diff | None = None

    def operation(self, operation_id: str) -> OpenOperation:
        return next(operation for operation in self.operations if operation.id == operation_id)

    def amended(self, approval: inbox.Approve) -> str:
        """The arguments with an approver's changes."""
        kept = {} if approval.replace else parse_arguments(self.whole_arguments)
        return json.dumps(kept | (approval.arguments or {}), ensure_ascii=False)

    @property
    def whole_arguments(self) -> str:
        return self.arguments or self.long_arguments or "{}"

    @property
    def has_unreviewed_result(self) -> bool:
        return any(operation.outcome_blob for operation in self.operations) and self.ended

    @property
    def held(self) -> bool:
        return any(operation.host is None and operation.outcome is None for operation in self.operations)

    @property
    def awaits_diff(self) -> bool:
        return self.diff is not None and self.diff.state == "pending" and self.held

    @property
    def ended(self) -> bool:
        return bool(self.operations) and all(operation.outcome for operation in self.operations)

    @property
    def waiting_operation(self) -> OpenOperation | None:
        return next((operation for operation in self.operations if operation.wait and not operation.outcome), None)

    @property
    def subagent_task(self) -> tuple[str, str | None]:
        """The task of an `Agent` call, and the name of its agent."""
        given = self.operations[0].operation.input
        assert isinstance(given, dict)
        return str(given["task"]), str(given["agent"]) if given.get("agent") else None

    @property
    def waits(self) -> bool:
        """Whether the call makes no progress until a result comes, a timer fires or a person acts."""
        if self.child:
            return bool(self.child.bulletin and self.child.bulletin.rests) and not (self.cancelling or self.ended)
        return bool(self.waiting_operation) and all(
            operation.wait or operation.outcome for operation in self.operations
        )

    @property
    def running(self) -> bool:
        return not (self.held or self.ended or self.waits)

    @property
    def awaits(self) -> str:
        """What the model is told of a call that is held or waits. It is empty for any other."""
        if self.held:
            return "has not started, and waits for a person to approve it"
        if not (self.waits and (operation := self.waiting_operation) and operation.wait):
            return ""
        if self.child and self.child.bulletin:
            calls = [one for one in self.child.bulletin.calls or () if one.waits_for != "agent"][:5]
            return f"waits, since its agent does: {', '.join(f'{one.tool} ({one.waits_for})' for one in calls)}"
        limit = "" if operation.wait.seconds is None else f", for {operation.wait.seconds:.10g} seconds at most"
        words = {"question": "waits for the user's answer", "timer": "waits for its time to pass"}
        return words.get(operation.wait.on) or f"waits for {operation.wait.what}{limit}"


class Decision(Record):
    """How a held call was decided. It is kept in order to tell an approver who comes too late."""

    verdict: Literal["approved", "denied"]
    by: str | None = None


class CallsState(StatePart):
    open: dict[str, OpenCall] = {}
    background: dict[str, OpenCall] = {}
    """Calls whose commands run on after their results."""
    made: int = 0
    """How many calls the session has made. The next one takes its id from this."""
    most_open: int = 0
    """The most calls that have been open at once, since the last response that found none open."""
    last_result_at: float = 0
    """When the latest result came. It is 0 if that result was the last one of the latest response."""
    decisions: dict[str, Decision] = {}
    """For the latest calls that were approved or denied."""
    files: FilesRead = FilesRead()
    other_host: str | None = None
    """The host that runs the operations which need no workspace, since the workspace's host was found to be away."""

    @property
    def are_ending(self) -> bool:
        """Whether a stop or a fork must still wait for a call or a command that it has cancelled."""
        return bool(self.open) or any(call.cancelling for call in self.background.values())

    @property
    def running_commands(self) -> dict[str, str]:
        """The operation id of each command that has been sent to its host and has not ended, by its call's id."""
        return {
            call_id: open_operation.id
            for call_id, call in (self.open | self.background).items()
            for open_operation in call.operations
            if open_operation.operation.type == BASH and open_operation.host and not open_operation.outcome
        }

    @property
    def operation_ids(self) -> set[str]:
        return {operation.id for call in (self.open | self.background).values() for operation in call.operations}

    # Changes, which only `State` makes

    def add(
        self, response: log.Responded, turn: int, overrides: SettingsPatch, input_id: str | None, *, has_hooks: bool
    ) -> None:
        calls = response.calls or ()
        if not self.open:
            self.most_open = 0
        self.most_open = max(self.most_open, len(self.open) + len(calls))
        self.made += len(calls)
        for call in calls:
            is_long = len(call.arguments) > KEPT_ARGUMENTS
            self.open[call.id] = OpenCall(
                tool=call.name,
                preview=preview(call.arguments),
                started=response.at,
                turn=turn,
                digest=digest(call.name + call.arguments),
                overrides=overrides,
                arguments=None if is_long else call.arguments,
                long_arguments=call.arguments if is_long and has_hooks else None,
                input_id=input_id,
            )

    def update(self, call_id: str, **fields: object) -> None:
        self.open[call_id] = self.open[call_id].model_copy(update=fields)

    def plan(self, item: log.Translated, operations: tuple[OpenOperation, ...]) -> None:
        if self.open[item.call_id].unreviewed:
            self.update(item.call_id, unreviewed=None, started=item.at)
        self.update(
            item.call_id,
            operations=operations,
            approved=False,
            why_held=item.why_held,
            always=item.always,
            unsandboxed=item.unsandboxed,
            diff=Diff(state="pending") if item.wants_diff else None,
        )
        if item.arguments is not None:
            why = f" Their reason: {item.reason}" if item.reason else ""
            amendment = f"[The approver changed the arguments to {item.arguments}.{why}]"
            self.update(item.call_id, arguments=item.arguments, preview=preview(item.arguments), amendment=amendment)

    def replace_operation(self, call_id: str, operation: OpenOperation, **fields: object) -> None:
        """Put `operation`, with these fields changed, in place of the call's operation of the same id."""
        new = operation.model_copy(update=fields)
        self.update(
            call_id, operations=tuple(new if old.id == new.id else old for old in self.open[call_id].operations)
        )

    def keep_unreviewed_outcome(self, item: log.ReviewingOutcome) -> None:
        if item.id is None:
            self.update(item.call_id, early_blob=item.blob)
            return
        calls = self.background if item.in_background else self.open
        call = calls[item.call_id]
        operations = tuple(
            one.model_copy(update={"outcome": one.outcome or Outcome(), "outcome_blob": item.blob})
            if one.id == item.id
            else one
            for one in call.operations
        )
        calls[item.call_id] = call.model_copy(update={"operations": operations})

    def decide(self, control: inbox.Control) -> None:
        """Remember an approval or a denial that has taken effect."""
        if not isinstance(control, inbox.Approve | inbox.Deny):
            return
        decision = Decision(verdict="approved" if isinstance(control, inbox.Approve) else "denied", by=control.by)
        self.decisions = dict([*self.decisions.items(), (control.call_id, decision)][-REMEMBERED_DECISIONS:])
        if isinstance(control, inbox.Approve) and control.reason and control.call_id in self.open:
            self.update(control.call_id, amendment=f"[The approver allowed this, and said: {control.reason}]")

    def keep_early_result(self, control: inbox.Complete) -> None:
        """A webhook may answer before the tool that called it has returned and begun to wait."""
        if control.call_id in self.open and not self.open[control.call_id].waiting_operation:
            self.update(control.call_id, early=control.outcome)

    def cancel(self, item: log.Cancelling) -> None:
        if call := self.background.get(item.call_id):
            self.background[item.call_id] = call.model_copy(update={"cancelling": True})
        else:
            self.update(item.call_id, cancelling=True, why_cancelled=item.reason)

    def wait(self, item: log.Waiting) -> None:
        until = None if item.wait.seconds is None else item.at + item.wait.seconds
        self.replace_operation(item.call_id, self.open[item.call_id].operation(item.id), wait=item.wait, until=until)
        self.update(item.call_id, early=None, child=Child() if item.wait.on == "agent" else None)

    def move_to_background(self, item: log.Backgrounded) -> None:
        call = self.open[item.call_id]
        operations = tuple(operation.model_copy(update={"since": item.seq}) for operation in call.operations)
        self.background[item.call_id] = call.model_copy(update={"operations": operations})

    def end(self, item: log.Resulted, turn: int, *, is_cut: bool) -> OpenCall | None:
        """Close a call and return it. `turn` is the latest, and `is_cut` says that the model gets part of the text."""
        self.last_result_at = item.at
        if (call := self.open.pop(item.call_id, None)) is None:
            return None
        if call.turn == turn and not any(other.turn == turn for other in self.open.values()):
            self.last_result_at = 0
        if item.file:
            self.files = self.files.after(item.file, made_in=call.turn, shown_in=turn + 1, is_cut=is_cut)
        if item.file and item.file.instructions and call.operations:
            self.files = self.files.after_instructions(item.file, call.operations[0].workspace, item.seq)
        return call

    def compacted(self, item: log.Compacted) -> None:
        """A compaction with a limit may also cut the instructions that it keeps."""
        self.files = self.files.forgetting_instructions(before=item.seq if item.limit else item.keep_from)

    def rewind(self, item: log.Forked) -> None:
        self.files = item.point.files or FilesRead(since=self.files.since)
        self.open = {
            call_id: OpenCall(tool=tool, preview="", started=item.at, turn=0)
            for call_id, tool in (item.open_calls or {}).items()
        }

    def update_child(self, call_id: str, **fields: object) -> None:
        self.update(call_id, child=self._child(call_id).model_copy(update=fields))

    def grant(self, item: log.Granted) -> OpenCall:
        """Remember the root's decision on an `Agent` call. Returns this session's own call that leads to that one."""
        call_id, _, below = item.call_id.partition("/")
        if below:
            self.update_child(call_id, grants=self._child(call_id).grants | {below: item.refusal or ""})
        elif not item.refusal:
            self.update_child(call_id, granted=item.seq)
        return self.open[call_id]

    def keep_bulletin(self, bulletin: Bulletin) -> Bulletin | None:
        """Keep a child's bulletin, and return the one before it."""
        child = self._child(bulletin.call_id)
        asking = {one.call_id for one in bulletin.calls or () if one.waits_for == "slot"}
        grants = {path: refusal for path, refusal in child.grants.items() if path in asking}
        self.update_child(bulletin.call_id, bulletin=bulletin, grants=grants)
        return child.bulletin

    def _child(self, call_id: str) -> Child:
        child = self.open[call_id].child
        assert child
        return child
