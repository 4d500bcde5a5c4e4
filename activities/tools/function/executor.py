"""The executor of a tool that is a typed Python function."""

import asyncio
import inspect
import json
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pydantic import ValidationError

from dawam.activities.operations.base import ToolContext
from dawam.activities.tools.images.attachments import Image, keep
from dawam.session.calls.operations import LONGEST_WAIT, Operation, Outcome, Result, Wait, Work
from dawam.session.errors import DawamError
from dawam.session.files import handed_over
from dawam.session.record import explain
from dawam.session.text import clean, one_line
from dawam.store.blobs.base import BlobStore
from dawam.store.blobs.files import File, keep_files
from dawam.translators.base import extra_of

from .blocking import timed
from .parameters import Parameters
from .return_values import as_json


@dataclass(frozen=True)
class Deferred:
    """Return this from a tool whose result comes later, by `Client.complete`. The wait needs no worker."""

    timeout: timedelta | float | None = None
    """After this long, or this many seconds, the model is told that no result came. By default it waits for ever."""
    waits_for: str = "a result from outside"
    """A few words for the model and for the status."""


@dataclass(frozen=True)
class FunctionExecutor:
    name: str
    work: Work
    """The work that this version of the tool's translator plans."""
    function: Callable[..., Any]
    parameters: Parameters
    timeout: float | None = None
    store: BlobStore | None = None
    """Where the images and files that the tool returns are stored. The worker sets it."""

    @property
    def type(self) -> str:
        return self.work.type

    @property
    def versions(self) -> tuple[int]:
        return (self.work.version,)

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        # A deploy may have changed the tool since the call. If it renamed a field, refuse the old name, or the new
        # field would silently get its default.
        arguments = self.parameters.arguments
        is_same_schema = operation.schema_digest == self.work.schema_digest
        try:
            call = arguments.model_validate_json(
                json.dumps(operation.input), extra=extra_of(arguments) if is_same_schema else "forbid"
            )
        except ValidationError as error:
            cause = "Not run: a deploy has changed this tool, and the call's arguments no longer fit it"
            return Outcome(state="failed", error=f"{cause}: {explain(error)}")
        try:
            keywords = self.parameters.bind(call, context)
        except ValidationError:
            # The error would quote the context, which the model may not see.
            return Outcome(state="failed", error="Not run: the session's context does not fit this tool any more.")
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                value = await self._call(keywords)
        except TimeoutError:
            if not deadline.expired():
                raise
            return Outcome(state="failed", error=f"Timed out after {self.timeout:g} seconds. It may still take effect.")
        parts = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(part, Image | File) for part in parts):
            return await self._with_attachments(parts, context.session)
        return _outcome_of(value)

    async def _call(self, keywords: dict[str, Any]) -> object:
        if inspect.iscoroutinefunction(self.function):
            return _to_json_or_special(await timed(self.name, self.function(**keywords)))
        # A generator or a database cursor must be read in the thread that made it.
        value = await _in_own_thread(lambda: _to_json_or_special(self.function(**keywords)))
        if inspect.isawaitable(value):  # An async function behind a decorator.
            return _to_json_or_special(await value)
        return value

    async def _with_attachments(self, parts: Sequence[object], session: str) -> Outcome:
        assert self.store
        rest = [part for part in parts if not isinstance(part, Image | File)]
        outcome = _outcome_of("\n".join(map(str, rest)) if all(isinstance(part, str) for part in rest) else rest)
        try:
            images = await keep([part for part in parts if isinstance(part, Image)], self.store, session)
            files = await keep_files(self.store, session, [part for part in parts if isinstance(part, File)])
        except DawamError as error:
            # Say that the tool ran, so that the model does not repeat it.
            what = "a file" if any(isinstance(part, File) for part in parts) else "an image"
            return outcome.model_copy(update={"state": "failed", "error": f"It ran, but {what} is left out: {error}"})
        output = outcome.output or ", ".join(image.name for image in images)
        if files:
            text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
            output = "\n".join(filter(None, [text, *map(handed_over, files)]))
        return outcome.model_copy(update={"images": images or None, "files": files or None, "output": output})


def _to_json_or_special(value: object) -> object:
    """Convert a return value to JSON, except for the types that Dawam treats specially."""
    if isinstance(value, Outcome | Deferred | Result | Image | File) or inspect.isawaitable(value):
        return value
    if isinstance(value, list | tuple) and any(isinstance(part, Image | File) for part in value):
        return [part if isinstance(part, Image | File) else as_json(part) for part in value]
    return as_json(value)


def _outcome_of(value: object) -> Outcome:
    match value:
        case Outcome():
            return value
        case Deferred(timeout=timeout):
            # A deadline that has just passed gives a negative timeout. The tool has run, so clamp it and do not fail.
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
            if seconds is not None:
                seconds = min(max(seconds, 0), LONGEST_WAIT)
            return Outcome(wait=Wait(on="result", what=one_line(clean(value.waits_for), 200), seconds=seconds))
        case Result(is_error=True):
            return Outcome(
                state="failed",
                error=value.text or "The tool reported an error.",
                images=value.images,
                files=value.files,
            )
        case Result():
            return Outcome(output=value.text, images=value.images, files=value.files)
    return Outcome(output=value)


def _in_own_thread(call: Callable[[], Any]) -> "asyncio.Future[Any]":
    """Not a pool: there a few slow tools would hold back the rest, and a hung one would keep the process alive."""
    future: Future[Any] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except StopIteration as error:
                # An asyncio future refuses StopIteration, and would then never complete.
                wrapped = RuntimeError("the function raised StopIteration")
                wrapped.__cause__ = error
                future.set_exception(wrapped)
            except BaseException as error:
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    return asyncio.wrap_future(future)
