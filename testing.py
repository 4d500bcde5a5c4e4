"""Tools for testing an agent without an API key: a scripted model, and a temporary server, worker and client."""

import asyncio
import inspect
import json
import os
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python
from temporalio.client import Client as TemporalClient

from . import embedded
from .activities.llm.base import ProviderError
from .activities.llm.providers import PROVIDERS
from .backtests.playback import Playback, Played
from .client.building import Message
from .client.client import Client
from .config import Config
from .session.context.messages import Reply, Request, ToolCall
from .session.errors import UsageError
from .worker import Worker
from .workers.kind import WorkerKind

__all__ = ["Played", "RecordedModel", "ScriptedModel", "call", "serving"]

_MODEL = "scripted:model"


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """A tool call, for use as a reply of a `ScriptedModel`."""
    return ToolCall(name=tool, arguments=_as_json(arguments))


class ScriptedModel:
    """A model `Adapter` that gives these replies in order, and then calls `otherwise` for each further request.

    A reply is one of these:

    - text, a `call`, or a list of texts and calls
    - a pydantic model or a dict, which becomes JSON text
    - a whole `Reply`
    - a `ProviderError`, which is raised
    - a function, sync or async, that takes the `Request` and returns any of the above

    `requests` holds every request that the model has received.
    """

    def __init__(self, *replies: object, otherwise: Callable[[Request], object] | None = None) -> None:
        self.requests: list[Request] = []
        self._replies = deque(replies)
        self._otherwise = otherwise
        self._script_error: BaseException | None = None

    @staticmethod
    def from_export(path: str | os.PathLike[str], *, run_tools: bool | Collection[str] = False) -> "RecordedModel":
        """A model that gives the replies of an exported session and its subagents. See docs/testing.md.

        Tools give their recorded results. With `run_tools`, all of them, or those that it names, really run.
        """
        return RecordedModel(Playback(Path(path), run_tools))

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        self.requests.append(request)
        try:
            reply = _as_reply(await self._next(request))
        except (ProviderError, asyncio.CancelledError):
            raise
        except BaseException as error:  # pytest's own failures do not derive from Exception.
            self._script_error = self._script_error or error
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


class RecordedModel(ScriptedModel):
    """What `ScriptedModel.from_export` returns. Inside `serving`, it also gives the recorded approvals."""

    def __init__(self, playback: Playback) -> None:
        super().__init__(otherwise=lambda _: playback.reply())
        self._playback = playback

    @property
    def inputs(self) -> list[Message]:
        """The recorded inputs, as `Client.ask` takes them."""
        return self._playback.inputs

    async def play(self, client: Client, session: str | None = None) -> Played:
        """Send the inputs with their settings, by default to the recorded id, and wait until the recording is over."""
        return await self._playback.play(client, session)


class _TestWorker(Worker):
    def __init__(self, client: Client, playback: Playback | None, options: dict[str, Any]) -> None:
        # A test must pass on any machine. It can do without a sandbox, since its own script chooses the commands.
        self._kind = WorkerKind(reads_home=False, without_sandbox="run")
        if playback:
            self._kind = playback.kind(self._kind)
            options = playback.options(options, has_mcp_servers=bool(client._connection.config.mcp_config))
        super().__init__(client, **options)


@asynccontextmanager
async def serving(
    model: ScriptedModel, /, *, mcp_config: str | Path | None = None, **options: Any
) -> AsyncIterator[Client]:
    """Start a server and a worker that uses this model, and yield a client for them. `options` go to `Worker`.

    `mcp_config` is a file that lists MCP servers for the worker.

    The server, the blob store and the workspace are new, and are deleted at the end. The user's DAWAM_ settings and
    config file are ignored. If the script raised an exception, it is raised again at the end, so the test fails.
    """
    if not isinstance(model, ScriptedModel):
        raise UsageError(f"serving needs a ScriptedModel, not {type(model).__name__}")
    with tempfile.TemporaryDirectory(prefix="dawam-test-", ignore_cleanup_errors=True) as name:
        config = Config.model_construct(home=Path(name), model=_MODEL, shutdown_timeout=0)
        config = config.model_copy(update={"mcp_config": Path(mcp_config) if mcp_config else None})
        # An agent or a session may name a real model, and must not reach it.
        adapters = dict.fromkeys([*PROVIDERS, "scripted"], model) | dict(options.pop("adapters", {}))
        options = {"workspace": config.folder("workspace"), "adapters": adapters, **options}
        try:
            server = await asyncio.to_thread(embedded.start, config.folder("server"), ports=None)
            temporal = await TemporalClient.connect(server.address)
            config = config.model_copy(update={"ui_url": server.ui})
            client = Client.from_temporal(temporal, config, task_queue=options.get("task_queue") or "dawam")
            playback = model._playback if isinstance(model, RecordedModel) else None
            async with playback.attached(client) if playback else nullcontext(), _TestWorker(client, playback, options):
                yield client
        finally:
            await asyncio.to_thread(embedded.stop, config.folder("server"))
            if model._script_error:
                raise model._script_error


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
