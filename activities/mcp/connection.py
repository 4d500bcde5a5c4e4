"""One connection to an MCP server. Import this lazily: it loads the `mcp` package."""

import asyncio
import logging
import os
import ssl
import uuid
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import cache
from typing import Any, TextIO

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError
from pydantic import ValidationError

from dawam.activities.credentials import Credentials, mask_passwords
from dawam.activities.operations.sanitizing import log_bug
from dawam.session.errors import DawamError
from dawam.session.text import one_line

from .config import ServerConfig
from .pool import UnavailableError
from .repair import STDIO_ENCODING, repair_response

MAX_EVENT_BYTES = 64_000_000
_PING_SECONDS = 5
_STDERR_BYTES = 65_536

logger = logging.getLogger(__name__)

# These libraries log URLs and servers' replies, credentials included. Their failures reach us as exceptions anyway.
for _logger in map(logging.getLogger, ("mcp.client", "httpx2", "httpcore2")):
    _logger.setLevel(_logger.level or logging.CRITICAL)


@cache
def _tls() -> ssl.SSLContext:
    """Shared, since loading the certificates for each user's connection would block the event loop for 30 ms."""
    return httpx2.create_ssl_context()


class Connection:
    """Starts to open at once, and never reopens.

    It lives in a task of its own, since the SDK's context managers must be exited by the task that entered them.
    """

    def __init__(self, name: str, config: ServerConfig, credentials: Credentials, timeout: float) -> None:
        self.id = uuid.uuid4().hex
        self.stateful = bool(config.command)
        """Whether the server keeps state that ends with this connection."""
        self._name = name
        self._config = config
        self.credentials = credentials
        """What to hide in anything that the server sends."""
        self._client: Client | None = None
        self._failure = "the connection was closed"
        self.timed_out = False
        self._stderr = b""
        self.http_error = ""
        """The HTTP status of the last request if that failed, as the suffix of an error message."""
        self._calls: dict[object, Callable[[str], None]] = {}
        self._has_logged_stray_line = False
        self._opened_or_failed = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        self.task = asyncio.create_task(self._run(timeout))

    async def opened(self) -> Client:
        """Wait until the connection is open. Raises UnavailableError."""
        await self._opened_or_failed.wait()
        if self._client is None:
            raise UnavailableError(self._failure + self.failure_details())
        return self._client

    async def is_broken(self) -> bool:
        """Ping the server. A call is never sent twice, so a dead connection must be found before the call is sent."""
        if not self._opened_or_failed.is_set():
            return False
        if self._client is None:
            return True
        try:
            await self._client.session.send_request(types.PingRequest(), types.EmptyResult, _PING_SECONDS)
        except ConnectionClosedError:
            return True
        except RequestTimeoutError:
            return False  # Many servers do one thing at a time.
        except MCPError as error:
            # Newer protocol versions have no ping. Over HTTP, any other error means that the server has forgotten our
            # session.
            return bool(self._config.url) and error.code != types.METHOD_NOT_FOUND
        return False

    async def list_tools(self) -> list[Any]:
        """The tools of every page, exactly as the server sent them."""
        client = await self.opened()
        if client.server_capabilities.tools is None:
            return []
        tools, cursors, cursor = [], set(), None
        while True:
            page = await client.list_tools(cursor=cursor)
            tools += (page.meta or {})["listed"]
            if not (cursor := page.next_cursor):
                return tools
            if cursor in cursors:
                raise DawamError("its list of tools never ends")
            cursors.add(cursor)

    async def call(
        self, tool: str, arguments: dict[str, Any], on_stray_line: Callable[[str], None]
    ) -> types.CallToolResult:
        """`on_stray_line` gets each line that is not MCP, if the server wrote it while this was its only call."""
        client = await self.opened()
        self._calls[key := object()] = on_stray_line
        try:
            return await client.call_tool(tool, arguments)
        finally:
            del self._calls[key]

    def close(self) -> None:
        """Begin to close. `task` ends once the server's process has exited."""
        self._scope.cancel()

    def failure_details(self) -> str:
        """The end of the server's stderr, or else its last HTTP error, as the suffix of an error message."""
        if stderr := " ".join(self.credentials.redact(self._stderr.decode(errors="replace")).split()):
            return f". Its stderr ends: {stderr[-500:]}"
        return self.http_error

    def describe(self, error: BaseException) -> str:
        """Describe an error for the model and the log. An unknown one may quote a header, so give only its type."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error.__cause__, httpx2.ConnectError):
            error = error.__cause__
        if not isinstance(error, DawamError | MCPError | OSError | httpx2.ConnectError):
            log_bug(self.credentials, f"the connection to MCP server {self._name!r}", error)
            return type(error).__name__
        return one_line(self.credentials.redact(str(error)) or type(error).__name__, 500)

    async def _run(self, timeout: float) -> None:
        try:
            async with AsyncExitStack() as stack:
                transport = await self._transport(stack)
                client = Client(
                    transport, middleware=[_keep_listing], message_handler=self._on_message, validate_tool_results=False
                )
                with self._scope:
                    async with client:
                        self._scope.deadline = float("inf")
                        self._client = client
                        self._opened_or_failed.set()
                        await anyio.sleep_forever()
                if not self._opened_or_failed.is_set():
                    self._failure, self.timed_out = f"it did not answer within {timeout:g} s", True
        except Exception as error:
            self._failure = self.describe(error)
        finally:
            self._client = None
            self._opened_or_failed.set()

    async def _transport(self, stack: AsyncExitStack) -> Any:
        config = self._config
        if config.url:
            http = httpx2.AsyncClient(
                headers=config.headers,
                verify=_tls(),
                timeout=httpx2.Timeout(30, read=None),  # A call may be silent for hours.
                limits=httpx2.Limits(max_connections=None),
                event_hooks={"response": [self._note_response, repair_response]},
            )
            await stack.enter_async_context(http)
            return streamable_http_client(
                config.url, http_client=http, max_sse_event_size=MAX_EVENT_BYTES, keep_open_on_network_error=True
            )
        # Credentials that the worker passes to commands are not meant for servers, which get them only from the MCP
        # file.
        inherited = self.credentials.command_environment().items() & Credentials().command_environment().items()
        environment = dict(inherited) | config.env
        process = StdioServerParameters(
            command=config.command, args=config.args, env=environment, cwd=config.cwd, encoding=STDIO_ENCODING
        )
        return stdio_client(process, stack.enter_context(self._stderr_pipe()))

    async def _on_message(self, message: object) -> None:
        """Report a line that is not MCP. The SDK passes such a line here inside a ValidationError."""
        if not isinstance(message, ValidationError) or not (line := str(message.errors()[0]["input"]).strip()):
            return
        stray = one_line(mask_passwords(self.credentials.redact(line)), 200)
        if not self._has_logged_stray_line:
            self._has_logged_stray_line = True
            logger.warning("MCP server %r wrote %r amid its messages. It should print to stderr", self._name, stray)
        # With several calls in flight, the line could be about another session's.
        if len(self._calls) == 1:
            next(iter(self._calls.values()))(stray)

    async def _note_response(self, response: httpx2.Response) -> None:
        self.stateful |= "mcp-session-id" in response.headers
        if response.request.method == "POST":
            self.http_error = f" (HTTP {response.status_code} {response.reason_phrase})" if response.is_error else ""

    @contextmanager
    def _stderr_pipe(self) -> Iterator[TextIO]:
        """A pipe for the server's stderr. Only its end is kept, for errors, and nothing reaches the terminal."""
        reader, writer = os.pipe()
        os.set_blocking(reader, False)

        def drain() -> None:
            with suppress(BlockingIOError):
                self._stderr = (self._stderr + os.read(reader, _STDERR_BYTES))[-_STDERR_BYTES:]

        loop = asyncio.get_running_loop()
        loop.add_reader(reader, drain)
        try:
            with os.fdopen(writer, "w") as file:
                yield file
        finally:
            loop.remove_reader(reader)
            drain()
            os.close(reader)


async def _keep_listing(message: Any, call_next: Any) -> Any:
    """Middleware that keeps one malformed tool from making the SDK refuse a whole page of tools.

    The SDK is shown only the well-formed ones, and the full list is passed through it in `_meta`.
    """
    result = await call_next(message)
    if message.method != "tools/list" or not isinstance(listed := result.get("tools"), list):
        return result
    # The SDK needs their properties, to copy some arguments into HTTP headers.
    sound = [
        {"name": tool["name"], "inputSchema": {"type": "object", "properties": properties}}
        for tool in listed
        if isinstance(tool, dict)
        and isinstance(tool.get("name"), str)
        and isinstance(schema := tool.get("inputSchema"), dict)
        and isinstance(properties := schema.get("properties"), dict)
        and all(isinstance(each, dict) for each in properties.values())
    ]
    return {**result, "tools": sound, "_meta": {"listed": listed}}
