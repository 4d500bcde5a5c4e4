"""The common commands, and which of their arguments are harmless. `Bash(git diff ...)` allows just those arguments.

"Always" adds such a rule for a common command. Only options that are known to be harmless are listed. An option that is
missing here or is abbreviated is not harmless. Nor is a variable, or a path that is hidden or outside the workspace.
"""

import re
from collections.abc import Sequence

from .shell import ANY_TEXT

_GIT_VIEW = (
    r"--|-[pswb]|-[Un]?\d+|-n|--(stat|shortstat|numstat|name-only|name-status|summary|patch|no-patch|cached|staged"
    r"|check|word-diff|color|no-color|oneline|graph|decorate|all|follow|reverse|no-merges|first-parent)"
    r"|--(author|since|until|grep|max-count|date|diff-filter)(=.*)?|--(format|pretty)=[^G]*"
)
_CARGO = r"-[qv]|--(quiet|release|workspace|lib|tests|all-targets|all-features|locked|offline)"
_OPTIONS = {
    "cat": r"-[AbEensTtv]+",
    "cd": "",
    "grep": r"--|-[EFHILPabcehilnoqrsvwxABCm]+\d*|--(include|exclude|exclude-dir|color)=.*",
    "head": r"-[cnqv]?\d*",
    "ls": r"-[1AFRSadhilrst]+",
    "pytest": r"-[qsvx]+|-[km]|-r[a-zA-Z]|--(lf|ff|co|collect-only|no-header)|--(tb|maxfail|durations)=\w+",
    "tail": r"-[cnqv]?\+?\d*",
    "wc": r"-[clmw]+",
    "git add": r"--|-[Auv]|--all",
    "git commit": r"-[aq]|-a?m|--message(=.*)?",
    **dict.fromkeys(("git diff", "git log", "git show"), _GIT_VIEW),
    **dict.fromkeys(("cargo build", "cargo check", "cargo test"), _CARGO),
    **dict.fromkeys(("go build", "go check", "go test"), r"-(v|race|short|cover)|-(run|count)(=.*)?"),
}
"""For each command, a regular expression for one harmless option."""
_WITH_ANY_ARGUMENTS = {"echo", "pwd", "git status"}
_WITH_NO_ARGUMENTS = {
    f"{runner} {script}" for runner in ("npm", "pnpm", "yarn") for script in ("build", "check", "test")
}
"""These hand their arguments to a script, which may do anything with them."""
WITH_NO_HARMFUL_OPTION = {"cat", "head", "ls", "tail"}
COMMON = {*_OPTIONS, *_WITH_ANY_ARGUMENTS, *_WITH_NO_ARGUMENTS}


def are_harmless(command: str, arguments: Sequence[str], workspace: str) -> bool:
    """`command` is one of `COMMON`, and the arguments are in the form of `Part.values`."""
    if command not in _OPTIONS:
        return command in _WITH_ANY_ARGUMENTS or not arguments
    if command == "cd" and not any(arguments):
        return False  # With no argument, `cd` goes to the home folder.
    return all(_is_harmless(command, word, workspace) for word in arguments)


def _is_harmless(command: str, word: str, workspace: str) -> bool:
    if word.startswith("-"):
        return bool(re.fullmatch(_OPTIONS[command], word, re.DOTALL)) and ANY_TEXT not in word
    return _stays_inside(word, workspace)


def is_hidden(path: str) -> bool:
    """Whether a name in the path begins with a dot, as `..` and `.env` do. `.` and Go's `...` do not count."""
    return any(name.startswith(".") and name not in (".", "...") for name in re.split(r"[/:]", path))


def _stays_inside(word: str, workspace: str) -> bool:
    path = f"{word}/".removeprefix(f"{workspace}/")
    # Some programs read more arguments from `@file`, and a word that begins with `:` makes git look above this folder.
    return not (path.startswith(("/", "~", "@", ":")) or ANY_TEXT in path or is_hidden(path))
