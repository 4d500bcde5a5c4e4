"""The methods that an editor calls over ACP. Each session that it opens gets a `Conversation`."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

from acp import PROTOCOL_VERSION, Agent, Client, RequestError, run_agent, schema, stdio_streams
from acp.core import DEFAULT_STDIO_BUFFER_LIMIT_BYTES

from dawam.client.connection import Connection
from dawam.local.actions import listing
from dawam.local.hosting import used_in
from dawam.local.target import Choices, Target
from dawam.session.errors import DawamError, UnknownSessionError, UsageError

from .content import pieces_of
from .conversation import Conversation

_INVALID_PARAMS = -32602
_INTERNAL_ERROR = -32603
_NOT_FOUND = -32002
_LISTED_AT_ONCE = 25


async def serve(
    choices: Choices, find: Callable[[Choices], Awaitable[Target]], connect: Callable[[], Awaitable[Connection]]
) -> None:
    """Serve ACP on stdin and stdout until the editor closes them."""
    agent = _Agent(choices, find, connect)
    reader, writer = await stdio_streams(DEFAULT_STDIO_BUFFER_LIMIT_BYTES)
    # Send prints to stderr, since a user's tool module is imported here. The writer has its own copy of stdout.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        # `Agent` also lists optional methods that `_Agent` lacks. The library answers those with "not found".
        await run_agent(cast(Agent, agent), writer, reader)
    finally:
        await asyncio.gather(*(one.aclose() for one in agent.conversations.values()))


class _Agent:
    _editor: Client

    def __init__(
        self,
        choices: Choices,
        find: Callable[[Choices], Awaitable[Target]],
        connect: Callable[[], Awaitable[Connection]],
    ) -> None:
        self._connect = connect
        self._choices = choices
        self._find = find
        self.conversations: dict[str, Conversation] = {}

    def on_connect(self, conn: Client) -> None:
        self._editor = conn

    async def initialize(self, protocol_version: int, **_: Any) -> schema.InitializeResponse:
        return schema.InitializeResponse(
            protocol_version=PROTOCOL_VERSION,
            agent_info=schema.Implementation(name="dawam", title="Dawam", version=version("dawam")),
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
                mcp_capabilities=schema.McpCapabilities(http=True),
                session_capabilities=schema.SessionCapabilities(list=schema.SessionListCapabilities()),
            ),
        )

    async def new_session(
        self, cwd: str, mcp_servers: Sequence[object] | None = None, **_: Any
    ) -> schema.NewSessionResponse:
        session = await self._open(None, cwd, mcp_servers)
        return schema.NewSessionResponse(session_id=session, modes=self.conversations[session].modes)

    async def load_session(
        self, cwd: str, session_id: str, mcp_servers: Sequence[object] | None = None, **_: Any
    ) -> schema.LoadSessionResponse:
        await self._open(session_id, cwd, mcp_servers)
        return schema.LoadSessionResponse(modes=self.conversations[session_id].modes)

    async def list_sessions(
        self, cwd: str | None = None, cursor: str | None = None, **_: Any
    ) -> schema.ListSessionsResponse:
        """The sessions that were run in a folder, or else all, the latest first. A cursor is a place in that list."""
        with _as_request_errors():
            if cursor and not (cursor.isdecimal() and len(cursor) < 20):
                raise UsageError("cursor: this is not one that session/list gave")
            connection = await self._connect()
            if cwd is None:
                parents, _errors = await listing.sessions_with_parents(connection, {})
                sessions = [session for session, parent in parents.items() if not parent]
            else:
                sessions = list(dict.fromkeys(used_in(connection.config, _folder(cwd).resolve())))
            start = int(cursor or 0)
            end = start + _LISTED_AT_ONCE
            found = await asyncio.gather(*(_info(connection, session, cwd) for session in sessions[start:end]))
            return schema.ListSessionsResponse(
                sessions=[one for one in found if one], next_cursor=str(end) if sessions[end:] else None
            )

    async def prompt(self, session_id: str, prompt: Sequence[object], **_: Any) -> schema.PromptResponse:
        with _as_request_errors():
            conversation = self._conversation(session_id)
            reason = await conversation.prompt([piece for block in prompt for piece in await pieces_of(block)])
            return schema.PromptResponse(stop_reason=reason)

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session_id in self.conversations:
            await self.conversations[session_id].cancel()

    async def set_session_mode(self, session_id: str, mode_id: str, **_: Any) -> schema.SetSessionModeResponse:
        with _as_request_errors():
            await self._conversation(session_id).set_mode(mode_id)
            return schema.SetSessionModeResponse()

    def _conversation(self, session: str) -> Conversation:
        if session not in self.conversations:
            raise RequestError(_NOT_FOUND, f"the session {session!r} is not open. Load it first")
        return self.conversations[session]

    async def _open(self, session: str | None, cwd: str, servers: Sequence[object] | None) -> str:
        with _as_request_errors():
            folder = _folder(cwd)
            entries = dict(_server(one, cwd) for one in servers or ())
            target = await self._find(replace(self._choices, session=session, workspace=folder, mcp_servers=entries))
            is_known = target.view.exists or session in self.conversations
            if session is not None and not is_known:
                raise UnknownSessionError(session)
            earlier = self.conversations.pop(target.session, None)
            conversation = Conversation(self._editor, target, cwd)
            if earlier:
                await earlier.aclose()
            try:
                await conversation.open()
            except BaseException:
                await conversation.aclose()
                raise
            self.conversations[target.session] = conversation
            return target.session


def _folder(cwd: str) -> Path:
    if not Path(cwd).is_absolute() or "\0" in cwd:
        raise UsageError(f"cwd must be an absolute path, not {cwd!r}")
    return Path(cwd)


async def _info(connection: Connection, session: str, cwd: str | None) -> schema.SessionInfo | None:
    """None for a session that an editor could not load, such as one that never began or is damaged."""
    try:
        status, updated = await listing.status_and_time(connection, session)
    except DawamError:
        return None
    if not (folder := cwd or status.workspace):
        return None
    updated_at = datetime.fromtimestamp(updated, UTC).isoformat() if updated else None
    return schema.SessionInfo(session_id=session, cwd=folder, title=status.title, updated_at=updated_at)


@contextmanager
def _as_request_errors() -> Iterator[None]:
    """Raise Dawam's errors as ACP's. The text goes in the message, since editors seldom show an error's data."""
    try:
        yield
    except UnknownSessionError as error:
        raise RequestError(_NOT_FOUND, str(error)) from None
    except DawamError as error:
        raise RequestError(_INVALID_PARAMS if isinstance(error, UsageError) else _INTERNAL_ERROR, str(error)) from None


def _server(server: object, cwd: str) -> tuple[str, dict[str, Any]]:
    """An MCP server's name, and its entry in the form that an MCP config file uses."""
    match server:
        case schema.McpServerStdio():
            env = {one.name: one.value for one in server.env}
            return server.name, {"command": server.command, "args": server.args, "env": env, "cwd": cwd}
        case schema.HttpMcpServer():
            return server.name, {"url": server.url, "headers": {one.name: one.value for one in server.headers}}
    raise UsageError(f"the MCP server {getattr(server, 'name', '')!r} must use stdio or streamable HTTP")
