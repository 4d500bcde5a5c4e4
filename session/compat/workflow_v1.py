"""Workflow version 1: what the first release acted on without recording it. Only replay needs this.

That release recorded a step only if it had items. It recorded neither how many pending inputs the step took nor when
the next step was due. All three can be worked out from the state and the pending inputs, given how that release read an
input. Old histories depend on every detail here, so never change the logic.
"""

from collections.abc import Container, Sequence
from functools import cache
from typing import Annotated, Any, Literal, Union

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError, create_model

from dawam.session.commands import pending_change
from dawam.session.inputs import inbox
from dawam.session.inputs.pending import PendingInput
from dawam.session.log import items as log
from dawam.session.record import Record, explain
from dawam.session.state import State
from dawam.session.text import parse_json

_GRACE = 1.0
_REMINDER = 600.0


class WorkflowV1:
    def __init__(self) -> None:
        self._faults: dict[str, str] = {}
        """Why the last malformed signal of each id in this run was rejected, as today's libraries word it."""

    def records(self, state: State, inputs: Sequence[PendingInput], seen: Container[str], now: float) -> bool:
        """Whether a step with no event and no opening had items."""
        due = self.deadline(state)
        return self.has_new(state, inputs, seen) or (due is not None and round(now, 3) >= due)

    def has_new(self, state: State, inputs: Sequence[PendingInput], seen: Container[str]) -> bool:
        return any(self._is_new(state, pending, seen) for pending in inputs)

    def take(self, inputs: Sequence[PendingInput], items: Sequence[log.Item]) -> int:
        """How many pending inputs a step took: all, or those through the stop or fork that it recorded."""
        last = {
            item.id
            for item in items
            if isinstance(item, log.Controlled) and item.control.action in ("stop", "fork") and not item.refusal
        }
        for count, pending in enumerate(inputs, 1):
            input_id, fault = pending.parsed.id, _fault(pending)
            if input_id and fault:
                self._faults[input_id] = fault
            elif input_id in last:
                return count
        return len(inputs)

    def deadline(self, state: State) -> float | None:
        if state.closed or not state.reads_inputs:
            return None
        is_resolving, calls, times = pending_change(state), state.calls.open.values(), []
        if (state.wants_turn or state.context.compaction) and not state.turns.current and not is_resolving:
            times.append(max((call.started + _GRACE for call in calls if call.turn == state.turns.count), default=0))
        if (
            state.inputs.working
            and not state.turns.current
            and not state.wants_turn
            and any(not call.held for call in calls)
        ):
            times.append(state.turns.quiet_since + _REMINDER)
        if state.configuration and state.configuration.settings.max_seconds and state.busy and not is_resolving:
            times.append(state.task.started + state.configuration.settings.max_seconds)
        return min(filter(None, times), default=None)

    def _is_new(self, state: State, pending: PendingInput, seen: Container[str]) -> bool:
        """That release dropped a malformed signal if its id had been rejected in the same words."""
        input_id, fault = pending.parsed.id, _fault(pending)
        if input_id is None:
            return True
        if fault is None:
            return not state.inputs.has_seen(input_id) and input_id not in seen
        if input_id in self._faults:
            return self._faults[input_id] != fault
        # An earlier run left only the error's text, which a library may have reworded. So compare the field names in
        # it.
        earlier = state.inputs.malformed.get(input_id)
        return earlier is None or _fields(earlier.reason) != _fields(fault)


def _fields(reason: str) -> list[str]:
    places = (problem.partition(": ")[0] for problem in reason.split("; "))
    return [place for place in places if " " not in place]


def _fault(pending: PendingInput) -> str | None:
    """Why that release rejected the input, if it did."""
    try:
        signal = _input().validate_python(parse_json(pending.text))
    except ValidationError as error:
        return explain(error)
    except ValueError as error:
        return str(error)
    could_not_be_fetched = signal.type == "stored" and isinstance(pending.parsed, inbox.Malformed)
    return "the stored input cannot be fetched" if could_not_be_fetched else None


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("the text is empty")
    return text


def _union(tag: str, kinds: dict[str, dict[str, Any]]) -> Any:
    literal: Any = Literal
    models = tuple(
        create_model(kind, __base__=Record, **{tag: (literal[kind], kind), **fields}) for kind, fields in kinds.items()
    )
    return Annotated[Union[models], Field(discriminator=tag)]  # noqa: UP007


@cache
def _input() -> TypeAdapter[Any]:
    control = _union(
        "action",
        {
            **{action: {} for action in ("stop", "stop-when-idle", "interrupt", "continue", "compact")},
            "settings": {"settings": dict[str, Any]},
            "cancel": {"call_id": str},
            "approve": {"call_id": str},
            "deny": {"call_id": str, "reason": (str | None, None)},
            "fork": {"at": (int, Field(gt=0, strict=True)), "settings": (dict[str, Any] | None, None)},
            "move": {"task_queue": (str, Field(min_length=1, max_length=200))},
        },
    )
    fields: dict[str, dict[str, Any]] = {
        "external-input": {
            "payload": Annotated[str, AfterValidator(_not_blank)],
            "delivery": (Literal["next-turn", "interrupt", "queue"] | None, None),
        },
        "control": {"payload": control},
        "crash": {"payload": create_model("CrashReport", __base__=Record, reason=str)},
        "stored": {"payload": (str, Field(pattern=r"^payloads/[0-9a-f]{32}/[0-9a-f]{64}$"))},
    }
    with_id = {kind: {"id": (str, Field(min_length=1, max_length=256)), **rest} for kind, rest in fields.items()}
    return TypeAdapter(_union("type", with_id))
