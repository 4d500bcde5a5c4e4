"""For testing an agent with no key: a scripted model, and a throwaway server, worker and client."""

import asyncio
import inspect
import json
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python
from temporalio.client import Client as TemporalClient

from .activities.llm.base import ProviderError
from .activities.llm.providers import PROVIDERS
from .client.client import Client
from .config import Config
from .embedded import server as embedded
from .session.context.messages import Reply, Request, ToolCall
from .session.errors import UsageError
from .worker import Worker
from .workers.kind import WorkerKind

__all__ = ["ScriptedModel", "call", "serving"]

_MODEL = "scripted:model"


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """A call, as the model would write it."""
    return ToolCall(name=tool, arguments=_as_json(arguments))


class ScriptedModel:
    """An `Adapter` that gives these replies in order, and then asks `otherwise` for each further one.

    A reply is text, a `call`, or a list of both; a pydantic model or a dict, which is said as JSON; a `Reply`; a
    `ProviderError` to raise; or a function, plain or async, from the `Request` to any of these.
    """

    def __init__(self, *replies: object, otherwise: Callable[[Request], object] | None = None) -> None:
        self.requests: list[Request] = []
        self._replies = deque(replies)
        self._otherwise = otherwise
        self._fault: BaseException | None = None

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        self.requests.append(request)
        try:
            reply = _as_reply(await self._next(request))
        except (ProviderError, asyncio.CancelledError):
            raise
        except BaseException as error:  # pytest's own failures are no Exception.
            self._fault = self._fault or error
            raise ProviderError(f"the script failed: {type(error).__name__}: {error}", cause="setup") from None
        on_text(reply.text)
        return reply

    async def _next(self, request: Request) -> object:
        if not (self._replies or self._otherwise):
            last = request.messages[-1].text[:200]
            raise AssertionError(f"the script has no reply for request {len(self.requests)}, which ends: {last}")
        reply = self._replies.popleft() if self._replies else self._otherwise
        reply = reply(request) if callable(reply) else reply
        return await reply if inspect.isawaitable(reply) else reply


class _Worker(Worker):
    # A test must pass on any machine. It can do without a sandbox, since its own script chooses the commands.
    _kind = WorkerKind(reads_home=False, without_sandbox="run")


@asynccontextmanager
async def serving(model: ScriptedModel, /, **options: Any) -> AsyncIterator[Client]:
    """A client whose sessions a worker serves with this model. `options` are those of `Worker`.

    The server, the store and the workspace are new, and are deleted at the end. No variable or file of the user's
    settings counts. What the script raised is raised again at the end, so that a test cannot pass over it.
    """
    if not isinstance(model, ScriptedModel):
        raise UsageError(f"serving needs a ScriptedModel, not {type(model).__name__}")
    with tempfile.TemporaryDirectory(prefix="dawam-test-", ignore_cleanup_errors=True) as name:
        config = Config.model_construct(home=Path(name), model=_MODEL, shutdown_timeout=0)
        # An agent or a session may name a real model, and must not reach it.
        adapters = dict.fromkeys([*PROVIDERS, "scripted"], model) | dict(options.pop("adapters", {}))
        options = {"workspace": config.folder("workspace"), "adapters": adapters, **options}
        try:
            server = await asyncio.to_thread(embedded.start, config.folder("server"), ports=None)
            temporal = await TemporalClient.connect(server.address)
            config = config.model_copy(update={"ui_url": server.ui})
            client = Client.from_temporal(temporal, config, task_queue=options.get("task_queue") or "dawam")
            async with _Worker(client, **options):
                yield client
        finally:
            await asyncio.to_thread(embedded.stop, config.folder("server"))
            if model._fault:
                raise model._fault


def _as_reply(scripted: object) -> Reply:
    if isinstance(scripted, ProviderError):
        raise scripted
    if isinstance(scripted, Reply):
        return scripted
    parts = scripted if isinstance(scripted, list | tuple) else [scripted]
    if None in parts:
        raise TypeError("a scripted reply is None. Does a function of the script lack a return?")
    texts = [part if isinstance(part, str) else _as_json(part) for part in parts if not isinstance(part, ToolCall)]
    return Reply(text="\n".join(texts), calls=tuple(part for part in parts if isinstance(part, ToolCall)))


def _as_json(value: object) -> str:
    return json.dumps(to_jsonable_python(value, by_alias=True), ensure_ascii=False)
