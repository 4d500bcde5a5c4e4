"""Reading and writing git's configuration, and telling the settings that can make git run a program."""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping

Setting = tuple[str, str]

_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks|autocrlf|eol"
    r"|sparsecheckout(cone)?|quotepath)"
    r"|(user|author|committer)\.(name|email)|init\.defaultbranch|extensions\.(objectformat|refstorage|worktreeconfig)"
    r"|(commit|tag)\.gpgsign|pull\.(rebase|ff)|push\.(default|autosetupremote)|gc\.auto|merge\.conflictstyle"
    r"|(color|advice|index|pack|feature|rerere|status)\..*|user\.signingkey"
    r"|diff\.(algorithm|renames|colormoved|context|noprefix)|rebase\.(autostash|autosquash|updaterefs)|fetch\.prune"
    r"|lfs\.(repositoryformatversion|.*\.(access|locksverify))|remote\..*\.gh-resolved|core\.(untrackedcache|safecrlf)"
    r"|branch\..*\.(remote|pushremote|merge|rebase|description|vscode-merge-base)"
    r"|remote\..*\.(url|pushurl|fetch|push|tagopt|mirror|promisor|partialclonefilter)|submodule\.(active|.*\.(url|active))"
)


def is_harmless(setting: Setting) -> bool:
    """Git has too many settings that name a program, and gains more, so this goes by a list of those that do not."""
    return bool(_HARMLESS.fullmatch(setting[0]))


def read_settings(git: str, *options: str, cwd: str = "/", env: Mapping[str, str] = {}) -> list[Setting] | None:
    """None if git cannot read them. Reading runs no program that they name."""
    try:
        command = [git, "config", *options, "--list", "-z"]
        done = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    entries = (entry.partition("\n") for entry in os.fsdecode(done.stdout).split("\0")[:-1])
    return None if done.returncode else [(key, value if has_value else "true") for key, has_value, value in entries]


def as_file(settings: Iterable[Setting]) -> bytes:
    lines, last_header = [], None
    for key, value in settings:
        section, _, rest = key.partition(".")
        subsection, has_subsection, name = rest.rpartition(".")
        header = f"[{section} {_quoted(subsection)}]" if has_subsection else f"[{section}]"
        if header != last_header:
            lines.append(last_header := header)
        lines.append(f"\t{name} = {_quoted(value)}")
    return os.fsencode("".join(f"{line}\n" for line in lines))


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
