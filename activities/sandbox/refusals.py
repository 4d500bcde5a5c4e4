"""Telling from a command's output that the sandbox may be what stopped it, so that the model can hear the way on."""

import re

_REFUSED = re.compile(
    r"read-only file system|device or resource busy|network is unreachable|failure in name resolution"
    r"|getaddrinfo EAI_AGAIN|connect ENETUNREACH|could(n't| not) resolve (host|proxy)|failed to lookup address",
    re.IGNORECASE,
)
_UNREACHED = re.compile(r"connection refused|ECONNREFUSED|(failed to|couldn't|cannot) connect|ENOTFOUND|dial tcp", re.I)
_MISSING = re.compile(r"no such file|not found|cannot access|permission denied|gpg failed", re.IGNORECASE)


def may_be_refused(output: str, *, failed: bool, home: str, workspace: str) -> bool:
    lines = output.replace(workspace, "").splitlines()  # It often lies in home.
    names_home = any(_MISSING.search(line) and (home in line or "gpg" in line) for line in lines)
    return bool(_REFUSED.search(output) or (failed and (names_home or _UNREACHED.search(output))))
