"""The settings of a process: from arguments, the environment and the user's TOML file, in that order."""

import difflib
import os
import re
import tomllib
from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any

import platformdirs
from pydantic import BeforeValidator, Field, PositiveInt, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict
from pydantic_settings.sources import InitSettingsSource

from .session.errors import UsageError
from .session.messages import Effort

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(value: object) -> float:
    """Seconds from `90`, `90s`, `15m`, `8h` or `2d`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhd]?)", str(value).strip())
    if not match:
        raise ValueError(f"{value!r} is not a duration such as 90s, 15m or 8h")
    return float(match[1]) * _SECONDS[match[2]]


def split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _split(value: Any) -> Any:
    return split_names(value) if isinstance(value, str) else value


Duration = Annotated[float, BeforeValidator(parse_duration)]
Names = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]


def config_file() -> Path:
    if home := os.environ.get("DAWAM_HOME"):
        return Path(home).expanduser() / "config.toml"
    return platformdirs.user_config_path("dawam") / "config.toml"


class Config(BaseSettings):
    """Each field is also a variable, as in DAWAM_MODEL, and a key of the TOML file."""

    model_config = SettingsConfigDict(env_prefix="DAWAM_", env_ignore_empty=True, extra="forbid", frozen=True)

    home: Path = Field(default_factory=lambda: platformdirs.user_data_path("dawam"))
    store: str | None = None
    encryption_keys: SecretStr | None = None
    ui_url: str | None = None

    model: str | None = None
    system_prompt: str | None = None
    effort: Effort | None = None
    context_window: int | None = Field(None, ge=1000)
    max_turns: PositiveInt = 200
    retry_for: Duration = 120

    tools: Names = ()
    expose: Names | None = None
    ask: Names = ()
    deny: Names = ()
    mcp_config: Path | None = None
    sandbox: bool = False
    sandbox_network: bool = False
    pass_env: Names = ()

    rollover_events: int = Field(2000, ge=30, le=6000)
    host_timeout: Duration = Field(60, gt=0)
    stall_timeout: Duration = Field(300, gt=0)
    stream_interval: Duration = Field(0.15, gt=0, le=2)
    shutdown_timeout: Duration = 20
    metrics_address: str | None = None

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


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _problem(name: str, message: str, given: Container[str]) -> str:
    """Names the flag, variable or key that the value came from. It repeats no value, which may be a secret."""
    variable = f"DAWAM_{name.upper()}"
    if name not in Config.model_fields:
        close = difflib.get_close_matches(name.lower(), Config.model_fields, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else f"There are: {', '.join(Config.model_fields)}"
        return f"{'' if name in given else f'{config_file()}: '}there is no setting {name!r}. {advice}"
    source = flag(name) if name in given else variable if os.environ.get(variable) else f"{config_file()}: {name}"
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
    for name in ("home", "store", "mcp_config"):
        if isinstance(value := settings.get(name), str) and value and "://" not in value:
            settings[name] = str(path.parent.absolute() / os.path.expanduser(value))  # noqa: PTH111
    return settings
