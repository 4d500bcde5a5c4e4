"""The hosting record: how this machine last served a session, so that a resume keeps its tools and its sandbox."""

from collections.abc import Iterator
from contextlib import aclosing
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ValidationError

from dawam.client.connection import Connection
from dawam.config import Config
from dawam.session.errors import UsageError
from dawam.session.record import Versioned, explain
from dawam.session.settings.configuration import RuleLists
from dawam.session.state import State
from dawam.store.blobs.base import session_key
from dawam.store.blobs.disk import write_atomically
from dawam.store.log.descendants import ancestors

LocalFile = Literal["json", "log", "lock", "attached", "from"]
"""The suffixes of a session's files in `DAWAM_HOME`.

- `json`: the hosting record.
- `log`: the local worker's log.
- `lock`: locked by the process that serves the session.
- `attached`: locked, in shared mode, by each attached front end.
- `from`: the folder from which the session was last handed to other workers.
"""


class Hosting(Versioned):
    session: str
    workspace: str
    folder: str
    """Where the modules that the settings `tools` and `hooks` name are found."""
    settings: dict[str, Any]
    """Fields of Config."""
    attended: Literal[True] | None = None
    """A person has chatted with the session, so it gets `AskUser` by default, and `Agent` if there are agent files."""
    checkpoints: bool | None = None
    """Whether to take checkpoints. None means no, until a person chats with the session."""
    mcp_servers: dict[str, Any] | None = None
    """The MCP servers that an editor gave. They may hold secrets, but only the user can read this record."""
    replaced_rules: RuleLists | None = None
    """Rule lists from the latest command's flags. They replace those that the session kept from a queue's workers."""
    kept_rules: tuple[str, ...] | None = None
    """Every rule that the session was given because a workspace kept it. It loses those that are no longer kept."""

    @classmethod
    def load(cls, config: Config, session: str) -> Self | None:
        path = local_file(config, session, "json")
        return cls.read(path) if path.exists() else None

    @classmethod
    async def recall(cls, connection: Connection, session: str) -> Self | None:
        """The session's own record, or else a copy of its nearest ancestor's.

        A subagent, or a fork that a client made, has no record at first. It must still get its ancestor's sandbox.
        """
        if own := cls.load(connection.config, session):
            return own
        with connection.explaining():
            async with aclosing(ancestors(connection.logs, session, through_forks=True)) as above:
                async for ancestor in above:
                    if inherited := cls.load(connection.config, ancestor):
                        # The ancestor may have moved to another workspace since.
                        workspace = local_workspace((await connection.view(session)).state) or inherited.workspace
                        return inherited.model_copy(update={"session": session, "workspace": workspace})
        return None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise UsageError(
                f"{path} is damaged: {explain(error)}. Delete it, and name the session's tools and sandbox again"
            ) from None

    def save(self, config: Config) -> None:
        write_atomically(local_file(config, self.session, "json"), self.to_json())


def local_file(config: Config, session: str, suffix: LocalFile) -> Path:
    return config.folder("sessions") / f"{session_key(session)}.{suffix}"


def record_origin(config: Config, session: str, folder: Path) -> None:
    """Record the folder from which a session was handed to other workers, for `used_in`.

    A hosting record would not do, since that would also say that the session may be served in this folder.
    """
    write_atomically(local_file(config, session, "from"), session.encode() + b"\n" + bytes(folder))


def used_in(config: Config, folder: Path) -> Iterator[str]:
    """The sessions that were served in a folder, or handed to other workers from it. The latest comes first."""
    paths = [path for path in config.folder("sessions").iterdir() if path.suffix in (".json", ".from")]
    for path in sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True):
        if path.suffix == ".from":
            session, _, used = path.read_bytes().partition(b"\n")
            if used == bytes(folder):
                yield session.decode()
        elif (hosting := Hosting.read(path)).workspace == str(folder):
            yield hosting.session


def local_workspace(state: State) -> str | None:
    """The session's configured workspace. None if it has none yet, or its operations go to a separate queue."""
    configuration = state.configuration
    if configuration is None or configuration.settings.operations_queue:
        return None
    return configuration.session_settings.workspace
