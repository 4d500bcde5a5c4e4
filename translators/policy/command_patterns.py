"""When the pattern of a rule matches one command of a line."""

import re
import shlex
from dataclasses import dataclass
from functools import cached_property, lru_cache

from .common_commands import COMMON, WITH_NO_HARMFUL_OPTION, are_harmless
from .globs import matches
from .shell import ANY_TEXT, Part
from .wrappers import Words, commands_of, may_take_a_value, program_of

_HARMLESS = " ..."
"""After a common command, this stands for any harmless arguments."""


@dataclass(frozen=True)
class Command:
    part: Part
    is_plain: bool
    workspace: str

    def is_surely(self, pattern: str) -> bool:
        if not (self.is_plain and _matches_text(self.part.text, _with_star(pattern))):
            return False
        if _with_star(pattern) != pattern:
            return self._is_harmless_use_of(pattern.removesuffix(_HARMLESS))
        # The pattern must spell out any assignments, or `ls*` would cover `ls=1 rm x`.
        return pattern.startswith("".join(f"{one} " for one in self.part.assignments))

    def may_be(self, pattern: str) -> bool:
        pattern = _with_star(pattern)
        if self._commands is None or any(_matches_text(text, pattern) for text in self._spellings):
            return True
        return any(_may_match_words(words, pattern) for words in self._commands)

    def is_narrower(self, pattern: str, other: str) -> bool:
        pattern, other = _with_star(pattern), _with_star(other)
        return _matches_text(pattern, other) or ("*" not in pattern and self.is_written_out)

    @cached_property
    def is_written_out(self) -> bool:
        """Whether the line shows every word of this command, and of those that it starts."""
        has_all_words = self._commands is not None and not any(ANY_TEXT in "".join(one) for one in self._commands)
        return has_all_words and not re.search(r"[$`]", "".join(self.part.assignments))

    @property
    def suggestion(self) -> str | None:
        """The pattern that "always" adds. An exact one must mean the same the next time, and change no other rule."""
        for common in " ".join(self.part.words[:1]), " ".join(self.part.words[:2]):
            if common in COMMON and self._is_harmless_use_of(common):
                return common + _HARMLESS
        changes_folder = any(program_of(words) in ("cd", "pushd", "popd") for words in self._commands or ())
        if not self.is_written_out or self.part.has_input or changes_folder or "*" in self.part.text:
            return None
        return self.part.text

    def _is_harmless_use_of(self, common: str) -> bool:
        name = tuple(common.split())
        is_that = not self.part.assignments and self.part.words[: len(name)] == name
        glob = r"[\w./*-]+" if common in WITH_NO_HARMFUL_OPTION else r"[\w.][\w./*-]*"
        arguments = [
            # A glob gives files that are not hidden. At the start of a word it may also give what looks like an option.
            value.replace(ANY_TEXT, "_") if re.fullmatch(glob, written) else value
            for written, value in zip(self.part.words, self.part.values, strict=True)
        ]
        return is_that and are_harmless(common, arguments[len(name) :], self.workspace)

    @cached_property
    def _commands(self) -> tuple[Words, ...] | None:
        return commands_of(self.part)

    @cached_property
    def _spellings(self) -> set[str]:
        found = {self.part.text, " ".join(self.part.words), " ".join(self.part.unquoted)}
        for words in self._commands or ():
            found |= {" ".join(words), " ".join([program_of(words), *words[1:]])}
        return found


def _with_star(pattern: str) -> str:
    common = pattern.removesuffix(_HARMLESS)
    return f"{common} *" if common != pattern and common in COMMON else pattern


def _matches_text(text: str, pattern: str) -> bool:
    """An ending ` *` also stands for no arguments. Other harnesses write it `:*`."""
    others = (pattern[:-2], f"{pattern[:-2]} *") if pattern.endswith((" *", ":*")) else ()
    return matches(text, pattern, *others)


def _may_match_words(words: Words, pattern: str) -> bool:
    """The pattern's options may stand anywhere. Its other words come in order, with any options in between."""
    program, *wanted = _words_of(pattern)
    if not (matches(program_of(words), program.lower()) or matches(words[0], program)):
        return False
    if not all(any(_may_be_option(word, one) for word in words[1:]) for one in _options(wanted)):
        return False
    operands = [program, *(one for one in wanted if not one.startswith("-"))]
    operands += ["*"] * wanted[-1].endswith("*") if wanted else []
    # How many of the operands may have been seen so far.
    counts = _past_stars({1}, operands)
    for before, word in zip(("", *words[1:]), words[1:], strict=False):
        is_skippable = word.startswith(("-", "+", ANY_TEXT)) or may_take_a_value(before)
        following = set()
        for count in counts:
            upcoming = operands[count] if count < len(operands) else None
            if is_skippable or operands[count - 1].endswith("*") or (upcoming or "").startswith("*"):
                following.add(count)
            # A word that bash fills in may become several.
            while count < len(operands) and _may_be(word, operands[count]):
                following.add(count := count + 1)
                if ANY_TEXT not in word:
                    break
        counts = _past_stars(following, operands)
    return len(operands) in counts


def _past_stars(counts: set[int], operands: list[str]) -> set[int]:
    """A star by itself also stands for no word."""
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
    """`-rf` is also `-r` and `-f`."""
    options = []
    for word in wanted:
        if letters := re.fullmatch(r"-([a-zA-Z]{2,3})\*?", word):
            options += [f"-{letter}" for letter in letters[1]]
        elif word.startswith("-"):
            options.append(word)
    return options


def _may_be_option(word: str, option: str) -> bool:
    name, bare = word.partition("=")[0], option.rstrip("*")
    is_among_letters = len(bare) == 2 and bool(re.fullmatch(r"-[a-zA-Z]+", word)) and bare[1] in word[1:]
    is_abbreviated = len(name) > 2 and name.startswith("--") and name == word and bare.startswith(name)
    return is_among_letters or is_abbreviated or _may_be(word, option) or _may_be(name, option)


def _may_be(word: str, pattern: str) -> bool:
    if ANY_TEXT not in word:
        return matches(word, pattern)
    # It may match unless what is known of its start or its end says otherwise.
    (start, *_, end), pieces = word.split(ANY_TEXT), pattern.split("*")
    has_star = len(pieces) > 1
    starts_so = pieces[0].startswith(start) or (has_star and start.startswith(pieces[0]))
    return starts_so and (pieces[-1].endswith(end) or (has_star and end.endswith(pieces[-1])))
