"""Copying a session, by forking it as a new session, exporting it or importing it. None of this needs a worker."""

from functools import partial
from pathlib import Path

from dawam.session.settings.fields import SettingsPatch
from dawam.store.log import archive, creation

from . import sending
from .compat import unlogged_sandbox
from .connection import Connection


async def fork_beside(
    connection: Connection, session: str, at: int, new: str, settings: SettingsPatch, queue: str | None
) -> None:
    """Fork a session as the session `new`.

    With no `queue`, the fork goes on its parent's queue. If that queue is for the parent alone, the fork gets its own.
    """
    view = await connection.existing_view(session)
    if queue is None:
        queue = view.state.task_queue or (await sending.locate(connection, session)).queue
        if queue == sending.own_queue(session):
            queue = sending.own_queue(new)
    sandbox = await unlogged_sandbox(connection, session, view.state)
    await creation.fork(connection.logs, session, view, at, new, sandbox | settings, queue)


async def export(connection: Connection, session: str, path: Path) -> None:
    await archive.export(connection.logs, session, path, partial(unlogged_sandbox, connection))


async def restore(connection: Connection, path: Path, session: str | None, queue: str | None) -> str:
    return await archive.restore(connection.logs, path, session, queue, partial(unlogged_sandbox, connection))
