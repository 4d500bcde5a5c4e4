"""The arguments of the activities that call hooks, built from a session's state."""

from dawam.session.calls.operations import AGENT, Outcome
from dawam.session.calls.state import OpenCall
from dawam.session.commands import FetchInstructions, HookCommand, ReviewCalls, ReviewInput, ReviewResult
from dawam.session.files import StoredFile
from dawam.session.inputs import inbox, queue
from dawam.session.inputs.pending import PendingInput
from dawam.session.record import Record, Versioned
from dawam.session.state import State
from dawam.session.status import calls_of
from dawam.session.subagents.protocol import TASK, child_id
from dawam.session.text import parse_arguments

from .protocol import Call, HookName, SessionInfo


class Subject(Record):
    """Text for `on_input`, or a call for `before_call`."""

    session: SessionInfo
    content: str | Call
    files: tuple[StoredFile, ...] | None = None

    @property
    def hook(self) -> HookName:
        return "on_input" if isinstance(self.content, str) else "before_call"


class Review(Versioned):
    """The argument of the Review activity: what to ask about each input or call, by its id."""

    subjects: dict[str, tuple[Subject, ...]]


class ResultReview(Versioned):
    """The argument of the ReviewResult activity."""

    session: SessionInfo
    call: Call
    outcomes: tuple[Outcome | str, ...]
    """Text is the key of a blob that holds the outcome."""


def request_for(
    command: HookCommand, state: State, session: str, first_pending: PendingInput | None
) -> Review | ResultReview | SessionInfo:
    match command:
        case ReviewInput(input_id=input_id):
            assert first_pending
            return Review(subjects={input_id: about_input(state, session, first_pending.parsed)})
        case ReviewCalls(call_ids=call_ids):
            return Review(subjects={call_id: _about_call(state, session, call_id) for call_id in call_ids})
        case ReviewResult(call_id=call_id):
            call = state.calls.open.get(call_id) or state.calls.background[call_id]
            outcomes = tuple(filter(None, (one.outcome_blob or one.outcome for one in call.operations)))
            return ResultReview(
                session=session_info(state, session, call), call=_as_seen(call_id, call), outcomes=outcomes
            )
        case FetchInstructions():
            return session_info(state, session)


def session_info(state: State, session: str, call: OpenCall | None = None) -> SessionInfo:
    """The session as of its present turn, or as of the turn that made the call."""
    context = (state.configuration.settings if state.configuration else state.settings.upcoming).context
    if call and call.operations:
        context = call.operations[0].context
    input_id = call.input_id if call else next(reversed([*state.inputs.working, *state.inputs.waiting]), None)
    root, labels = state.tree.root or session, state.settings.labels()
    return SessionInfo(id=session, root=root, input_id=input_id, labels=labels, context=context)


def about_input(state: State, session: str, one: inbox.Incoming) -> tuple[Subject, ...]:
    """What the session's hooks must see of an input: a person's words, and an approver's changes to a call."""
    if not isinstance(one, inbox.Input):
        return ()
    subjects = []
    if words := _words(state, one):
        own, overrides = inbox.settings_of(one), queue.overrides_of(state, one)
        labels, settings = state.settings.after_inputs(own).labels, state.settings.after_inputs(own, overrides)
        fields = {"input_id": one.id, "labels": labels or {}, "context": settings.context}
        files = one.files if isinstance(one, inbox.ExternalInput) else None
        info = session_info(state, session).model_copy(update=fields)
        subjects.append(Subject(session=info, content=words, files=files))
    if isinstance(approval := one.payload, inbox.Approve) and approval.changes_arguments:
        call = state.calls.open.get(approval.call_id)
        if call and call.held and call.arguments is not None:
            subjects += _about_call(state, session, approval.call_id, call.amended(approval))
    return tuple(subject for subject in subjects if subject.hook in state.hooks.names)


def _words(state: State, one: inbox.Input) -> str | None:
    if isinstance(one, inbox.ExternalInput):
        return one.text
    match one.payload:
        case inbox.CrashReport(reason=reason) | inbox.Approve(reason=reason) | inbox.Deny(reason=reason):
            return reason
        case inbox.Complete() as answer:
            is_question = any(one.call_id == answer.call_id and one.waits_for == "question" for one in calls_of(state))
            return answer.text or answer.error if is_question else None
    return None


def _about_call(state: State, session: str, call_id: str, amended: str | None = None) -> tuple[Subject, ...]:
    """The call itself and, if it starts a subagent, the task that would be that subagent's first input."""
    call = state.calls.open[call_id]
    info, seen = session_info(state, session, call), _as_seen(call_id, call, amended)
    subjects = [Subject(session=info, content=seen)]
    if any(work.type == AGENT for work in call.unreviewed or [one.operation for one in call.operations]):
        child = info.model_copy(update={"id": child_id(session, call_id), "input_id": TASK})
        subjects.append(Subject(session=child, content=str(seen.arguments.get("task"))))
    return tuple(subject for subject in subjects if subject.hook in state.hooks.names)


def _as_seen(call_id: str, call: OpenCall, amended: str | None = None) -> Call:
    return Call(call_id=call_id, tool=call.tool, arguments=parse_arguments(amended or call.whole_arguments))
