"""Finds the parts of a hidden home that the programs on PATH need in order to run.

A program belongs to an installation, the folder above its `bin`. Many installers keep credentials right there, as in
~/.cargo/credentials.toml and ~/.docker/config.json, and no list could name them all. So only those parts of an
installation are shown that are known to hold programs. Links and `#!` lines lead to further installations, as from
~/.local/bin to a venv of pipx, and from there to a Python of pyenv.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

_PROGRAM_FOLDERS = {"bin", "sbin", "shims", "condabin"}
_PARTS = ("bin", "sbin", "lib", "lib64", "libexec", "include", "share")
_FURTHER_PARTS = {
    "conda-meta": ("conda-meta", "condabin", "ssl"),
    "shims": ("shims", "installs", "plugins"),  # asdf and mise
    "bin/cargo": ("registry", "git"),
    "bin/go": ("pkg", "src", "go.env", "VERSION"),
    "pkg/mod": ("pkg/mod",),
    "bin/java": ("conf", "jmods", "release"),
    "bin/brew": ("Cellar", "Homebrew", "opt"),
    "bin/volta": ("tools",),
}
"""If an installation has the path that is the key, then these parts of it are shown too."""
_CACHES = ("registry", "git", "pkg/mod")
"""The further parts that hold only downloads."""
_SHOWN_WHOLE_MARKS = ("pyvenv.cfg", "shims/../versions")
"""An installation that has one of these paths is shown whole. It is a venv, or a version manager such as pyenv."""
_CREDENTIALS = (
    *("credentials", "credentials.toml", ".env", "pip.conf", "uv-receipt.toml", "pipx_metadata.json", ".npmrc"),
    *("etc/npmrc", "versions/*/pip.conf", "versions/*/envs/*/pip.conf", "versions/*/etc/npmrc"),
    "installs/*/*/etc/npmrc",
)
_OFF_PATH = {
    "PYENV_ROOT": ".pyenv",
    "RUSTUP_HOME": ".rustup",
    "UV_PYTHON_INSTALL_DIR": ".local/share/uv/python",
    "POETRY_VIRTUALENVS_PATH": ".cache/pypoetry/virtualenvs",
    "PLAYWRIGHT_BROWSERS_PATH": ".cache/ms-playwright",
}
"""Installations that are not on PATH, but that a venv or a program may need. Each has its usual place in home, and an
environment variable that moves it."""
_VERSION_FILES = (".python-version", ".tool-versions")
_NEVER_SHOWN = (".ssh", ".gnupg", ".aws", ".local/share/keyrings", ".config/gh")
"""These folders, all that is in them, and the folders above them are never shown, even if they are on PATH."""
_REFRESH_SECONDS = 60


@dataclass
class Toolchains:
    shown: dict[Path, Path] = field(default_factory=dict)
    """Each path as programs name it, with its real path. A folder comes before what is in it."""
    credentials: set[Path] = field(default_factory=set)
    """The real paths of the files that must stay hidden inside what is shown."""
    caches: set[Path] = field(default_factory=set)
    """The paths in `shown` that hold only downloads."""


def toolchains(home: Path, hidden: tuple[Path, ...], writable: tuple[Path, ...], workspace: Path) -> Toolchains:
    """What to show inside the `hidden` folders. No link in `writable` is followed, since a command may have made it."""
    folders = [Path(os.path.normpath(one)) for one in os.get_exec_path() if Path(one).is_absolute()]
    venvs = [workspace / ".venv", workspace / "venv", *(folder.parent for folder in folders)]
    folders += filter(None, map(_python_of, venvs))
    data = Path(os.environ.get("XDG_DATA_HOME") or home / ".local/share")
    off_path = []
    for variable, place in _OFF_PATH.items():
        usual = str(home / place).replace(f"{home}/.local/share", str(data))
        off_path.append(Path(os.environ.get(variable) or usual))
    mtimes = tuple((path, path.stat().st_mtime_ns) for path in (*folders, *off_path) if os.path.isdir(path))  # noqa: PTH112
    return _find(home, hidden, writable, mtimes, tuple(off_path), int(time.monotonic() / _REFRESH_SECONDS))


@lru_cache(maxsize=8)
def _find(
    home: Path,
    hidden: tuple[Path, ...],
    writable: tuple[Path, ...],
    folders_with_mtimes: tuple[tuple[Path, int], ...],
    off_path: tuple[Path, ...],
    _period: int,
) -> Toolchains:
    """The mtimes and `_period` are in the cache's key, so the search repeats after `pipx install`, and each minute."""
    search = _Search(home, hidden, writable)
    for folder, _mtime in folders_with_mtimes:
        if folder in off_path:
            search.show_whole(folder)
        else:
            search.add_programs(folder)
    for name in _VERSION_FILES:
        search.show(home / name)
    search.found.shown = dict(sorted(search.found.shown.items()))
    return search.found


class _Search:
    def __init__(self, home: Path, hidden: tuple[Path, ...], writable: tuple[Path, ...]) -> None:
        self.found = Toolchains()
        self._home = home
        self._hidden = tuple(f"{folder}/" for folder in hidden)
        self._writable = writable
        self._seen: set[Path] = set()

    def add_programs(self, folder: Path) -> None:
        """Show a folder of programs, its installation, and the installations that those programs lead to."""
        if folder in self._seen:
            return
        self._seen.add(folder)
        if folder.name in _PROGRAM_FOLDERS:
            self._add_installation(folder.parent)
        self.show(folder)
        if self._is_hidden(folder):
            self._hide_credentials(folder, (".env*", ".npmrc"))
        if not self._is_writable(folder):
            for program in self._targets_of_programs(folder):
                self._add_program(program)

    def show(self, path: Path) -> None:
        real = Path(os.path.realpath(path))
        never = [f"{self._home / name}/" for name in _NEVER_SHOWN]
        is_in_private_folder = f"{real}/".startswith(tuple(never))
        holds_private_folder = any(one.startswith(f"{real}/") for one in (*never, *self._hidden))
        may_be_planted_link = self._is_writable(path) and real != path
        if is_in_private_folder or holds_private_folder or may_be_planted_link:
            return
        is_already_shown = real == path and any(self.found.shown.get(above) == above for above in real.parents)
        is_hidden = self._is_hidden(path) or self._is_hidden(real)
        if is_hidden and not is_already_shown and os.path.exists(real):  # noqa: PTH110
            self.found.shown[path] = real

    def show_whole(self, installation: Path) -> None:
        self.show(installation)
        self._hide_credentials(installation)

    def _add_installation(self, top: Path) -> None:
        if not self._is_hidden(top) and not self._is_hidden(Path(os.path.realpath(top))):
            # It is visible anyway, like a CARGO_HOME for all users. The system's settings for pip and npm stay visible.
            self._hide_credentials(top, ("credentials", "credentials.toml"))
        elif any(os.path.exists(top / mark) for mark in _SHOWN_WHOLE_MARKS):  # noqa: PTH110
            self.show_whole(top)
        elif top != self._home:
            further = [part for mark, parts in _FURTHER_PARTS.items() if os.path.exists(top / mark) for part in parts]  # noqa: PTH110
            # ~/.local/share holds the data of all the user's applications.
            usual = [part for part in _PARTS if (top.name, part) != (".local", "share")]
            for part in (*usual, *further):
                self.show(top / part)
            self.found.caches |= {top / part for part in further if part in _CACHES}
            self._hide_credentials(top)

    def _add_program(self, program: Path) -> None:
        """Show a program that a link or a `#!` line names, with its installation if it has one."""
        if not (os.path.isfile(program) and os.access(program, os.X_OK)):  # noqa: PTH113
            return
        packages = [folder for folder in program.parents if folder.name == "node_modules"]
        if packages:
            self.show(packages[-1])
        elif program.parent.name in _PROGRAM_FOLDERS:
            self.add_programs(program.parent)
        else:
            self.show(program)

    def _targets_of_programs(self, folder: Path) -> Iterator[Path]:
        """The hidden files that the programs in a folder link to, or name as their interpreter."""
        reads_scripts = self._is_hidden(folder)
        try:
            entries = list(os.scandir(folder))
        except OSError:
            return
        for entry in entries:
            try:
                if entry.is_symlink():
                    named = os.readlink(entry)  # noqa: PTH115
                elif reads_scripts and entry.is_file():
                    named = _interpreter(Path(entry))
                else:
                    continue
            except OSError:
                continue
            target = os.path.normpath(os.path.join(folder, named))  # noqa: PTH118
            if target.startswith(self._hidden):
                yield Path(target)

    def _hide_credentials(self, top: Path, patterns: tuple[str, ...] = _CREDENTIALS) -> None:
        found = (path for pattern in patterns for path in top.glob(pattern))
        self.found.credentials |= {path.resolve() for path in found if not self._is_writable(path)}

    def _is_hidden(self, path: Path) -> bool:
        return f"{path}/".startswith(self._hidden)

    def _is_writable(self, path: Path) -> bool:
        return any(path.is_relative_to(folder) for folder in self._writable)


def _python_of(venv: Path) -> Path | None:
    """The `bin` folder of the Python that a venv is built on.

    A command could write any folder into pyvenv.cfg, so the folder counts only if a Python is really installed there.
    """
    if not os.path.isfile(config := venv / "pyvenv.cfg"):  # noqa: PTH113
        return None
    with suppress(OSError, ValueError), config.open() as file:
        if home := re.search(r"^home *= *(/.*/bin)$", file.read(4096), re.MULTILINE):
            folder = Path(os.path.normpath(home[1]))
            return folder if any(folder.parent.glob("lib/python3*/os.py")) else None
    return None


def _interpreter(script: Path) -> str:
    """The program on the script's `#!` line. With no such program it is "/", which is never hidden."""
    with script.open("rb") as file:
        start = file.read(256)
    if start.startswith(b"#!") and (words := start[2:].split()):
        return os.fsdecode(words[0])
    return "/"
