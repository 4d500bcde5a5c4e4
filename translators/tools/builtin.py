"""The list of built-in tools, and the choice of which tools a worker exposes.

A built-in tool has two halves. Its translator runs in workflow code: it validates a call, and describes it as `Work`.
Its executor runs in an activity, and does the I/O. To add one:

1. Write the translator in this folder, and list it below in `DEFAULT_TOOLS` or `OPT_IN_TOOLS`. The model reads the
   docstring and the fields' descriptions. The type is stored in logs, so it can never change.

       COUNT_LINES = "dawam/count-lines"

       class CountLines(BaseModel):
           '''Count the lines of a text file.'''

           path: str = Field(description="Absolute, or relative to the workspace")

       class CountLinesTranslator(ModelTranslator[CountLines]):
           name = "CountLines"
           arguments = CountLines

           def plan(self, call: CountLines) -> list[Work]:
               # Set retry_safe only if running it twice does no harm.
               return [Work(type=COUNT_LINES, input=call.model_dump(), retry_safe=True)]

2. Add its type to `TOOL_OF_TYPE` below. If it changes nothing, add it to `READING_TOOLS` too.
3. Write and list the executor, as `activities/tools/builtin.py` shows.
4. If it takes a path, or does anything else that a command could, the permission rules must know that. Otherwise a
   model could use it to get round `--deny Bash` or `--deny 'Read(.env)'`:
   - Add it to `_FILE_TOOLS` below, and to `LIKE_BASH` in `session/settings/restrictions.py`.
   - For a path, also add it to `TOOLS_WITH_A_PATH` in `translators/policy/call.py`, and name the tool whose rules it
     inherits in `_INHERITS_RULES_OF` in `translators/policy/decision.py`. The rules take a path to be a file, so
     `Read(keys/*)` does not match the folder `keys` itself.
5. Describe it in `docs/builtin-tools.md`, and in `docs/rules.md` if step 4 applied. Test it with
   `bench.call("CountLines", path="a")`, as in `tests/operations/test_file_tools.py`.

Two things are optional. `_WORKSPACE_TOOLS` in `session/context/prompt.py` makes the prompt say where the workspace is.
And front ends show any tool's arguments and result, but may give yours a special display: see `frontends/cli/render/`,
`frontends/acp/updates.py` and `frontends/web/page/call.js`.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from dawam.session.calls.operations import BASH, EDIT, READ, WRITE
from dawam.translators.base import Translator

from .bash import BASH_INPUT, BASH_OUTPUT, BashInputTranslator, BashOutputTranslator, BashTranslator
from .files import (
    ATTACH,
    SKILL_USE,
    VIEW_IMAGE,
    AttachTranslator,
    EditTranslator,
    ReadTranslator,
    SkillUseTranslator,
    ViewImageTranslator,
    WriteTranslator,
)
from .in_workflow import AgentTranslator, AskUserTranslator, CancelTranslator, SleepTranslator

_WITH_BASH: tuple[Translator, ...] = (BashOutputTranslator(), BashInputTranslator())
"""Exposing Bash exposes these too."""
_FILE_TOOLS: tuple[Translator, ...] = (ReadTranslator(), EditTranslator(), WriteTranslator(), AttachTranslator())
"""These do what a command could, so a glob exposes them only together with Bash."""

DEFAULT_TOOLS: tuple[Translator, ...] = (
    BashTranslator(),
    *_WITH_BASH,
    *_FILE_TOOLS,
    ViewImageTranslator(),
    SkillUseTranslator(),
    CancelTranslator(),
)
"""What a worker exposes if it has no `expose` setting and the application gives it no tools."""

OPT_IN_TOOLS: tuple[Translator, ...] = (AgentTranslator(), AskUserTranslator(), SleepTranslator())
"""These can hold up an unattended session for days, or multiply its cost. So they must be asked for by name."""

TOOL_OF_TYPE = {
    BASH: BashTranslator.name,
    BASH_OUTPUT: BashOutputTranslator.name,
    BASH_INPUT: BashInputTranslator.name,
    READ: ReadTranslator.name,
    EDIT: EditTranslator.name,
    WRITE: WriteTranslator.name,
    ATTACH: AttachTranslator.name,
    SKILL_USE: SkillUseTranslator.name,
    VIEW_IMAGE: ViewImageTranslator.name,
}
"""The tool behind each type of operation that a host runs."""

READING_TOOLS = (ReadTranslator.name, ViewImageTranslator.name, AttachTranslator.name, SkillUseTranslator.name)
"""The tools that only read files. Read-only agents get them, and undo and editors know that they change nothing."""


class Toolbox:
    """The built-in tools and the application's `own`. One of its own replaces a built-in tool of the same name."""

    def __init__(self, own: Sequence[Translator], *, has_own_manager: bool = False) -> None:
        self._has_own_manager = has_own_manager
        self._default = own or DEFAULT_TOOLS
        self.known = {tool.definition.name: tool for tool in (*DEFAULT_TOOLS, *OPT_IN_TOOLS, *own)}

    def unknown(self, patterns: Sequence[str]) -> list[str]:
        """The patterns that match no tool."""
        return [pattern for pattern in patterns if not any(fnmatchcase(name, pattern) for name in self.known)]

    def exposed(self, patterns: Sequence[str] | None, also: Sequence[str]) -> list[Translator]:
        """The tools that these names and globs select, or the default ones if `patterns` is None.

        `also` names the opt-in tools that are to be treated like the others: they are defaults, and globs match them.
        """
        found = self._matching(patterns, also)
        if _has_bash(found) and not self._has_own_manager:
            return found
        # No command can reach this disk, or the application's own manager may keep commands away from it. So a file
        # tool needs its exact name. A glob such as `Edit*` may be meant for the application's tools.
        return [tool for tool in found if tool not in _FILE_TOOLS or tool.definition.name in (patterns or ())]

    def _matching(self, patterns: Sequence[str] | None, also: Sequence[str]) -> list[Translator]:
        if patterns is None:
            return [*self._default, *(self.known[name] for name in also if self.known[name] in OPT_IN_TOOLS)]
        selected = []
        for name, tool in self.known.items():
            globs_apply = tool not in OPT_IN_TOOLS or name in also
            if name in patterns or (globs_apply and any(fnmatchcase(name, glob) for glob in patterns)):
                selected.append(tool)
        if _has_bash(selected):
            selected += _WITH_BASH
        return [tool for tool in self.known.values() if tool in selected]


def _has_bash(tools: Sequence[Translator]) -> bool:
    return any(isinstance(tool, BashTranslator) for tool in tools)
