"""The life of a tool call: translation, approval, waiting, the outcomes of its operations, and its one result.

A call is translated into operations in the step that records the model's response. The operations start at once, unless
the call is held for approval. When the last has ended, their outcomes are formatted as the call's result. Every call
gets exactly one result, even if it was invalid, denied or cancelled, since providers refuse a call without one.

A result may have to wait. The model acts on whatever it sees under the overrides of that turn, so the result of a call
made under other overrides stays in the state until those are in effect again: see `inputs/queue.py`.

An application's hooks may review a call before it has operations, and its result before that is recorded: see
`hooks/reviews.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dawam.session.commands import Failure, HostAway
from dawam.session.context.messages import ToolCall
from dawam.session.hooks.protocol import Decision
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.log.draft import Draft
from dawam.session.settings.fields import MOST_ALLOWED, Policy
from dawam.session.settings.restrictions import CallRules
from dawam.session.subagents.protocol import AGENT_TOOL, Diff
from dawam.session.text import clean

from . import background
from .dispatch import MAX_TRIES
from .files_read import FileUse
from .operations import (
    AGENT,
    CANCEL,
    OWN_TYPES,
    WAIT,
    WITHHELD,
    Operation,
    Outcome,
    Result,
    ResultCause,
    Wait,
    Work,
    cause_of,
    file_of,
)
from .state import OpenCall, OpenOperation
from .tools import CallInfo, Plan, Tools

_NOT_RUN = {
    "length": "Not run: the reply was cut off by the output limit. Make the call again, shorter if you can.",
    "refusal": "Not run: the provider stopped the reply.",
}
_LOST = (
    "Outcome unknown: the host that was running this stayed away. It may or may not have taken effect, and it was not "
    "run again. Later calls go to another host."
)
_OTHER_WORKSPACE = (
    "The workspace is now on another machine. Files that were changed on the earlier one may be missing or older here, "
    "and its commands are out of reach. Check what is there before you rely on it."
)
_NOT_STARTED = Outcome(state="cancelled", cause="not-run")
_CANCELLED_WAIT = Outcome(state="cancelled", error="Cancelled while it waited. No result will come.")


@dataclass(frozen=True)
class Amendment:
    """The arguments that an approver has given a held call, and the work that they translate into."""

    arguments: str
    work: Sequence[Work]


class Calls:
    def __init__(self, draft: Draft, tools: Tools, new_id: Callable[[], str], session: str) -> None:
        self._session = session
        self._draft = draft
        self._state = draft.state
        self._tools = tools
        self._new_id = new_id

    def start(self, response: log.Responded) -> None:
        """Record a response together with the status and operations of each of its calls."""
        # Nine letters and digits is the one form of id that every provider takes.
        calls = [
            call.model_copy(update={"id": f"call{number:05}"})
            for number, call in enumerate(response.calls or (), self._state.calls.made + 1)
        ]
        self._draft.add(response.model_copy(update={"calls": tuple(calls)}))
        rules = self._state.settings.rules_on_calls(self._state.overrides)
        hooks = self._state.hooks.names
        has_task_to_review = "on_input" in hooks and any(call.name == AGENT_TOOL for call in calls)
        needs_review = "before_call" in hooks or has_task_to_review or self.lacks_hooks
        for call in calls:
            plan = _NOT_RUN[response.stop] if response.stop else self._translate(call, rules)
            if isinstance(plan, str):
                self._refuse(call, plan)
            elif needs_review:
                self._draft.add(log.ReviewingCall(call_id=call.id, work=tuple(plan.work)))
            else:
                self._accept(call, plan)
        self._begin([call.id for call in calls])

    @property
    def lacks_hooks(self) -> bool:
        """Whether the session has hooks, and this worker was given none."""
        return bool(self._state.hooks.names) and self._tools.hooks is None

    def reviewed(self, decisions: Mapping[str, Decision]) -> None:
        """Plan the calls that the hooks have reviewed. The permission rules may have changed meanwhile."""
        state = self._state
        call_ids = [call_id for call_id, call in state.calls.open.items() if call.unreviewed and call_id in decisions]
        for call_id in call_ids:
            open_call, decision = state.calls.open[call_id], decisions[call_id]
            assert state.configuration and open_call.unreviewed
            call, work = (
                ToolCall(id=call_id, name=open_call.tool, arguments=open_call.whole_arguments),
                open_call.unreviewed,
            )
            rules = state.settings.rules_on_calls(open_call.overrides)
            policy = self._tools.policy(call.name, work, state.configuration.workspace, rules)
            if decision.refusal:
                self._refuse(call, f"Not run: {decision.refusal}")
            elif policy == "deny":
                self._refuse(call, self._tools.why_denied(call.name, work, state.configuration.workspace, rules))
            elif decision.hold:
                self._plan(call_id, work, held=True, why_held=decision.hold)
            else:
                self._accept(call, Plan(work, policy == "ask"))
        self._begin(call_ids)

    def _begin(self, call_ids: Sequence[str]) -> None:
        # A cancel may name another call of the same response, which must have begun to wait by then.
        for call_id in sorted(call_ids, key=self._is_cancel):
            self._run_own_operations(call_id)

    def notice_deploy(self) -> None:
        """Record a deploy if the worker's tools or default prompt differ from the session's."""
        state = self._state
        is_resolved = state.settings.requested is None and not state.has_old_deploy
        if is_resolved and state.configuration and state.configuration.deploy != self._tools.deploy:
            self._draft.add(log.Deployed())

    def amend(self, approval: inbox.Approve) -> Amendment | str | None:
        """Translate a held call with its approver's changes. Return why that fails, or None if nothing is changed."""
        if not approval.changes_arguments:
            return None
        call, configuration = self._state.calls.open[approval.call_id], self._state.configuration
        assert configuration
        if call.arguments is None:
            return "this call's arguments were not kept, so they cannot be changed. Deny it, and say what to change"
        arguments = call.amended(approval)
        # The call may belong to an input with other overrides, whose tools are not those in effect now.
        known = (*self._tools.definitions, *configuration.tools)
        changed = ToolCall(name=call.tool, arguments=arguments)
        plan = self._tools.translate(
            changed, known, self._state.settings.rules_on_calls(call.overrides), call.operations[0].workspace
        )
        return f"the call is still held. {clean(plan)}" if isinstance(plan, str) else Amendment(arguments, plan.work)

    def why_not_outside(self, approval: inbox.Approve, amendment: Amendment | None) -> str | None:
        """Refuse an approval with `sandboxed_only` if the call would run outside the sandbox."""
        call = self._state.calls.open[approval.call_id]
        work = amendment.work if amendment else [open_operation.operation for open_operation in call.operations]
        if approval.sandboxed_only and self._leaves_sandbox(call, work):
            return "the call is still held: it would run outside the sandbox, which this approver may not allow"
        return None

    def previewed(self, call_id: str, operation_id: str, result: Diff | Failure) -> None:
        call = self._state.calls.open.get(call_id)
        if isinstance(result, Failure):
            result = Diff(state="partial", text="[No diff: the host did not give one]")
        if call and call.awaits_diff and call.operations[0].id == operation_id:
            self._draft.add(log.Previewed(call_id=call_id, diff=result))

    def approve(self, approval: inbox.Approve, amendment: Amendment | None) -> None:
        call_id = approval.call_id
        if amendment:
            self._plan(call_id, amendment.work, held=True, arguments=amendment.arguments, reason=approval.reason)
        for operation in self._unfinished(call_id):
            self._draft.add(log.OperationChanged(call_id=call_id, id=operation.id, state="running"))
        self._run_own_operations(call_id)

    def why_not_always(self, approval: inbox.Approve) -> str | None:
        """Why an approval with `always` must be refused, if it must."""
        call = self._state.calls.open.get(approval.call_id)
        if "/" in approval.call_id or self._state.settings.bounds:
            why = "a subagent cannot be given a right that it did not inherit"
        elif call is None or not call.held:
            return None  # It is refused anyway, as any approval of this call would be.
        elif approval.changes_arguments:
            why = "it cannot go with changed arguments"
        else:
            allow = list(self.allow_after(approval) or ())
            if not call.always or self._policy(call, {"allow": allow}) != "allow":
                why = "the worker or the tool holds this call, or no rule of the session's could safely allow it"
            elif len(allow) > MOST_ALLOWED:
                why = f"the session's allow is full, at {MOST_ALLOWED} rules"
            else:
                return None
        return f"always: {why}. The call is still held: approve it once, or deny it"

    def allow_after(self, approval: inbox.Approve) -> tuple[str, ...] | None:
        """The session's `allow` with what the approval adds to it, if it adds anything."""
        state = self._state
        if not (approval.always and state.configuration):
            return None
        present = state.settings.upcoming.allow
        return tuple(dict.fromkeys([*(present or ()), *(state.calls.open[approval.call_id].always or ())]))

    def deny(self, call_id: str, reason: str | None) -> None:
        why = f"Reason: {reason}" if reason else "No reason given."
        self._withdraw(call_id, f"Not run: approval was denied. {why}")

    def cancel(self, call_id: str, reason: str | None = None) -> None:
        """End the call's held or waiting operations at once, and have its host or its child cancel the rest."""
        if call_id in self._state.calls.background:
            background.cancel(self._draft, call_id)
            return
        call = self._state.calls.open[call_id]
        if call.unreviewed:
            self._refuse(ToolCall(id=call_id, name=call.tool, arguments=""), "Not run: cancelled before it started.")
            return
        if call.held:
            self._withdraw(call_id, "Not run: cancelled while it awaited approval.")
            return
        has_child = call.child and call.child.granted
        for operation in self._unfinished(call_id):
            if operation.wait and not has_child:
                self.end(call_id, operation.id, _CANCELLED_WAIT)
        if self._unfinished(call_id) and not call.cancelling:
            self._draft.add(log.Cancelling(call_id=call_id, reason=reason))

    def operated(self, call_id: str, operation_id: str, outcome: Outcome) -> None:
        """Record what a host has returned for an operation."""
        if lasting := self._state.calls.background.get(call_id):
            if self._needs_review(outcome):
                item = log.ReviewingOutcome(call_id=call_id, id=operation_id, in_background=True, outcome=outcome)
                self._draft.add(item)
            else:
                background.end(self._draft, call_id, self._tools.format(lasting.tool, [outcome]))
            return
        call = self._state.calls.open.get(call_id)
        if call is None or operation_id not in [operation.id for operation in self._unfinished(call_id)]:
            return
        # A `result` control that came early is better than waiting, and better than an outcome that was lost.
        if call.early and (outcome.wait or outcome.state == "lost"):
            self.end(call_id, operation_id, call.early, blob=call.early_blob)
        elif outcome.wait and call.cancelling:
            self.end(call_id, operation_id, _CANCELLED_WAIT)
        elif outcome.wait:
            self._draft.add(
                log.Waiting(call_id=call_id, id=operation_id, wait=outcome.wait.model_copy(update={"on": "result"}))
            )
        elif outcome.runs_on and call.cancelling:
            pass  # The request to cancel has yet to be sent, and will bring the real outcome.
        else:
            if outcome.runs_on:
                self._draft.add(log.Backgrounded(call_id=call_id))
            self.end(call_id, operation_id, outcome)

    def complete(self, call_id: str, outcome: Outcome) -> None:
        """Take the result that a control has brought. `State.apply` keeps one that comes early."""
        if self._state.calls.open[call_id].waiting_operation:
            self.end_wait(call_id, outcome)
        elif self._needs_review(outcome):
            self._draft.add(log.ReviewingOutcome(call_id=call_id, outcome=outcome))

    def end_wait(self, call_id: str, outcome: Outcome) -> None:
        call = self._state.calls.open.get(call_id)
        if call and call.waiting_operation:
            self.end(call_id, call.waiting_operation.id, outcome)

    def end_overdue_waits(self) -> None:
        for call_id in list(self._state.calls.open):
            for operation in self._unfinished(call_id):
                if operation.wait and operation.until is not None and operation.until <= self._draft.now:
                    self.end(call_id, operation.id, _overdue(operation.wait))

    def end(
        self, call_id: str, operation_id: str, outcome: Outcome, host: str | None = None, blob: str | None = None
    ) -> None:
        """End an operation, and its call if it was the last.

        `host` is the session's new host, if that has changed. `blob` has the real outcome, if that is in the store.
        """
        unfinished = [one.id for one in self._unfinished(call_id)]
        if operation_id not in unfinished:
            return
        call = self._state.calls.open[call_id]
        is_last = len(unfinished) == 1
        outcomes = [one.outcome or outcome for one in call.operations]
        needs_review = bool(blob) or self._needs_review(outcome)
        awaits_review = needs_review or any(one.outcome_blob for one in call.operations)
        ends_now = is_last and self._state.may_see(call) and not awaits_review
        kept = None if ends_now or needs_review else outcome
        self._draft.add(
            log.OperationChanged(call_id=call_id, id=operation_id, state=outcome.state, host=host, outcome=kept)
        )
        if blob:
            self._draft.add(log.ReviewingOutcome(call_id=call_id, id=operation_id, blob=blob))
        elif needs_review:
            self._draft.add(log.ReviewingOutcome(call_id=call_id, id=operation_id, outcome=outcome))
        was_withheld = is_last and not call.cancelling and all(one == WITHHELD for one in outcomes)
        if was_withheld and not call.approved and self._policy(call) == "ask":
            # A withheld operation can never start, so hold the call for approval with new operations.
            work = [one.operation for one in call.operations]
            self._plan(call_id, work, held=True, always=self._always(call, work, call.operations[0].workspace))
        elif ends_now:
            self._finish(call_id, self._tools.format(call.tool, outcomes), outcomes)

    def settle(self) -> None:
        """Decide the held calls that the rules now deny or allow, and record the results that the model may now see."""
        for call_id, call in list(self._state.calls.open.items()):
            # Settings that a worker may yet reject keep a call from starting, but must not deny it for good.
            if call.held and self._policy(call, accepted_only=True) == "deny":
                self._withdraw(call_id, self._why_denied(call))
            elif call.held and self._is_now_allowed(call) and not self.lacks_hooks:
                self.approve(inbox.Approve(call_id=call_id), None)
            elif call.ended and self._state.may_see(call) and not call.has_unreviewed_result:
                outcomes = [operation.outcome for operation in call.operations if operation.outcome]
                was_withdrawn = call.operations[0].host is None
                if was_withdrawn:
                    result = Result(text=outcomes[0].error or "", is_error=True)
                else:
                    result = self._tools.format(call.tool, outcomes)
                self._finish(call_id, result, outcomes)

    def reassign(self, call_id: str, operation_id: str, away: HostAway) -> None:
        """An operation's host stayed away. Send the operation to the next host if that is safe, or report it lost."""
        earlier_host = self._state.host
        if call_id in self._state.calls.background:
            background.end(self._draft, call_id, background.HOST_AWAY)
        for open_operation in self._unfinished(call_id):
            if open_operation.id != operation_id:
                continue
            if _may_move(self._state.calls.open[call_id], open_operation, away):
                self._draft.add(
                    log.OperationChanged(call_id=call_id, id=operation_id, state="running", host=away.successor)
                )
            else:
                self.end(call_id, operation_id, Outcome(state="lost", error=_LOST), away.successor)
        self.tell_of_new_host(earlier_host)

    def tell_of_new_host(self, earlier_host: str | None) -> None:
        """Tell the model if its workspace has just become another."""
        state = self._state
        if earlier_host not in (None, state.host) and state.calls.made and self._tools.uses_workspace:
            self._draft.add(log.Note(cause="workspace", text=_OTHER_WORKSPACE))

    def describe_running(self) -> str:
        """The text of a reminder."""
        lines = ["Heartbeat. These calls are still running:"]
        for call_id, call in self._state.calls.open.items():
            minutes = (self._draft.now - call.started) / 60
            status = call.awaits or f"{minutes:.0f} minutes"
            lines.append(f"- {call_id} {call.tool}: {call.preview} ({status})")
        return "\n".join([*lines, "Reply without calls to go on waiting."])

    def _translate(self, call: ToolCall, rules: CallRules) -> Plan | str:
        state = self._state
        assert state.configuration
        shown = state.configuration.tools if state.turns.shown_tools is None else state.turns.shown_tools
        plan = self._tools.translate(call, shown, rules, state.configuration.workspace)
        if isinstance(plan, Plan) and (error := background.missing_subject(state, plan.work)):
            return error
        return plan

    def _refuse(self, call: ToolCall, error: str) -> None:
        self._draft.add(log.Translated(call_id=call.id, tool=call.name, error=clean(error)))
        self._finish(call.id, Result(text=error, is_error=True), [_NOT_STARTED])
        self.notice_deploy()  # The call may have failed because the tool has changed.

    def _accept(self, call: ToolCall, plan: Plan) -> None:
        assert self._state.configuration
        if self._is_held_by_tool(call):
            self._plan(call.id, plan.work, held=True)
        elif plan.needs_approval:
            always = self._always(self._state.calls.open[call.id], plan.work, self._state.configuration.workspace)
            self._plan(call.id, plan.work, held=True, always=always)
            self.notice_deploy()  # The worker may have a new permission rule, which the session must then keep.
        else:
            self._plan(call.id, plan.work, held=False)

    def _plan(self, call_id: str, work: Sequence[Work], *, held: bool, **fields: object) -> None:
        """Record a call's work as new operations. `fields` are further fields of the `call` item."""
        operations = tuple(self._new_operation(part) for part in work)
        call = self._state.calls.open[call_id]
        if held:
            # A call that an approver has changed runs at once, so nobody would see its diff.
            wants_diff = "arguments" not in fields and len(work) == 1 and work[0].file is not None
            fields |= {"held": True, "wants_diff": wants_diff or None}
            fields["unsandboxed"] = self._leaves_sandbox(call, work) or None
        self._draft.add(
            log.Translated(call_id=call_id, tool=call.tool, operations=operations).model_copy(update=fields)
        )

    def _new_operation(self, work: Work) -> Operation:
        assert self._state.configuration
        claim = None
        if work.type not in OWN_TYPES:
            claim = "host" if self._state.configuration.host_keeps_claims else self._tools.claim(work)
        return Operation(**dict(work) | {"id": self._new_id(), "claim": claim})

    def _leaves_sandbox(self, call: OpenCall, work: Sequence[Work]) -> bool:
        assert self._state.configuration
        workspace = call.operations[0].workspace if call.operations else self._state.configuration.workspace
        return self._tools.leaves_sandbox(
            call.tool, work, workspace, self._state.settings.rules_on_calls(call.overrides)
        )

    def _is_held_by_tool(self, call: ToolCall) -> bool:
        configuration = self._state.configuration
        assert configuration
        info = CallInfo(
            session=self._session,
            workspace=configuration.workspace,
            context=configuration.settings.context,
            call_id=call.id,
            input_id=self._state.calls.open[call.id].input_id or "",
        )
        return self._tools.holds(call, info)

    def _policy(self, call: OpenCall, supposing: CallRules | None = None, *, accepted_only: bool = False) -> Policy:
        """The present policy for a call, or what it would be with the rules in `supposing`."""
        rules = self._state.settings.rules_on_calls(call.overrides, accepted_only=accepted_only)
        work = [one.operation for one in call.operations]
        return self._tools.policy(call.tool, work, call.operations[0].workspace, rules | (supposing or {}))

    def _why_denied(self, call: OpenCall) -> str:
        rules = self._state.settings.rules_on_calls(call.overrides, accepted_only=True)
        work = [one.operation for one in call.operations]
        return self._tools.why_denied(call.tool, work, call.operations[0].workspace, rules)

    def _always(self, call: OpenCall, work: Sequence[Work], workspace: str) -> tuple[str, ...] | None:
        """The rules to offer for approving this call with `always`."""
        # A new rule would have no effect under a child's bounds, or under overrides with an `allow` of their own.
        if self._state.settings.bounds or "allow" in call.overrides:
            return None
        rules = self._state.settings.rules_on_calls(call.overrides)
        return self._tools.always(call.tool, work, workspace, rules) or None

    def _is_now_allowed(self, call: OpenCall) -> bool:
        """Whether a rule that was added to `allow` releases a held call. No other change of the policy does.

        A call for which no rule was offered is never released, since its tool may be what holds it.
        """
        return bool(call.always) and self._policy(call) == "allow" and self._policy(call, {"allow": None}) == "ask"

    def _needs_review(self, outcome: Outcome) -> bool:
        return "after_call" in self._state.hooks.names and outcome.cause != "not-run"

    def _unfinished(self, call_id: str) -> list[OpenOperation]:
        call = self._state.calls.open.get(call_id)
        return [operation for operation in call.operations if not operation.outcome] if call else []

    def _run_own_operations(self, call_id: str) -> None:
        """Carry out the operations that need no host: cancels, waits and subagents."""
        for open_operation in self._unfinished(call_id):
            operation = open_operation.operation
            if not open_operation.host:
                continue
            if operation.type == CANCEL:
                self.end(call_id, operation.id, self._cancel_another(call_id, str(operation.input)))
            elif operation.type in (WAIT, AGENT):
                wait = Wait.model_validate(operation.input) if operation.type == WAIT else Wait(on="agent")
                self._draft.add(log.Waiting(call_id=call_id, id=operation.id, wait=wait))

    def _is_cancel(self, call_id: str) -> bool:
        return any(open_operation.operation.type == CANCEL for open_operation in self._unfinished(call_id))

    def _cancel_another(self, call_id: str, target: str) -> Outcome:
        running = [one for one in self._state.calls.open | self._state.calls.background if one != call_id]
        if target in running:
            self.cancel(target)
            return Outcome(output=f"Cancelling {target}. Its result follows.")
        others = ", ".join(running) or "none"
        return Outcome(state="failed", error=f"No call {target[:80]!r} is running. These are: {others}.")

    def _withdraw(self, call_id: str, text: str) -> None:
        """End a held call without running it."""
        ends_now = self._state.may_see(self._state.calls.open[call_id])
        kept = None if ends_now else Outcome(state="cancelled", error=text, cause="not-run")
        for operation in self._unfinished(call_id):
            self._draft.add(log.OperationChanged(call_id=call_id, id=operation.id, state="cancelled", outcome=kept))
        if ends_now:
            self._finish(call_id, Result(text=text, is_error=True), [_NOT_STARTED])

    def _finish(self, call_id: str, result: Result, outcomes: Sequence[Outcome]) -> None:
        self.record_result(call_id, result, cause_of(outcomes), file_of(outcomes))

    def record_result(self, call_id: str, result: Result, cause: ResultCause | None, file: FileUse | None) -> None:
        """Record a call's result. A command that ends in the background is recorded by `background.end` instead.

        `file` says which lines the text shows, and `Write` trusts that. So code that cuts the text must change it too.
        """
        call = self._state.calls.open[call_id]
        text = clean(result.text) if result.text.strip() else "(no output)"
        if file and file.instructions:
            file = self._state.calls.files.without_known_instructions(file, call.operations[0].workspace)
        self._draft.add(
            log.Resulted(
                call_id=call_id,
                tool=call.tool,
                text=f"{call.amendment}\n{text}" if call.amendment else text,
                is_error=result.is_error or None,
                images=result.images,
                files=result.files,
                cause=cause if result.is_error else None,
                file=file,
            )
        )


def _may_move(call: OpenCall, open_operation: OpenOperation, away: HostAway) -> bool:
    if open_operation.operation.claim == "store":
        # The claim tells the next host whether the operation has started. A cancel may have found no next host.
        return away.successor != open_operation.host
    may_start_again = open_operation.operation.retry_safe and open_operation.moves + 1 < MAX_TRIES
    return not call.cancelling and (may_start_again or not away.may_have_started)


def _overdue(wait: Wait) -> Outcome:
    if wait.on == "timer":
        return Outcome(output=f"{wait.seconds:.10g} seconds have passed.")
    return Outcome(state="failed", error=f"Timed out: no result came within {wait.seconds:.10g} seconds.")
