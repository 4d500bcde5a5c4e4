"""A worker's MCP servers: listing their tools, and executing calls to them.

Each listing and each call borrows a connection from `pool.py`, with the headers that the hook `mcp_headers` gives for
its session just then. If the hook cannot answer, nothing is sent: the worker's own headers may have more rights.

A call may have side effects, so it is never sent twice. Instead, an open connection is pinged before each use, and
replaced if it is dead. If the connection is lost or the time runs out after a call was sent, the outcome is `lost`.

A server may keep state, such as an open browser page, that ends with its connection. The model has to be told when that
happens. So a key among the session's claims in the store holds the id of the connection that the session last used.
It outlives the worker. A call that finds another id there gets a note that the server's state was reset.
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
from dawam.activities.hooks.base import Refuse
from dawam.activities.hooks.calling import HookCaller, HookError
from dawam.activities.operations.base import ToolContext
from dawam.session.calls.operations import Operation, Outcome
from dawam.session.context.messages import ToolDefinition
from dawam.session.errors import StoreUnavailableError, UsageError
from dawam.session.hooks.protocol import SessionInfo
from dawam.session.record import explain
from dawam.session.text import clean
from dawam.store.blobs.base import BlobStore, claim_folder, session_key
from dawam.translators.tools.mcp import MCP, McpCall

from .config import is_valid_header, read_config, read_given
from .pool import Pool, UnavailableError

if TYPE_CHECKING:
    from .connection import Connection

CONNECT_SECONDS = 30.0
MAX_INSTRUCTION_CHARACTERS = 10_000
_HOOKS_DIFFER = (
    "the session and the worker that runs its calls differ in whether they have the hook mcp_headers. "
    "Give all workers the same hooks"
)


@dataclass(frozen=True)
class ToolListing:
    """The tools that some servers offer now, and warnings about what was left out."""

    tools: tuple[ToolDefinition, ...] = ()
    instructions: Mapping[str, str] = field(default_factory=dict)
    """By server name: its instructions for using its tools."""
    warnings: tuple[str, ...] = ()
    is_incomplete: bool = False
    """A server was left out for a cause that may soon pass, such as a user's expired token."""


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
        *,
        hooks: HookCaller,
        most_connections: int,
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
        self._hooks = hooks
        self._pool = Pool(self._connect, most_connections)

    @property
    def names(self) -> list[str]:
        return sorted(self._configs)

    async def list_tools(self, user: SessionInfo | None = None) -> ToolListing:
        await _import_sdk()
        listings = await asyncio.gather(*(self._list(server, user) for server in self.names))
        warnings = self._warnings + [warning for one in listings for warning in one.warnings]
        return ToolListing(
            tuple(definition for one in listings for definition in one.tools),
            {clean(server): text for one in listings for server, text in one.instructions.items()},
            tuple(clean(mask_passwords(self._credentials.redact(warning))) for warning in warnings),
            any(one.is_incomplete for one in listings),
        )

    async def run(self, operation: Operation, context: ToolContext) -> Outcome:
        await _import_sdk()
        call = McpCall.model_validate(operation.input)
        if call.server not in self._configs:
            return Outcome(state="failed", error=f"Not run: {self._source} has no usable MCP server {call.server!r}.")
        try:
            headers = await self._headers(call.server, context.headers_for)
            async with self._pool.use(call.server, headers, self._timeout) as connection:
                outcome = await self._call(connection, call, context.session, is_users=bool(headers))
        except UnavailableError as error:
            return Outcome(state="failed", error=f"Not run: MCP server {call.server!r} is unavailable: {error}")
        if not headers:
            return outcome
        # The manager hides only the worker's own credentials.
        output, problem = connection.credentials.redact([outcome.output, outcome.error])
        return outcome.model_copy(update={"output": output, "error": problem})

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _headers(self, server: str, user: SessionInfo | None) -> dict[str, str]:
        """The user's own headers, if any. `user` is set if the session has the hook. Raises UnavailableError."""
        has_hook = self._hooks.has("mcp_headers")
        if not (self._configs[server].url and (user or has_hook)):
            return {}
        if not (user and has_hook):
            raise UnavailableError(_HOOKS_DIFFER)
        try:
            given = await self._hooks.call("mcp_headers", server, session=user, returns=Mapping)
        except (Refuse, HookError) as error:
            raise UnavailableError(self._hooks.reason(error)) from None
        headers = {}
        for name, value in (given or {}).items():
            if not (isinstance(name, str) and isinstance(value, str) and is_valid_header(name, value.strip())):
                raise UnavailableError("the hook mcp_headers must give names and values that are one line of ASCII")
            headers[name.lower()] = value.strip()
        return headers

    def _connect(self, server: str, headers: Mapping[str, str]) -> "Connection":
        from .connection import Connection

        config = self._configs[server]
        own = {name.lower(): value for name, value in config.headers.items()}
        config = config.model_copy(update={"headers": own | dict(headers)})
        credentials = self._credentials.including(headers) if headers else self._credentials
        return Connection(server, config, credentials, CONNECT_SECONDS)

    async def _list(self, server: str, user: SessionInfo | None) -> ToolListing:
        is_slow = False
        try:
            async with self._pool.use(server, await self._headers(server, user), CONNECT_SECONDS) as connection:
                try:
                    client = await connection.opened()
                    async with asyncio.timeout(CONNECT_SECONDS):
                        listed = await connection.list_tools()
                    instructions = client.instructions or ""
                    return await asyncio.to_thread(_listing_of, server, listed, instructions, connection.credentials)
                except TimeoutError:
                    problem, is_slow = f"it did not list its tools within {CONNECT_SECONDS:g} s", True
                except Exception as error:
                    problem, is_slow = connection.describe(error), connection.timed_out
        except UnavailableError as error:
            problem = str(error)
        # Asking a server that hangs again would hold up every input.
        is_incomplete = bool(user and self._configs[server].url) and not is_slow
        return ToolListing(warnings=(f"MCP server {server!r} is left out: {problem}",), is_incomplete=is_incomplete)

    async def _call(self, connection: "Connection", call: McpCall, session: str, *, is_users: bool) -> Outcome:
        """Send a call, and add notes to its outcome about stray output and lost state."""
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
        restarted = f"MCP server {call.server!r} was {'connected anew' if is_users else 'restarted'} before this call"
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


def _listing_of(server: str, listed: list[Any], instructions: str, credentials: Credentials) -> ToolListing:
    from .definitions import define_tools

    tools, warnings = define_tools(server, credentials.redact(listed))
    text = clean(credentials.redact(instructions)).strip()
    if len(text) > MAX_INSTRUCTION_CHARACTERS:
        warnings.append(f"MCP server {server!r}: its instructions were cut to {MAX_INSTRUCTION_CHARACTERS} characters")
    return ToolListing(tuple(tools), {server: text[:MAX_INSTRUCTION_CHARACTERS]} if text else {}, tuple(warnings))


def _with_note(outcome: Outcome, note: str) -> Outcome:
    name = "error" if outcome.error else "output"
    return outcome.model_copy(update={name: f"[{note}]\n{getattr(outcome, name)}"})


async def _import_sdk() -> None:
    """Import in a thread, since it takes long enough to make other operations miss their heartbeats."""
    await asyncio.to_thread(importlib.import_module, ".connection", __package__)
