"""Matches a rule's pattern against one command of a line.

For an `allow`, the pattern must match the command's text as it is written, and the whole line must be plain (see
`shell.py`). For an `ask` or `deny`, it is enough that the pattern may match the command or any command that it starts,
in any spelling, with options in any place, and whatever bash fills in for variables and globs.
"""

import re
import shlex
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

from .common_commands import COMMON, WITH_NO_HARMFUL_OPTION, are_harmless
from .patterns import matches
from .shell import ANY_TEXT, Part
from .wrappers import Words, commands_of, may_take_a_value, program_of

_HARMLESS = " ..."
"""After a common command, this stands for any harmless arguments."""


@dataclass(frozen=True)
class Command:
    """One command of a line, as a `Subject`."""

    part: Part
    line_is_plain: bool
    workspace: str

    def surely_matches(self, pattern: str) -> bool:
        with_star = _dots_as_star(pattern)
        if not (self.line_is_plain and _matches_text(self.part.text, with_star)):
            return False
        if with_star != pattern:
            return self._is_harmless_use_of(pattern.removesuffix(_HARMLESS))
        # The pattern must spell out any assignments, or `ls*` would cover `ls=1 rm x`.
        return pattern.startswith("".join(f"{one} " for one in self.part.assignments))

    def may_match(self, pattern: str) -> bool:
        if self._commands is None:
            return True  # It starts a program that the line does not name.
        pattern = _dots_as_star(pattern)
        if any(_matches_text(text, pattern) for text in self._spellings):
            return True
        return any(_may_match_words(words, pattern) for words in self._commands)

    def is_within(self, allowed: str, asked: str) -> bool:
        allowed, asked = _dots_as_star(allowed), _dots_as_star(asked)
        allows_only_this_command = "*" not in allowed and self.is_written_out
        return _matches_text(allowed, asked) or allows_only_this_command

    @cached_property
    def is_written_out(self) -> bool:
        """Whether the line shows every word of this command, and of the commands that it starts."""
        if self._commands is None or any(ANY_TEXT in "".join(words) for words in self._commands):
            return False
        return not re.search(r"[$`]", "".join(self.part.assignments))

    @property
    def suggestion(self) -> str | None:
        """A common command with any harmless arguments, or else exactly this command."""
        for common in " ".join(self.part.words[:1]), " ".join(self.part.words[:2]):
            if common in COMMON and self._is_harmless_use_of(common):
                return common + _HARMLESS
        may_differ_next_time = not self.is_written_out or self.part.has_input
        # A change of folder would change what the paths in other allowed commands mean.
        changes_folder = any(program_of(words) in ("cd", "pushd", "popd") for words in self._commands or ())
        if may_differ_next_time or changes_folder or "*" in self.part.text:
            return None
        return self.part.text

    def _is_harmless_use_of(self, common: str) -> bool:
        name = tuple(common.split())
        if self.part.assignments or self.part.words[: len(name)] != name:
            return False
        # A glob gives only files that are not hidden, so it is judged like an ordinary name. But a glob that begins
        # with `*` could also give a file whose name looks like an option.
        safe_glob = r"[\w./*-]+" if common in WITH_NO_HARMFUL_OPTION else r"[\w.][\w./*-]*"
        values = [
            value.replace(ANY_TEXT, "_") if re.fullmatch(safe_glob, written) else value
            for written, value in zip(self.part.words, self.part.values, strict=True)
        ]
        return are_harmless(common, values[len(name) :], self.workspace)

    @cached_property
    def _commands(self) -> tuple[Words, ...] | None:
        return commands_of(self.part)

    @cached_property
    def _spellings(self) -> set[str]:
        """The command with and without assignments, quotes and its program's folder, and the commands it starts."""
        found = {self.part.text, " ".join(self.part.words), " ".join(self.part.unquoted)}
        for words in self._commands or ():
            found |= {" ".join(words), " ".join([program_of(words), *words[1:]])}
        return found


def _dots_as_star(pattern: str) -> str:
    """`ls ...` becomes `ls *`. The dots are special only after a common command."""
    common = pattern.removesuffix(_HARMLESS)
    return f"{common} *" if common != pattern and common in COMMON else pattern


def _matches_text(text: str, pattern: str) -> bool:
    """A final ` *` also matches no arguments at all. Other harnesses write it as `:*`."""
    if pattern.endswith((" *", ":*")):
        start = pattern[:-2]
        return matches(text, pattern, start, f"{start} *")
    return matches(text, pattern)


def _may_match_words(words: Words, pattern: str) -> bool:
    """The pattern's options may stand anywhere in the command. Its other words must come in order."""
    program, *wanted = _words_of(pattern)
    arguments = words[1:]
    if not (matches(program_of(words), program.lower()) or matches(words[0], program)):
        return False
    if not all(any(_may_be_option(word, option) for word in arguments) for option in _options(wanted)):
        return False
    operands = [program, *(word for word in wanted if not word.startswith("-"))]
    if wanted and wanted[-1].endswith("*"):
        operands.append("*")
    return _may_match_operands(arguments, operands)


def _may_match_operands(arguments: Words, operands: list[str]) -> bool:
    """Whether the arguments may match the pattern's operands, of which the first is the program and has matched.

    An argument can often be read in several ways: the `push` of `git -C push` may be an operand or the option's value.
    So all readings are followed at once. `counts` holds, for each reading, how many operands have matched so far.
    """
    counts = _past_stars({1}, operands)
    for before, word in pairwise(("", *arguments)):
        may_be_option_or_value = word.startswith(("-", "+", ANY_TEXT)) or may_take_a_value(before)
        following = set()
        for count in counts:
            upcoming = operands[count] if count < len(operands) else ""
            may_fall_under_star = operands[count - 1].endswith("*") or upcoming.startswith("*")
            if may_be_option_or_value or may_fall_under_star:
                following.add(count)
            while count < len(operands) and _may_match_word(word, operands[count]):
                count += 1
                following.add(count)
                if ANY_TEXT not in word:
                    break  # Only a word that bash fills in can become several words.
        counts = _past_stars(following, operands)
    return len(operands) in counts


def _past_stars(counts: set[int], operands: list[str]) -> set[int]:
    """Add the readings in which an operand that is just `*` matches no word."""
    for count, operand in enumerate(operands):
        if count in counts and operand == "*":
            counts.add(count + 1)
    return counts


@lru_cache(maxsize=4096)
def _words_of(pattern: str) -> Words:
    pattern = re.sub(r":\*$", " *", pattern)
    try:
        return tuple(shlex.split(pattern)) or ("",)
    except ValueError:
        return tuple(pattern.split())


def _options(wanted: list[str]) -> list[str]:
    """The options among a pattern's words, with `-rf` split into `-r` and `-f`."""
    options = []
    for word in wanted:
        if letters := re.fullmatch(r"-([a-zA-Z]{2,3})\*?", word):
            options += [f"-{letter}" for letter in letters[1]]
        elif word.startswith("-"):
            options.append(word)
    return options


def _may_be_option(word: str, option: str) -> bool:
    """Whether a command's word may give a pattern's option, as `-rf` gives `-f` and `--forc` gives `--force`."""
    name, bare = word.partition("=")[0], option.rstrip("*")
    is_among_letters = len(bare) == 2 and bool(re.fullmatch(r"-[a-zA-Z]+", word)) and bare[1] in word[1:]
    is_abbreviated = len(name) > 2 and name.startswith("--") and name == word and bare.startswith(name)
    return is_among_letters or is_abbreviated or _may_match_word(word, option) or _may_match_word(name, option)


def _may_match_word(word: str, pattern: str) -> bool:
    if ANY_TEXT not in word:
        return matches(word, pattern)
    # Part of the word is unknown. It may match unless its known start or its known end rules that out.
    start, *_, end = word.split(ANY_TEXT)
    pieces = pattern.split("*")
    has_star = len(pieces) > 1
    start_fits = pieces[0].startswith(start) or (has_star and start.startswith(pieces[0]))
    end_fits = pieces[-1].endswith(end) or (has_star and end.endswith(pieces[-1]))
    return start_fits and end_fits
