"""A call as the rules see it: its commands or its file, and whether it needs the sandbox or asks to leave it.

All of this is read from the call's planned work and not from its arguments. The work is what would really run, and the
session's state keeps it however long it is.
"""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from dawam.session.calls.operations import BASH as BASH_OPERATION
from dawam.session.calls.operations import Work
from dawam.session.settings.restrictions import BASH, LIKE_BASH, ON_PATHS
from dawam.translators.tools.bash import BASH_INPUT
from dawam.translators.tools.builtin import TOOL_OF_TYPE

from .command_patterns import Command
from .path_patterns import File, absolute
from .patterns import Subject
from .shell import read_line

VIEW_IMAGE_TOOL = "ViewImage"
TOOLS_WITH_A_PATH = (*ON_PATHS, VIEW_IMAGE_TOOL, "Attach")
_LONGEST_PATH = 4096


@dataclass(frozen=True)
class PlannedCall:
    tool: str
    is_built_in: bool
    """False for an application's own tool, even if it has the name of a built-in one."""
    work: Sequence[Work]
    workspace: str

    @property
    def text(self) -> str | None:
        """The command line, the typed text or the path of a built-in tool's call."""
        if not self.is_built_in or self.tool not in (BASH, *TOOLS_WITH_A_PATH, *LIKE_BASH) or len(self.work) != 1:
            return None
        value = self.work[0].input
        if isinstance(value, dict):
            value = value.get("path" if self.tool in TOOLS_WITH_A_PATH else "command")
        return value if isinstance(value, str) else None

    @cached_property
    def subjects(self) -> list[Subject] | None:
        """The commands or the file that patterns are matched against. None if the call is unreadable."""
        text = self.text
        if text is None:
            return None
        if self.tool in TOOLS_WITH_A_PATH:
            # Only the host knows where `~` is.
            if text.startswith("~") or len(text) > _LONGEST_PATH:
                return None
            return [File(absolute(text, self.workspace), self.workspace)]
        line = read_line(text)
        if line is None:
            return None
        return [Command(part, line.is_plain, self.workspace) for part in line.parts]

    @property
    def command_line(self) -> str | None:
        """The whole line, if the work is one Bash operation."""
        match self.work:
            case [Work(type=kind, input=dict(arguments))] if kind == BASH_OPERATION:
                return str(arguments["command"]).strip()
        return None

    @property
    def asks_to_leave_sandbox(self) -> bool:
        return any(part.unsandboxed for part in self.work)

    @property
    def needs_sandbox(self) -> bool:
        """Whether only a sandbox would make this call safe.

        That is so for every command, and for a file tool that goes outside the workspace or to a dotfile. Keys and
        hooks are kept in dotfiles.
        """
        for part in self.work:
            if part.type in (BASH_OPERATION, BASH_INPUT):
                return True
            if TOOL_OF_TYPE.get(part.type) in TOOLS_WITH_A_PATH and isinstance(part.input, dict):
                path = str(part.input.get("path"))
                relative = posixpath.relpath(posixpath.join(self.workspace, path), self.workspace)
                is_dotfile_or_outside = "/." in f"/{relative}"  # A path outside begins with `..`.
                if self.workspace == "/" or path.startswith("~") or is_dotfile_or_outside:
                    return True
        return False
