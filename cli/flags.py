"""What the flags of `run`, `chat` and `fork` ask of a session."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from ..config import flag, parse_duration, split_names
from ..sending import patch
from ..session.errors import UsageError
from ..session.inbox import SettingsPatch
from ..session.settings import Policy, Settings
from ..session.text import clean_json, parse_json

_SCHEMA_BYTES = 2**20
_FLAG_OF_SETTING = {"max_seconds": "max_time", "tools": "expose"}


@dataclass(frozen=True)
class Flags:
    session: str | None = None
    latest: bool = False
    task_queue: str | None = None
    workspace: Path | None = None

    model: str | None = None
    system_prompt: str | None = None
    effort: str | None = None
    output_schema: Path | None = None
    context_window: int | None = None
    max_turns: int | None = None
    max_time: str | None = None
    max_tokens: int | None = None
    max_cost: float | None = None
    retry_for: str | None = None
    operations_queue: str | None = None
    expose: str | None = None
    ask: str | None = None
    deny: str | None = None

    tools: list[str] | None = None
    mcp_config: Path | None = None
    sandbox: bool | None = None
    sandbox_network: bool | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        return cls(**{field.name: given[field.name] for field in fields(cls) if field.name in given})

    def __post_init__(self) -> None:
        # An unset shell variable must not quietly run the task here, or with another model.
        for name in ("task_queue", "model"):
            if getattr(self, name) == "":
                raise UsageError(f"{flag(name)} is empty")
        # A session remembers this flag, so a slip must not get that far.
        if self.mcp_config and not self.mcp_config.expanduser().is_file():
            raise UsageError(f"--mcp-config: there is no file {self.mcp_config}")

    def approvals(self, earlier: Mapping[str, Policy] = {}) -> dict[str, Policy]:
        """Each of `--ask` and `--deny` replaces its own list, and leaves the other's."""
        rules = dict(earlier)
        lists: dict[Policy, str | None] = {"ask": self.ask, "deny": self.deny}
        for policy, names in lists.items():
            if names is not None:
                rules = {name: rule for name, rule in rules.items() if rule != policy}
                rules |= dict.fromkeys(split_names(names), policy)
        return rules

    def settings(self) -> SettingsPatch:
        """The session's settings that were given, less the workspace and approvals."""
        same = [
            "model",
            "system_prompt",
            "effort",
            "context_window",
            "max_turns",
            "max_tokens",
            "max_cost",
            "operations_queue",
        ]
        exposed = None if self.expose is None else split_names(self.expose)
        given = {name: getattr(self, name) for name in same} | {
            "max_seconds": _seconds("--max-time", self.max_time),
            "retry_for": _seconds("--retry-for", self.retry_for),
            "output_schema": _read_schema(self.output_schema) if self.output_schema else None,
            "tools": exposed,
        }
        chosen = {name: value for name, value in given.items() if value is not None}
        if any(set(name) & set("*?[") for name in exposed or ()):
            chosen["tools"] = None  # The worker expands patterns, and the session takes all that it then exposes.
        try:
            return patch(Settings.model_validate(clean_json(chosen)))
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            raise UsageError(f"{flag(_FLAG_OF_SETTING.get(name, name))}: {problem['msg']}") from None

    def host_settings(self) -> dict[str, Any]:
        """The worker's settings that were given."""
        given = {
            "tools": self.tools or None,
            "expose": self.expose,
            "mcp_config": self.mcp_config and str(self.mcp_config.expanduser().absolute()),
            "sandbox": self.sandbox,
            "sandbox_network": self.sandbox_network,
        }
        return {name: value for name, value in given.items() if value is not None}


def _seconds(flag: str, value: str | None) -> float | None:
    try:
        return None if value is None else parse_duration(value)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def _read_schema(path: Path) -> Any:
    from ..activities.configure import check_schema

    try:
        with path.open(encoding="utf-8-sig") as file:
            if len(text := file.read(_SCHEMA_BYTES + 1)) > _SCHEMA_BYTES:
                raise ValueError(f"it is longer than {_SCHEMA_BYTES} characters")
        schema = parse_json(text)
        if not isinstance(schema, dict):
            raise ValueError("it is not a JSON object")
    except UnicodeDecodeError:
        raise UsageError(f"the schema {path} is not UTF-8 text. Save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the schema {path}: {getattr(error, 'strerror', None) or error}") from None
    check_schema(schema)
    return schema
