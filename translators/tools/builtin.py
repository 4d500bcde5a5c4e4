"""The built-in tools, and which of a worker's tools it exposes."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from dawam.translators.base import Translator

from .bash import BashInputTranslator, BashOutputTranslator, BashTranslator
from .files import EditTranslator, ReadTranslator, SkillUseTranslator, ViewImageTranslator, WriteTranslator
from .in_workflow import AgentTranslator, AskUserTranslator, CancelTranslator, SleepTranslator


class Toolbox:
    """A host's own tool keeps its name, even if a built-in one has the same."""

    def __init__(self, own: Sequence[Translator], *, has_own_manager: bool = False) -> None:
        self._has_own_manager = has_own_manager
        self._with_bash: list[Translator] = [BashOutputTranslator(), BashInputTranslator()]
        self._files: list[Translator] = [ReadTranslator(), EditTranslator(), WriteTranslator()]
        others: list[Translator] = [ViewImageTranslator(), SkillUseTranslator(), CancelTranslator()]
        usual = [BashTranslator(), *self._with_bash, *self._files, *others]
        # These can hold an unattended session up for days, or multiply its cost. So no glob brings them.
        self._by_name: list[Translator] = [AgentTranslator(), AskUserTranslator(), SleepTranslator()]
        self._default = own or usual
        self.known = {one.definition.name: one for one in (*usual, *self._by_name, *own)}

    def unknown(self, patterns: Sequence[str]) -> list[str]:
        return [pattern for pattern in patterns if not any(fnmatchcase(name, pattern) for name in self.known)]

    def exposed(self, patterns: Sequence[str] | None, also: Sequence[str]) -> list[Translator]:
        """`also` names the tools that join the default ones, and that a glob may match."""
        found = self._matching(patterns, also)
        # The file tools do what a command could. A glob such as `Edit*` may be meant for the host's own tools, and its
        # own manager may keep commands away from this disk. Then only their names bring them.
        if any(isinstance(one, BashTranslator) for one in found) and not self._has_own_manager:
            return found
        return [one for one in found if one not in self._files or one.definition.name in (patterns or ())]

    def _matching(self, patterns: Sequence[str] | None, also: Sequence[str]) -> list[Translator]:
        if patterns is None:
            return [*self._default, *(self.known[name] for name in also if self.known[name] in self._by_name)]
        named = [
            one
            for name, one in self.known.items()
            if name in patterns
            or ((one not in self._by_name or name in also) and any(fnmatchcase(name, glob) for glob in patterns))
        ]
        brought = self._with_bash if any(isinstance(one, BashTranslator) for one in named) else []
        return [one for one in self.known.values() if one in (*named, *brought)]
