"""The commands that change a session without following it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from dawam.activities.workspace.path_names import check_name
from dawam.client import building
from dawam.client.client import Client
from dawam.frontends.cli.arguments.flags import Flags
from dawam.frontends.cli.quiet import connect_quietly
from dawam.frontends.cli.starting import note_no_worker
from dawam.frontends.cli.text import command, note, out, resume_command
from dawam.local.actions import control as local
from dawam.local.actions.calls import require_a_person
from dawam.local.actions.scheduling import has_schedule
from dawam.local.serving import is_served
from dawam.session.errors import DawamError, UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.content import Parts
from dawam.session.settings.fields import Settings


async def send(
    session: str,
    content: str | Parts,
    input_id: str | None,
    delivery: inbox.Delivery | None,
    task_queue: str | None,
    flags: Flags,
    files: Sequence[Path],
) -> None:
    message = building.external(content, input_id, delivery, settings=flags.settings())
    connection = await connect_quietly()
    queue = await local.send(connection, session, message, task_queue, note, files)
    out(message.id)
    if not await is_served(connection, session, queue):
        note_no_worker(session, queue)


async def stop(session: str, when_idle: bool) -> None:
    connection = await connect_quietly()
    if when_idle and (queue := await local.stop_after_work(connection, session)):
        note(f"The session {session} closes once it is idle.")
        if not await is_served(connection, session, queue):
            note_no_worker(session, queue)
    else:
        await local.stop(connection, session, when_idle=when_idle)
        note(f"The session {session} is closed.")
    if await has_schedule(connection, session):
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
    connection = await connect_quietly()
    if task_queue is None:
        await local.fork(connection, session, at, new=new, settings=patch, worker_settings=flags.worker_settings())
    else:
        settings = building.checked(Settings, **patch)
        await Client(connection).fork(session, at, new=new, settings=settings, task_queue=task_queue)
    done = f"{new} has the conversation up to item {at}" if new else f"The conversation is back at item {at}"
    note(f"{done}. Files in the workspace are not rewound. To go on: {resume_command(new or session)}")


async def export(session: str, file: Path | None) -> None:
    if file is None or file.is_dir():
        file = (file or Path()) / (re.sub(r"[^\w-]", "_", session) + ".dawam.zip")
    await Client(await connect_quietly()).export(session, file)
    out(str(file))


async def restore(file: Path, new: str | None, task_queue: str | None) -> None:
    out(await Client(await connect_quietly()).restore(file, session=new, task_queue=task_queue))


async def remove(sessions: Sequence[str], *, force: bool) -> None:
    connection = await connect_quietly()
    for session, count in (await local.check_removal(connection, sessions, force=force)).items():
        removed = [session]
        if count:
            removed.append("its descendant" if count == 1 else f"its {count} descendants")
        if await has_schedule(connection, session):
            removed.append("its schedule")
        unreached_hosts = await local.remove(connection, session, force=force)
        note(f"Removed {' and '.join(removed)}.")
        _note_hosts(unreached_hosts)


async def erase(labels: Mapping[str, str]) -> None:
    erasure = await Client(await connect_quietly()).erase(labels=labels)
    for session in erasure.sessions:
        note(f"Removed {session}.")
    if not (erasure.sessions or erasure.problems):
        note("No session has these labels.")
    _note_hosts(erasure.hosts)
    for fork in erasure.forks:
        note(f"The fork {fork} has other labels, and still holds their content. To remove it: {command('rm', fork)}")
    for problem in erasure.problems:
        note(f"Not removed: {problem}")
    if erasure.problems:
        raise DawamError("some sessions may be left. Put right what is named above, and run this again")


def _note_hosts(hosts: Iterable[str]) -> None:
    for host in hosts:
        note(f"The host {host} did not answer. It deletes its part, such as tool output, once a worker runs on it.")
