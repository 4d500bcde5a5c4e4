"""A session's settings, and the annotations with which any setting is declared.

A setting is declared once: as a field of `Settings` if it belongs to a session, and of `Config` if it belongs to a
process. Its flag and help, its variable and TOML key, its JSON Schema and its row in the manual all come from that
field. After changing one, run `python .ci/schemas.py` to update the last two.

Code reads a setting from `state.configuration.settings`. A setting that guards a right or a budget, and that overrides
and subagents must therefore not loosen, is also listed in `restrictions.py`. `max_cost` is one, and `effort` is not.
"""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    JsonValue,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    WithJsonSchema,
    field_validator,
)

from dawam.session.context.messages import Effort
from dawam.session.record import Record

Policy = Literal["allow", "ask", "deny"]
SandboxLevel = bool | Literal["default"]
SettingsPatch = dict[str, Any]
"""Some fields of `Settings`, as JSON. Null restores a field's default."""


@dataclass(frozen=True)
class Flag:
    """Gives a setting a flag, whose help is the field's description."""

    metavar: str | None = None
    """What the help calls the value. A switch has none."""
    commands: str = "run chat"
    """The commands that take the flag."""
    name: str | None = None
    """Needed only if the flag is not named after the field."""
    short: str | None = None
    repeated: bool = False
    """A list is given by repeating the flag, and not with commas."""


@dataclass(frozen=True)
class ProcessDefault:
    """Makes a session's setting a field of `Config` too, and so a variable and a TOML key.

    A process gives that field's value to each session that does not choose its own.
    """

    value: object = None


@dataclass(frozen=True)
class Seconds:
    """Marks a number that a person writes as a duration, such as `15m`."""


EVERY_COMMAND = "run chat worker fork"
SERVING_COMMANDS = "run chat worker"
DEFAULT_MAX_AGENTS = 20
DEFAULT_MAX_DEPTH = 2
MOST_ALLOWED = 500
MAX_LABELS = 16
CLIENT_TOOLS_BYTES = 100_000
_FAIRNESS_KEY_BYTES = 64
OWN_FOLDERS = "dawam-sessions"
"""A workspace under this subfolder of the worker's folder belongs to one session, and the worker creates it."""


def _without_controls(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f-\x9f]", text):
        raise ValueError("a label may have no line break or other control character")
    return text


Labels = Annotated[
    dict[
        Annotated[str, Field(min_length=1, max_length=64), AfterValidator(_without_controls)],
        Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_without_controls)],
    ],
    Field(max_length=MAX_LABELS),
]


def _fit_for_temporal(key: str) -> str:
    if not (key.isprintable() and 0 < len(key.encode()) <= _FAIRNESS_KEY_BYTES):
        raise ValueError(f"it must be printable text of 1 to {_FAIRNESS_KEY_BYTES} bytes")
    return key


def _no_boolean(value: object) -> object:
    # Pydantic would read `true` as one second.
    if isinstance(value, bool):
        raise ValueError("it is a timedelta, or a number of seconds")
    return value


Lifetime = Annotated[
    timedelta,
    Field(gt=timedelta(0), le=timedelta(seconds=1e9)),
    BeforeValidator(_no_boolean),
    PlainSerializer(timedelta.total_seconds, float, when_used="json"),
    WithJsonSchema({"type": "number", "exclusiveMinimum": 0, "maximum": 1e9}),
]
"""A timedelta, whose JSON is a number of seconds like that of every other duration."""


class ClientTool(Record):
    """A tool that the sender runs itself, as a browser does. A call of it waits for a `result` control."""

    name: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    description: str = ""
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}}, description="A JSON Schema of an object")

    @field_validator("parameters")
    @classmethod
    def _of_an_object(cls, schema: dict[str, Any]) -> dict[str, Any]:
        if schema.get("type") != "object" or not isinstance(schema.get("properties", {}), dict):
            raise ValueError('it must be a JSON Schema with "type": "object"')
        return schema


def _distinct_and_small(tools: tuple[ClientTool, ...]) -> tuple[ClientTool, ...]:
    if len({tool.name for tool in tools}) < len(tools):
        raise ValueError("two tools have one name. Give each its own")
    # The state keeps an input's overrides with each of its open calls.
    if sum(len(tool.to_json()) for tool in tools) > CLIENT_TOOLS_BYTES:
        raise ValueError(f"they may have {CLIENT_TOOLS_BYTES} bytes of JSON at most")
    return tools


def _as_json(value: object) -> object:
    if not isinstance(value, BaseModel):
        return value
    # A secret that the model's own serializer reveals has no mask in the JSON.
    if _has_secret(value.model_dump()) and '"**********"' in value.model_dump_json():
        raise ValueError("it has a secret, which tools would get as asterisks. Send an id to look the secret up by")
    return value.model_dump(mode="json", by_alias=True)


def _has_secret(value: object) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return any(map(_has_secret, value.values() if isinstance(value, dict) else value))
    return hasattr(value, "get_secret_value")


class Settings(Record):
    """The settings of a session. The worker's defaults fill in what is left out."""

    model: Annotated[str | None, Flag("PROVIDER:NAME", EVERY_COMMAND, short="-m"), ProcessDefault()] = Field(
        None, description="The provider and its model, as in `anthropic:NAME`"
    )
    fallback_models: Annotated[
        tuple[str, ...] | None,
        Flag("PROVIDER:NAME", SERVING_COMMANDS, name="--fallback-model", repeated=True),
        ProcessDefault(),
    ] = Field(None, max_length=10, description="Models to ask, in order, when a provider stays down past `retry_for`")
    system_prompt: Annotated[str | None, Flag("TEXT", EVERY_COMMAND), ProcessDefault()] = Field(
        None, description="Instructions that replace the default ones"
    )
    tools: tuple[str, ...] | None = Field(
        None, description="The tools that the model gets, from those that the worker exposes"
    )
    client_tools: (
        Annotated[tuple[ClientTool, ...], Field(max_length=64), AfterValidator(_distinct_and_small)] | None
    ) = Field(
        None, description="[Tools that the sender runs](waiting.md#tools-that-a-client-runs), such as a browser's"
    )
    approvals: dict[str, Policy] | None = Field(
        None, description="`ask` or `deny`, by [rule](rules.md). It can only tighten the worker's policy"
    )
    allow: tuple[str, ...] | None = Field(
        None,
        max_length=MOST_ALLOWED,
        description="[Rules](rules.md) for calls that run in spite of an `ask` in `approvals`",
    )
    sandboxed_only: bool | None = Field(
        None, description="With `true`, the patterns in `allow` apply only where a sandbox is available"
    )
    plan: Annotated[bool | None, Flag(commands="run chat fork")] = Field(
        None,
        description="Makes the workspace read-only until it is lifted, so that the model [plans](sandbox.md#plans)",
    )
    workspace: Annotated[str | None, Flag("DIR", "run chat fork")] = Field(
        None,
        description="Where commands run: the worker's folder or one under it. For `run` and `chat`, here by default",
    )
    make_workspace: bool | None = Field(None, description="With `true`, the worker makes that folder if it is missing")
    context: Annotated[JsonValue, BeforeValidator(_as_json)] = Field(
        None, description="Any JSON, such as a tenant id. Tools receive it, and the model can neither see nor set it"
    )
    labels: Annotated[Labels | None, Flag("KEY=VALUE", "run chat send", name="--label", repeated=True)] = Field(
        None,
        description="Names and values to find the session by. They replace all earlier labels, and are not encrypted",
    )
    effort: Annotated[Effort | None, Flag("LEVEL", EVERY_COMMAND), ProcessDefault()] = Field(
        None, description="How much the model reasons. By default the provider decides"
    )
    output_schema: Annotated[dict[str, Any] | None, Flag("FILE", "run")] = Field(
        None, description="A JSON Schema that answers must meet. The model may correct an answer twice"
    )
    context_window: Annotated[int | None, Flag("TOKENS", EVERY_COMMAND), ProcessDefault()] = Field(
        None,
        ge=1000,
        description="Compaction starts at 80% of this many tokens. By default the model's window, or 100,000",
    )
    max_output_tokens: Annotated[PositiveInt | None, Flag("N", SERVING_COMMANDS), ProcessDefault()] = Field(
        None, description="A limit on the tokens of each reply"
    )
    max_turns: Annotated[PositiveInt | None, Flag("N", EVERY_COMMAND), ProcessDefault(200)] = Field(
        None, description="A limit on the turns for each input"
    )
    max_seconds: Annotated[PositiveFloat | None, Seconds(), Flag("DURATION", name="--max-time")] = Field(
        None, le=1e9, description="A limit on the seconds for each input"
    )
    max_tokens: Annotated[PositiveInt | None, Flag("N")] = Field(
        None, description="A budget in tokens for the session and its subagents together"
    )
    max_cost: Annotated[PositiveFloat | None, Flag("DOLLARS")] = Field(
        None, le=1e9, description="A budget in US dollars for the session and its subagents together"
    )
    max_agents: Annotated[int | None, Flag("N", SERVING_COMMANDS), ProcessDefault(DEFAULT_MAX_AGENTS)] = Field(
        None, ge=0, le=1000, description="A limit on the subagents for each input, nested ones included"
    )
    max_depth: Annotated[int | None, Flag("N", SERVING_COMMANDS), ProcessDefault(DEFAULT_MAX_DEPTH)] = Field(
        None, ge=0, le=10, description="How deep subagents may be nested"
    )
    retry_for: Annotated[float | None, Seconds(), Flag("DURATION", SERVING_COMMANDS), ProcessDefault(120)] = Field(
        None, ge=0, le=1e9, description="The seconds for which a provider's transient errors are retried"
    )
    operations_queue: Annotated[str | None, Flag("Q", SERVING_COMMANDS)] = Field(
        None, min_length=1, max_length=200, description="The task queue whose workers run the session's tools"
    )
    fairness_key: Annotated[Annotated[str, AfterValidator(_fit_for_temporal)] | None, Flag("KEY")] = Field(
        None,
        description="Whose [share of the provider](tenants.md#share-the-provider-out) the session's requests use, "
        "such as a tenant's id. It is not encrypted",
    )
    expire_after: Annotated[Lifetime | None, Seconds(), Flag("DURATION", SERVING_COMMANDS)] = Field(
        None, description="The session is [erased](erasure.md) this many seconds after its last input"
    )
    sandbox: SandboxLevel | None = Field(
        None,
        description="With `true`, commands run only in [a sandbox](sandbox.md). With `default`, a person may let a "
        "command leave it. If the worker's setting is stricter, the session keeps that until its settings lift it",
    )
    sandbox_network: bool | None = Field(None, description="Whether that sandbox may have the network")
