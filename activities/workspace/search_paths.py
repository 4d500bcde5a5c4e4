"""Searching for skills or agent files: which folders hold them, which file wins a name, and the limits on both."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from dawam.activities.tools.files.access import FileScope, UnusableFileError, locate, read_text
from dawam.session.text import clean
from dawam.translators.tools.files import MAX_NAME_CHARACTERS

from .own_folders import worker_folder_of

MAX_LISTED = 200
MAX_FILE_CHARACTERS = 256_000
MAX_DESCRIPTION_CHARACTERS = 2048
MAX_NESTED_FOLDERS = 2000
_CLIENTS = (".agents", ".claude")
"""The folders in which agent harnesses keep such files."""


class SearchPaths:
    """One search for files of a kind, `skills` or `agents`. It collects warnings as it goes."""

    def __init__(self, kind: str, workspace: Path, scope: FileScope, more_clients: Sequence[str] = ()) -> None:
        self._kind = kind
        self._workspace = workspace
        self._folders = {workspace / client / kind: scope for client in (*_CLIENTS, *more_clients)}
        if top := worker_folder_of(workspace):
            self._folders |= {top / client / kind: FileScope(confined=True, top=top) for client in _CLIENTS}
        if scope.personal:
            # The files in the home folder are the operator's, so every session may read them.
            self._folders |= {Path.home() / client / kind: FileScope() for client in _CLIENTS}
        self._first_with_name: dict[str, tuple[Path, object]] = {}
        self.warnings: list[str] = []

    def files(self, is_wanted: Callable[[Path], bool]) -> Iterator[tuple[Path, FileScope]]:
        """The wanted files at any depth, in order of precedence, each with the scope in which to read it."""
        for folder, scope in self._folders.items():
            yield from ((path, scope) for path in self._walk(folder, scope, is_wanted))

    def _walk(self, top: Path, scope: FileScope, is_wanted: Callable[[Path], bool]) -> Iterator[Path]:
        """Breadth first. Links are followed, unless they lead back to a folder on the current path."""
        unread, nested = deque[tuple[Path, tuple[Path, ...]]]([(top, ())]), 0
        while unread:
            folder, above = unread.popleft()
            nested += len(above) > 1
            if nested > MAX_NESTED_FOLDERS:
                self.warn(f"only {MAX_NESTED_FOLDERS} of the nested folders in {top} were searched. Remove some")
                return
            for entry in self._entries(folder, scope, above):
                if is_wanted(path := folder / entry.name):
                    yield path
                elif entry.name != "node_modules" and os.path.isdir(entry):  # noqa: PTH112
                    unread.append((path, (*above, entry.parent)))

    def _entries(self, folder: Path, scope: FileScope, above: Sequence[Path]) -> list[Path]:
        """A folder's entries, under its real path. Empty if it is one of the folders `above`."""
        try:
            if (real := locate(folder, self._workspace, scope)) not in above:
                return sorted(path for path in real.iterdir() if not path.name.startswith("."))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except UnusableFileError as error:
            self.leave_out(folder, error)
        except OSError as error:
            self.leave_out(folder, error.strerror)
        return []

    def read(self, path: Path, scope: FileScope) -> str:
        text = read_text(path, self._workspace, scope, MAX_FILE_CHARACTERS + 1)
        if len(text) > MAX_FILE_CHARACTERS:
            raise UnusableFileError(f"it is over {MAX_FILE_CHARACTERS} characters. Move parts into files beside it")
        return text

    def reserve_name(self, name: str, path: Path, content: object) -> bool:
        """Give the name to this file, unless an earlier one has it. Returns whether this file got it."""
        first_path, first_content = self._first_with_name.setdefault(name, (path, content))
        # One file is often linked or copied into each client's folder, which needs no warning.
        if content is not None and content != first_content:
            self.leave_out(path, f"{first_path} has the same name, {name!r}")
        return first_path == path

    def listed(self, names: Sequence[str]) -> Sequence[str]:
        """The names that fit in the system prompt."""
        if len(names) > MAX_LISTED:
            self.warn(f"only {MAX_LISTED} of {len(names)} {self._kind} are listed for the model. Remove some")
        return names[:MAX_LISTED]

    def fit_description(self, path: Path, description: str) -> str:
        if len(description) > MAX_DESCRIPTION_CHARACTERS:
            self.warn(f"{path}: its description was cut to {MAX_DESCRIPTION_CHARACTERS} characters")
        return clean(description[:MAX_DESCRIPTION_CHARACTERS])

    def leave_out(self, path: Path, cause: object) -> None:
        self.warn(f"{path} was left out: {cause}")

    def warn(self, warning: str) -> None:
        self.warnings.append(clean(warning))


def checked_name(written: str, default: str) -> str:
    if len(written) > MAX_NAME_CHARACTERS:
        raise UnusableFileError(f"its name is over {MAX_NAME_CHARACTERS} characters. Shorten it")
    return clean(written or default)
