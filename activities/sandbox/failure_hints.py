"""Guesses from a command's output whether the sandbox stopped it, so that the result can tell the model what to do."""

import re

# These are plain strings because every result is searched, and a regular expression that ignores case is slow.
_SANDBOX_ERRORS = (
    *("read-only file system", "device or resource busy", "network is unreachable", "failure in name resolution"),
    *("getaddrinfo eai_again", "connect enetunreach", "failed to lookup address"),
    *("could not resolve host", "couldn't resolve host", "could not resolve proxy"),
)
"""These count even if the command succeeded."""
_CONNECTION_ERRORS = (
    *("connection refused", "econnrefused", "enotfound", "dial tcp"),
    *("failed to connect", "couldn't connect", "cannot connect"),
)
"""These count only if the command failed."""
_MISSING_FILE = re.compile(r"no such file|not found|cannot access|permission denied|gpg failed", re.IGNORECASE)
_GIT_SKIPPED_FILES = re.compile(
    r"^(error|warning): unable to (unlink|create).*(Read-only file system|resource busy)$", re.MULTILINE
)


def explain(output: str, *, failed: bool, home: str, workspace: str) -> str | None:
    """A hint for the model, or None if nothing in the output points to the sandbox."""
    if _GIT_SKIPPED_FILES.search(output):
        return (
            "Git could not update the files that it names, since the sandbox makes them read-only, and may have gone "
            "on without them. They now look modified, and committing them would undo other people's work. First run "
            "`git restore` on them outside the sandbox"
        )
    lower = output.lower()
    suspects_sandbox = any(sign in lower for sign in _SANDBOX_ERRORS)
    if failed and not suspects_sandbox:
        suspects_sandbox = any(sign in lower for sign in _CONNECTION_ERRORS) or _missed_file_in_home(
            output, home, workspace
        )
    return "This ran in the sandbox, which may be the cause" if suspects_sandbox else None


def _missed_file_in_home(output: str, home: str, workspace: str) -> bool:
    """Whether the command failed to find a file or a key in the user's home, which the sandbox hides."""
    lines = output.replace(workspace, "").splitlines()  # The workspace often lies in home.
    return any((home in line or "gpg" in line) and _MISSING_FILE.search(line) for line in lines)
