"""When a session waits for its hooks, and what it does with their decisions.

Hooks do I/O, so each runs in an activity, which a command asks for like any other work. Its decision comes back as an
event and is recorded in the next step. So replay never calls a hook, and a deploy may change one at any time.

1. An input is reviewed while it is still pending, so that refused text never enters the log. The inputs behind it wait,
   which keeps their order. If a stop, an interrupt or a fork has waited for PATIENCE seconds, the input is given up.
2. `instructions` is asked before the first turn of an input. New text is recorded as a change of the configuration.
3. The calls of one response are reviewed together, so that they still start in their order. A call has no operations
   until then, and no turn starts.
4. An outcome that `after_call` must see goes to the store, and the log has only its key. The call's result follows once
   the hook has seen it, and no turn starts meanwhile.
5. A session has the hooks of the latest worker that was given any `Hooks`. A worker that was given none changes
   nothing, and leaves every review, request and change of settings to a worker that has them.

`around_request` runs inside the Ask activity, and `events.py` finds what `on_event` is told.
"""

from typing import Literal

from dawam.session.calls import background
from dawam.session.calls.lifecycle import Calls
from dawam.session.calls.tools import Tools
from dawam.session.commands import (
    Decisions,
    Event,
    Failure,
    FetchInstructions,
    Instructions,
    ReviewCalls,
    ReviewedResult,
    ReviewInput,
    ReviewResult,
    pending_instructions,
    withheld,
)
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.log.draft import Draft

from .asking import about_input
from .protocol import Decision

PATIENCE = 5.0
_GIVEN_UP = "stopped while the application's hooks were still reviewing it. It had no effect"
_UNREVIEWED = "the session was stopped before the hook after_call could see it"


class Reviews:
    def __init__(self, draft: Draft, calls: Calls, tools: Tools, session: str) -> None:
        self._draft = draft
        self._state = draft.state
        self._calls = calls
        self._tools = tools
        self._session = session
        self._decision: Decision | None = None
        """The decision on the input under review, if it has come in this step."""
        self.due: float | None = None
        """When to give that input up."""

    def begin_step(self, first: inbox.Incoming | None) -> None:
        """`first` is the first pending input, if it is new."""
        state, of_worker = self._state, self._tools.hooks
        if of_worker is not None and of_worker != state.hooks.names and state.seq and not state.closed:
            self._draft.add(log.Hooked(hooks=of_worker))
        # A reset or a gap can take the input away, or put another before it.
        if state.hooks.input and not (isinstance(first, inbox.Input) and first.id == state.hooks.input.id):
            self._draft.add(log.Reviewed(hook="on_input"))

    def handle(self, event: Event) -> None:
        """Record the result of a hook's command. One that the state no longer wants is dropped."""
        state = self._state
        match event.command, event.result:
            case ReviewInput(input_id=input_id), result if state.hooks.input and state.hooks.input.id == input_id:
                self._decision = _decision_on(input_id, result)
            case ReviewCalls(call_ids=call_ids), result:
                self._calls.reviewed({call_id: _decision_on(call_id, result) for call_id in call_ids})
            case ReviewResult(call_id=call_id), ReviewedResult() as reviewed:
                self._show(call_id, reviewed)
            case ReviewResult(call_id=call_id), Failure(message=message):
                self._show(call_id, ReviewedResult(result=withheld(message), cause="lost"))
            case FetchInstructions() as command, result if command == pending_instructions(state):
                assert isinstance(result, Instructions | Failure)
                self._instruct(result)

    def end_unreviewable_results(self) -> None:
        """A stop or a fork waits for every call to end, but must not wait for a worker that has the hooks."""
        if self._calls.lacks_hooks and not self._state.reads_inputs:
            for call_id in self._state.results_under_review:
                self._show(call_id, ReviewedResult(result=withheld(_UNREVIEWED), cause="lost"))

    # Inputs

    def review(self, incoming: inbox.Incoming, stop_since: float | None) -> Literal["take", "wait", "done"]:
        """Say what becomes of a new input. `done` means that it has been refused or given up.

        `stop_since` is the time since which a stop, an interrupt or a fork has waited behind it.
        """
        state = self._state
        if not (state.hooks.names or state.hooks.input) or not isinstance(incoming, inbox.Input):
            return "take"
        if state.hooks.input is None:
            # An approval starts work, which a worker without the hooks must not do.
            is_stalled = isinstance(incoming.payload, inbox.Approve) and self._calls.lacks_hooks
            if not (is_stalled or about_input(state, self._session, incoming)):
                return "take"
            self._draft.add(log.ReviewingInput(id=incoming.id))
        decision, self._decision = self._decision, None
        self.due = None if decision or stop_since is None else stop_since + PATIENCE
        if decision is None and (self.due is None or self._draft.now < self.due):
            return "wait"

        self.due = None
        self._draft.add(log.Reviewed(hook="on_input"))
        if decision is None:
            self._draft.answer([incoming.id], "stopped", _GIVEN_UP)
        elif decision.refusal:
            self._refuse(incoming, decision.refusal, "hook-error" if decision.failed else "hook")
        else:
            return "take"
        return "done"

    def _refuse(self, refused: inbox.Input, reason: str, cause: log.RefusalCause) -> None:
        if isinstance(refused, inbox.ControlInput):
            control = inbox.without_words(refused.payload)
            self._draft.add(log.Controlled(id=refused.id, control=control, refusal=reason, cause=cause))
        else:
            self._draft.add(log.Rejected(id=refused.id, reason=reason, cause=cause))

    # The other hooks

    def _instruct(self, result: Instructions | Failure) -> None:
        state = self._state
        if isinstance(result, Failure):
            inputs = [*state.inputs.working, *state.inputs.waiting]
            self._draft.answer(inputs, "failed", result.message, "hook" if result.by_hook == "refused" else None)
            return
        assert state.configuration and state.host
        if result.text != state.configuration.instructions:
            changed = state.configuration.with_instructions(result.text)
            self._draft.add(log.Configured(configuration=changed, host=state.host))
        self._draft.add(log.Reviewed(hook="instructions"))

    def _show(self, call_id: str, reviewed: ReviewedResult) -> None:
        if call_id not in self._state.results_under_review:
            return
        if call_id in self._state.calls.open:
            self._calls.record_result(call_id, reviewed.result, reviewed.cause, reviewed.file)
        else:
            background.end(self._draft, call_id, reviewed.result)


def _decision_on(subject: str, result: object) -> Decision:
    if isinstance(result, Failure):
        return Decision(refusal=result.message, failed=True)
    assert isinstance(result, Decisions)
    return result.by_id[subject]
