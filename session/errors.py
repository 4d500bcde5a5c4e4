"""Errors that a person can correct. Their messages name the cause, and need no traceback."""

from collections.abc import Collection


class DawamError(Exception):
    """The base of every error that Dawam raises on purpose."""


class UsageError(DawamError):
    """A setting, argument or input is wrong. Nothing was changed."""


class UnknownSessionError(DawamError):
    """No session has this id."""

    def __init__(self, session: str, advice: str = "List them with: dawam ls") -> None:
        super().__init__(f"no session {session!r}. {advice}")


class BlobError(DawamError):
    """A stored value is missing, damaged or cannot be decrypted."""


class StoreUnavailableError(BlobError):
    """The store cannot be reached for now."""


class VersionError(DawamError):
    """Stored data has a version that this release cannot read."""

    def __init__(self, what: str, found: object, supported: Collection[int]) -> None:
        versions = ", ".join(map(str, sorted(supported)))
        super().__init__(f"{what} has version {found!r}; supported: {versions}. Use a release that supports it")


class NoSandboxError(UsageError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"commands run in a sandbox by default, and none can be had here: {cause}.\n"
            "To go on without one, either approve each command (--ask Bash, or dawam chat), or let commands run with "
            "your rights (--no-sandbox, DAWAM_SANDBOX=0, or Worker(sandbox=False))"
        )
