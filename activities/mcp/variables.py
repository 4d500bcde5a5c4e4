"""Expanding `${...}` in an MCP file, from the worker's environment and the variables that editors define."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dawam.activities.credentials import INPUT_PREFIX

_VARIABLE = re.compile(r"\$\{(?:env:)?([^}]*?)(?::-([^}]*))?\}")
_OF_AN_OPEN_EDITOR = re.compile(r"\w+:.*|(file|relativeFile)([A-Z]\w*)?|lineNumber|selectedText|execPath")
_EDITOR_FOLDERS = (".vscode", ".cursor")


@dataclass(frozen=True)
class Variables:
    file: Path
    workspace: Path
    """The worker's workspace."""
    inputs: Any
    """The file's `inputs`, not validated. They declare the values that an editor would ask its user for."""
    on_use: Callable[[str, str, bool], None]
    """Called with the name and value of each variable that is used, and whether the file calls it a password."""

    def expand(self, text: str) -> str:
        """Raises ValueError for a variable that has no value."""
        return _VARIABLE.sub(lambda match: self._value(*match.groups()), text)

    def _value(self, name: str, default: str | None) -> str:
        declared = self._declaration(name)
        variable = _variable_of(name)
        value = os.environ.get(variable, os.environ.get(name, self._predefined().get(name, declared.get("default"))))
        if default is not None:
            value = value or default
        if isinstance(value, str):
            self.on_use(variable, value, bool(declared.get("password")))
            return value
        if name.startswith("input:"):
            raise ValueError(f"an editor would ask for ${{{name}}}, and a worker cannot. Set {variable} on the worker")
        if _OF_AN_OPEN_EDITOR.fullmatch(name):
            raise ValueError(f"only an editor knows ${{{name}}}. Write its value, or ${{NAME}} for a worker's variable")
        raise ValueError(f"the variable {name} is not set. Set it on the worker, or write ${{{name}:-default}}")

    def _declaration(self, name: str) -> dict[str, Any]:
        inputs = self.inputs if isinstance(self.inputs, list) else []
        return next((one for one in inputs if isinstance(one, dict) and f"input:{one.get('id')}" == name), {})

    def _predefined(self) -> dict[str, str]:
        above = self.file.parent.parent
        # An editor's file in the home folder serves every project, so its place does not identify one.
        is_of_a_project = self.file.parent.name in _EDITOR_FOLDERS and above != Path.home()
        project = above if is_of_a_project else self.workspace
        return {
            **dict.fromkeys(("workspaceFolder", "workspaceRoot", "cwd"), str(project)),
            **dict.fromkeys(("pathSeparator", "/"), os.sep),
            "workspaceFolderBasename": project.name,
            "userHome": str(Path.home()),
        }


def _variable_of(name: str) -> str:
    """`input:api-key` is read from DAWAM_INPUT_API_KEY."""
    if not name.startswith("input:"):
        return name
    return INPUT_PREFIX + re.sub(r"[^A-Z0-9]", "_", name.removeprefix("input:").upper())
