"""The settings of a process: from arguments, the environment and the user's TOML file, in that order."""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

import platformdirs
from pydantic import BeforeValidator, Field, PositiveInt, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict
from pydantic_settings.sources import InitSettingsSource

from .session.errors import UsageError
from .session.messages import Effort
from .session.record import explain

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
        try:
            return cls(**{name: value for name, value in overrides.items() if value is not None})
        except ValidationError as error:
            raise UsageError(
                f"wrong setting in a flag, a DAWAM_ variable or {config_file()}: {explain(error)}"
            ) from None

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


def _read_file() -> dict[str, Any]:
    path = config_file()
    if not path.is_file():
        return {}
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
