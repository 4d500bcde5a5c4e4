"""A worker's MCP servers: listing their tools, and executing calls to them.

All of a worker's sessions share one connection to each server, which is opened on first use. A call may have side
effects, so it is never sent twice. Instead, an open connection is pinged before each use, and replaced if it is dead.
If the connection is lost or the time runs out after a call was sent, the outcome is `lost`.

A server may keep state, such as an open browser page, that ends with its connection. The model has to be told when that
happens. So a key among the session's claims in the store holds the id of the connection that the session last used.
It outlives the worker. A call that finds another id there gets a note that the server was restarted.
"""

import asyncio
import importlib
import importlib.util
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from dawam.activities.credentials import Credentials, mask_passwords
from dawam.activities.operations.base import ToolContext
from dawam.session.calls.operations import Operation, Outcome
from dawam.session.context.messages import ToolDefinition
from dawam.session.errors import StoreUnavailableError, UsageError
from dawam.session.record import explain
from dawam.session.text import clean
from dawam.store.blobs.base import BlobStore, claim_folder, session_key
from dawam.translators.tools.mcp import MCP, McpCall

from .config import read_config, read_given
from .pool import Pool, UnavailableError

if TYPE_CHECKING:
    from .connection import Connection

CONNECT_SECONDS = 30.0
MAX_INSTRUCTION_CHARACTERS = 10_000


@dataclass(frozen=True)
class ToolListing:
    """The tools that some servers offer now, and warnings about what was left out."""

    tools: tuple[ToolDefinition, ...] = ()
    instructions: Mapping[str, str] = field(default_factory=dict)
    """By server name: its instructions for using its tools."""
    warnings: tuple[str, ...] = ()


class McpServers:
    """The executor of all MCP calls."""

    type = MCP
    versions = (1,)

    def __init__(
        self,
        path: Path | None,
        store: BlobStore,
        credentials: Credentials,
        workspace: Path,
        timeout: float,
        given: Mapping[str, Any] = {},
    ) -> None:
        if importlib.util.find_spec("mcp") is None:
            raise UsageError("MCP servers need the mcp extra. In a clone of Dawam, run: pip install '.[mcp]'")
        self._source = path.expanduser() if path else "the editor"
        from_file, file_warnings = read_config(path.expanduser(), credentials, workspace) if path else ({}, [])
        from_editor, editor_warnings = read_given(given, credentials)
        self._configs = from_editor | from_file
        self._warnings = file_warnings + editor_warnings
        self._store = store
        self._credentials = credentials
        self._timeout = timeout
        self._pool = Pool(self._connect, 100)

    async def list_tools(self) -> ToolListing:
        await _import_sdk()
        listings = await asyncio.gather(*map(self._list, sorted(self._configs)))
        warnings = self._warnings + [warning for one in listings for warning in one.warnings]
        return ToolListing(
            tuple(definition for one in listings for definition in one.tools),
            {clean(server): text for one in listings for server, text in one.instructions.items()},
            tuple(clean(mask_passwords(self._credentials.redact(warning))) for warning in warnings),
        )

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        await _import_sdk()
        call = McpCall.model_validate(operation.input)
        if call.server not in self._configs:
            return Outcome(state="failed", error=f"Not run: {self._source} has no usable MCP server {call.server!r}.")
        try:
            async with self._pool.use(call.server, {}, self._timeout) as connection:
                return await self._call(connection, call, context.session)
        except UnavailableError as error:
            return Outcome(state="failed", error=f"Not run: MCP server {call.server!r} is unavailable: {error}")

    async def aclose(self) -> None:
        await self._pool.aclose()

    def _connect(self, server: str, headers: Mapping[str, str]) -> "Connection":
        from .connection import Connection

        return Connection(server, self._configs[server], self._credentials, CONNECT_SECONDS)

    async def _list(self, server: str) -> ToolListing:
        async with self._pool.use(server, {}, CONNECT_SECONDS) as connection:
            return await self._list_over(connection, server)

    async def _list_over(self, connection: "Connection", server: str) -> ToolListing:
        try:
            client = await connection.opened()
            async with asyncio.timeout(CONNECT_SECONDS):
                listed = await connection.list_tools()
            return await asyncio.to_thread(self._listing_of, server, listed, client.instructions or "")
        except TimeoutError:
            problem = f"it did not list its tools within {CONNECT_SECONDS:g} s"
        except Exception as error:
            problem = connection.describe(error)
        return ToolListing(warnings=(f"MCP server {server!r} is left out: {problem}",))

    def _listing_of(self, server: str, listed: list[Any], instructions: str) -> ToolListing:
        from .definitions import define_tools

        tools, warnings = define_tools(server, self._credentials.redact(listed))
        text = clean(self._credentials.redact(instructions)).strip()
        if len(text) > MAX_INSTRUCTION_CHARACTERS:
            warnings.append(
                f"MCP server {server!r}: its instructions were cut to {MAX_INSTRUCTION_CHARACTERS} characters"
            )
        return ToolListing(tuple(tools), {server: text[:MAX_INSTRUCTION_CHARACTERS]} if text else {}, tuple(warnings))

    async def _call(self, connection: "Connection", call: McpCall, session: str) -> Outcome:
        """Send a call, and add notes to its outcome about stray output and a restarted server."""
        await connection.opened()
        marker = f"{claim_folder(session)}/mcp{session_key(call.server)}"
        last_used = None
        if connection.stateful:
            with suppress(StoreUnavailableError):
                if (last_used := await self._store.get(marker)) is None:
                    await self._store.put(marker, connection.id.encode())
        stray = deque[str](maxlen=1)
        outcome = await self._send(connection, call, session, stray.append)
        if stray:
            outcome = _with_note(outcome, f"MCP server {call.server!r} also printed {stray[0]!r}, which is not MCP.")
        if outcome.state == "lost" or last_used in (None, connection.id.encode()):
            return outcome
        with suppress(StoreUnavailableError):
            await self._store.put(marker, connection.id.encode())
        restarted = f"MCP server {call.server!r} was restarted before this call"
        return _with_note(outcome, f"{restarted}. Its state from earlier calls was reset.")

    async def _send(
        self, connection: "Connection", call: McpCall, session: str, on_stray_line: Callable[[str], None]
    ) -> Outcome:
        from mcp import MCPError
        from mcp.shared.exceptions import ConnectionClosedError

        from .results import to_outcome

        try:
            async with asyncio.timeout(self._timeout):
                result = await connection.call(call.tool, call.arguments, on_stray_line)
        except TimeoutError:
            limit = f"{self._timeout:g} s (the worker's DAWAM_MCP_TIMEOUT)"
            cause = f"MCP server {call.server!r} gave no result within {limit}, and was told to cancel the call"
        except ConnectionClosedError:
            cause = f"The connection to MCP server {call.server!r} was lost during the call"
        except MCPError as error:
            return Outcome(state="failed", error=f"MCP server {call.server!r} answered: {error}{connection.http_error}")
        except ValidationError as error:
            return Outcome(state="failed", error=f"The call ran, but its result is not valid MCP: {explain(error)}")
        else:
            return await to_outcome(result, call.tool, self._store, session)
        return Outcome(
            state="lost", error=f"{cause}, which may or may not have taken effect{connection.failure_details()}"
        )


def _with_note(outcome: Outcome, note: str) -> Outcome:
    name = "error" if outcome.error else "output"
    return outcome.model_copy(update={name: f"[{note}]\n{getattr(outcome, name)}"})


async def _import_sdk() -> None:
    """Import in a thread, since it takes long enough to make other operations miss their heartbeats."""
    await asyncio.to_thread(importlib.import_module, ".connection", __package__)
