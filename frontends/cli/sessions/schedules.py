"""`dawam schedule add`, `ls` and `rm`."""

import json as json_module
import time
from datetime import timedelta

from dawam.activities.workspace.path_names import check_name
from dawam.client import building
from dawam.client.client import Client
from dawam.config import flag, parse_duration, write_duration
from dawam.frontends.cli.arguments.flags import Flags
from dawam.frontends.cli.quiet import connect_quietly
from dawam.frontends.cli.render import formatting
from dawam.frontends.cli.text import ExitCode, command, note, out
from dawam.local.actions import scheduling
from dawam.local.actions.scheduling import Schedule
from dawam.local.target import Choices
from dawam.session.errors import UsageError
from dawam.session.settings.fields import Settings
from dawam.session.text import one_line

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
    interval = None if every is None else _interval(every)
    settings = _settings(flags)
    connection = await connect_quietly()
    try:
        exists = await scheduling.check_new(connection, session, task_queue, sets_rules=bool(flags.rules()))
    except scheduling.OnAnotherQueueError as error:
        moving = command("run", "--session", session, "--task-queue", str(task_queue))
        raise UsageError(f"{error}. To move it first: {moving}") from None
    client = Client(connection, task_queue)
    added = await client.schedule(session, prompt, cron=cron, every=interval, time_zone=time_zone, settings=settings)
    note(f"Scheduled {session}: {_when(added)}. The first firing is at {_next(added)}.")
    if not exists:
        note("There is no such session yet, so that firing starts it.")
    note(_who_serves(added.task_queue, await scheduling.service_of(connection, added)))


async def ls(*, json: bool) -> int:
    connection = await connect_quietly()
    found, errors = await scheduling.listed(connection)
    rows = []
    for listed in found:
        one, unserved, last = listed.schedule, listed.unserved_queue, listed.last_firing
        if json:
            plain = {"every": one.every and one.every.total_seconds(), "settings": building.patch(one.settings)}
            row = one.model_dump(mode="json") | plain | {"served": not unserved, "last": last}
            out(json_module.dumps(row, ensure_ascii=False))
        else:
            queue = f"{unserved} (no worker)" if unserved else one.task_queue
            prompt = one_line(one.prompt, _PROMPT_WIDTH)
            rows.append((one.session, _when(one), _next(one), last or "", str(one.skipped), queue, prompt))
    if rows:
        out(formatting.table([("SESSION", "WHEN", "NEXT", "LAST", "SKIPPED", "QUEUE", "PROMPT"), *rows]))
    elif not (found or errors or json):
        note('No schedules. Add one with: dawam schedule add ID --every 1h "PROMPT"')
    for problem in errors:
        note(f"dawam: {problem}")
    return ExitCode.FAILED if errors else ExitCode.OK


async def remove(session: str) -> None:
    await Client(await connect_quietly()).unschedule(session)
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
    return building.checked(Settings, **patch)


def _who_serves(queue: str, service: scheduling.Service) -> str:
    if service.by == "queue":
        return f"The workers of the queue {queue} serve the firings."
    worker = ["worker", "--task-queue", queue]
    if service.workspace:
        worker += ["--workspace", service.workspace]
    if service.by == "command":
        problem = "The command that serves this session now serves the firings, but only until it ends."
    else:
        problem = (
            f"No worker polls the queue {queue}, so nobody serves the firings: the first waits, and others are skipped."
        )
    if service.worker_settings:
        problem += f"\nA worker needs this session's {', '.join(map(flag, service.worker_settings))} again."
    return f"{problem}\nTo serve them, keep this running: {command(*worker)}"


def _when(schedule: Schedule) -> str:
    if schedule.every:
        return f"every {write_duration(schedule.every.total_seconds())}"
    return f"{schedule.cron} ({schedule.time_zone})"


def _next(schedule: Schedule) -> str:
    """The time of the next firing, in the local time zone and not the schedule's."""
    if not schedule.next_at:
        return "none"
    wait = formatting.duration(max(schedule.next_at.timestamp() - time.time(), 0), 0)
    return f"{schedule.next_at.astimezone():%Y-%m-%d %H:%M:%S %Z}, in {wait}"
