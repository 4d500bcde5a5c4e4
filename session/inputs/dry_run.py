"""Finding out, with no worker, what a session will say to a control.

The dry run applies the session's unread inputs, and then the control, to a draft of its state. It uses the same
`Admission` as a real step, so the two cannot drift apart. Nothing is recorded.

Only a worker has the session's tools. So whatever depends on them is assumed to pass, and an approval with changed
arguments, which a tool may well refuse, is left undecided.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import cast

from dawam.session.calls.lifecycle import Calls
from dawam.session.calls.operations import Outcome, Result
from dawam.session.calls.tools import Tools
from dawam.session.log.draft import Draft
from dawam.session.settings.fields import Policy
from dawam.session.state import State
from dawam.session.status import calls_of

from . import inbox
from .admission import Admission
from .pending import is_new
from .state import Answer


@dataclass(frozen=True)
class DryRun:
    answer: Answer
    """What the session would say. Only a rejection is certain."""
    state: State
    """The state that the inputs would lead to."""
    follows_undecided_approval: bool
    """An approval of the same call with changed arguments comes first, and wins unless a worker refuses it."""
    answers_question: bool
    """When its turn comes, the control's call is a question that the model has put to a person."""


def dry_run(state: State, unread: Iterable[inbox.Input], message: inbox.ControlInput, now: float) -> DryRun:
    """`message` may be among the unread inputs already. Those behind it then do not count."""
    draft, tools = Draft(state, now), cast(Tools, _UnknownTools())
    calls = Calls(draft, tools, new_id=lambda: "", session="")
    admission = Admission(draft, calls, tools)
    undecided_calls: set[str] = set()

    def take(one: inbox.Input) -> None:
        if not is_new(draft.state, one, seen=()):
            return
        control = one.payload
        if isinstance(control, inbox.Approve) and _needs_tool(control) and not admission.refusal(control):
            undecided_calls.add(control.call_id)
        else:
            admission.take(one)

    for earlier in takewhile(lambda one: one.id != message.id, unread):
        take(earlier)
    # If a worker were there, it would have ended these waits by now.
    calls.end_overdue_waits()
    call_id = message.payload.call_id if isinstance(message.payload, inbox.CallControl) else None
    is_question = any(call.call_id == call_id and call.waits_for == "question" for call in calls_of(draft.state))
    follows_undecided = call_id in undecided_calls
    take(message)
    return DryRun(draft.state.inputs.answer(message.id), draft.state, follows_undecided, is_question)


def _needs_tool(approval: inbox.Approve) -> bool:
    """An approval of a descendant's call is only passed down, so this session's tools play no part in it."""
    return approval.changes_arguments and "/" not in approval.call_id


class _UnknownTools:
    """The part of `Tools` that admission uses. It objects to nothing."""

    deploy = ""
    hooks = None

    def policy(self, *_: object) -> Policy:
        return "allow"

    def leaves_sandbox(self, *_: object) -> bool:
        return False

    def context_problem(self, _: object) -> None:
        return None

    def format(self, tool: str, outcomes: Sequence[Outcome]) -> Result:
        return Result(text="")
