"""What a new input does to a session: text joins the conversation or is queued, and a control takes effect.

Every control is recorded, whether it takes effect or is refused, so that its sender gets an answer.
`refusal` holds the reasons for refusing one. `queue.py` says when an input may join the conversation.
"""

import re
from typing import TypeGuard, assert_never

from dawam.session.calls import background
from dawam.session.calls.lifecycle import Amendment, Calls
from dawam.session.calls.operations import FUNCTION
from dawam.session.calls.state import Decision
from dawam.session.calls.tools import Tools
from dawam.session.commands import Configure, Failure, Resolution
from dawam.session.log import items as log
from dawam.session.log.draft import Draft
from dawam.session.settings.fields import Settings, SettingsPatch
from dawam.session.state import State
from dawam.session.status import calls_of

from . import inbox, queue
from .inbox import Input
from .state import Queued

_INTERRUPTED = "The user interrupted you here, which cancelled your open calls. Go on with that work only if asked."
_NESTED = "a stored input cannot refer to another. Store the input itself"


class Admission:
    def __init__(self, draft: Draft, calls: Calls, tools: Tools) -> None:
        self._tools = tools
        self._draft = draft
        self._state = draft.state
        self._calls = calls

    def take(self, incoming: Input | inbox.StoredInput | inbox.Malformed) -> None:
        """Record an input that the session has not seen."""
        match incoming:
            case inbox.Malformed():
                self._draft.add(log.Rejected(id=incoming.id, reason=incoming.reason, digest=incoming.digest))
            case inbox.StoredInput():
                self._draft.add(log.Rejected(id=incoming.id, reason=_NESTED))
            case inbox.ControlInput(payload=control) if not isinstance(control, inbox.Continue):
                self._control(incoming.id, control)
            case inbox.ExternalInput() | inbox.ControlInput() if problem := self._context_problem(incoming):
                self._draft.add(log.Rejected(id=incoming.id, reason=problem, cause="context"))
            case _:
                self._give_up_other_queues(inbox.settings_of(incoming))
                if queue.joins_at_once(self._state, incoming):
                    self._join(incoming)
                else:
                    self._draft.add(log.Arrived(input=incoming))

    def join_next(self) -> bool:
        """Let the next queued input join, unless a worker must resolve its settings first. Return whether one did."""
        queued = queue.next_to_join(self._state)
        if queued is None or queue.needs_worker(self._state, queued.input):
            return False
        self._join(queued.input)
        return True

    def answer_controls(self) -> None:
        """Answer each `cancel` and `interrupt` whose calls have ended, and each control for a child that has ended."""
        calls = self._state.calls.open
        open_calls = calls | self._state.calls.background
        cancelling = [call_id for call_id, call in open_calls.items() if call.cancelling and not call.ended]
        for one in list(self._state.inputs.open_controls.values()):
            match one.control:
                case control if _is_for_descendant(control):
                    call = calls.get(control.call_id.partition("/")[0])
                    if call is None or call.ended:
                        self._draft.answer([one.id], "rejected", agent_has_ended(control.call_id))
                case inbox.CancelCall(call_id=call_id) if call_id not in cancelling:
                    self._draft.answer([one.id], "answered", "")
                case inbox.Interrupt() if not cancelling:
                    self._draft.answer([one.id], "answered", "")

    def configured(self, command: Configure, result: Resolution | Failure) -> None:
        """Record what a worker made of some settings, and answer the inputs that this settles."""
        state = self._state
        if queued := state.inputs.queued.get(command.input_id or ""):
            self._checked(queued, result)
        elif isinstance(result, Resolution):
            self._adopt(result)
            if command.input_id:
                self._draft.answer([command.input_id], "answered", "")
        elif command.input_id:
            self._draft.answer([command.input_id], "rejected", result.message)
        elif command.overrides != state.overrides:
            suspended = [input_id for input_id, own in state.inputs.suspended.items() if own == command.overrides]
            self._draft.answer(suspended, "failed", result.message)
        else:
            self._fail_current_work(result.message)

    def _fail_current_work(self, message: str) -> None:
        """The settings that the conversation needs cannot be resolved."""
        state = self._state
        # A resume or a move can find a request in flight, made under the settings that were to be replaced.
        self._draft.abort_turn()
        if state.context.compaction:
            # Starting a compaction is what clears it from the state, so record one that fails at once.
            self._draft.add(log.Turn(number=state.turns.count + 1, compaction=state.context.compaction))
            self._draft.add(log.Aborted(cause="error", message=message))
        compactions = [control.id for control in state.inputs.compact_controls]
        self._draft.answer([*state.inputs.working, *state.inputs.waiting, *compactions], "failed", message)

    def _context_problem(self, one: inbox.ExternalInput | inbox.ControlInput) -> str | None:
        """Check the `context` that the input will have once all the settings before it are in effect."""
        state = self._state
        settings = state.settings.after_inputs(inbox.settings_of(one), queue.overrides_of(state, one))
        return self._tools.context_problem(settings.context)

    def _checked(self, queued: Queued, result: Resolution | Failure) -> None:
        """A worker has resolved a queued input's settings. Reject the input, let it join, or let it wait on."""
        state, input_id = self._state, queued.input.id
        if isinstance(result, Failure):
            if queued.checked:
                self._draft.answer([input_id], "failed", f"{result.message}\nThis input was not run. Send it again")
            else:
                self._draft.add(log.Rejected(id=input_id, reason=result.message, cause="settings"))
            return
        after_answers = queue.must_follow_answers(state.configuration, result.configuration)
        if queue.next_to_join(state) is queued and not (after_answers and state.inputs.unanswered):
            self._adopt(result)
            self._join(queued.input)
        else:
            self._draft.add(log.Accepted(id=input_id, after_answers=after_answers or None))

    def _adopt(self, resolution: Resolution) -> None:
        old, new = self._state.configuration, resolution.configuration
        if old and old.instructions and "instructions" in self._state.hooks.names:
            new = new.with_instructions(old.instructions)  # The hook is asked again before any turn has them.
        changed = None if new == old else new
        earlier_host = self._state.host
        self._draft.add(
            log.Configured(configuration=changed, host=resolution.host, warnings=resolution.warnings or None)
        )
        self._calls.tell_of_new_host(earlier_host)

    def _join(self, one: Input) -> None:
        match one:
            case inbox.ExternalInput():
                self._draft.join_text(one)
                if one.delivery == "interrupt":
                    self._draft.abort_turn()
            case inbox.CrashInput():
                self._draft.add(log.Crashed(id=one.id, reason=one.payload.reason))
            case inbox.ControlInput():
                self._control(one.id, one.payload)
            case _:
                assert_never(one)
        self._calls.notice_deploy()

    def _give_up_other_queues(self, settings: SettingsPatch) -> None:
        """Reject the unchecked inputs that name another operations queue than these settings do.

        An input that names a mistyped queue would wait for a worker for ever, and keep later inputs behind it.
        """
        if "operations_queue" not in settings:
            return
        for input_id, queued in list(self._state.inputs.queued.items()):
            named = inbox.settings_of(queued.input).get("operations_queue")
            if not queued.checked and named not in (None, settings["operations_queue"]):
                reason = f"operations_queue: later settings replaced {named!r} before any of its workers answered"
                self._draft.add(log.Rejected(id=input_id, reason=reason))

    def _control(self, input_id: str, control: inbox.Control) -> None:
        is_passed_down = _is_for_descendant(control)
        refusal = self.refusal(control)
        amendment = None
        if isinstance(control, inbox.Approve) and not (refusal or is_passed_down):
            amended = self._calls.amend(control)
            if isinstance(amended, str):
                refusal = amended
            else:
                amendment = amended
                refusal = self._calls.why_not_outside(control, amendment)
        may_be_replaced = isinstance(control, inbox.Complete) and "after_call" in self._state.hooks.names
        logged = inbox.without_words(control) if may_be_replaced else control
        if refusal:
            cause = self._cause_of_refusal(control)
            self._draft.add(log.Controlled(id=input_id, control=logged, refusal=refusal, cause=cause))
            return
        if may_be_replaced and is_passed_down:
            # The Record activity moves the text to the store.
            self._draft.add(log.Controlled(id=input_id, control=control, under_way=True, blob=log.UNSAVED))
            return

        takes_time = is_passed_down or isinstance(control, inbox.Compact | inbox.CancelCall | inbox.Interrupt)
        allow = self._calls.allow_after(control) if isinstance(control, inbox.Approve) else None
        self._draft.add(log.Controlled(id=input_id, control=logged, under_way=takes_time or None, allow=allow))
        if not is_passed_down:
            self._carry_out(control, amendment)

    def _carry_out(self, control: inbox.Control, amendment: Amendment | None) -> None:
        """Add the items that follow from a control. The other controls act only through `State.apply`."""
        match control:
            case inbox.Stop() | inbox.Interrupt() | inbox.ForkAt():
                self._break_off(control)
            case inbox.ChangeSettings(settings=settings):
                self._give_up_other_queues(settings)
            case inbox.CancelCall(call_id=call_id):
                self._calls.cancel(call_id)
            case inbox.Approve():
                self._calls.approve(control, amendment)
            case inbox.Deny(call_id=call_id, reason=reason):
                self._calls.deny(call_id, reason)
            case inbox.Complete(call_id=call_id):
                self._calls.complete(call_id, control.outcome)

    def _break_off(self, control: inbox.Stop | inbox.Interrupt | inbox.ForkAt) -> None:
        state = self._state
        was_at_work = bool(state.inputs.unanswered or state.calls.open)
        self._draft.abort_turn()
        for call_id in [one for one in state.calls.open if one not in state.calls.background]:
            self._calls.cancel(call_id)
        self._draft.abandon_inputs(f"stopped by the {control.action} control")
        if isinstance(control, inbox.ForkAt):
            background.cancel_all(self._draft, after=control.at)
        elif isinstance(control, inbox.Stop):
            background.cancel_all(self._draft)
        elif was_at_work:
            text = _INTERRUPTED
            if state.calls.background:
                text += f" These commands still run in the background: {', '.join(state.calls.background)}."
            self._draft.add(log.Note(cause="interrupt", text=text))

    def _cause_of_refusal(self, control: inbox.Control) -> log.RefusalCause | None:
        match control:
            case inbox.Approve() | inbox.Deny() if decision := earlier_decision(self._state, control.call_id):
                return decision.verdict
            case inbox.ChangeSettings():
                return "context"
        return None

    def refusal(self, control: inbox.Control) -> str | None:
        """Why the control can have no effect in the present state, or None if it can."""
        state = self._state
        match control:
            case inbox.Approve() | inbox.Deny() if decision := earlier_decision(state, control.call_id):
                return already_decided(control.call_id, decision, names_approver=not state.tree.answers_to_parent)
            case inbox.Approve(always=True) if why_not := self._calls.why_not_always(control):
                return why_not
            case _ if _is_for_descendant(control):
                call = state.calls.open.get(control.call_id.partition("/")[0])
                if not (call and call.child and call.child.session) or call.cancelling or call.ended:
                    return agent_has_ended(control.call_id)
            case inbox.Complete(call_id=call_id):
                return why_no_result(state, call_id)
            case inbox.CancelCall(call_id=call_id) if call_id not in state.calls.open | state.calls.background:
                return f"no call {call_id[:80]!r} is running"
            case inbox.Approve(call_id=call_id) | inbox.Deny(call_id=call_id):
                if call_id not in state.calls.open or not state.calls.open[call_id].held:
                    return f"no call {call_id[:80]!r} awaits approval"
            case inbox.ChangeSettings(settings={"context": context}) if context is not None:
                return self._tools.context_problem(context)
            case inbox.ForkAt(at=at) if at > state.seq:
                return f"there is no item {at}: the log ends at {state.seq}"
            case inbox.ForkAt(settings=patch) if patch and (unknown := patch.keys() - Settings.model_fields.keys()):
                # A later value corrects a wrong value, but a wrong name would stay and fail every input.
                return f"there is no setting {min(unknown)[:80]!r}"
            case inbox.Continue() | inbox.Compact() if not _has_conversation(state):
                return "the session has no conversation yet. Send it a message first"
        return None


def _is_for_descendant(control: inbox.Control) -> TypeGuard[inbox.CallControl]:
    return isinstance(control, inbox.CallControl) and "/" in control.call_id


def _has_conversation(state: State) -> bool:
    return bool(state.context.tokens or state.turns.has_unseen_results or state.busy)


def earlier_decision(state: State, call_id: str) -> Decision | None:
    """How a call was already decided. None if a tighter rule has since held it again, for a new decision."""
    is_held = any(call.call_id == call_id and call.waits_for == "approval" for call in calls_of(state))
    return None if is_held else state.calls.decisions.get(call_id)


def already_decided(call_id: str, decision: Decision, *, names_approver: bool = True) -> str:
    """A subagent does not name the approver, since its refusal reaches the root as text that anyone may be shown."""
    by = f" by {decision.by}" if decision.by and names_approver else ""
    return f"no call {call_id[:80]!r} awaits approval: it was already {decision.verdict}{by}"


def agent_has_ended(path: str) -> str:
    return f"no call {path[:80]!r} is open: {path.partition('/')[0][:80]!r} is no agent that is still at work"


def why_no_result(state: State, call_id: str) -> str | None:
    """Why a `result` control for this call must be refused, if it must."""
    name = repr(call_id[:80])
    call = state.calls.open.get(call_id)
    if call is None or call.ended or call.cancelling:
        number = re.fullmatch(r"call([0-9]{5,12})", call_id)
        has_ended = number and 0 < int(number[1]) <= state.calls.made
        return f"the call {name} has ended, so this result changes nothing" if has_ended else f"there is no call {name}"
    if call.held:
        return f"the call {name} has not started: it awaits approval"
    if call.early:
        return f"the call {name} has a result already, so this one changes nothing"
    may_come_to_wait = any(open_operation.operation.type.startswith(FUNCTION) for open_operation in call.operations)
    if call.child or not (call.waiting_operation or may_come_to_wait):
        return f"the call {name} does not wait for a result"
    return None
