"""The commands that change a session without following it."""

import re
from collections.abc import Sequence
from pathlib import Path

from dawam.activities.names import check_name
from dawam.client import removing, schedules, sending
from dawam.client.client import Client
from dawam.client.presence import is_polled
from dawam.local import control as local
from dawam.local.checkpoints.taking import Snapshots
from dawam.local.serving import is_served
from dawam.session.errors import UnknownSessionError, UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.content import Parts
from dawam.session.settings.fields import Settings
from dawam.workflows.payloads import DEFAULT_TASK_QUEUE

from .connecting import connected
from .deciding import require_a_person
from .flags import Flags
from .starting import say_it_waits
from .text import command, note, out, resuming


async def send(
    session: str,
    content: str | Parts,
    input_id: str | None,
    delivery: inbox.Delivery | None,
    task_queue: str | None,
    flags: Flags,
) -> None:
    message = sending.external(content, input_id, delivery, settings=flags.settings())
    connection = await connected()
    if not (await sending.locate(connection, session)).exists:
        # With no worker to start it, an unknown id is more likely a slip than a new session.
        if not task_queue and not await is_polled(connection, DEFAULT_TASK_QUEUE):
            raise UnknownSessionError(session)
        note(f"Starting the session {session}.")
    elif snapshots := await Snapshots.as_recorded(connection, session, note):
        await snapshots.before(message)
    queue = await sending.deliver(connection, session, message, task_queue or DEFAULT_TASK_QUEUE)
    out(message.id)
    if not await is_served(connection, session, queue):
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
    else:
        await local.stop(connection, session, when_idle=when_idle)
        note(f"The session {session} is closed.")
    if await schedules.exists(connection, session):
        note(f"The next firing of its schedule resumes it. To end that: {command('schedule', 'rm', session)}")


async def fork(session: str, at: int, new: str | None, task_queue: str | None, flags: Flags) -> None:
    if task_queue is not None and flags.worker_settings():
        raise UsageError("with --task-queue that queue's workers serve the fork, so give a worker's flags to them")
    if new is None:
        require_a_person("take a session back to earlier settings")
    patch = flags.settings()
    if flags.workspace:
        patch["workspace"] = str(flags.workspace.expanduser().resolve())
        check_name(patch["workspace"], "the workspace")
    connection = await connected()
    if task_queue is None:
        await local.fork(connection, session, at, new=new, settings=patch, worker_settings=flags.worker_settings())
    else:
        settings = sending.checked(Settings, **patch)
        await Client(connection).fork(session, at, new=new, settings=settings, task_queue=task_queue)
    note(f"Forked at {at}. Files in the workspace are not rewound. To go on: {resuming(new or session)}")


async def export(session: str, file: Path | None) -> None:
    if file is None or file.is_dir():
        file = (file or Path()) / (re.sub(r"[^\w-]", "_", session) + ".dawam.zip")
    await Client(await connected()).export(session, file)
    out(str(file))


async def restore(file: Path, new: str | None, task_queue: str | None) -> None:
    out(await Client(await connected()).restore(file, session=new, task_queue=task_queue))


async def remove(sessions: Sequence[str], *, force: bool) -> None:
    connection = await connected()
    trees = {session: await removing.members(connection, session) for session in sessions}
    below = {member for members in trees.values() for member in members[1:]}
    trees = {session: members for session, members in trees.items() if session not in below}
    for session, members in trees.items():
        await removing.require_closed_parent(connection, session)
        if not force and (still_open := await removing.first_open(connection, members)):
            raise UsageError(f"{still_open} is open. Stop it first, or add --force")
    for session, members in trees.items():
        removed = [session]
        if count := len(members) - 1:
            removed.append("its descendant" if count == 1 else f"its {count} descendants")
        if await schedules.exists(connection, session):
            removed.append("its schedule")
        behind = await local.remove(connection, session)
        note(f"Removed {' and '.join(removed)}.")
        for host in behind:
            note(f"The host {host} did not answer. It deletes the session's tool output once a worker runs on it.")
