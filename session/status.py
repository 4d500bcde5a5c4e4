"""The status of a session and of its calls, and the result of its workflow, as clients see them."""

from typing import Any, Literal, Self

from .calls.state import OpenCall
from .inputs.state import Answer
from .log.items import AnswerState, StopReason
from .record import Record
from .state import Lineage, State
from .subagents.protocol import CallStatus, WaitsFor
from .text import parse_arguments

Phase = Literal["idle", "running", "stopping", "closed"]
TaskFailure = Literal["failed", "limit"]


class UsageStatus(Record):
    """The usage of a session and all its descendants."""

    turns: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost: float | None
    """In US dollars. None if the price of any turn is unknown."""


class Status(Record):
    """A session as it stands now."""

    public = True

    state: Phase
    seq: int
    model: str | None
    workspace: str | None
    task_queue: str | None
    turn: int | None
    """The number of the turn whose request is in flight."""
    running_calls: tuple[CallStatus, ...]
    """This includes the calls that wait, in this session or in a descendant."""
    pending_approvals: tuple[CallStatus, ...]
    usage: UsageStatus
    lineage: Lineage | None
    retries: int = 0
    """The attempts beyond the first of each turn. Their usage is not known, so `usage` leaves them out."""
    waiting_for: str | None = None
    """A worker that the session cannot go on without."""
    parent: str | None = None
    """The session whose `Agent` call started this one."""
    agents: int = 0
    """How many descendants the session has had."""
    labels: dict[str, str] = {}
    title: str | None = None
    """The start of the first prompt, in one line of at most 80 characters."""
    failure: TaskFailure | None = None
    """Whether the last task failed or reached a limit. None once another has begun."""

    @classmethod
    def of(cls, state: State, waiting_for: str | None = None) -> Self:
        calls = calls_of(state)
        spent = state.budget.spent
        model, workspace = _model_and_workspace(state)
        return cls(
            state=phase_of(state),
            seq=state.seq,
            model=model,
            workspace=workspace,
            task_queue=state.task_queue,
            turn=state.turns.current.number if state.turns.current else None,
            running_calls=tuple(call for call in calls if call.waits_for != "approval"),
            pending_approvals=tuple(call for call in calls if call.waits_for == "approval"),
            usage=UsageStatus(
                turns=state.turns.count + state.tree.descendants_turns,
                input_tokens=spent.input_tokens,
                output_tokens=spent.output_tokens,
                cache_read_tokens=spent.cache_read_tokens,
                cache_write_tokens=spent.cache_write_tokens,
                cost=spent.cost,
            ),
            lineage=state.lineage,
            retries=state.turns.retries,
            waiting_for=waiting_for,
            parent=state.tree.parent.session if state.tree.parent else None,
            agents=state.tree.agents,
            labels=state.settings.labels(),
            title=state.title,
            failure=failure_of(state),
        )


def _model_and_workspace(state: State) -> tuple[str | None, str | None]:
    if state.configuration is None:
        return None, None
    if state.busy:
        return state.configuration.settings.model, state.configuration.settings.workspace
    # The last input's overrides are still in the configuration, but will not apply to the next input.
    return state.settings.upcoming.model, state.settings.now.workspace


def calls_of(state: State) -> list[CallStatus]:
    """The open calls, each followed by its descendants' held or waiting calls, and then the background commands."""
    calls = []
    for call_id, call in state.calls.open.items():
        calls.append(_call_status(call_id, call))
        calls += _descendants_calls(call_id, call)
    return calls + [
        CallStatus(call_id=call_id, tool=call.tool, preview=call.preview, started=call.started, background=True)
        for call_id, call in state.calls.background.items()
        if call_id not in state.calls.open
    ]


def _call_status(call_id: str, call: OpenCall) -> CallStatus:
    fields: dict[str, Any] = {}
    if operation := call.waiting_operation:
        assert operation.wait
        fields |= {"detail": operation.wait.what or None, "until": operation.until}
    if child := call.child:
        doing = child.bulletin.doing if child.bulletin else None
        fields |= {"detail": _progress(call), "doing": doing, "child": child.session}
    if call.held:
        arguments = None if call.arguments is None else parse_arguments(call.arguments)
        fields |= {"arguments": arguments, "always": call.always, "unsandboxed": call.unsandboxed, "diff": call.diff}
        fields["detail"] = call.why_held
    return CallStatus(
        call_id=call_id,
        tool=call.tool,
        preview=call.preview,
        started=call.started,
        waits_for=_waits_for(call),
        **fields,
    )


def _descendants_calls(call_id: str, call: OpenCall) -> list[CallStatus]:
    bulletin = call.child.bulletin if call.child else None
    # Nothing can be approved or answered any more in a child that is being stopped.
    if not (bulletin and call.waiting_operation) or call.cancelling:
        return []
    return [
        one.model_copy(update={"call_id": f"{call_id}/{one.call_id}", "session": one.session or bulletin.session})
        for one in bulletin.calls or ()
    ]


def _waits_for(call: OpenCall) -> WaitsFor | None:
    operation = call.waiting_operation
    if call.held:
        return "approval"
    if operation and call.child and not call.child.granted:
        return "slot"
    return operation.wait.on if operation and operation.wait else None


def _progress(call: OpenCall) -> str | None:
    if not (call.child and (bulletin := call.child.bulletin)):
        return None
    turns = f"{bulletin.turns} {'turn' if bulletin.turns == 1 else 'turns'}"
    return f"{turns}, last {bulletin.doing}" if bulletin.doing else turns


def phase_of(state: State) -> Phase:
    if state.closed:
        return "closed"
    if state.stopping == "now":
        return "stopping"
    return "idle" if state.idle else "running"


def failure_of(state: State) -> TaskFailure | None:
    # A task that ends badly leaves its work unfinished. A fork to before that task does not.
    is_left_unfinished = state.turns.has_unseen_results and not state.busy
    match state.inputs.last_answer:
        case Answer(state="failed" | "limit" as failure) if is_left_unfinished:
            return failure
    return None


class Ending(Record):
    """The workflow's result: the last answer, and why the session stopped."""

    public = True

    state: AnswerState
    answer: str
    reason: StopReason
