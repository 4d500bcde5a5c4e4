"""Reading a list of tools in an agent file, whose author may have had another harness's tools in mind."""

import re
from dataclasses import dataclass
from difflib import get_close_matches

from dawam.activities.mcp.definitions import alias
from dawam.activities.tools.files.access import UnusableFileError
from dawam.activities.workspace.file_formats import BLOCK_MARK, COMMENT
from dawam.session.settings.restrictions import is_glob

READ_ONLY = ("Read", "ViewImage", "SkillUse", "AskUser", "Sleep", "Cancel", "Agent")
"""The tools that are known to change nothing. `Agent` is one, since a child has no tool that its parent lacks."""
_BASH = ("Bash", "BashOutput", "BashInput")
_OURS = {name.lower(): (name,) for name in (*READ_ONLY, *_BASH, "Edit", "Write")} | {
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
"""The tools that a name stands for here, by its small letters."""
_FOREIGN = {"grep", "glob", "ls", "webfetch", "websearch", "todowrite", "notebookread", "notebookedit"}
_ARGUMENTS = re.compile(r"\((?:[^()\n]|\([^()\n]*\))*\)")
_TOOL = re.compile(r"([\w*?][\w*?./-]{0,200})(\(\))?", re.ASCII)


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    in_part: bool
    """Whether the file names only some uses of it, as in `Bash(git status:*)`."""


def read_tools(field: str, source: str) -> list[Tool]:
    """The tools of a comma string or a YAML list. YAML itself would refuse `*`, and cut `[Bash(a, b)]` in two."""
    text = _ARGUMENTS.sub(lambda match: "" if match[0] == "(*)" else "()", source)
    text = BLOCK_MARK.sub("", COMMENT.sub("", text)).strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    text = " ".join(re.sub("[\"'`]", "", text).replace("\n", ",").split()).replace(" ()", "()")
    if text.lower() in ("all", "all tools"):
        return [Tool("*", in_part=False)]
    if text.lower() in ("none", "null", "~"):
        return []
    tools = []
    for item in re.split("[,;]", text):
        words = item.strip().removeprefix("- ").split()
        for word in words:
            match = _TOOL.fullmatch(word.removesuffix("."))
            # Spaces also part the words of `all except Bash`, which must not grant Bash.
            if not match or (len(words) > 1 and not _is_familiar(match[1])):
                raise UnusableFileError(f"its {field} has {item.strip()[:60]!r}. Write names with commas between them")
            tools.append(Tool(match[1], in_part=bool(match[2])))
    return tools


def granted(tools: list[Tool]) -> tuple[str, ...]:
    """No rule here can hold a tool to some arguments, so one that is granted in part is not granted."""
    return tuple(dict.fromkeys(name for tool in tools if not tool.in_part for name in _patterns(tool.name)))


def taken_away(tools: list[Tool]) -> tuple[str, ...]:
    """All that the names may mean, even if one is in the wrong case or a letter is amiss."""
    names: list[str] = []
    for tool in tools:
        names += _patterns(tool.name)
        small = tool.name.lower()
        if small not in _OURS and small not in _FOREIGN:
            names += _patterns(small)
            names += [name for close in get_close_matches(small, _OURS, 1, 0.75) for name in _OURS[close]]
            if is_glob(small):
                names.append(small.capitalize())
    return tuple(dict.fromkeys(names))


def _patterns(name: str) -> tuple[str, ...]:
    """The name as written always counts too, since the host may have a tool of its own that is called so."""
    if not name.startswith("mcp__"):
        return (name, *_OURS.get(name.lower(), ()))
    server, _, tool = name.removeprefix("mcp__").partition("__")
    tool = tool or "*"
    if is_glob(server):
        return (f"mcp__{server}__{tool}", name)
    return f"mcp__{server}__{tool}", (alias(server, "") + tool if is_glob(tool) else alias(server, tool))


def _is_familiar(name: str) -> bool:
    return name.lower() in _OURS or name.lower() in _FOREIGN or name.startswith("mcp__")
