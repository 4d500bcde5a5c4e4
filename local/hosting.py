"""The hosting record: how this machine last served a session, so that a resume keeps its tools and its sandbox."""

from collections.abc import Iterator
from contextlib import aclosing
from pathlib import Path
from typing import Any, Literal, Self, get_args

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
"""The hosting record, the local worker's log, the lock of whoever serves, the lock of front ends, and the folder from
which the session was last left to other workers."""


class Hosting(Versioned):
    session: str
    workspace: str
    folder: str
    """Where the modules that the `tools` setting names are found."""
    settings: dict[str, Any]
    """Fields of Config."""
    attended: Literal[True] | None = None
    """A person has chatted with it, so its default tools include `AskUser`, and `Agent` if there are agent files."""
    checkpoints: bool | None = None
    """Whether a snapshot is taken before each input. None is no, until a person chats with it."""
    mcp_servers: dict[str, Any] | None = None
    """Those that an editor gave, as entries of an MCP file. They may hold secrets, and a record is private."""
    replaced_rules: RuleLists | None = None
    """What the latest command's flags put in place of the rules that the session has kept of a queue's workers."""

    @classmethod
    def load(cls, config: Config, session: str) -> Self | None:
        path = local_file(config, session, "json")
        return cls.read(path) if path.exists() else None

    @classmethod
    async def recall(cls, connection: Connection, session: str) -> Self | None:
        """The session's own record, or else that of its nearest ancestor, made over to it.

        A fork that a client made, or a child, has no record at first. It must not lose its ancestor's sandbox for that.
        """
        if own := cls.load(connection.config, session):
            return own
        with connection.explaining():
            async with aclosing(ancestors(connection.logs, session, through_forks=True)) as above:
                async for ancestor in above:
                    if inherited := cls.load(connection.config, ancestor):
                        # The ancestor may have gone on to another workspace since.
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


def leave_trace(config: Config, session: str, folder: Path) -> None:
    """Note a session that other workers serve. A hosting record would claim that it may be served in this folder."""
    write_atomically(local_file(config, session, "from"), session.encode() + b"\n" + bytes(folder))


def used_in(config: Config, folder: Path) -> Iterator[str]:
    """The sessions that were served in a folder, or left to other workers from it. The latest comes first."""
    paths = [path for path in config.folder("sessions").iterdir() if path.suffix in (".json", ".from")]
    for path in sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True):
        if path.suffix == ".from":
            session, _, used = path.read_bytes().partition(b"\n")
            if used == bytes(folder):
                yield session.decode()
        elif (hosting := Hosting.read(path)).workspace == str(folder):
            yield hosting.session


def forget(config: Config, session: str) -> None:
    for suffix in get_args(LocalFile):
        local_file(config, session, suffix).unlink(missing_ok=True)


def local_workspace(state: State) -> str | None:
    """The workspace that the session has settled on, unless its operations go to a queue of their own."""
    configuration = state.configuration
    if configuration is None or configuration.settings.operations_queue:
        return None
    return configuration.session_settings.workspace
