"""Telling from a command's output that the sandbox may be what stopped it, so that the model can hear the way on."""

import re

# Plain text, since every result is searched, and patterns that ignore case took a millisecond each time.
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
    signs = _REFUSED + _UNREACHED if failed else _REFUSED
    lines = output.replace(workspace, "").splitlines() if failed else []  # The workspace often lies in home.
    names_home = any((home in line or "gpg" in line) and _MISSING.search(line) for line in lines)
    lower = output.lower()
    return (
        "This ran in the sandbox, which may be the cause" if names_home or any(one in lower for one in signs) else None
    )
