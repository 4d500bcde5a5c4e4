"""The commands that change a session without following it."""

import asyncio
import re
import shutil
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path

from .. import sending
from ..client import Client
from ..connection import Connection
from ..presence import is_polled
from ..session import inbox
from ..session.errors import UnknownSessionError, UsageError
from ..session.settings import Settings
from ..store.blobs import session_key
from ..workflows.payloads import DEFAULT_TASK_QUEUE
from .connecting import connected
from .flags import Flags
from .hosting import Hosting, local_file
from .serving import caretaker, is_served, say_it_waits, standing_in
from .text import note, out, read_text, resuming

_CLOSE_SECONDS = 10
_PATIENCE = 5


async def send(
    session: str, text: str, input_id: str | None, delivery: inbox.Delivery | None, task_queue: str | None
) -> None:
    message = sending.external(read_text(text, inbox.MAX_INPUT_BYTES), input_id, delivery)
    connection = await connected()
    if not (await sending.locate(connection, session)).exists:
        # With no worker to start it, an unknown id is more likely a slip than a new session.
        if not task_queue and not await is_polled(connection, DEFAULT_TASK_QUEUE):
            raise UnknownSessionError(session)
        note(f"Starting the session {session}.")
    queue = await sending.deliver(connection, session, message, task_queue or DEFAULT_TASK_QUEUE)
    out(message.id)
    if not await is_served(connection, session, queue):
        say_it_waits(session, queue)


async def decide(session: str, call_id: str, *, approve: bool, reason: str | None = None) -> None:
    connection = await connected()
    client = Client(connection)
    held = [call.call_id for call in (await client.status(session)).pending_approvals]
    if call_id not in held:
        raise UsageError(f"no call {call_id!r} awaits approval. Those that do: {', '.join(held) or 'none'}")
    control = inbox.Approve(call_id=call_id) if approve else sending.checked(inbox.Deny, call_id=call_id, reason=reason)
    message = sending.control(control)
    queue = await sending.deliver(connection, session, message, DEFAULT_TASK_QUEUE)
    if await is_served(connection, session, queue):
        with suppress(TimeoutError):
            answer = await asyncio.wait_for(client.wait(session, message.id), _PATIENCE)
            if answer.state == "rejected":
                raise UsageError(answer.text)
            note(f"{call_id} is {'approved' if approve else 'denied'}.")
            return
    say_it_waits(session, queue)


async def stop(session: str, when_idle: bool) -> None:
    connection = await connected()
    client = Client(connection)
    found = await sending.require_session(connection, session)
    if when_idle and found.is_open and (await client.status(session)).state != "idle":
        queue = await sending.deliver(connection, session, sending.control(inbox.StopWhenIdle()), DEFAULT_TASK_QUEUE)
        note(f"The session {session} closes once it is idle.")
        if not await is_served(connection, session, queue):
            say_it_waits(session, queue)
        return
    async with _taking_care(connection, session, found):
        await client.stop(session, when_idle=when_idle)
    note(f"The session {session} is closed.")


async def fork(session: str, at: int, new: str | None, flags: Flags) -> None:
    patch = flags.settings()
    if flags.workspace:
        patch["workspace"] = str(flags.workspace.expanduser().resolve())
    connection = await connected()
    hosting = Hosting.load(connection.config, session)
    if hosting and flags.workspace and not flags.workspace.expanduser().is_dir():
        raise UsageError(f"the workspace {flags.workspace} is not a folder")
    client, settings = Client(connection), Settings.model_validate(patch)
    if new is not None:
        await client.fork(session, at, new=new, settings=settings)
    else:
        if not 0 < at <= (last := (await client.status(session)).seq):
            raise UsageError(f"there is no item {at}: the log of {session!r} runs from 1 to {last}")
        async with _taking_care(connection, session, await sending.locate(connection, session)) as serving:
            await client.fork(session, at, settings=settings)
            if serving.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(client.stop(session, when_idle=True), _CLOSE_SECONDS)
    if hosting:
        changes = {
            "session": new or session,
            "workspace": patch.get("workspace", hosting.workspace),
            "settings": hosting.settings | flags.host_settings(),
        }
        hosting.model_copy(update=changes).save(connection.config)
    note(f"Forked at {at}. Files in the workspace are not rewound. To go on: {resuming(new or session)}")


async def export(session: str, file: Path | None) -> None:
    if file is None or file.is_dir():
        file = (file or Path()) / (re.sub(r"[^\w-]", "_", session) + ".dawam.zip")
    await Client(await connected()).export(session, file)
    out(str(file))


async def restore(file: Path, new: str | None) -> None:
    out(await Client(await connected()).restore(file, session=new))


async def remove(sessions: Sequence[str], *, force: bool) -> None:
    connection = await connected()
    client, config = Client(connection), connection.config
    found = {session: await sending.require_session(connection, session) for session in sessions}
    for session, where in found.items():
        if where.is_open and not force:
            raise UsageError(f"the session {session!r} is open. Stop it first, or add --force")
    for session, where in found.items():
        if where.is_open:
            async with _taking_care(connection, session, where):
                await client.stop(session)
        await client.remove(session)
        for suffix in ("json", "log", "lock", "attached"):
            local_file(config, session, suffix).unlink(missing_ok=True)
        shutil.rmtree(config.folder("operations") / session_key(session), ignore_errors=True)
        note(f"Removed {session}.")


def _taking_care(
    connection: Connection, session: str, found: sending.Whereabouts
) -> AbstractAsyncContextManager[asyncio.Event]:
    queue = found.queue or DEFAULT_TASK_QUEUE
    return standing_in(connection, session, queue, lambda: caretaker(connection, session, queue))
