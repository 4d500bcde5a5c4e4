"""Inputs as they arrive, and how they are read. The ids that a session has seen are in its state."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError, field_validator

from .record import Record, explain
from .text import parse_json

MAX_INPUT_BYTES = 16 * 2**20
MAX_ID_LENGTH = 256

Delivery = Literal["next-turn", "interrupt", "queue"]
SettingsPatch = dict[str, Any]
"""Fields of Settings. Null restores a field's default."""


class Stop(Record):
    """Cancel the request and the operations, and close the session."""

    action: Literal["stop"] = "stop"


class StopWhenIdle(Record):
    action: Literal["stop-when-idle"] = "stop-when-idle"


class Interrupt(Record):
    """Cancel the request and the operations, and leave the session open."""

    action: Literal["interrupt"] = "interrupt"


class Continue(Record):
    """Carry on after a failure, limit, stop or fork. It is answered as an external input is."""

    action: Literal["continue"] = "continue"


class Compact(Record):
    action: Literal["compact"] = "compact"


class ChangeSettings(Record):
    action: Literal["settings"] = "settings"
    settings: SettingsPatch


class CancelCall(Record):
    action: Literal["cancel"] = "cancel"
    call_id: str


class Approve(Record):
    action: Literal["approve"] = "approve"
    call_id: str


class Deny(Record):
    action: Literal["deny"] = "deny"
    call_id: str
    reason: str | None = None


class ForkAt(Record):
    """Keep the items through `at`, and go on from there."""

    action: Literal["fork"] = "fork"
    at: int = Field(gt=0, strict=True)
    settings: SettingsPatch | None = None


class Move(Record):
    """Go on under the workers of another queue."""

    action: Literal["move"] = "move"
    task_queue: str = Field(min_length=1, max_length=200)


Control = Annotated[
    Stop | StopWhenIdle | Interrupt | Continue | Compact | ChangeSettings | CancelCall | Approve | Deny | ForkAt | Move,
    Field(discriminator="action"),
]


class _Input(Record):
    public = True

    id: str = Field(min_length=1, max_length=MAX_ID_LENGTH, description="The same on every redelivery")


class ExternalInput(_Input):
    type: Literal["external-input"] = "external-input"
    payload: str
    delivery: Delivery | None = None

    @field_validator("payload")
    @classmethod
    def _not_blank(cls, payload: str) -> str:
        if not payload.strip():
            raise ValueError("the text is empty")
        return payload


class ControlInput(_Input):
    type: Literal["control"] = "control"
    payload: Control


class CrashReport(Record):
    reason: str


class CrashInput(_Input):
    type: Literal["crash"] = "crash"
    payload: CrashReport


class StoredInput(_Input):
    """Stands for an input too large for a signal, which the sender put in the blob store."""

    type: Literal["stored"] = "stored"
    payload: str = Field(pattern=r"^payloads/[0-9a-f]{32}/[0-9a-f]{64}$")


@dataclass(frozen=True)
class Malformed:
    id: str | None
    reason: str


Input = ExternalInput | ControlInput | CrashInput
Mail = Input | StoredInput | Malformed
INPUT: TypeAdapter[Input | StoredInput] = TypeAdapter(Annotated[Input | StoredInput, Field(discriminator="type")])


def read(signal: str) -> Mail:
    """Make sense of a signal's JSON, whatever it holds."""
    try:
        value = parse_json(signal)
    except ValueError as error:
        return Malformed(None, f"an input must be one JSON object: {error}")
    try:
        return INPUT.validate_python(value)
    except ValidationError as error:
        given = value.get("id") if isinstance(value, dict) else None
        return Malformed(given if isinstance(given, str) and 0 < len(given) <= MAX_ID_LENGTH else None, explain(error))
