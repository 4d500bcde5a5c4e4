"""Sending to, stopping, forking and removing a session, whether or not a worker serves it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dawam.client import building, removing, sending
from dawam.client.answers.waiting import unless_rejected, wait_for_answer
from dawam.client.client import Client
from dawam.client.connection import Connection
from dawam.client.presence import is_polled
from dawam.local.checkpoints.checkpointer import Checkpointer
from dawam.local.hosting import Hosting
from dawam.local.serving import serving_controls
from dawam.local.uploads import uploaded
from dawam.session.errors import UnknownSessionError, UsageError
from dawam.session.inputs import inbox
from dawam.session.settings.fields import Settings
from dawam.session.subagents.protocol import check_session_id
from dawam.workflows.payloads import DEFAULT_TASK_QUEUE

_CLOSE_SECONDS = 10


async def send(
    connection: Connection,
    session: str,
    message: inbox.ExternalInput,
    task_queue: str | None,
    notify: Callable[[str], None],
    files: Sequence[Path] = (),
) -> str:
    """Deliver an input, after a checkpoint if the session has them, and return the session's queue."""
    if not (await sending.locate(connection, session)).exists:
        # With no worker to start the session, an unknown id is more likely a typo than a new session.
        if not task_queue and not await is_polled(connection, DEFAULT_TASK_QUEUE):
            raise UnknownSessionError(session)
        notify(f"Starting the session {session}.")
    elif checkpointer := await Checkpointer.for_sender(connection, session, notify):
        await checkpointer.before_input(message)
    message = await uploaded(Client(connection), session, message, files)
    return await sending.deliver(connection, session, message, task_queue or DEFAULT_TASK_QUEUE)


async def stop_after_work(connection: Connection, session: str) -> str | None:
    """Ask a busy session to close once it is idle, and return its queue. An idle or closed one is left alone."""
    found = await sending.require_session(connection, session)
    if not found.is_open or (await Client(connection).status(session)).state == "idle":
        return None
    return await sending.deliver(connection, session, building.control(inbox.StopWhenIdle()), DEFAULT_TASK_QUEUE)


async def stop(connection: Connection, session: str, *, when_idle: bool = False) -> None:
    """Like `Client.stop`, but it also works when the session has no worker."""
    await sending.require_session(connection, session)
    async with serving_controls(connection, session):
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
    """Like `Client.fork`. The fork gets the session's hosting record, with `worker_settings` and any new workspace.

    With `keep_settings`, the fork keeps the current settings instead of going back to those at the fork point.
    """
    check_session_id(session)
    hosting, workspace = await Hosting.recall(connection, session), settings.get("workspace")
    if hosting and workspace and not Path(workspace).is_dir():
        raise UsageError(f"the workspace {workspace} is not a folder")
    chosen = building.checked(Settings, **settings)
    if new is None:
        await _fork_in_place(connection, session, at, chosen, keep_settings)
    else:
        if keep_settings:
            kept = (await connection.view(session)).state.settings.to_hand_over
            chosen = building.checked(Settings, **kept | dict(settings))
        await Client(connection).fork(session, at, new=new, settings=chosen)
    if hosting:
        changes = {
            "session": new or session,
            "workspace": workspace or hosting.workspace,
            "settings": {**hosting.settings, **worker_settings},
        }
        hosting.model_copy(update=changes).save(connection.config)


async def check_removal(connection: Connection, sessions: Sequence[str], *, force: bool) -> dict[str, int]:
    """Raise UsageError unless all these sessions can be removed.

    Returns the number of descendants of each session, leaving out any session that is a descendant of another one.
    """
    trees = {session: await removing.members(connection, session) for session in sessions}
    below = {member for members in trees.values() for member in members[1:]}
    trees = {session: members for session, members in trees.items() if session not in below}
    for session, members in trees.items():
        await removing.require_closed_parent(connection, session)
        if not force and (still_open := await removing.first_open(connection, members)):
            raise UsageError(f"{still_open} is open. Stop it first, or add --force")
    return {session: len(members) - 1 for session, members in trees.items()}


async def remove(connection: Connection, session: str, *, force: bool) -> list[str]:
    """Like `Client.remove`. With `force`, it first stops the session and its descendants."""
    return await removing.remove(connection, session, force=force)


async def _fork_in_place(
    connection: Connection, session: str, at: int, settings: Settings, keep_settings: bool
) -> None:
    client = Client(connection)
    if not 0 < at <= (last := (await client.status(session)).seq):
        raise UsageError(f"there is no item {at}: the log of {session!r} runs from 1 to {last}")
    patch = building.patch(settings) or None
    message = building.control(
        building.checked(inbox.ForkAt, at=at, settings=patch, keep_settings=keep_settings or None)
    )
    async with serving_controls(connection, session) as serving:
        await sending.deliver(connection, session, message, DEFAULT_TASK_QUEUE)
        unless_rejected(await wait_for_answer(connection, session, message.id))
        # The control-only worker is about to leave, and the session should not stay open without a worker.
        if serving.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(client.stop(session, when_idle=True), _CLOSE_SECONDS)
