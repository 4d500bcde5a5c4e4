"""Telling from a command's output that the sandbox may be what stopped it, so that the model can hear the way on."""

import re

_REFUSED = re.compile(
    r"read-only file system|device or resource busy|network is unreachable|failure in name resolution"
    r"|getaddrinfo EAI_AGAIN|connect ENETUNREACH|could(n't| not) resolve (host|proxy)|failed to lookup address",
    re.IGNORECASE,
)
_UNREACHED = re.compile(r"connection refused|ECONNREFUSED|(failed to|couldn't|cannot) connect|ENOTFOUND|dial tcp", re.I)
_MISSING = re.compile(r"no such file|not found|cannot access|permission denied|gpg failed", re.IGNORECASE)
_STALE = re.compile(
    r"^(error|warning): unable to (unlink|create).*(Read-only file system|resource busy)$", re.MULTILINE
)


def explain(output: str, *, failed: bool, home: str, workspace: str) -> str | None:
    if _STALE.search(output):
        return (
            "Git could not update the files that it names, since the sandbox makes them read-only, and may have gone "
            "on without them. They now look modified, and committing them would undo other people's work. First run "
            "`git restore` on them outside the sandbox"
        )
    lines = output.replace(workspace, "").splitlines()  # It often lies in home.
    names_home = any(_MISSING.search(line) and (home in line or "gpg" in line) for line in lines)
    if _REFUSED.search(output) or (failed and (names_home or _UNREACHED.search(output))):
        return "This ran in the sandbox, which may be the cause"
    return None
