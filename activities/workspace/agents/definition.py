"""Turning an agent file into a definition: a prompt, fewer tools and a preferred model. It can never add a right."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from dawam.activities.tools.files.access import UnusableFileError
from dawam.activities.workspace.file_formats import NO_DESCRIPTION
from dawam.session.settings.configuration import AgentDefinition
from dawam.session.text import clean, one_line

from .fields import WITHOUT_EFFECT, Fields
from .tool_lists import READ_ONLY, denied, granted, parse_tools

_READ_ONLY_MODES = {"plan", "readonly"}
_MODES_WITHOUT_EFFECT = {"acceptedits", "auto", "bypasspermissions", "delegate", "dontask", "manual"}


@dataclass(frozen=True, slots=True)
class AgentFile:
    definition: AgentDefinition
    warnings: tuple[str, ...]
    """The ways in which the agent differs from what its author may expect."""
    is_offered: bool
    """False if its author has disabled it."""


def parse_agent(name: str, fields: Fields, body: str) -> AgentFile:
    fields.check_none_is_lost(body)
    is_offered = fields.switch("enabled", default=True) and not fields.switch("disabled")
    # Generated files write line ends as `\n` in unquoted text, which YAML does not unescape.
    description = " ".join(fields.text("description").replace("\\n", " ").split())
    if is_offered and not description:
        raise UnusableFileError(NO_DESCRIPTION)
    mode = _mode(fields)
    tools, warnings = _tools(fields)
    if fields.switch("readonly") or mode in _READ_ONLY_MODES:
        tools = tuple(tool for tool in READ_ONLY if tools is None or any(fnmatchcase(tool, one) for one in tools))
        warnings.append(
            "it is read-only, so it gets no Bash, Edit or Write, and no tool of the worker or an MCP server"
        )
    ignored = [field for field in WITHOUT_EFFECT if field in fields]
    if mode in _MODES_WITHOUT_EFFECT:
        ignored.append("permissionMode")
    if ignored:
        warnings.append(f"these have no effect, since a file cannot add servers, hooks or rights: {', '.join(ignored)}")
    model = clean(fields.text("model"))
    definition = AgentDefinition(
        name=name,
        description=clean(description),
        system_prompt=body or None,
        tools=tools,
        without=_without(fields),
        model=None if model.lower() in ("", "inherit", "null", "~") else model,
        max_turns=_max_turns(fields),
    )
    return AgentFile(definition, tuple(warnings), is_offered)


def _tools(fields: Fields) -> tuple[tuple[str, ...] | None, list[str]]:
    if "tools" not in fields or fields.text("tools").lower() == "inherit":
        return None, []
    if not fields.text("tools"):
        return (), ["its tools is empty, so it gets none. Remove the field to give it those of its parent"]
    written = parse_tools("tools", fields.source("tools"))
    tools = granted(written)
    if lost := dict.fromkeys(tool.name for tool in written if tool.is_partial and tool.name not in tools):
        return tools, [f"it does not get {one_line(', '.join(lost))}, since a file cannot limit a tool's arguments"]
    return tools, []


def _without(fields: Fields) -> tuple[str, ...] | None:
    if "disallowedTools" in fields and not fields.text("disallowedTools"):
        raise UnusableFileError("its disallowedTools is empty. Name the tools, or write []")
    return denied(parse_tools("disallowedTools", fields.source("disallowedTools"))) or None


def _mode(fields: Fields) -> str:
    written = fields.text("permissionMode") if "permissionMode" in fields else "default"
    mode = re.sub("[-_ ]", "", written).lower()
    if mode not in {"default", *_READ_ONLY_MODES, *_MODES_WITHOUT_EFFECT}:
        raise UnusableFileError(f"its permissionMode is {written[:40]!r}. Write plan for read-only, or remove it")
    return mode


def _max_turns(fields: Fields) -> int | None:
    if "maxTurns" not in fields:
        return None
    if not re.fullmatch("[1-9][0-9]{0,8}", written := fields.text("maxTurns")):
        raise UnusableFileError(f"its maxTurns is {written[:40]!r}. Write a whole number above 0")
    return int(written)
