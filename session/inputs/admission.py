"""What mail does to a session: inputs join the conversation or are queued, and controls take effect.

`queue.py` has the rules for when an input may join.
"""

import re
from typing import assert_never

from dawam.session.calls import background
from dawam.session.calls.lifecycle import Calls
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


class Admission:
    def __init__(self, draft: Draft, calls: Calls, tools: Tools) -> None:
        self._tools = tools
        self._draft = draft
        self._state = draft.state
        self._calls = calls

    def take(self, incoming: Input | inbox.StoredInput | inbox.Malformed) -> None:
        """Record mail that the session has not seen."""
        match incoming:
            case inbox.Malformed():
                self._draft.add(log.Rejected(id=incoming.id, reason=incoming.reason, digest=incoming.digest))
            case inbox.StoredInput():
                self._draft.add(log.Rejected(id=incoming.id, reason="a stored input cannot refer to another"))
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
        """Let one queued input join if it needs nothing of a worker, and say whether one did."""
        queued = queue.next_to_join(self._state)
        if queued is None or queue.needs_worker(self._state, queued.input):
            return False
        self._join(queued.input)
        return True

    def answer_controls(self) -> None:
        """Answer each `cancel` and `interrupt` whose calls have ended, and what a child can no longer answer."""
        calls = self._state.calls.open
        open_calls = calls | self._state.calls.background
        cancelling = [call_id for call_id, call in open_calls.items() if call.cancelling and not call.ended]
        for one in list(self._state.inputs.open_controls.values()):
            match one.control:
                case control if isinstance(control, inbox.CallControl) and "/" in control.call_id:
                    call = calls.get(control.call_id.partition("/")[0])
                    if call is None or call.ended:
                        self._draft.answer([one.id], "rejected", agent_has_ended(control.call_id))
                case inbox.CancelCall(call_id=call_id) if call_id not in cancelling:
                    self._draft.answer([one.id], "answered", "")
                case inbox.Interrupt() if not cancelling:
                    self._draft.answer([one.id], "answered", "")

    def configured(self, command: Configure, result: Resolution | Failure) -> None:
        state = self._state
        if queued := state.inputs.queued.get(command.input_id or ""):
            self._checked(queued, result)
        elif isinstance(result, Resolution):
            self._adopt(result)
            self._draft.answer([command.input_id] if command.input_id else [], "answered", "")
        elif command.input_id:
            self._draft.answer([command.input_id], "rejected", result.message)
        elif command.overrides != state.overrides:
            suspended = [
                input_id for input_id, overrides in state.inputs.suspended.items() if overrides == command.overrides
            ]
            self._draft.answer(suspended, "failed", result.message)
        else:
            # A resume or a move can find a request in flight, made under the settings that were to be replaced.
            self._draft.abort_turn()
            if state.context.compaction:
                self._draft.add(log.Turn(number=state.turns.count + 1, compaction=state.context.compaction))
                self._draft.add(log.Aborted(cause="error", message=result.message))
            compactions = [control.id for control in state.inputs.compact_controls]
            self._draft.answer([*state.inputs.working, *state.inputs.waiting, *compactions], "failed", result.message)

    def _context_problem(self, one: inbox.ExternalInput | inbox.ControlInput) -> str | None:
        """Judged by the context that the input will have once all settings before it are in effect."""
        state = self._state
        settings = state.settings.after_inputs(inbox.settings_of(one), queue.overrides_of(state, one))
        return self._tools.context_problem(settings.context)

    def _checked(self, queued: Queued, result: Resolution | Failure) -> None:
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
        changed = None if resolution.configuration == self._state.configuration else resolution.configuration
        self._draft.add(
            log.Configured(configuration=changed, host=resolution.host, warnings=resolution.warnings or None)
        )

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
        """An input that names a mistyped operations queue would wait for ever, with this one behind it."""
        if "operations_queue" not in settings:
            return
        for input_id, queued in list(self._state.inputs.queued.items()):
            named = inbox.settings_of(queued.input).get("operations_queue")
            if not queued.checked and named not in (None, settings["operations_queue"]):
                reason = f"operations_queue: later settings replaced {named!r} before any of its workers answered"
                self._draft.add(log.Rejected(id=input_id, reason=reason))

    def _control(self, input_id: str, control: inbox.Control) -> None:
        refusal, amendment = self.refusal(control), None
        is_passed_down = isinstance(control, inbox.CallControl) and "/" in control.call_id
        if isinstance(control, inbox.Approve) and not (refusal or is_passed_down):
            amended = self._calls.amend(control)
            refusal, amendment = (amended, None) if isinstance(amended, str) else (None, amended)
            refusal = refusal or self._calls.why_not_outside(control, amendment)
        takes_time = is_passed_down or isinstance(control, inbox.Compact | inbox.CancelCall | inbox.Interrupt)
        under_way = takes_time and not refusal
        allow = None if refusal or not isinstance(control, inbox.Approve) else self._calls.allow_after(control)
        cause = self._cause_of_refusal(control) if refusal else None
        self._draft.add(
            log.Controlled(
                id=input_id, control=control, refusal=refusal, cause=cause, under_way=under_way or None, allow=allow
            )
        )
        if refusal or is_passed_down:
            return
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
                self._calls.end_wait(call_id, control.outcome)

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
            left = f" These commands still run in the background: {', '.join(state.calls.background)}."
            self._draft.add(log.Note(cause="interrupt", text=_INTERRUPTED + (left if state.calls.background else "")))

    def _cause_of_refusal(self, control: inbox.Control) -> log.RefusalCause | None:
        if isinstance(control, inbox.Approve | inbox.Deny) and (
            decision := earlier_decision(self._state, control.call_id)
        ):
            return decision.verdict
        return "context" if isinstance(control, inbox.ChangeSettings) else None

    def refusal(self, control: inbox.Control) -> str | None:
        state = self._state
        match control:
            case inbox.Approve() | inbox.Deny() if decision := earlier_decision(state, control.call_id):
                return already_decided(control.call_id, decision, names_approver=not state.tree.answers_to_parent)
            case inbox.Approve(always=True) if why_not := self._calls.why_not_always(control):
                return why_not
            case _ if isinstance(control, inbox.CallControl) and "/" in control.call_id:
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
                # A wrong value is mended by the right one, but a wrong name would stay and fail every input.
                return f"there is no setting {min(unknown)[:80]!r}"
            case inbox.Continue() | inbox.Compact() if not (
                state.context.tokens or state.turns.has_unseen_results or state.busy
            ):
                return "the session has no conversation yet"
        return None


def earlier_decision(state: State, call_id: str) -> Decision | None:
    """A call that a tighter rule has held again is open to a new one."""
    is_held = any(call.call_id == call_id and call.waits_for == "approval" for call in calls_of(state))
    return None if is_held else state.calls.decisions.get(call_id)


def already_decided(call_id: str, decision: Decision, *, names_approver: bool = True) -> str:
    """A subagent leaves the name out, since its refusal reaches the root as plain text that anyone may be shown."""
    by = f" by {decision.by}" if decision.by and names_approver else ""
    return f"no call {call_id[:80]!r} awaits approval: it was already {decision.verdict}{by}"


def agent_has_ended(path: str) -> str:
    return f"no call {path[:80]!r} is open: {path.partition('/')[0][:80]!r} is no agent that is still at work"


def why_no_result(state: State, call_id: str) -> str | None:
    name, call = repr(call_id[:80]), state.calls.open.get(call_id)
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
