"""Reading the `ask` and `deny` rules of Claude Code's settings files. `allow` is ignored: a file can only tighten."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ValidationError

from dawam.activities.sandbox.guard import RULE_FILES
from dawam.activities.tools.files.access import FileScope, UnusableFileError, folders_down_to, open_file
from dawam.session.errors import UsageError
from dawam.session.record import explain
from dawam.session.settings.configuration import RuleLists
from dawam.session.settings.restrictions import BASH, ON_PATHS, parse_rule
from dawam.session.settings.rule_checks import impossible_rules
from dawam.session.text import clean

from .file_formats import plain_json

MAX_RULES = 1000
_OUR_NAMES = {"MultiEdit": "Edit", "NotebookEdit": "Edit", "Task": "Agent", "Skill": "SkillUse"}

_Rules = Annotated[list[str], BeforeValidator(lambda rules: [rules] if isinstance(rules, str) else rules or [])]


class _Permissions(BaseModel):
    ask: _Rules = []
    deny: _Rules = []


class _File(BaseModel):
    permissions: _Permissions | None = None


def read_rules(workspace: Path, top: Path | None, scope: FileScope) -> tuple[RuleLists | None, list[str]]:
    """The user's rules and those of each folder from `top` to the workspace, with warnings. Raises UsageError."""
    folders = folders_down_to(workspace, top, scope)
    if scope.personal:
        folders.insert(0, (Path.home(), FileScope()))
    found: dict[str, dict[str, None]] = {"ask": {}, "deny": {}}
    warnings = []
    for path, file_scope in ((folder / name, file_scope) for folder, file_scope in folders for name in RULE_FILES):
        if not os.path.lexists(path):
            continue
        folder = workspace if path.parents[1] == Path.home() else path.parents[1]
        for policy, written in _read(path, workspace, file_scope).model_dump().items():
            for rule in (rule for one in written for rule in _translate_rule(clean(one).strip(), folder, workspace)):
                if not impossible_rules([rule]):
                    found[policy][rule] = None
                elif wider := _wider(rule):
                    found["ask"][wider] = None
                    warnings.append(
                        clean(f"{path}: Dawam cannot match the rule {rule[:200]!r}, so it asks for {wider}")
                    )
    if sum(map(len, found.values())) > MAX_RULES:
        raise UsageError(f"the settings files of {workspace} in .claude have over {MAX_RULES} rules. Remove some")
    lists = RuleLists(ask=tuple(found["ask"]) or None, deny=tuple(found["deny"]) or None)
    return lists if lists != RuleLists() else None, warnings


def _read(path: Path, workspace: Path, scope: FileScope) -> _Permissions:
    """A file that cannot be read stops the session, since going on would drop its rules."""
    try:
        with open_file(path, workspace, scope) as file:
            text = plain_json(file.read(2**20))
        return _File.model_validate(json.loads(text if text.strip() else "{}")).permissions or _Permissions()
    except ValidationError as error:
        cause = explain(error)
    except (UnusableFileError, ValueError, RecursionError) as error:
        cause = str(error)
    raise UsageError(f"cannot read the rules in {path}: {cause}. Mend the file, or move it away")


def _translate_rule(rule: str, folder: Path, workspace: Path) -> Iterator[str]:
    """Dawam's rules for one of Claude Code's. A relative path in the rule starts from `folder`."""
    tool, pattern = parse_rule(rule)
    tool = _OUR_NAMES.get(tool, tool)
    if tool.startswith("mcp__"):
        yield from (tool, f"{tool}__*")  # A server's name stands for all its tools.
    elif not pattern or pattern == "*":
        yield tool
    elif tool == BASH:
        yield f"{tool}({' '.join(pattern.split())})"
    elif tool in ON_PATHS and pattern.startswith("~"):
        yield f"{tool}({os.path.expanduser(pattern)})"  # noqa: PTH111
    elif tool in ON_PATHS:
        yield f"{tool}({pattern})"
        if folder != workspace and not pattern.startswith("//"):
            yield f"{tool}({folder / pattern.lstrip('/')})"
    elif tool in _OUR_NAMES.values():
        yield f"{tool}({pattern})"


def _wider(rule: str) -> str | None:
    """A rule that Dawam can match, and that covers every call that this one does."""
    tool, pattern = parse_rule(rule)
    start = re.match(r"[\w ./=:-]*", pattern or "") if tool == BASH else None
    if start and start[0].strip():
        return f"{BASH}({start[0].strip()[:200]}*)"
    name = re.match(r"\w+", tool)
    return name[0] if name else None
