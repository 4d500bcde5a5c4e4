"""Keeps a command from leaving settings for Claude Code in the workspace.

Dawam reads only their `ask` and `deny`. But the user's Claude Code obeys their `allow`, and runs their hooks outside
the sandbox. A file that exists is mounted read-only, so this is about those that appear.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

RULE_FILES = (".claude/settings.json", ".claude/settings.local.json")
_MOST_BYTES = 2**20


def real_paths(workspace: Path) -> dict[Path, str | None]:
    """Where each of the workspace's settings files really is, or None if it is absent."""
    return {path: _real(path) for path in (workspace / name for name in RULE_FILES)}


def may_loosen(path: Path, real_before: str | None) -> bool:
    """Whether the file is new, and may hold more than `ask` and `deny` rules."""
    if _real(path) in (None, real_before):
        return False
    with suppress(OSError, ValueError, RecursionError):
        # A link could be changed later, and a pipe would keep its reader waiting.
        if _real(path) == str(path) and path.is_file() and path.stat().st_size < _MOST_BYTES:
            match json.loads(path.read_bytes()):
                case {"permissions": dict(lists), **others} if not others:
                    return not lists.keys() <= {"ask", "deny"}
    return True


def _real(path: Path) -> str | None:
    return os.path.realpath(path) if os.path.lexists(path) else None
