"""`dawam schedule add`, `ls` and `rm`."""

import json as json_module
import time
from datetime import timedelta

from dawam.activities.names import check_name
from dawam.client import schedules, sending
from dawam.client.client import Client
from dawam.client.connection import Connection
from dawam.client.presence import is_polled
from dawam.client.schedules import Schedule
from dawam.config import flag, parse_duration, write_duration
from dawam.local.hosting import Hosting
from dawam.local.serving import is_served
from dawam.local.target import Choices
from dawam.session.errors import DawamError, UsageError
from dawam.session.settings.fields import Settings
from dawam.session.text import one_line
from dawam.workflows.payloads import DEFAULT_TASK_QUEUE, firing_prefix

from .connecting import connected
from .deciding import require_a_person
from .flags import Flags
from .render import narration
from .render.table import table
from .text import Code, command, note, out

_PROMPT_WIDTH = 40


async def add(
    session: str,
    prompt: str,
    flags: Flags,
    *,
    cron: str | None,
    every: str | None,
    time_zone: str | None,
    task_queue: str | None,
) -> None:
    if (cron is None) == (every is None):
        raise UsageError("give one of --cron EXPR and --every DURATION")
    if task_queue == "":
        raise UsageError("--task-queue is empty")
    interval, settings = None if every is None else _interval(every), _settings(flags)
    connection = await connected()
    found = await sending.locate(connection, session)
    if found.exists and flags.rules():
        require_a_person("change a session's rules")
    if task_queue and found.queue not in (None, task_queue):
        moving = command("run", "--session", session, "--task-queue", task_queue)
        raise UsageError(f"the session {session!r} is on the queue {found.queue}. To move it first: {moving}")
    client = Client(connection, task_queue or DEFAULT_TASK_QUEUE)
    added = await client.schedule(session, prompt, cron=cron, every=interval, time_zone=time_zone, settings=settings)
    note(f"Scheduled {session}: {_when(added)}. The first firing is at {_next(added)}.")
    if not found.exists:
        note("There is no such session yet, so that firing starts it.")
    note(await _who_serves(connection, added))


async def ls(*, json: bool) -> int:
    connection = await connected()
    found, errors = await schedules.every_one(connection)
    rows = []
    for one in found:
        try:
            unserved, last = await _unserved_queue(connection, one), await _last_firing(connection, one.session)
        except DawamError as error:
            errors.append(DawamError(f"{one.session}: {error}"))
            continue
        if json:
            plain = {"every": one.every and one.every.total_seconds(), "settings": sending.patch(one.settings)}
            row = one.model_dump(mode="json") | plain | {"served": not unserved, "last": last}
            out(json_module.dumps(row, ensure_ascii=False))
        else:
            queue = f"{unserved} (no worker)" if unserved else one.task_queue
            prompt = one_line(one.prompt, _PROMPT_WIDTH)
            rows.append((one.session, _when(one), _next(one), last or "", str(one.skipped), queue, prompt))
    if rows:
        out(table([("SESSION", "WHEN", "NEXT", "LAST", "SKIPPED", "QUEUE", "PROMPT"), *rows]))
    elif not (found or errors or json):
        note('No schedules. Add one with: dawam schedule add ID --every 1h "PROMPT"')
    for problem in errors:
        note(f"dawam: {problem}")
    return Code.FAILED if errors else Code.ANSWERED


async def remove(session: str) -> None:
    await Client(await connected()).unschedule(session)
    note(f"Removed the schedule of {session}.")


def _interval(text: str) -> timedelta:
    try:
        return timedelta(seconds=parse_duration(text))
    except OverflowError:
        raise UsageError(f"--every: {text} is too long") from None
    except ValueError as error:
        raise UsageError(f"--every: {error}") from None


def _settings(flags: Flags) -> Settings:
    patch = flags.settings()
    patch |= Choices(rules=flags.rules()).rule_settings({})
    if workspace := flags.workspace:
        # A folder that is not here may be on the worker's machine.
        here = workspace.expanduser()
        patch["workspace"] = str(here.resolve() if here.exists() else workspace)
        check_name(patch["workspace"], "the workspace")
    return sending.checked(Settings, **patch)


async def _who_serves(connection: Connection, schedule: Schedule) -> str:
    session, queue = schedule.session, schedule.task_queue
    if await is_polled(connection, queue):
        return f"The workers of the queue {queue} serve the firings."
    worker = ["worker", "--task-queue", queue]
    if workspace := schedule.settings.workspace or await _workspace(connection, session):
        worker += ["--workspace", workspace]
    if await is_served(connection, session, queue):
        problem = "The command that serves this session now serves the firings, but only until it ends."
    else:
        problem = (
            f"No worker polls the queue {queue}, so nobody serves the firings: the first waits, and others are skipped."
        )
    if (hosting := await Hosting.recall(connection, session)) and hosting.settings:
        problem += f"\nA worker needs this session's {', '.join(map(flag, hosting.settings))} again."
    return f"{problem}\nTo serve them, keep this running: {command(*worker)}"


async def _workspace(connection: Connection, session: str) -> str | None:
    with connection.explaining():
        configuration = (await connection.logs.view(session)).state.configuration
    is_local = configuration and not configuration.settings.operations_queue
    return configuration.session_settings.workspace if configuration and is_local else None


async def _unserved_queue(connection: Connection, schedule: Schedule) -> str | None:
    """The session may have come to live on another queue than its schedule, and then both need a worker."""
    for queue in (schedule.task_queue, (await sending.locate(connection, schedule.session)).queue):
        if queue and not await is_served(connection, schedule.session, queue):
            return queue
    return None


async def _last_firing(connection: Connection, session: str) -> str | None:
    """The state of the answer to the latest firing that the session remembers."""
    with connection.explaining():
        state = (await connection.logs.view(session)).state
    firings = [
        one for one in (*state.inputs.answers, *state.inputs.malformed) if one.startswith(firing_prefix(session))
    ]
    return state.inputs.answer(max(firings)).state if firings else None


def _when(schedule: Schedule) -> str:
    if schedule.every:
        return f"every {write_duration(schedule.every.total_seconds())}"
    return f"{schedule.cron} ({schedule.time_zone})"


def _next(schedule: Schedule) -> str:
    """On this machine's clock, whatever the schedule's own time zone."""
    if not schedule.next_at:
        return "none"
    wait = narration.duration(max(schedule.next_at.timestamp() - time.time(), 0), 0)
    return f"{schedule.next_at.astimezone():%Y-%m-%d %H:%M:%S %Z}, in {wait}"
