"""`dawam.Hooks`, and the two exceptions by which a hook objects. See docs/hooks.md."""

from collections.abc import Awaitable, Mapping
from typing import Protocol

from dawam.session.calls.operations import Result
from dawam.session.context.messages import Reply, Request
from dawam.session.hooks.protocol import Call, Event, SessionInfo


class Refuse(Exception):
    """Raise this in a hook to refuse what it was asked about. The message is shown to the sender or to the model."""


class Hold(Exception):
    """Raise this in `before_call` to have a person approve the call. The message is shown to that person."""


class Send(Protocol):
    def __call__(
        self, *, api_key: str | None = None, headers: Mapping[str, str] | None = None, live: bool = True
    ) -> Awaitable[Reply]:
        """Send the request, with this key in place of the worker's, and with these further headers.

        With `live=False`, watchers see none of the reply until the hook has returned. Let a `ProviderError` pass, so
        that the request is retried as usual.
        """


class Hooks:
    """Your own code inside a session's loop. Override the methods that you need: the others cost nothing.

    Hooks may do I/O, and may be called again for the same thing after a crash. One that raises an unexpected exception,
    or passes `timeout`, is tried three times. What it was asked about then does not happen.
    """

    timeout: float = 30
    """The seconds that one call of a hook may take. The time that `send` takes does not count."""

    async def on_input(self, text: str, session: SessionInfo, /) -> None:
        """Raise `Refuse` to reject an input. Its text then enters neither the log nor any request."""

    async def instructions(self, session: SessionInfo, /) -> str | None:
        """Return text to add to the system prompt. This is asked before the first turn of each input."""
        return None

    async def around_request(self, request: Request, send: Send, session: SessionInfo, /) -> Reply:
        """Return the reply to a request, or raise `Refuse` to fail the inputs that wait for it."""
        return await send()

    async def before_call(self, call: Call, session: SessionInfo, /) -> None:
        """Raise `Refuse` or `Hold`. This is asked about each valid call that no permission rule denies."""

    async def after_call(self, call: Call, result: Result, session: SessionInfo, /) -> Result | None:
        """Return another result, or raise `Refuse`, to keep this one from the model and from the log."""
        return None

    async def mcp_headers(self, server: str, session: SessionInfo, /) -> Mapping[str, str] | None:
        """Return this user's headers for an MCP server that is reached over HTTP."""
        return None

    async def on_event(self, event: Event, session: SessionInfo, /) -> None:
        """Hear of a held call, a question or an answer. This is retried until it returns, and holds up no session."""
