"""Stopping, forking and removing a session, whether or not a worker serves it."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dawam.client import removing, schedules, sending
from dawam.client.client import Client
from dawam.client.connection import Connection
from dawam.client.waiting import Wait
from dawam.session.errors import UsageError
from dawam.session.inputs import inbox
from dawam.session.settings.fields import Settings
from dawam.session.subagents.protocol import check_session_id
from dawam.workflows.payloads import DEFAULT_TASK_QUEUE

from .checkpoints.timeline import SnapshotStore
from .hosting import Hosting, forget
from .serving import taking_care

_CLOSE_SECONDS = 10


async def stop(connection: Connection, session: str, *, when_idle: bool = False) -> None:
    async with taking_care(connection, session):
        await Client(connection).stop(session, when_idle=when_idle)


async def fork(
    connection: Connection,
    session: str,
    at: int,
    *,
    new: str | None = None,
    settings: Mapping[str, Any] = {},
    worker_settings: Mapping[str, Any] = {},
    keep_settings: bool = False,
) -> None:
    """As `Client.fork`. The fork is hosted as the session was, but for `worker_settings` and any new workspace.

    With `keep_settings`, it goes on with the present settings in place of those of its point.
    """
    check_session_id(session)
    hosting, workspace = await Hosting.recall(connection, session), settings.get("workspace")
    if hosting and workspace and not Path(workspace).is_dir():
        raise UsageError(f"the workspace {workspace} is not a folder")
    chosen = sending.checked(Settings, **settings)
    if new is None:
        await _fork_in_place(connection, session, at, chosen, keep_settings)
    else:
        if keep_settings:
            with connection.explaining():
                kept = (await connection.logs.view(session)).state.settings.to_hand_over
            chosen = sending.checked(Settings, **kept | dict(settings))
        await Client(connection).fork(session, at, new=new, settings=chosen)
    if hosting:
        changes = {
            "session": new or session,
            "workspace": workspace or hosting.workspace,
            "settings": {**hosting.settings, **worker_settings},
        }
        hosting.model_copy(update=changes).save(connection.config)


async def remove(connection: Connection, session: str) -> list[str]:
    """As `Client.remove`, but first stop the session and its open descendants, and delete their local files too."""
    await removing.require_closed_parent(connection, session)
    stopped: set[str] = set()
    # A session may start more children until it has stopped, so the tree is read again.
    while members := [one for one in await removing.members(connection, session) if one not in stopped]:
        for member in members:
            if await removing.is_open(connection, member):
                # A firing would open the session again.
                await schedules.discard(connection, member)
                await stop(connection, member)
            stopped.add(member)
    behind = await Client(connection).remove(session)
    for member in stopped:
        forget(connection.config, member)
        await SnapshotStore(connection.config, member).remove()
    return behind


async def _fork_in_place(
    connection: Connection, session: str, at: int, settings: Settings, keep_settings: bool
) -> None:
    client = Client(connection)
    if not 0 < at <= (last := (await client.status(session)).seq):
        raise UsageError(f"there is no item {at}: the log of {session!r} runs from 1 to {last}")
    patch = sending.patch(settings) or None
    message = sending.control(sending.checked(inbox.ForkAt, at=at, settings=patch, keep_settings=keep_settings or None))
    async with taking_care(connection, session) as serving:
        await sending.deliver(connection, session, message, DEFAULT_TASK_QUEUE)
        if (answer := await Wait(connection, session, message.id).answer()).state == "rejected":
            raise UsageError(answer.text)
        # The caretaker is about to leave, and the session should not stay open without a worker.
        if serving.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(client.stop(session, when_idle=True), _CLOSE_SECONDS)
