"""Finds the commands that one command starts, such as the `rm x` of `sudo -u me sh -c 'rm x'`.

A wrapper is a program that runs its arguments as another command, as `sudo` and `timeout` do. We seldom know which of a
wrapper's options take a value. So the word after an option is tried both as its value and as the program. That finds
too many commands rather than too few, which is the safe side for the `ask` and `deny` rules that use the result.
"""

import posixpath
import re
import shlex
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise, takewhile

from .shell import ANY_TEXT, ANY_WORDS, Part, read_line

Words = tuple[str, ...]
"""A program and its arguments, as `Part.values` gives them."""

_MOST_COMMANDS = 200
_MOST_CHARACTERS = 50_000
_SHELLS = {"ash", "bash", "csh", "dash", "fish", "ksh", "mksh", "rbash", "script", "sh", "su", "tcsh", "zsh"}
_WRAPPERS = {
    *("arch", "builtin", "bunx", "busybox", "bwrap", "caffeinate", "chronic", "command", "doas", "env", "exec"),
    *("fakeroot", "firejail", "ionice", "ltrace", "nice", "nohup", "npx", "nsenter", "parallel", "pkexec", "prlimit"),
    *("runuser", "setpriv", "setsid", "stdbuf", "strace", "sudo", "systemd-run", "time", "trap", "unbuffer"),
    *("unshare", "uvx", "valgrind", "watch", "xargs", "xvfb-run"),
}
_WRAPPERS_WITH_AN_OPERAND = {"chroot", "chrt", "flock", "gosu", "gtimeout", "ssh", "taskset", "timeout"}
_RUNS_WHAT_FOLLOWS = {
    **dict.fromkeys(("conda", "hatch", "micromamba", "pdm", "pipenv", "pipx", "pixi", "poetry", "uv"), ("run",)),
    **dict.fromkeys(("bundle", "npm", "pnpm", "yarn"), ("exec", "dlx")),
    **dict.fromkeys(("fd", "fdfind"), ("-x", "-X", "--exec", "--exec-batch")),
    "git": ("foreach", "--exec"),
}
"""For each program, the words after which it runs the rest as a command, as in `uv run pytest`."""
_OPTIONS_WITH_NO_VALUE = {
    "env": r"-i",
    "sudo": r"-[EHbn]+",
    "time": r"-[pv]",
    "xargs": r"-[0oprtx]+|-[EIJLPadns].+|--null|--verbose",
}
"""Without these, the `wc` of `xargs -0 wc` could be a value of `-0`, and the program could come from the input."""
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")
_GIT_OPTIONS_WITH_A_VALUE = ("-C", "-m", "-am", "--git-dir", "--work-tree")
_SHELL_SYNTAX = re.compile(r"""[\s;&|<>()$`'"\\]""")


class _UnknownProgramError(Exception):
    """The command may start a program that the line does not name."""


@lru_cache(maxsize=512)
def commands_of(part: Part) -> tuple[Words, ...] | None:
    """The command itself, and all that it may start. None if the line does not name them all, or they are too many."""
    if re.search(r"GIT_CONFIG\w*=\W*alias\.", part.text):
        return None  # A git alias that is defined in the environment can stand for anything.
    found = [part.values] if part.values else []
    # An argument may itself be a line with a pipe or an input, as in `sh -c 'cat x | sh'`.
    has_input = part.has_input or any("|" in word or "<" in word for word in part.values)
    characters = 0
    try:
        for words in found:  # The loop appends to this list.
            for started in _started_by(words, has_input=has_input):
                characters += sum(map(len, started))
                if len(found) > _MOST_COMMANDS or characters > _MOST_CHARACTERS:
                    return None
                if started and started not in found:
                    found.append(started)
    except _UnknownProgramError:
        return None
    return tuple(map(_with_git_values_filled, found))


def program_of(words: Words) -> str:
    """The program's name without its folder. It is in lower case, since some file systems ignore case."""
    return posixpath.basename(words[0]).lower()


def may_take_a_value(word: str) -> bool:
    """Whether the word may be an option whose value is the next word."""
    has_none = "=" in word or re.fullmatch(r"--no-.*|-[a-zA-Z]\d+", word)
    return word.startswith(("-", "+", ANY_TEXT)) and not has_none


def _started_by(words: Words, *, has_input: bool) -> Iterator[Words]:
    """The commands that this command may start directly."""
    program, rest = program_of(words), words[1:]
    if ANY_TEXT in program:
        raise _UnknownProgramError
    if program in _SHELLS or program in ("source", "."):
        yield from _of_shell(program, rest, has_input=has_input)
    elif program == "eval":
        yield from _of_line(" ".join(rest).removeprefix("-- "))
    elif program == "alias":
        for word in rest:
            if "=" in word:
                yield from _of_line(word.partition("=")[2], (ANY_WORDS,))
    elif program == "find":
        yield from _of_find(rest)
    elif program in ("xargs", "parallel"):
        yield from _of_wrapper(program, _with_input(rest))
    elif program == "command" and rest[:1] in (("-v",), ("-V",)):
        return  # This only looks the program up.
    elif program in _WRAPPERS or program in _WRAPPERS_WITH_AN_OPERAND:
        yield from _of_wrapper(program, rest)
        if program in ("sudo", "doas") and rest[-1:] in (("-s",), ("-i",)):
            yield ("sh",)
    elif program.startswith("git-"):
        yield ("git", program.removeprefix("git-"), *rest)
    else:
        keywords = _RUNS_WHAT_FOLLOWS.get(program, ())
        if program == "git":
            if "rebase" in rest:
                keywords += ("-x",)
            if "bisect" in rest:
                keywords += ("run",)
            yield from _of_git_settings(rest)
        for index, word in enumerate(rest):
            keyword, _, value = word.partition("=")
            if keyword in keywords and value:
                yield from _of_line(value)
            elif keyword in keywords:
                yield from _of_wrapper(program, rest[index + 1 :])


def _of_line(text: str, arguments: Words = ()) -> Iterator[Words]:
    """The commands of a text that a shell would read, with these arguments added at its end."""
    if ANY_TEXT in text:
        raise _UnknownProgramError
    written = ("$X" if ANY_TEXT in word else shlex.quote(word) for word in arguments)
    line = read_line(" ".join([text, *written]))
    if line is None:
        raise _UnknownProgramError
    return (part.values for part in line.parts)


def _of_wrapper(wrapper: str, words: Words) -> Iterator[Words]:
    """Try each word as the program, up to the first word that can be nothing else."""
    operands_left = 1 if wrapper in _WRAPPERS_WITH_AN_OPERAND else 0  # Such as the seconds of `timeout`.
    for index, (before, word) in enumerate(pairwise(("", *words))):
        rest = words[index + 1 :]
        if word == ANY_WORDS:
            raise _UnknownProgramError
        if split := re.fullmatch(r"(?:-[iv]*S|--split-string=?|--command=)(.*)", word, re.DOTALL):
            # `env -S` splits one word into several, and reads them as its own arguments.
            text = split[1]
            if not text:
                text, rest = "".join(rest[:1]), rest[1:]
            yield from _of_line(f"env {text}", rest)
        is_assignment = wrapper in ("env", "sudo", "time") and re.match(r"[\w.-]+=", word)
        if word.startswith("-") or is_assignment:
            continue
        if _SHELL_SYNTAX.search(word):
            yield from _of_line(word, rest)
        else:
            yield (word, *rest)
        may_be_a_value = may_take_a_value(before) and not re.fullmatch(_OPTIONS_WITH_NO_VALUE.get(wrapper, ""), before)
        if may_be_a_value or "=" in word:
            continue
        if operands_left == 0:
            return
        operands_left -= 1


def _of_shell(program: str, words: Words, *, has_input: bool) -> Iterator[Words]:
    """The commands that a shell is given by `-c`. A script in a file is a program like any other, and is not read."""
    has_line, has_script = False, False
    for before, word in pairwise(("", *words)):
        if attached := re.fullmatch(r"--command=(.*)|-c(.*\s.*)", word, re.DOTALL):
            yield from _of_line(attached[1] or attached[2] or "")
        elif word.startswith(("-", "+")) and ANY_TEXT not in word:
            has_line |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*|--command", word))
        elif has_line:
            yield from _of_line(word)
            if not _is_shell_option_with_a_value(before):
                return
        elif word.startswith(("-", "/dev/", "/proc/")) or not word.strip(ANY_TEXT):
            raise _UnknownProgramError
        elif program not in ("su", "script") and not _is_shell_option_with_a_value(before):
            has_script = "-s" not in words[: words.index(word)]
            break
    if has_input and not has_script and "--version" not in words:
        raise _UnknownProgramError  # The shell reads its commands from its input.


def _is_shell_option_with_a_value(word: str) -> bool:
    return bool(re.fullmatch(r"[-+][a-zA-Z]*[oO][a-zA-Z]*|--rcfile|--init-file", word))


def _of_find(words: Words) -> Iterator[Words]:
    if ANY_WORDS in words:
        raise _UnknownProgramError
    for index, word in enumerate(words):
        # An unknown word could be `-exec`, if a word that would end that action comes after it.
        may_be_an_action = word == ANY_TEXT and {";", "+"} & {*words[index:]}
        if word in _FIND_ACTIONS or may_be_an_action:
            command = takewhile(lambda one: one != ";", words[index + 1 :])
            yield tuple(one.replace("{}", ANY_TEXT) for one in command)


def _with_input(words: Words) -> Words:
    """The arguments of `xargs`, with `ANY_TEXT` or `ANY_WORDS` wherever it may put what it reads from its input."""
    placeholders = {"{}"}
    for word, following in pairwise((*words, "")):
        if named := re.fullmatch(r"-[0prtx]*[IJ](.*)|(?:-[0prtx]*i|--replace=)(.+)", word):
            placeholders.add(named[1] or named[2] or following)
    filled = []
    for before, word in pairwise(("", *words)):
        is_option = word.startswith("-") or (before.endswith(("I", "J")) and before.startswith("-"))
        is_filled = not is_option and any(placeholder in word for placeholder in placeholders)
        filled.append(ANY_TEXT if is_filled else word)
    # With no program, `xargs` only prints its input. The number in `-n 1` is not a program.
    has_program = any(not word.startswith("-") and not word.isdigit() for word in words)
    return (*filled, ANY_WORDS) if has_program else ()


def _of_git_settings(words: Words) -> Iterator[Words]:
    """The commands in settings such as `git -c core.pager=X`. An alias that is defined this way could be anything."""
    for before, word in pairwise(("", *words)):
        name, _, value = word.removeprefix("--config-env=").lower().partition("=")
        if before in ("-c", "--config-env") or word.startswith("--config-env="):
            if name.startswith("alias."):
                raise _UnknownProgramError
            if name.endswith(("pager", "editor", "command", "fsmonitor", "external")) and value:
                yield from _of_line(word.partition("=")[2])


def _with_git_values_filled(words: Words) -> Words:
    """Fill in unknown values of git's options: in `git -C "$A" commit -m "$B"`, neither can be a subcommand."""
    if program_of(words) != "git":
        return words
    return tuple(
        word.replace(ANY_TEXT, "_") if before in _GIT_OPTIONS_WITH_A_VALUE and word != ANY_WORDS else word
        for before, word in pairwise(("", *words))
    )
