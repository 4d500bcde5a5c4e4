"""Words a held call for its approver, and reports a decision that came after someone else's."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import JsonValue

from dawam.local import approval_card
from dawam.session.inputs import inbox
from dawam.session.inputs.admission import earlier_decision
from dawam.session.log.items import Controlled, Item
from dawam.session.state import State
from dawam.session.subagents.protocol import CallStatus


def card(call: CallStatus) -> str:
    """The whole approval request as text, for a client that shows nothing else."""
    rows = [*approval_card.argument_rows(call, call.arguments, "the tool call"), *approval_card.diff_rows(call)]
    warning = [approval_card.UNSANDBOXED] if call.unsandboxed else []
    return "\n".join([f"Approve {call.tool}?", *warning, *approval_card.reason_rows(call), *rows])


def card_fields(call: CallStatus) -> dict[str, Any] | None:
    """For a client that draws its own card. `detail` is the reason that a hook gave for holding the call."""
    return call.model_dump(mode="json", include={"unsandboxed", "diff", "detail"}, exclude_none=True) or None


class LateDecisions:
    """Reports those of a run's decisions that differ from the decisions that took effect.

    The report is no error, since after an error a client would send the same decisions again for ever.
    """

    def __init__(self, own: Sequence[inbox.Approve | inbox.Deny], *, names_approver: bool) -> None:
        self._names_approver = names_approver
        self._own = {decision.call_id: decision for decision in own}
        self._approved: dict[str, dict[str, JsonValue] | None] = {}
        """The arguments of each call's latest approval."""

    def notices(self, items: Iterable[Item], state: State) -> Iterator[tuple[str, str]]:
        """Pass the root session's next items and the state after them. Each notice comes once, with its call's id."""
        for item in items:
            if isinstance(item, Controlled) and isinstance(item.control, inbox.Approve) and not item.refusal:
                self._approved[item.control.call_id] = item.control.arguments
        for call_id, own in list(self._own.items()):
            if not (first := earlier_decision(state, call_id)):
                continue
            how = f" by {first.by}" if first.by and self._names_approver else ""
            is_same_verdict = isinstance(own, inbox.Approve) == (first.verdict == "approved")
            if is_same_verdict:
                if isinstance(own, inbox.Deny) or own.arguments == self._approved.get(call_id):
                    continue
                how += ", with other arguments"
            del self._own[call_id]
            yield call_id, f"Your answer changed nothing: {call_id} was already {first.verdict}{how}."
