"""How a session was last served on this machine, so that a resume keeps its tools and its sandbox."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from ..config import Config
from ..session.errors import UsageError
from ..session.record import Versioned, explain
from ..store.blobs import session_key, write_atomically


class Hosting(Versioned):
    session: str
    workspace: str
    folder: str
    """Where the modules that `--tools` names are found."""
    settings: dict[str, Any]
    """Fields of Config."""

    @classmethod
    def load(cls, config: Config, session: str) -> Self | None:
        path = local_file(config, session, "json")
        return cls._read(path) if path.exists() else None

    @classmethod
    def in_workspace(cls, config: Config, workspace: Path) -> Iterator[Self]:
        """The latest first."""
        paths = sorted(config.folder("sessions").glob("*.json"), key=lambda path: path.stat().st_mtime, reverse=True)
        return (found for found in map(cls._read, paths) if found.workspace == str(workspace))

    @classmethod
    def _read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise UsageError(f"{path} is damaged: {explain(error)}. Delete it, and give the flags again") from None

    def save(self, config: Config) -> None:
        write_atomically(local_file(config, self.session, "json"), self.to_json())


def local_file(config: Config, session: str, suffix: str) -> Path:
    return config.folder("sessions") / f"{session_key(session)}.{suffix}"
