"""What `run`, `chat` and `acp` share: finding the session that their flags name, and preparing to serve it."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dawam.client.connection import Connection, wait_for_room_in_home
from dawam.config import Config, flag
from dawam.local.actions.calls import require_a_person
from dawam.local.models import check_model, default_model
from dawam.local.serving import is_own_queue
from dawam.local.target import Choices, ServedElsewhereError, Target, find_target
from dawam.session.errors import UsageError

from .arguments.flags import Flags
from .quiet import connect_quietly, silence_logs
from .text import command, note, resume_command

PickSession = Callable[[Connection, Path], Awaitable[str]]
"""Names the session to resume, given the workspace."""


def choices(
    given: Mapping[str, Any],
    session: str | None,
    task_queue: str | None,
    *,
    latest: bool,
    checkpoints: bool | None = None,
) -> Choices:
    if latest and session is not None:
        raise UsageError("give --session or --continue, not both")
    # An unset shell variable must not quietly run the task here.
    if task_queue == "":
        raise UsageError("--task-queue is empty")
    flags = Flags(given)
    return Choices(
        session,
        task_queue,
        flags.workspace,
        flags.settings(),
        flags.rules(),
        flags.worker_settings(),
        checkpoints=checkpoints,
    )


async def target_of(chosen: Choices, pick: PickSession | None = None) -> Target:
    """Connect, and find the session and who is to serve it."""
    config = Config.load()
    # Without a model and its key, a new local session cannot work. Say so before a server is started for it.
    is_new_and_local = not (chosen.task_queue or chosen.session or pick)
    if is_new_and_local:
        if not (chosen.settings.get("model") or config.model):
            chosen = _with_default_model(chosen)
        check_model(chosen.settings.get("model") or config.model or "", needs_key=True)
    silence_logs()
    await wait_for_room_in_home(config)
    connection = await connect_quietly(config)
    if pick:
        chosen = replace(chosen, session=await pick(connection, chosen.workspace or Path()))
    target = await find_target(connection, chosen, note)
    can_change_permissions = chosen.attended or chosen.rules or chosen.worker_settings or "plan" in chosen.settings
    if target.view.exists and can_change_permissions:
        require_a_person("approve a session's calls, or change its rules or its sandbox")
    if target.hosting and not target.model and not await target.is_served():
        return await find_target(connection, _with_default_model(chosen), note)
    return target


def _with_default_model(chosen: Choices) -> Choices:
    return replace(chosen, settings=chosen.settings | {"model": announced_default_model()})


def announced_default_model() -> str:
    model, variable = default_model()
    note(f"Using {model}, since {variable} is set. To choose another, pass --model or set DAWAM_MODEL.")
    return model


async def prepare(target: Target, *, needs_key: bool = False, can_ask: bool = True) -> None:
    """Run `Target.prepare`, and report its outcome in terms of the command's flags."""
    try:
        replaces_queue_workers = await target.prepare(needs_key=needs_key, can_ask=can_ask)
    except ServedElsewhereError as error:
        flags = ", ".join(map(flag, error.names))
        raise UsageError(
            f"{flags} cannot apply, since another worker serves this session. Give it to that worker"
        ) from None
    kept = target.hosting.settings if target.hosting else {}
    if kept.get("sandbox") is False and "sandbox" not in target.choices.worker_settings:
        note("This session has kept --no-sandbox, so its commands run with your rights. --sandbox ends that.")
    if target.view.state.settings.after_inputs().plan and "plan" not in target.choices.settings:
        note("This session is still planning, so the workspace is read-only. --no-plan ends that.")
    given = target.hosting.kept_rules if target.hosting else None
    allow = target.view.state.settings.after_inputs(target.settings).allow
    if target.choices.rules.get("ask") and set(given or ()) & set(allow or ()):
        note("Rules that you have kept for this workspace make exceptions to --ask. --allow '' leaves them out.")
    if replaces_queue_workers:
        note(
            f"No worker polls the queue {target.queue}. Serving this session with your own tools, and the rules it has."
        )


def note_no_worker(session: str, queue: str) -> None:
    worker = "" if is_own_queue(session, queue) else f", or {command('worker', '--task-queue', queue)}"
    note(f"No worker serves this session, so the input waits. To resume: {resume_command(session)}{worker}")
