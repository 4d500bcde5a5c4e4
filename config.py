"""The settings of a process: from arguments, the environment and the user's TOML file, in that order."""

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
    """One setting's field, and what follows from its marks. `session/settings/fields.py` describes those."""

    name: str
    field: FieldInfo
    of_session: bool

    def mark(self, kind: type[MarkT]) -> MarkT | None:
        return next((one for one in self.field.metadata if isinstance(one, kind)), None)

    @property
    def flag(self) -> str | None:
        marked = self.mark(Flag)
        return (marked.name or _dashed(self.name)) if marked else None

    @property
    def variable(self) -> str | None:
        """A setting that has a variable is also a field of Config, and a key of the TOML file."""
        return None if self.of_session and not self.mark(ProcessDefault) else f"DAWAM_{self.name.upper()}"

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
        """A default that is a number or a text, as a person would write it."""
        shared = self.mark(ProcessDefault)
        value = shared.value if shared else self.field.default
        if isinstance(value, bool) or not isinstance(value, int | float | str):
            return None
        return write_duration(float(value)) if self.mark(Seconds) else str(value)


_OF_SESSION = [Declaration(name, field, of_session=True) for name, field in Settings.model_fields.items()]


def _config_field(setting: Declaration, default: object) -> Any:
    """A session's setting as a field of Config: the same type and bounds, in the form that a variable has."""
    annotation: Any = Annotated[setting.annotation, *setting.field.metadata]
    if setting.mark(Seconds):
        annotation = Annotated[annotation, BeforeValidator(parse_duration)]
    elif setting.kind is tuple:
        annotation = Annotated[annotation, NoDecode, BeforeValidator(_split)]
    return annotation | None if default is None else annotation, Field(default, description=setting.field.description)


if TYPE_CHECKING:

    class _SessionDefaults(BaseSettings):
        """Tells a type checker of the derived fields that programs read by name. A new one need not be listed."""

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
    """Each field is also a variable, as in DAWAM_MODEL, and a key of the TOML file.

    Besides the fields below, it has each field of Settings that is marked `ProcessDefault`.
    """

    model_config = SettingsConfigDict(env_prefix="DAWAM_", env_ignore_empty=True, extra="forbid", frozen=True)

    home: Path = Field(
        default_factory=lambda: platformdirs.user_data_path("dawam"),
        description="All local state. By default `~/.local/share/dawam` on Linux",
    )
    store: str | None = Field(
        None, description="The blob store: a folder, or `s3://BUCKET/PREFIX`. By default `store/` in the home"
    )
    encryption_keys: SecretStr | None = Field(None, description="See [Encryption](security.md#encryption)")
    ui_url: str | None = Field(None, description="The Temporal UI, for links. By default the embedded server's")
    serve_token: SecretStr | None = Field(
        None, description="The token that [`dawam serve`](http.md) wants. By default a random one"
    )

    tools: Annotated[Names, Flag("MODULE:ATTRIBUTE", SERVING_COMMANDS, repeated=True)] = Field(
        (), description="[Your own tools](extending.md), as `module:attribute`"
    )
    agent_models: Annotated[Names, Flag("PROVIDER:NAME", SERVING_COMMANDS, name="--agent-model", repeated=True)] = (
        Field((), description="The models that [agent files](agent-files.md) may pick")
    )
    prices: Annotated[dict[str, Price], NoDecode, BeforeValidator(read_prices)] = Field(
        default_factory=dict, description="[The prices of your own models](providers.md#tokens-and-prices)"
    )
    expose: Annotated[Names | None, Flag("TOOL,...", EVERY_COMMAND, repeated=True)] = Field(
        None, description="The tools offered to the model; `''` for none. By default your own, or else those built in"
    )
    ask: Annotated[Rules, Flag("RULE,...", SERVING_COMMANDS, repeated=True)] = Field(
        (), description="Calls that are held for approval, by [rules](rules.md) such as `Bash` or `Bash(git push*)`"
    )
    allow: Annotated[Rules, Flag("RULE,...", SERVING_COMMANDS, repeated=True)] = Field(
        (), description="Calls that run in spite of `ask`, such as `Bash(git status*)` or `Edit(src/*)`"
    )
    deny: Annotated[Rules, Flag("RULE,...", SERVING_COMMANDS, repeated=True)] = Field(
        (), description="Calls that are refused"
    )
    mcp_config: Annotated[Path | None, Flag("FILE", SERVING_COMMANDS)] = Field(
        None, description="An [`mcpServers` file](mcp.md)"
    )
    mcp_timeout: Duration = Field(1800, gt=0, description="How long a call to an MCP server may take")
    sandbox: Annotated[bool | None, Flag(commands=SERVING_COMMANDS)] = Field(
        None,
        description="By default commands run in [the sandbox](sandbox.md), and a person may let one leave it. On, none "
        "may leave. Off, they run with your rights",
    )
    sandbox_network: Annotated[bool, Flag(commands=SERVING_COMMANDS)] = Field(
        False, description="Lets sandboxed commands use the network. Off by default"
    )
    sandbox_read: Annotated[Paths, Flag("PATH", SERVING_COMMANDS, repeated=True)] = Field(
        (), description="Further folders that sandboxed commands may read"
    )
    sandbox_write: Annotated[Paths, Flag("PATH", SERVING_COMMANDS, repeated=True)] = Field(
        (), description="Further folders that sandboxed commands may write"
    )
    pass_env: Names = Field((), description="Variables that Bash inherits though they look like credentials")

    rollover_events: int = Field(
        2000, ge=30, le=6000, description="History events before a [rollover](sessions.md#rollover)"
    )
    host_timeout: Duration = Field(60, gt=0, description="How long an absent [host](deployment.md#hosts) is waited for")
    worker_timeout: Duration = Field(
        30,
        ge=4,
        le=3600,
        description="How long a worker may be silent before it is [taken for dead](deployment.md#a-workers-death)",
    )
    stall_timeout: Duration = Field(300, gt=0, description="How long a provider's stream may be silent")
    stream_interval: Duration = Field(0.15, gt=0, le=2, description="The time between updates of streamed text")
    shutdown_timeout: Duration = Field(20, description="How long a stopping worker lets its activities finish")
    metrics_address: str | None = Field(
        None, description="Where `dawam worker` serves [metrics](deployment.md#watching-it)"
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
        """Read the settings. An override of None counts as not given."""
        given = {name: value for name, value in overrides.items() if value is not None}
        try:
            return cls(**given)
        except ValidationError as error:
            problems = (_problem(str(one["loc"][0]), one["msg"], given) for one in error.errors())
            raise UsageError("\n".join(problems)) from None

    def changed(self, **changes: Any) -> "Config":
        """A copy with other values, which are checked as those of `load` are."""
        checked = self.load(**changes)
        return self.model_copy(update={name: getattr(checked, name) for name in changes})

    def session_defaults(self, *, only_chosen: bool = False) -> dict[str, Any]:
        """The fields of Settings that this process gives to a session that does not choose its own."""
        names = set(_SessionDefaults.model_fields)
        return self.model_dump(include=names, exclude_none=True, exclude_unset=only_chosen)

    def folder(self, *names: str) -> Path:
        """A folder of local state, made if need be, that only this user can enter."""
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
    """The flag that gives the setting of this name."""
    return next((one.flag for one in DECLARATIONS if one.name == name and one.flag), _dashed(name))


def _dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def _problem(name: str, message: str, given: Container[str]) -> str:
    """Names the flag, variable or key that the value came from. It repeats no value, which may be a secret."""
    variable = f"DAWAM_{name.upper()}"
    if name not in Config.model_fields:
        close = difflib.get_close_matches(name.lower(), Config.model_fields, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else f"There are: {', '.join(Config.model_fields)}"
        return f"{'' if name in given else f'{config_file()}: '}there is no setting {name!r}. {advice}"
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
    # Taken from the current folder, a relative path would name another file in each workspace.
    for name in ("store", *(one.name for one in DECLARATIONS if one.kind is Path)):
        if isinstance(value := settings.get(name), str) and value and "://" not in value:
            settings[name] = str(path.parent.absolute() / os.path.expanduser(value))  # noqa: PTH111
    for name in settings.keys() & set(PATH_LISTS):
        if isinstance(values := _split(settings[name]), list):
            settings[name] = [path.parent.absolute() / os.path.expanduser(str(one)) for one in values if one]  # noqa: PTH111
    return settings
