"""The MCP servers of a worker: their tools, and the executor of calls to them."""

import asyncio
import hashlib
import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from ...session.errors import UsageError
from ...session.messages import ToolDefinition
from ...session.operations import Operation, Outcome
from ...session.record import explain
from ...session.text import clean
from ...store.blobs import BlobStore, session_key, write_atomically
from ...translators.mcp import MCP, McpCall
from ..credentials import Credentials
from .base import ToolContext
from .mcp_config import read_config

if TYPE_CHECKING:
    from .mcp_connection import Connection

CONNECT_SECONDS = 30.0


class McpServers:
    """Connects on first use. All the sessions of a worker share one connection to each server."""

    type = MCP
    versions = (1,)

    def __init__(self, path: Path, store: BlobStore, credentials: Credentials, folder: Path) -> None:
        if importlib.util.find_spec("mcp") is None:
            raise UsageError("MCP servers need the mcp extra: pip install 'dawam[mcp]'")
        self._path = path.expanduser()
        self._configs, self._warnings = read_config(self._path, credentials)
        self._store = store
        self._credentials = credentials
        self._folder = folder
        self._current: dict[str, Connection] = {}
        self._unclosed: set[Connection] = set()

    async def tools(self) -> tuple[tuple[ToolDefinition, ...], tuple[str, ...]]:
        """What the servers offer now, and warnings about what is left out."""
        await _import_sdk()
        listings = await asyncio.gather(*map(self._list, sorted(self._configs)))
        warnings = self._warnings + [warning for _, found in listings for warning in found]
        definitions = tuple(definition for found, _ in listings for definition in found)
        return definitions, tuple(clean(self._credentials.redact(warning)) for warning in warnings)

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        await _import_sdk()
        from .mcp_connection import UnavailableError

        call = McpCall.model_validate(operation.input)
        if call.server not in self._configs:
            return Outcome(state="failed", error=f"Not run: {self._path} has no usable MCP server {call.server!r}.")
        try:
            return await self._call(await self._connection(call.server), call, context.session)
        except UnavailableError as error:
            return Outcome(state="failed", error=f"Not run: MCP server {call.server!r} is unavailable: {error}")

    async def aclose(self) -> None:
        for connection in self._unclosed:
            connection.close()
        await asyncio.gather(*(connection.task for connection in self._unclosed))

    async def _connection(self, server: str) -> "Connection":
        from .mcp_connection import Connection

        known = self._current.get(server)
        # Another call may replace it while we ask.
        if known is None or (await known.is_broken() and self._current[server] is known):
            if known:
                known.retire()
            fresh = self._current[server] = Connection(self._configs[server], self._credentials, CONNECT_SECONDS)
            self._unclosed.add(fresh)
            fresh.task.add_done_callback(lambda _: self._unclosed.discard(fresh))
        return self._current[server]

    async def _list(self, server: str) -> tuple[list[ToolDefinition], list[str]]:
        from .mcp_tools import define_tools

        connection = await self._connection(server)
        try:
            await connection.opened()
            async with asyncio.timeout(CONNECT_SECONDS):
                listed = await connection.list_tools()
            return await asyncio.to_thread(lambda: define_tools(server, self._credentials.redact(listed)))
        except TimeoutError:
            problem = f"it did not list its tools within {CONNECT_SECONDS:g} s"
        except Exception as error:
            problem = connection.describe(error)
        return [], [f"MCP server {server!r} is left out: {problem}"]

    async def _call(self, connection: "Connection", call: McpCall, session: str) -> Outcome:
        from mcp import MCPError
        from mcp.shared.exceptions import ConnectionClosedError

        from .mcp_results import to_outcome

        await connection.opened()
        # Names the connection whose state the session's model believes in. It outlives the worker.
        marker = self._folder / session_key(session) / f"mcp-{hashlib.sha256(call.server.encode()).hexdigest()[:16]}"
        if connection.stateful and not marker.exists():
            await asyncio.to_thread(write_atomically, marker, connection.id.encode())
        try:
            outcome = await to_outcome(await connection.call(call.tool, call.arguments), call.tool, self._store)
        except ConnectionClosedError:
            lost = f"The connection to MCP server {call.server!r} was lost during the call"
            return Outcome(
                state="lost", error=f"{lost}, which may or may not have taken effect{connection.last_words()}"
            )
        except MCPError as error:
            outcome = Outcome(state="failed", error=f"MCP server {call.server!r} answered: {error}{connection.refusal}")
        except ValidationError as error:
            outcome = Outcome(state="failed", error=f"The call ran, but its result is not valid MCP: {explain(error)}")
        if not connection.stateful or marker.read_text() == connection.id:
            return outcome
        await asyncio.to_thread(write_atomically, marker, connection.id.encode())
        notice = f"[MCP server {call.server!r} was restarted before this call. Its state from earlier calls was reset.]"
        field = "error" if outcome.error else "output"
        return outcome.model_copy(update={field: f"{notice}\n{getattr(outcome, field)}"})


async def _import_sdk() -> None:
    """In a thread, since it takes long enough to make other operations miss their heartbeats."""
    await asyncio.to_thread(importlib.import_module, ".mcp_connection", __package__)
