"""What the default prompt says of a session's host: the date, the system, and the state of the repository."""

import os
import platform
import signal
import subprocess
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from dawam.activities.programs import path_outside
from dawam.activities.sandbox.bubblewrap import Launch
from dawam.session.text import clean, one_line

_GIT_SECONDS = 3
_GIT_LINES = 25
# A repository's configuration can make git run programs, and a sandboxed command can write it. So git gets a temporary
# folder, with links to the repository's data and no configuration. Submodules have configurations too, so they are
# skipped.
_GIT_STATE = r"""
set -e
own=$1/.git
if [ -f "$own" ]; then read -r _ named <"$own" || :; own=$(cd "$1" && cd "$named" && pwd); fi
common=$own
if [ -f "$own/commondir" ]; then read -r named <"$own/commondir" || :; common=$(cd "$own" && cd "$named" && pwd); fi
export GIT_DIR GIT_WORK_TREE=$1 GIT_OPTIONAL_LOCKS=0
GIT_DIR=$(mktemp -d)
trap 'rm -rf "$GIT_DIR"' EXIT
head -c 1000 "$own/HEAD" >"$GIT_DIR/HEAD"
ln -s "$own/index" "$common"/{objects,refs,packed-refs,info,shallow} "$GIT_DIR"
git -c core.fsmonitor=false -c color.ui=never status --short --branch --ignore-submodules=all -- . | head -n "$2"
git log --max-count=3 --no-show-signature --format='Commit %h %s' 2>/dev/null || :
"""


def host_description(
    workspace: Path, repository: Path | None, sandbox: Launch | None, date: str, *, confined: bool
) -> str:
    """A session with no shell (`confined`) is told only the date."""
    lines = [f"This session began on {date}."]
    if not confined:
        lines.append(f"Commands run on {platform.system()} {platform.machine()}.")
        if repository and (state := _git_state(workspace, repository, sandbox)):
            lines += ["The state of the git repository at that time:", *state]
    return clean("\n".join(lines))


def _git_state(workspace: Path, repository: Path, sandbox: Launch | None) -> list[str]:
    """The status and the latest commits. Empty if git is missing or slow, or cannot read the repository."""
    command = ["bash", "-c", _GIT_STATE, "git-state", str(repository), str(_GIT_LINES + 1)]
    environment = {name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME") if name in os.environ}
    environment["PATH"] = path_outside(workspace)
    line: AbstractContextManager[tuple[list[str], dict[str, str], list[int]]]
    line = sandbox.command_line(command, environment) if sandbox else nullcontext((command, environment, []))
    try:
        with (
            line as (words, variables, descriptors),
            subprocess.Popen(
                words,
                cwd=workspace,
                env=variables,
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            ) as git,
        ):
            try:
                lines = git.communicate(timeout=_GIT_SECONDS)[0].decode(errors="replace").splitlines()
            except subprocess.TimeoutExpired:
                os.killpg(git.pid, signal.SIGTERM)
                return []
    except OSError:
        return []
    if len(lines) > _GIT_LINES and not lines[_GIT_LINES].startswith("Commit "):
        lines[_GIT_LINES] = "and more"
    return [line if len(line) < 200 else one_line(line, 200) for line in lines]
