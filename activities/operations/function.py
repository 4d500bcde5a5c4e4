"""The executor of a tool that is a typed Python function."""

import asyncio
import inspect
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ...session.operations import Operation, Outcome
from .base import ToolContext

Model = type[BaseModel]
Bind = Callable[[BaseModel, ToolContext], dict[str, Any]]
"""Makes a function's keyword arguments."""


@dataclass(frozen=True)
class FunctionExecutor:
    type: str
    function: Callable[..., Any]
    arguments: Model
    bind: Bind
    versions: tuple[int, ...] = (1,)

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        keywords = self.bind(self.arguments.model_validate_json(json.dumps(operation.input)), context)
        if inspect.iscoroutinefunction(self.function):
            value = await self.function(**keywords)
        else:
            value = await _in_own_thread(lambda: self.function(**keywords))
            if inspect.isawaitable(value):  # An async function behind a plain decorator.
                value = await value
        try:
            return Outcome(output=value if isinstance(value, str) else to_jsonable_python(value, fallback=str))
        except ValueError as error:
            # The work is done, and the model must not be led to repeat it.
            return Outcome(state="failed", error=f"It ran, but its result is neither text nor JSON: {error}")


def _in_own_thread(call: Callable[[], Any]) -> "asyncio.Future[Any]":
    """In a pool, a few slow tools would hold back the rest, and one that hangs would keep the process from exiting."""
    future: Future[Any] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    return asyncio.wrap_future(future)
