"""`dawam run`: send a prompt, and follow the session until it is idle."""

import asyncio
import os
import signal
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from dawam.client import building
from dawam.local.approval_card import visible
from dawam.local.attached import AttachedSession, FirstInput
from dawam.local.file_list import how_to_save
from dawam.local.hosting import local_file
from dawam.local.skills import content_with_skill
from dawam.local.target import Choices, Target, latest_session
from dawam.local.uploads import uploaded
from dawam.session.errors import DawamError, UnknownSessionError, UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.content import Parts
from dawam.session.inputs.state import PENDING, Answer
from dawam.session.log.items import Answered, Item
from dawam.session.status import calls_of
from dawam.store.live import Live

from .quiet import worker_log
from .render.progress import Progress
from .starting import note_no_worker, prepare, target_of
from .text import ExitCode, command, note, out, resume_command

_STOP_SECONDS = 15


async def run(
    chosen: Choices,
    latest: bool,
    prompt: str | Parts | None,
    files: Sequence[Path],
    input_id: str | None,
    *,
    detach: bool,
    json: bool,
) -> int:
    if detach and json:
        raise UsageError("--detach prints no items. To see them, use: dawam log ID --json --follow")
    message: FirstInput
    if prompt is not None:
        message = building.external(prompt, input_id)
    elif chosen.session or latest:
        message = building.control(inbox.Continue(), input_id)
    else:
        raise UsageError("give a prompt, or resume a session with --session ID or --continue")
    target = await target_of(chosen, latest_session if latest else None)
    if prompt is None and not target.view.exists:
        raise UnknownSessionError(target.session)
    if prompt is not None:
        message = building.external(content_with_skill(target, prompt), message.id)
    attached = AttachedSession(target)
    progress = Progress(attached, json=json)
    answer = await attached.answer(message.id)
    if answer.state in ("unknown", "pending", "rejected"):
        await prepare(target, needs_key=not target.view.exists, can_ask=progress.can_ask and not detach)
        progress.print_heading()
        if isinstance(message, inbox.ExternalInput):
            message = await uploaded(target.client, target.session, message, files)
        if not detach:
            answer = await _Run(attached, progress, message).until_answered()
        else:
            answer = await _detach(attached, message)
            if answer.state not in ("failed", "rejected"):
                out(target.session)
                return ExitCode.OK
    else:
        progress.print_heading()
        note(f"The input {message.id} was delivered before. This is its answer.")
        if json:
            items = await target.client.log(target.session, abandoned=True)
            progress.show([item for item in items if _answers(item, message)])
    return _report(answer, target, progress)


class _Run:
    """Follows one input to its end. The first Ctrl-C cancels the work, and the second leaves at once."""

    def __init__(self, attached: AttachedSession, progress: Progress, message: FirstInput) -> None:
        self._attached = attached
        self._progress = progress
        self._message = message
        self._interrupted = asyncio.Event()

    async def until_answered(self) -> Answer:
        target, loop = self._attached.target, asyncio.get_running_loop()
        task = asyncio.current_task()
        assert task
        loop.add_signal_handler(signal.SIGINT, self._interrupt)
        loop.add_signal_handler(signal.SIGTERM, self._terminate, task)
        await self._attached.send_first(self._message)
        log_file = local_file(target.connection.config, target.session, "log")
        async with AsyncExitStack() as stack:
            stack.enter_context(worker_log(log_file, partial(self._progress.say, style="yellow")))
            await stack.enter_async_context(self._attached.serving_here())
            stack.enter_context(self._progress)
            work = asyncio.create_task(self._work())
            interrupted = asyncio.create_task(self._interrupted.wait())
            try:
                await asyncio.wait([work, interrupted], return_when=asyncio.FIRST_COMPLETED)
            finally:
                interrupted.cancel()
                if work.cancel():
                    await asyncio.wait([work])
            if not work.cancelled():
                return work.result()
            await self._stop()
        note(f"To resume: {resume_command(target.session)}")
        raise asyncio.CancelledError

    async def _work(self) -> Answer:
        await self._progress.refresh_cards()
        async with aclosing(self._attached.follow_until_done(self._message.id)) as updates:
            async for update in updates:
                if isinstance(update, Live):
                    self._progress.update(update)
                else:
                    self._progress.show(update, self._message.id)
                    await self._progress.refresh_cards()
        answer = await self._attached.answer(self._message.id)
        if answer.state in ("unknown", "pending"):
            raise DawamError(f"session {self._attached.session!r} closed without answering")
        return answer

    async def _stop(self) -> None:
        self._progress.stop_asking()
        self._progress.say("Stopping. Press Ctrl-C again to leave at once.")
        with suppress(TimeoutError, DawamError):
            async with asyncio.timeout(_STOP_SECONDS), aclosing(self._attached.cancel_work()) as batches:
                async for batch in batches:
                    self._progress.show(batch)

    def _interrupt(self) -> None:
        if self._interrupted.is_set():
            self._say_what_goes_on()
            os._exit(ExitCode.INTERRUPTED)
        self._interrupted.set()

    def _terminate(self, task: asyncio.Task[Any]) -> None:
        """SIGTERM cancels no work. Say so before the worker shuts down, since a SIGKILL often follows soon."""
        self._say_what_goes_on()
        task.cancel()

    def _say_what_goes_on(self) -> None:
        attached = self._attached
        self._progress.close()
        # A command runs under a supervisor of its own. All other work needs a worker.
        calls = calls_of(attached.state)
        commands = [call for call in calls if call.waits_for == "agent" or (call.tool == "Bash" and not call.waits_for)]
        if not attached.is_served_here:
            note("The task is not cancelled. It goes on for as long as another worker serves the session.")
        else:
            note("The task is paused." + (" These go on running:" if commands else " No command of it is running."))
            for call in commands:
                what = "any command that the subagent has started" if call.waits_for else visible(call.preview)
                note(f"  {call.call_id} {what}")
        note(f"To resume: {resume_command(attached.session)}\nTo end it: {command('stop', attached.session)}")


async def _detach(attached: AttachedSession, message: FirstInput) -> Answer:
    target = attached.target
    answer = await attached.detach(message)
    if answer is None:
        note_no_worker(target.session, target.queue)
    elif answer.state not in ("failed", "rejected"):
        note(f"The work goes on in the background. To follow it: {command('chat', '--session', target.session)}")
    return answer or PENDING


def _answers(item: Item, message: FirstInput) -> bool:
    return isinstance(item, Answered) and message.id in item.inputs


def _report(answer: Answer, target: Target, progress: Progress) -> int:
    if answer.state == "answered":
        progress.answer(answer.text)
    for file in answer.files:
        note(how_to_save(target.session, file))
    if answer.state == "answered":
        return ExitCode.OK
    if answer.state == "rejected":
        raise UsageError(answer.text)
    note(f"dawam: {answer.text}\nTo go on: {resume_command(target.session)}")
    return {"limit": ExitCode.LIMIT, "stopped": ExitCode.INTERRUPTED}.get(answer.state, ExitCode.FAILED)
