"""The flags of settings: deriving them from the settings' declarations, and reading their values."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import ValidationError
from typer import Option, Typer
from typer.main import get_command

from dawam.activities.workspace.path_names import check_name
from dawam.config import DECLARATIONS, PATH_LISTS, Config, Declaration, flag, parse_duration, split_names
from dawam.session.calls.operations import WITH_BASH
from dawam.session.errors import UsageError
from dawam.session.settings.fields import Flag, Policy, Seconds, Settings, SettingsPatch
from dawam.session.settings.rule_checks import impossible_rules, split_rules
from dawam.session.text import clean_json, parse_json
from dawam.session.turns.output_schema import schema_problem

_SCHEMA_BYTES = 2**20
_FLAGGED = {one.name: one for one in DECLARATIONS if one.flag}
_RULES: tuple[Policy, ...] = ("allow", "ask", "deny")


def options(command: str) -> list[Any]:
    """The options of a command's settings. Typer reads options only from a signature, so this builds one."""

    def carrier() -> None: ...

    carrier.__annotations__ = {
        name: _option(one, marked)
        for name, one in _FLAGGED.items()
        if (marked := one.mark(Flag)) and command in marked.commands.split()
    }
    carrier.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in carrier.__annotations__.items()
        ]
    )
    app = Typer(add_completion=False)
    app.command()(carrier)
    return list(get_command(app).params)


def _option(setting: Declaration, marked: Flag) -> Any:
    name, kind = flag(setting.name), setting.kind
    if kind is bool:
        name = f"{name}/--no-{name.removeprefix('--')}"
    elif marked.repeated:
        kind = list[str]
    elif setting.mark(Seconds) or kind not in (int, float, Path):
        kind = str
    names = filter(None, (name, marked.short))
    return Annotated[kind | None, Option(*names, metavar=marked.metavar, help=_help(setting, marked))]


def _help(setting: Declaration, marked: Flag) -> str:
    """The description without its Markdown, followed by the allowed values and the default."""
    text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", setting.field.description or "").replace("`", "") + "."
    if setting.kind is Literal:
        text += f" One of: {', '.join(get_args(setting.annotation))}."
    if setting.mark(Seconds):
        text += " Units may be given, as in 30m."
    if marked.repeated:
        text += " May be repeated."
    return f"{text} [default: {setting.default}]" if setting.default else text


@dataclass(frozen=True)
class Flags:
    """The values of the settings' flags that were given, by the setting's name."""

    given: Mapping[str, Any]

    def __post_init__(self) -> None:
        if "expose" in self.given:  # The flag may be repeated, but a hosting record keeps one string.
            object.__setattr__(self, "given", {**self.given, "expose": ",".join(self.given["expose"])})

    @property
    def workspace(self) -> Path | None:
        return Path(self.given["workspace"]) if "workspace" in self.given else None

    def rules(self) -> dict[Policy, list[str]]:
        """For a single session, these flags set its own rules and not its worker's policy."""
        rules = {
            policy: [rule for text in self.given[policy] for rule in split_rules(text)]
            for policy in _RULES
            if policy in self.given
        }
        if problem := impossible_rules(rule for listed in rules.values() for rule in listed):
            raise UsageError(problem)
        return rules

    def settings(self) -> SettingsPatch:
        """The session's settings, other than its workspace and approvals."""
        # An unset shell variable must not quietly run the task with another model.
        if self.given.get("model") == "":
            raise UsageError("--model is empty")
        chosen = self._read([name for name in self.given if _FLAGGED[name].of_session and name != "workspace"])
        if "expose" in self.given:
            exposed = split_names(self.given["expose"])
            # Only the worker can expand a pattern. With `tools` None, the session gets every tool that it exposes.
            has_pattern = any(set(name) & set("*?[") for name in exposed)
            implied = [name for name in WITH_BASH if "Bash" in exposed and name not in exposed]
            chosen["tools"] = None if has_pattern else [*exposed, *implied]
        return _checked(chosen).model_dump(mode="json", exclude_unset=True)

    def worker_settings(self) -> dict[str, Any]:
        """The settings of a single session's worker, in the form that its hosting record keeps."""
        chosen = {
            name: value for name, value in self.given.items() if not (_FLAGGED[name].of_session or name in _RULES)
        }
        # The session remembers this flag, so refuse a mistyped path now.
        if "mcp_config" in chosen and not Path(chosen["mcp_config"]).expanduser().is_file():
            raise UsageError(f"--mcp-config: there is no file {chosen['mcp_config']}")
        for name, value in chosen.items():
            if _FLAGGED[name].kind is Path:
                chosen[name] = str(Path(value).expanduser().absolute())
                check_name(chosen[name], f"{flag(name)}: the file")
            elif name in PATH_LISTS:
                chosen[name] = [str(Path(one).expanduser().absolute()) for one in value if one]
            elif isinstance(value, tuple):
                chosen[name] = list(value)
        return chosen

    def config(self) -> Config:
        """The settings of `dawam worker`."""
        given = {name: value for name, value in self.given.items() if _FLAGGED[name].variable}
        given |= {name: [one for one in given[name] if one] for name in given.keys() & set(PATH_LISTS)}
        return Config.load(**given | {str(policy): rules for policy, rules in self.rules().items()})

    def worker_defaults(self) -> Settings:
        """The defaults that `dawam worker` gives its sessions, for the settings that are not part of Config."""
        return _checked(self._read([name for name in self.given if not _FLAGGED[name].variable]))

    def _read(self, names: list[str]) -> dict[str, Any]:
        return {name: _value(_FLAGGED[name], self.given[name]) for name in names}


def _value(setting: Declaration, given: Any) -> Any:
    """Parse a flag's text into the value of a session's setting."""
    if setting.name == "output_schema":
        return _read_schema(Path(given))
    if setting.name == "labels":
        return read_labels(given)
    try:
        if setting.mark(Seconds):
            return parse_duration(given)
        if setting.kind is dict:
            return parse_json(given)
    except ValueError as error:
        raise UsageError(f"{setting.flag}: {error}") from None
    if setting.kind is tuple and isinstance(given, str):
        return split_names(given)
    return given


def read_labels(pairs: Sequence[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs:
        key, _, value = pair.partition("=")
        if not (key and value):
            raise UsageError(f"--label: {pair[:80]!r} is not KEY=VALUE")
        if labels.setdefault(key, value) != value:
            raise UsageError(f"--label: {key[:80]!r} is given two values")
    return labels


def _checked(chosen: dict[str, Any]) -> Settings:
    try:
        return Settings.model_validate(clean_json(chosen))
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise UsageError(f"{flag('expose' if name == 'tools' else name)}: {problem['msg']}") from None


def _read_schema(path: Path) -> Any:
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
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read the schema {path}: {cause}") from None
    if problem := schema_problem(schema):
        raise UsageError(problem)
    return schema
