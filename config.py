"""`Config`, the settings of a process. Arguments win over the environment, and that over the user's TOML file.

To add a setting of a process, add a field to `Config`. That gives it a variable and a TOML key, and a `Flag` in its
annotation gives it a flag. A setting of a session is a field of `Settings` instead (session/settings/fields.py). After
either, run `python .ci/schemas.py`, which writes the descriptions into the manual.
"""

import difflib
import os
import re
import tomllib
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, Union, get_args, get_origin

import platformdirs
from pydantic import BeforeValidator, Field, SecretStr, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict
from pydantic_settings.sources import InitSettingsSource

from .session.budget.price import Price, read_prices
from .session.context.messages import Effort
from .session.errors import UsageError
from .session.settings.fields import EVERY_COMMAND, SERVING_COMMANDS, Flag, ProcessDefault, Seconds, Settings
from .session.settings.rule_checks import split_rules

MarkT = TypeVar("MarkT")

PATH_LISTS = ("sandbox_read", "sandbox_write")
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(value: object) -> float:
    """Seconds from `90`, `90s`, `15m`, `8h` or `2d`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhd]?)", str(value).strip())
    if not match:
        raise ValueError(f"{value!r} is not a duration such as 90s, 15m or 8h")
    return float(match[1]) * _SECONDS[match[2]]


def write_duration(seconds: float) -> str:
    unit = next((unit for unit in "dhm" if seconds >= _SECONDS[unit] and seconds % _SECONDS[unit] == 0), "s")
    return f"{seconds / _SECONDS[unit]:g}{unit}"


def split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _split(value: Any) -> Any:
    return split_names(value) if isinstance(value, str) else value


Duration = Annotated[float, Seconds(), BeforeValidator(parse_duration)]
Names = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]
Paths = Annotated[tuple[Path, ...], NoDecode, BeforeValidator(_split)]
Rules = Annotated[
    tuple[str, ...], NoDecode, BeforeValidator(lambda value: split_rules(value) if isinstance(value, str) else value)
]


def config_file() -> Path:
    if home := os.environ.get("DAWAM_HOME"):
        return Path(home).expanduser() / "config.toml"
    return platformdirs.user_config_path("dawam") / "config.toml"


@dataclass(frozen=True)
class Declaration:
    """One setting's field, with the flag, variable and default that its marks give it.

    A mark is an object in the field's annotation, such as `Flag`. They are defined in session/settings/fields.py.
    """

    name: str
    field: FieldInfo
    of_session: bool
    """Whether it is a field of `Settings`, as opposed to one that only `Config` has."""

    def mark(self, kind: type[MarkT]) -> MarkT | None:
        return next((one for one in self.field.metadata if isinstance(one, kind)), None)

    @property
    def flag(self) -> str | None:
        marked = self.mark(Flag)
        if marked is None:
            return None
        return marked.name or _dashed(self.name)

    @property
    def variable(self) -> str | None:
        """The environment variable. A setting that has one is also a field of Config, and a key of the TOML file."""
        if self.of_session and not self.mark(ProcessDefault):
            return None
        return f"DAWAM_{self.name.upper()}"

    @property
    def annotation(self) -> Any:
        """The field's type, without None."""
        annotation = self.field.annotation
        if get_origin(annotation) not in (Union, UnionType):
            return annotation
        return Union[tuple(one for one in get_args(annotation) if one is not NoneType)]  # noqa: UP007

    @property
    def kind(self) -> Any:
        """The bare type, such as `int`, `tuple` or `Literal`."""
        annotation = self.annotation
        bare = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
        return get_origin(bare) or bare

    @property
    def default(self) -> str | None:
        """The default as a user would write it, if it is a number or a string."""
        shared = self.mark(ProcessDefault)
        value = shared.value if shared else self.field.default
        if isinstance(value, bool) or not isinstance(value, int | float | str):
            return None
        return write_duration(float(value)) if self.mark(Seconds) else str(value)


_OF_SESSION = [Declaration(name, field, of_session=True) for name, field in Settings.model_fields.items()]


def _config_field(setting: Declaration, default: object) -> Any:
    """Make a field of Config from a session's setting. It has the same type and limits, and can be read from text."""
    annotation: Any = Annotated[setting.annotation, *setting.field.metadata]
    if setting.mark(Seconds):
        annotation = Annotated[annotation, BeforeValidator(parse_duration)]
    elif setting.kind is tuple:
        annotation = Annotated[annotation, NoDecode, BeforeValidator(_split)]
    if default is None:
        annotation = annotation | None
    return annotation, Field(default, description=setting.field.description)


if TYPE_CHECKING:

    class _SessionDefaults(BaseSettings):
        """Shows type checkers the derived fields that code reads by name. A new setting need not be listed here."""

        model: str | None = None
        system_prompt: str | None = None
        effort: Effort | None = None
        context_window: int | None = None
        max_turns: int = Field(default_factory=int)
        retry_for: float = Field(default_factory=float)

else:
    _SessionDefaults = create_model(
        "_SessionDefaults",
        __base__=BaseSettings,
        **{one.name: _config_field(one, shared.value) for one in _OF_SESSION if (shared := one.mark(ProcessDefault))},
    )


class Config(_SessionDefaults):
    """The settings of a process. Each is also an environment variable, such as DAWAM_MODEL, and a key of the TOML file.

    Besides the fields below, it has each field of `Settings` that is marked `ProcessDefault`. See docs/settings.md.
    """

    model_config = SettingsConfigDict(env_prefix="DAWAM_", env_ignore_empty=True, extra="forbid", frozen=True)

    home: Path = Field(
        default_factory=lambda: platformdirs.user_data_path("dawam"),
        description="The folder for all local state. By default `~/.local/share/dawam` on Linux",
    )
    store: str | None = Field(
        None, description="The blob store: a folder, or `s3://BUCKET/PREFIX`. By default `store/` in the home"
    )
    encryption_keys: SecretStr | None = Field(
        None, description="The keys with which stored data is [encrypted](security.md#encryption)"
    )
    live: SecretStr | None = Field(
        None,
        description="The [live channel](live.md) of a fleet: Valkey or Redis, as `redis://…` or `rediss://…`. By "
        "default it is local to the home",
    )
    ui_url: str | None = Field(
        None, description="The Temporal UI's address, for links and the codec server. By default the embedded server's"
    )
    serve_token: SecretStr | None = Field(
        None, description="The token that [`dawam serve`](http.md) requires. By default a random one"
    )
    codec_token: SecretStr | None = Field(
        None, description="The token of the [codec server](security.md#the-codec-server). By default a random one"
    )

    tools: Annotated[Names, Flag("MODULE:ATTRIBUTE", SERVING_COMMANDS, repeated=True)] = Field(
        (), description="[Your own tools](extending.md), as `module:attribute`"
    )
    hooks: Annotated[str | None, Flag("MODULE:ATTRIBUTE", SERVING_COMMANDS)] = Field(
        None, description="[Your hooks](hooks.md), as `module:attribute`"
    )
    max_requests: Annotated[int | None, Flag("N", SERVING_COMMANDS)] = Field(
        None,
        ge=1,
        description="How many requests to the model a worker has in flight at once. The others wait, and are "
        "[shared out fairly](tenants.md#share-the-provider-out). By default there is no limit",
    )
    agent_models: Annotated[Names, Flag("PROVIDER:NAME", SERVING_COMMANDS, name="--agent-model", repeated=True)] = (
        Field((), description="The models that [agent files](agent-files.md) may choose")
    )
    prices: Annotated[dict[str, Price], NoDecode, BeforeValidator(read_prices)] = Field(
        default_factory=dict, description="[The prices of your own models](providers.md#tokens-and-prices)"
    )
    expose: Annotated[Names | None, Flag("TOOL,...", EVERY_COMMAND, repeated=True)] = Field(
        None,
        description="The tools offered to the model, or `''` for none. By default your own, or the built-in ones if "
        "you have none",
    )
    ask: Annotated[Rules, Flag("RULE,...", SERVING_COMMANDS, repeated=True)] = Field(
        (), description="[Rules](rules.md) for calls that need approval, such as `Bash` or `Bash(git push*)`"
    )
    allow: Annotated[Rules, Flag("RULE,...", SERVING_COMMANDS, repeated=True)] = Field(
        (), description="Rules for calls that run in spite of `ask`, such as `Bash(git status*)` or `Edit(src/*)`"
    )
    deny: Annotated[Rules, Flag("RULE,...", SERVING_COMMANDS, repeated=True)] = Field(
        (), description="Rules for calls that are refused"
    )
    mcp_config: Annotated[Path | None, Flag("FILE", SERVING_COMMANDS)] = Field(
        None, description="A file that lists [MCP servers](mcp.md) under `mcpServers`"
    )
    mcp_timeout: Duration = Field(1800, gt=0, description="How long a call to an MCP server may take")
    mcp_connections: int = Field(
        200, gt=0, description="How many [users' connections](mcp.md#a-users-own-token) to MCP servers a worker keeps"
    )
    sandbox: Annotated[bool | None, Flag(commands=SERVING_COMMANDS)] = Field(
        None,
        description="By default commands run in [the sandbox](sandbox.md), and a person may let one leave it. If this "
        "is on, no command may leave. If it is off, commands run with your rights",
    )
    sandbox_network: Annotated[bool, Flag(commands=SERVING_COMMANDS)] = Field(
        False, description="Lets sandboxed commands use the network. Off by default"
    )
    sandbox_read: Annotated[Paths, Flag("PATH", SERVING_COMMANDS, repeated=True)] = Field(
        (), description="Extra folders that sandboxed commands may read"
    )
    sandbox_write: Annotated[Paths, Flag("PATH", SERVING_COMMANDS, repeated=True)] = Field(
        (), description="Extra folders that sandboxed commands may write"
    )
    pass_env: Names = Field((), description="Variables that commands inherit even though they look like credentials")

    rollover_events: int = Field(
        2000, ge=30, le=6000, description="How many history events lead to a [rollover](sessions.md#rollover)"
    )
    host_timeout: Duration = Field(
        60, gt=0, description="How long a session waits for an absent [host](deployment.md#hosts)"
    )
    worker_timeout: Duration = Field(
        30,
        ge=4,
        le=3600,
        description="How long a worker may be silent before it [counts as dead](deployment.md#a-workers-death)",
    )
    stall_timeout: Duration = Field(300, gt=0, description="How long a provider's stream may be silent")
    stream_interval: Duration = Field(0.06, gt=0, le=2, description="The time between updates of [live text](live.md)")
    shutdown_timeout: Duration = Field(20, description="How long a stopping worker lets its activities finish")
    health_address: Annotated[str | None, Flag("HOST:PORT", "worker")] = Field(
        None, description="The address on which `dawam worker` answers [health probes](http.md#health-and-readiness)"
    )
    metrics_address: str | None = Field(
        None, description="The address on which `dawam worker` serves [metrics](deployment.md#monitoring)"
    )

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, env_settings, InitSettingsSource(settings_cls, _read_file())

    @classmethod
    def load(cls, **overrides: Any) -> "Config":
        """Read the settings, and raise UsageError for a wrong one. An override that is None counts as not given."""
        given = {name: value for name, value in overrides.items() if value is not None}
        try:
            return cls(**given)
        except ValidationError as error:
            problems = (_problem(str(one["loc"][0]), one["msg"], given) for one in error.errors())
            raise UsageError("\n".join(problems)) from None

    def changed(self, **changes: Any) -> "Config":
        """A copy with these values changed. They are checked as in `load`."""
        checked = self.load(**changes)
        return self.model_copy(update={name: getattr(checked, name) for name in changes})

    def session_defaults(self, *, only_chosen: bool = False) -> dict[str, Any]:
        """The values that this process gives to a session that does not set its own.

        With `only_chosen`, this leaves out the built-in defaults.
        """
        names = set(_SessionDefaults.model_fields)
        return self.model_dump(include=names, exclude_none=True, exclude_unset=only_chosen)

    def folder(self, *names: str) -> Path:
        """A folder below `home`. If it is missing, it is created so that only this user can enter it."""
        path = self.home.expanduser().absolute()
        try:
            path.mkdir(parents=True, exist_ok=True, mode=0o700)
            for name in names:
                path /= name
                path.mkdir(exist_ok=True, mode=0o700)
        except OSError as error:
            raise UsageError(f"cannot use {path} for local state: {error.strerror}. Check DAWAM_HOME") from None
        return path


DECLARATIONS = _OF_SESSION + [
    Declaration(name, field, of_session=False)
    for name, field in Config.model_fields.items()
    if name not in _SessionDefaults.model_fields
]
"""Every setting. A name such as `tools` occurs twice, since a session and a process each have their own."""


def flag(name: str) -> str:
    """The command-line flag of the setting with this name."""
    return next((one.flag for one in DECLARATIONS if one.name == name and one.flag), _dashed(name))


def _dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def _problem(name: str, message: str, given: Container[str]) -> str:
    """An error that names the flag, variable or key of a wrong value. It omits the value, which may be a secret."""
    variable = f"DAWAM_{name.upper()}"
    if name not in Config.model_fields:
        close = difflib.get_close_matches(name.lower(), Config.model_fields, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else f"There are: {', '.join(Config.model_fields)}"
        where = "" if name in given else f"{config_file()}: "
        return f"{where}there is no setting {name!r}. {advice}"
    if name in given:
        source = flag(name)
    elif os.environ.get(variable):
        source = variable
    else:
        source = f"{config_file()}: {name}"
    return f"{source}: {message.removeprefix('Value error, ')}"


def _read_file() -> dict[str, Any]:
    path = config_file()
    if not path.is_file():
        return {}
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    # A relative path starts at the file's own folder. Otherwise it would name a different file in each workspace.
    for name in ("store", *(one.name for one in DECLARATIONS if one.kind is Path)):
        if isinstance(value := settings.get(name), str) and value and "://" not in value:
            settings[name] = str(path.parent.absolute() / os.path.expanduser(value))  # noqa: PTH111
    for name in settings.keys() & set(PATH_LISTS):
        if isinstance(values := _split(settings[name]), list):
            settings[name] = [path.parent.absolute() / os.path.expanduser(str(one)) for one in values if one]  # noqa: PTH111
    return settings
