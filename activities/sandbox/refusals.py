"""Telling from a command's output that the sandbox may be what stopped it, so that the model can hear the way on."""

import re

# Plain text, since every result is searched, and a pattern that ignores case is slow.
_REFUSED = (
    *("read-only file system", "device or resource busy", "network is unreachable", "failure in name resolution"),
    *("getaddrinfo eai_again", "connect enetunreach", "failed to lookup address"),
    *("could not resolve host", "couldn't resolve host", "could not resolve proxy"),
)
_UNREACHED = (
    *("connection refused", "econnrefused", "enotfound", "dial tcp"),
    *("failed to connect", "couldn't connect", "cannot connect"),
)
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
    lower = output.lower()
    is_refused = any(sign in lower for sign in _REFUSED)
    if failed and not is_refused:
        is_refused = any(sign in lower for sign in _UNREACHED) or _misses_home(output, home, workspace)
    return "This ran in the sandbox, which may be the cause" if is_refused else None


def _misses_home(output: str, home: str, workspace: str) -> bool:
    """Whether the command has looked for one of the user's hidden files or keys."""
    lines = output.replace(workspace, "").splitlines()  # The workspace often lies in home.
    return any((home in line or "gpg" in line) and _MISSING.search(line) for line in lines)
