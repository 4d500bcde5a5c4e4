"""Parsing a list of tools in an agent file, which may have been written for another harness."""

import re
from dataclasses import dataclass
from difflib import get_close_matches

from dawam.activities.mcp.definitions import alias
from dawam.activities.tools.files.access import UnusableFileError
from dawam.activities.workspace.file_formats import BLOCK_MARK, COMMENT
from dawam.session.settings.restrictions import is_glob
from dawam.translators.tools.builtin import READING_TOOLS

READ_ONLY = (*READING_TOOLS, "AskUser", "Sleep", "Cancel", "Agent")
"""The tools that are known to change nothing. `Agent` is one, since a child has no tool that its parent lacks."""
_BASH = ("Bash", "BashOutput", "BashInput")
_BUILT_IN_TOOLS = {name.lower(): (name,) for name in (*READ_ONLY, *_BASH, "Edit", "Write")} | {
    "bash": _BASH,
    "shell": _BASH,
    "read": ("Read", "ViewImage"),
    "multiedit": ("Edit",),
    "task": ("Agent",),
    "askuserquestion": ("AskUser",),
    "skill": ("SkillUse",),
    "killshell": ("Cancel",),
    "killbash": ("Cancel",),
    "taskstop": ("Cancel",),
}
"""The built-in tools that each name stands for. The names are in lower case."""
_FOREIGN = {"grep", "glob", "ls", "webfetch", "websearch", "todowrite", "notebookread", "notebookedit"}
"""Tools of other harnesses that Dawam does not have."""
_ARGUMENTS = re.compile(r"\((?:[^()\n]|\([^()\n]*\))*\)")
_TOOL = re.compile(r"([\w*?][\w*?./-]{0,200})(\(\))?", re.ASCII)


@dataclass(frozen=True, slots=True)
class ListedTool:
    name: str
    is_partial: bool
    """Whether the file names only some uses of the tool, as in `Bash(git status:*)`."""


def parse_tools(field: str, source: str) -> list[ListedTool]:
    """Parse a comma-separated string or a YAML list. YAML would refuse `*`, and split `[Bash(a, b)]` in two."""
    text = _ARGUMENTS.sub(lambda match: "" if match[0] == "(*)" else "()", source)
    text = BLOCK_MARK.sub("", COMMENT.sub("", text)).strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    text = " ".join(re.sub("[\"'`]", "", text).replace("\n", ",").split()).replace(" ()", "()")
    if text.lower() in ("all", "all tools"):
        return [ListedTool("*", is_partial=False)]
    if text.lower() in ("none", "null", "~"):
        return []
    tools = []
    for item in re.split("[,;]", text):
        words = item.strip().removeprefix("- ").split()
        for word in words:
            match = _TOOL.fullmatch(word.removesuffix("."))
            # Spaces may separate only known tools, or `all except Bash` would grant Bash.
            if not match or (len(words) > 1 and not _is_familiar(match[1])):
                raise UnusableFileError(f"its {field} has {item.strip()[:60]!r}. Write names with commas between them")
            tools.append(ListedTool(match[1], is_partial=bool(match[2])))
    return tools


def granted(tools: list[ListedTool]) -> tuple[str, ...]:
    """The patterns to grant. A file cannot limit a tool's arguments, so a partial grant gives nothing."""
    return tuple(dict.fromkeys(name for tool in tools if not tool.is_partial for name in _patterns(tool.name)))


def denied(tools: list[ListedTool]) -> tuple[str, ...]:
    """The patterns to deny: all that the names may mean, even with the wrong case or a typing error."""
    names: list[str] = []
    for tool in tools:
        names += _patterns(tool.name)
        lower = tool.name.lower()
        if lower not in _BUILT_IN_TOOLS and lower not in _FOREIGN:
            names += _patterns(lower)
            names += [
                name for close in get_close_matches(lower, _BUILT_IN_TOOLS, 1, 0.75) for name in _BUILT_IN_TOOLS[close]
            ]
            if is_glob(lower):
                names.append(lower.capitalize())
    return tuple(dict.fromkeys(names))


def _patterns(name: str) -> tuple[str, ...]:
    """The patterns for one name. The name as written counts too, since the application may have a tool of that name."""
    if not name.startswith("mcp__"):
        return (name, *_BUILT_IN_TOOLS.get(name.lower(), ()))
    server, _, tool = name.removeprefix("mcp__").partition("__")
    tool = tool or "*"
    if is_glob(server):
        return (f"mcp__{server}__{tool}", name)
    return f"mcp__{server}__{tool}", (alias(server, "") + tool if is_glob(tool) else alias(server, tool))


def _is_familiar(name: str) -> bool:
    return name.lower() in _BUILT_IN_TOOLS or name.lower() in _FOREIGN or name.startswith("mcp__")
