"""The formats of inputs and controls, and reading them from a signal's JSON."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, TypeAdapter, ValidationError, model_validator
from pydantic.json_schema import SkipJsonSchema

from dawam.session.calls.operations import Outcome
from dawam.session.context.messages import Image
from dawam.session.errors import UsageError
from dawam.session.files import StoredFile
from dawam.session.record import Record, explain
from dawam.session.settings.fields import Settings, SettingsPatch
from dawam.session.subagents.protocol import ChildLimits
from dawam.session.text import digest, parse_json

from .content import Content, files_in, images_in, text_of

MAX_INPUT_BYTES = 16 * 2**20
MAX_ID_LENGTH = 256

Delivery = Literal["next-turn", "interrupt", "queue"]


def _is_none(value: object) -> bool:
    return value is None


class Stop(Record):
    """Cancel the request and the operations, and close the session."""

    action: Literal["stop"] = "stop"


class StopWhenIdle(Record):
    """Close the session once it has nothing left to do."""

    action: Literal["stop-when-idle"] = "stop-when-idle"


class Interrupt(Record):
    """Cancel the request and the operations, and leave the session open."""

    action: Literal["interrupt"] = "interrupt"


class Continue(Record):
    """Carry on after a failure, a limit, a stop or a fork. This gets an answer from the model, as text does."""

    action: Literal["continue"] = "continue"


class Compact(Record):
    """Summarize the earlier part of the conversation now."""

    action: Literal["compact"] = "compact"


class ChangeSettings(Record):
    """Change the session's settings. Those that are not named stay as they are."""

    action: Literal["settings"] = "settings"
    settings: SettingsPatch


class CancelCall(Record):
    """Cancel one call, or a command in the background."""

    action: Literal["cancel"] = "cancel"
    call_id: str


_By = Annotated[str | None, Field(max_length=256, description="Who decided. It is only logged, and is not checked")]


class Approve(Record):
    """Let a held call run."""

    action: Literal["approve"] = "approve"
    call_id: str
    arguments: dict[str, JsonValue] | None = Field(
        None, description="New values for the call's arguments of the same names"
    )
    replace: Literal[True] | None = Field(
        None, exclude_if=_is_none, description="Drop every argument that `arguments` does not name"
    )
    reason: str | None = None
    by: _By = None
    always: bool | None = Field(
        None, strict=True, description="Also add the rules in the call's `always` to the session's `allow`"
    )
    sandboxed_only: Literal[True] | None = Field(
        None,
        exclude_if=_is_none,
        description="Refuse this approval if the call would run outside the sandbox",
    )

    @property
    def changes_arguments(self) -> bool:
        return self.arguments is not None if self.replace else bool(self.arguments)


class Deny(Record):
    """Refuse a held call. The model is told the reason."""

    action: Literal["deny"] = "deny"
    call_id: str
    reason: str | None = None
    by: _By = None


class Complete(Record):
    """Give a waiting call its result, which is either text or an error."""

    action: Literal["result"] = "result"
    call_id: str
    text: str | None = None
    error: str | None = None

    @model_validator(mode="after")
    def _one_of_the_two(self) -> Self:
        if (self.text is None) == (self.error is None):
            raise ValueError("a result has either text or an error")
        return self

    @property
    def outcome(self) -> Outcome:
        if self.error is None:
            return Outcome(output=self.text)
        return Outcome(state="failed", error=self.error or "It failed, and no reason was given.")


class ForkAt(Record):
    """Keep the items through `at`, abandon the later ones, and go on from there."""

    action: Literal["fork"] = "fork"
    at: int = Field(gt=0, strict=True)
    settings: SettingsPatch | None = None
    keep_settings: Literal[True] | None = Field(
        None, exclude_if=_is_none, description="Keep the present settings, and not those that held at `at`"
    )
    recap: Literal[True] | None = Field(
        None, exclude_if=_is_none, description="Tell the model what was said and run after `at`"
    )


class Move(Record):
    """Move the session to the workers of another task queue."""

    action: Literal["move"] = "move"
    task_queue: str = Field(min_length=1, max_length=200)


CallControl = CancelCall | Approve | Deny | Complete
Control = Annotated[
    Stop | StopWhenIdle | Interrupt | Continue | Compact | ChangeSettings | CallControl | ForkAt | Move,
    Field(discriminator="action"),
]


class ReplyTo(Record):
    """The workflow to send an input's answer to, and the name of the signal."""

    # Temporal fails a workflow task for ever if a command has a name of over 1,000 bytes.
    workflow_id: str = Field(min_length=1, max_length=250)
    signal: str = Field(min_length=1, max_length=250)
    empty: bool | None = Field(None, exclude_if=_is_none, description="Send the signal with no argument")


class _Input(Record):
    public = True

    id: str = Field(
        min_length=1,
        max_length=MAX_ID_LENGTH,
        description="An id takes effect only once, so reuse it when sending the input again",
    )
    reply_to: ReplyTo | None = Field(None, exclude_if=_is_none)


def _valid_patch(given: Any) -> SettingsPatch | None:
    """Validate and normalize a patch, so that equal settings compare equal however they were written."""
    if given is None:
        return None
    return Settings.model_validate(given).model_dump(mode="json", exclude_unset=True) or None


_Patch = Annotated[
    SettingsPatch | None,
    BeforeValidator(_valid_patch, json_schema_input_type=Settings | None),
    Field(exclude_if=_is_none),
]


class ExternalInput(_Input):
    """A message for the model."""

    type: Literal["external-input"] = "external-input"
    payload: Content
    delivery: Delivery | None = None
    settings: _Patch = Field(
        None, description="Settings that take effect when this input joins the conversation, and then stay"
    )
    overrides: _Patch = Field(None, description="Settings for this input alone. They cannot loosen a restriction")
    interim: bool | None = Field(
        None,
        exclude_if=_is_none,
        description="Have the model reply as soon as its calls are held for approval or are waiting",
    )
    images: SkipJsonSchema[tuple[Image, ...] | None] = Field(None, exclude_if=_is_none)
    files: SkipJsonSchema[tuple[StoredFile, ...] | None] = Field(None, exclude_if=_is_none)
    """The payload's images and files, once stored. A sender who set these could name another session's blobs."""

    @property
    def text(self) -> str:
        return text_of(self.payload)


class ControlInput(_Input):
    """An instruction to the session itself."""

    type: Literal["control"] = "control"
    payload: Control
    settings: _Patch = Field(None, description="Only for `continue`: settings that take effect with it, and then stay")
    overrides: _Patch = Field(None, description="Only for `continue`: settings for this input alone")

    @model_validator(mode="before")
    @classmethod
    def _lift_settings(cls, data: Any) -> Any:
        """Accept the settings of a `continue` in its payload too, where `settings` and `fork` have theirs."""
        match data:
            case {"payload": {"action": "continue", "settings": settings, **rest}} if "settings" not in data:
                return data | {"payload": {"action": "continue", **rest}, "settings": settings}
        return data

    @model_validator(mode="after")
    def _only_continue_has_settings(self) -> Self:
        if (self.settings or self.overrides) and not isinstance(self.payload, Continue):
            raise ValueError(f"settings and overrides go with text or `continue`, not with `{self.payload.action}`")
        return self


class CrashReport(Record):
    reason: str


class CrashInput(_Input):
    """A failure of the application, which the model is told about."""

    type: Literal["crash"] = "crash"
    payload: CrashReport


class StoredInput(_Input):
    """A reference to an input that is too large for a signal, and that the sender has put in the blob store."""

    type: Literal["stored"] = "stored"
    payload: str = Field(pattern=r"^payloads/[0-9a-f]{32}/[0-9a-f]{64}$")


@dataclass(frozen=True)
class Malformed:
    """A signal that is not a valid input."""

    id: str | None
    reason: str
    digest: str
    """A hash of the signal, by which a redelivery is known. `reason` cannot serve, as a library may reword it."""
    settings: SettingsPatch = field(default_factory=dict)
    """As they were written. If the signal opens the session, wrong ones fail its inputs until they are corrected."""
    reply_to: ReplyTo | None = None


Input = ExternalInput | ControlInput | CrashInput
Incoming = Input | StoredInput | Malformed | ChildLimits
"""Whatever can arrive by the signal for inputs."""
INPUT: TypeAdapter[Input | StoredInput] = TypeAdapter(Annotated[Input | StoredInput, Field(discriminator="type")])


def read(signal: str) -> Incoming:
    """Parse a signal's JSON. This never raises: anything invalid is returned as `Malformed`."""
    try:
        value = parse_json(signal)
    except ValueError as error:
        return Malformed(None, f"an input must be one JSON object: {error}", digest(signal))
    fields = value if isinstance(value, dict) else {}
    if own := next((name for name in ("images", "files") if name in fields), None):
        reason = f"{own}: an input has no such field. Put them in the payload, as parts"
    else:
        try:
            if fields.get("type") == "terms":  # The stored name of child limits.
                return ChildLimits.model_validate(value)
            return INPUT.validate_python(value)
        except ValidationError as error:
            reason = explain(error)
    settings = read_settings(fields.get("settings"))
    return Malformed(usable_id(value), reason, digest(signal), settings, _usable_target(fields))


def read_input(text: str) -> Input:
    """Parse an input that a sender wrote, or raise UsageError. Only Dawam may send stored inputs and child limits."""
    incoming = read(text)
    if isinstance(incoming, Malformed):
        raise UsageError(f"the input is malformed: {incoming.reason}")
    if isinstance(incoming, StoredInput | ChildLimits):
        raise UsageError("the input is malformed: its type must be external-input, control or crash")
    return incoming


def breaks_off(incoming: Incoming) -> bool:
    return isinstance(incoming, ControlInput) and isinstance(incoming.payload, Stop | Interrupt | ForkAt)


def without_words(control: Control) -> Control:
    """The control as it is logged when a hook has refused its text, or may replace it."""
    match control:
        case Approve() | Deny():
            return control.model_copy(update={"reason": None})
        case Complete():
            return control.model_copy(update={"text" if control.error is None else "error": ""})
    return control


def has_raw_images(incoming: Incoming) -> bool:
    return isinstance(incoming, ExternalInput) and bool(images_in(incoming.payload))


def has_raw_files(incoming: Incoming) -> bool:
    return isinstance(incoming, ExternalInput) and bool(files_in(incoming.payload))


def has_attachments(incoming: Incoming) -> bool:
    return has_raw_images(incoming) or has_raw_files(incoming)


def _usable_target(fields: dict[str, Any]) -> ReplyTo | None:
    try:
        return ReplyTo.model_validate(fields.get("reply_to"))
    except ValidationError:
        return None


def usable_id(value: Any) -> str | None:
    """The id of a signal's JSON, if it has one that an input could have."""
    given = value.get("id") if isinstance(value, dict) else None
    return given if isinstance(given, str) and 0 < len(given) <= MAX_ID_LENGTH else None


def read_settings(given: Any) -> SettingsPatch:
    """Read unchecked settings. A value that is not an object goes under a name that resolving will refuse."""
    try:
        settings = parse_json(json.dumps(given, default=repr))
    except ValueError as error:
        settings = str(error)
    if settings is None:
        return {}
    return settings if isinstance(settings, dict) else {"(not an object)": settings}


def are_valid(settings: SettingsPatch) -> bool:
    try:
        Settings.model_validate(settings)
    except ValidationError:
        return False
    return True


def settings_of(incoming: Incoming) -> SettingsPatch:
    if isinstance(incoming, ExternalInput | ControlInput | Malformed):
        return incoming.settings or {}
    return {}
