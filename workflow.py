"""`dawam.workflow.ask`, by which an application's own workflow asks a session. Its worker needs `dawam.Plugin`.

Users' histories replay through this file. So the commands that it issues, and their order, may change only behind
`workflow.patched`.

The plugin's activity delivers the input, and the session signals the workflow when the input has its answer. If the
signal does not carry the whole answer, the same activity fetches the rest, one piece at a time.

A session that is terminated or deleted sends no signal. So if none has come after a few seconds, the workflow also
starts to fetch the answer. That activity fails at once while the session is still working, and Temporal retries it.
Retries add nothing to the workflow's history and occupy no worker, so the wait may last for months.
"""

import asyncio
import json
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypedDict, Unpack, overload

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

with workflow.unsafe.imports_passed_through():
    from pydantic import ValidationError

    from .client.answers.typed import ModelT, TypedAnswer, ask_typed, schema_of
    from .session.errors import DawamError, UsageError
    from .session.inputs import inbox
    from .session.inputs.state import Answer
    from .session.record import explain
    from .session.settings.fields import Settings
    from .session.text import clean_json
    from .workflows import plugin_queues
    from .workflows.payloads import Activity

__all__ = ["ask"]

_ATTEMPT_TIMEOUT = timedelta(seconds=30)
_MAX_REQUEST_BYTES = 1_500_000
"""Temporal refuses a payload of over 2 MiB, and a codec may make it larger."""
_PLUGIN_SECONDS = 20
"""How long a delivery may take before the workflow checks whether its worker has the plugin."""
_SIGNAL_SECONDS = 10
"""How long the workflow waits for the signal before it also starts to fetch the answer."""
_RETRY = RetryPolicy(maximum_interval=timedelta(seconds=30))
_TIMEOUTS_PATCH = "dawam-ask-ends"
"""Guards those two timers and the early fetch, which older histories lack."""


class _AskOptions(TypedDict, total=False):
    input_id: str | None
    delivery: inbox.Delivery | None
    settings: Settings | None
    overrides: Settings | None


class _RejectedError(ApplicationError, UsageError):
    """If it is not caught, this fails the workflow. A plain UsageError would fail only the task, again and again."""

    def __init__(self, session: str, why: str) -> None:
        super().__init__(f"the input for session {session!r} was rejected: {why}", type="Rejected", non_retryable=True)


class _UnansweredError(ApplicationError, DawamError):
    def __init__(self, session: str, why: str) -> None:
        super().__init__(f"session {session!r} gave no answer: {why}", type="Unanswered", non_retryable=True)


@overload
async def ask(session: str, text: str, *, output: None = None, **options: Unpack[_AskOptions]) -> Answer: ...
@overload
async def ask(
    session: str, text: str, *, output: type[ModelT], **options: Unpack[_AskOptions]
) -> TypedAnswer[ModelT]: ...
async def ask(
    session: str,
    text: str,
    *,
    input_id: str | None = None,
    delivery: inbox.Delivery | None = None,
    settings: Settings | None = None,
    overrides: Settings | None = None,
    output: type[ModelT] | None = None,
) -> Answer:
    """Send text to a session and wait for its answer, like `Client.ask`, from workflow code.

    The wait occupies no worker. It raises UsageError if the input is rejected, and DawamError if the session is
    terminated or removed.
    """
    if not workflow.in_workflow():
        raise UsageError("dawam.workflow.ask is for workflow code. Elsewhere, use ask of a dawam.Client")
    if not isinstance(text, str):
        raise _RejectedError(session, "a workflow can send only text. Send images and files by a dawam.Client")
    try:
        fields = {
            "id": workflow.uuid4().hex if input_id is None else input_id,
            "payload": text,
            "delivery": delivery,
            "settings": _settings_patch(settings),
            "overrides": _settings_patch(overrides) | ({} if output is None else {"output_schema": schema_of(output)}),
        }
        message = inbox.ExternalInput.model_validate(clean_json(fields))
    except ValidationError as error:
        raise _RejectedError(session, explain(error)) from None
    except UsageError as error:
        raise _RejectedError(session, str(error)) from None
    if output is None:
        return await _ask(session, message)
    return await ask_typed(message, output, lambda one: _ask(session, one))


def _settings_patch(settings: Settings | None) -> dict[str, Any]:
    return Settings.model_validate(settings or {}).model_dump(mode="json", exclude_unset=True)


async def _ask(session: str, message: inbox.ExternalInput) -> Answer:
    replies: list[dict[str, Any]] = []

    def receive(reply: Any = None) -> None:
        # A signal with no payload means that the whole answer must be fetched.
        replies.append(reply or {"text": "", "truncated": True})

    # The handler is never removed, since a repeated signal would then go to the workflow's dynamic handler.
    signal = f"dawam-answer-{workflow.uuid4().hex}"
    workflow.set_signal_handler(signal, receive)
    reply_to = {"workflow_id": workflow.info().workflow_id, "signal": signal}
    request = {"session": session, "input": message.model_dump(mode="json", exclude_none=True) | {"reply_to": reply_to}}
    if len(json.dumps(request)) > _MAX_REQUEST_BYTES:
        raise _RejectedError(session, "a workflow can send 1.5 MB of JSON at most. Send more by a dawam.Client")
    await _deliver(session, request)
    if workflow.patched(_TIMEOUTS_PATCH):
        piece = await _signalled_or_fetched(session, message.id, replies)
    else:
        await workflow.wait_condition(lambda: bool(replies))
        piece = replies[0]

    text = piece["text"]
    while piece["truncated"]:
        piece = await _fetch(session, message.id, len(text))
        text += piece["text"]
    if piece["state"] == "rejected" and piece.get("cause") not in ("hook", "hook-error"):
        raise _RejectedError(session, text)
    return Answer(state=piece["state"], text=text, files=piece.get("files", ()), cause=piece.get("cause"))


async def _deliver(session: str, request: dict[str, Any]) -> None:
    delivery = _start_activity(request, "ask a session")
    try:
        if workflow.patched(_TIMEOUTS_PATCH):
            with suppress(TimeoutError):
                await workflow.wait_condition(delivery.done, timeout=_PLUGIN_SECONDS)
            # Where the plugin runs, a late delivery means only that the workers are busy or that the store is down.
            if not delivery.done() and _lacks_plugin():
                why = f"no worker of the queue {workflow.info().task_queue!r} took it. Give them dawam.Plugin"
                raise _RejectedError(session, why)
        await delivery
    except ActivityError as error:
        if why_not := _permanent_failure(error):
            raise _RejectedError(session, why_not) from None
        raise
    finally:
        _discard(delivery)


def _lacks_plugin() -> bool:
    """Whether this worker runs without the plugin.

    That can differ between workers, so the history must record it. `patched` is called only if the plugin is missing,
    and then writes a marker. On replay it is always called, and returns whether the marker is there.
    """
    info, patch = workflow.info(), f"dawam-no-plugin-{workflow.uuid4().hex}"
    may_lack = workflow.unsafe.is_replaying() or (info.namespace, info.task_queue) not in plugin_queues.RUNNING
    return may_lack and workflow.patched(patch)


async def _signalled_or_fetched(session: str, input_id: str, replies: list[dict[str, Any]]) -> dict[str, Any]:
    with suppress(TimeoutError):
        await workflow.wait_condition(lambda: bool(replies), timeout=_SIGNAL_SECONDS)
    if replies:
        return replies[0]
    fetching = asyncio.create_task(_fetch(session, input_id, 0))
    try:
        await workflow.wait_condition(lambda: bool(replies) or fetching.done())
        return replies[0] if replies else fetching.result()
    finally:
        _discard(fetching)


async def _fetch(session: str, input_id: str, after: int) -> dict[str, Any]:
    try:
        return await _start_activity({"session": session, "answer_to": input_id, "after": after}, "fetch the answer")
    except ActivityError as error:
        if why := _permanent_failure(error):
            raise _UnansweredError(session, why) from None
        raise


def _start_activity(request: dict[str, Any], summary: str) -> workflow.ActivityHandle[dict[str, Any]]:
    return workflow.start_activity(
        Activity.PLUGIN_DELIVER, request, start_to_close_timeout=_ATTEMPT_TIMEOUT, retry_policy=_RETRY, summary=summary
    )


def _permanent_failure(error: ActivityError) -> str | None:
    if isinstance(error.cause, ApplicationError) and error.cause.non_retryable:
        return error.cause.message
    return None


def _discard(task: asyncio.Task[Any]) -> None:
    """Cancel a task if it still runs. A cancelled activity raises an error, which asyncio would log as unread."""
    task.cancel()
    task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
