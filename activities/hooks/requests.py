"""The hook `around_request`, which runs inside the Ask activity.

The key and the headers that it gives stay in this process. Whatever may be recorded or logged of the request is
redacted with `credentials`, which comes to include them.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial

from dawam.activities.credentials import Credentials
from dawam.activities.llm.base import ProviderError
from dawam.session.context.messages import Reply, Request
from dawam.session.errors import DawamError
from dawam.session.hooks.protocol import SessionInfo

from .calling import HookCaller, HookError

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[ -~]+")


class HookedRequest:
    """One attempt at a request. `complete` sends it, given whether it is live and the credentials to redact."""

    def __init__(
        self,
        hooks: HookCaller,
        request: Request,
        complete: Callable[[Request, bool, Credentials], Awaitable[Reply]],
        credentials: Credentials,
    ) -> None:
        self._hooks = hooks
        self._request = replace(request, messages=tuple(request.messages))
        self._complete = complete
        self.credentials = credentials
        self.replies: list[Reply] = []
        """The provider's replies. Each is paid for, whatever the hook makes of it."""
        self._unused: list[Reply] = []
        self._sending = 0
        self._time_left = 0.0

    async def run(self, session: SessionInfo) -> Reply:
        """Raises Refuse, HookError or ProviderError."""
        reply = await self._hooks.trying("around_request", partial(self._call, session), session)
        if not self.replies:
            return reply.model_copy(update={"cost": reply.cost or (None if reply.usage else 0)})
        sent = next((one for one in self.replies if one is reply), self.replies[-1])
        # What the provider wants back may hold the very text that the hook has replaced.
        replay = sent.replay if (reply.text, reply.calls) == (sent.text, sent.calls) else None
        return reply.model_copy(update={"usage": sent.usage, "cost": sent.cost, "replay": replay})

    async def _call(self, session: SessionInfo, deadline: asyncio.Timeout) -> Reply:
        # A hook that fails after the provider has replied gets that reply again when it is retried.
        self._unused = list(self.replies)
        reply = await self._hooks.hooks.around_request(self._request, partial(self._send, deadline), session)
        if not isinstance(reply, Reply):
            raise HookError(f"the hook around_request returned {type(reply).__name__}, and must return a Reply")
        return reply

    async def _send(
        self,
        deadline: asyncio.Timeout,
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        live: bool = True,
    ) -> Reply:
        if self._unused:
            return self._unused.pop(0)
        headers = {name.lower(): _checked(name, value) for name, value in (headers or {}).items()}
        # An empty key is a mistake, and must not fall back on the worker's own.
        key = None if api_key is None else _checked("api_key", api_key)
        self.credentials = self.credentials.including(headers | {"api_key": key or ""})

        now = asyncio.get_running_loop().time
        if not self._sending:
            self._time_left = (deadline.when() or 0) - now()
            deadline.reschedule(None)
        self._sending += 1
        try:
            reply = await self._complete(replace(self._request, api_key=key, headers=headers), live, self.credentials)
        except ProviderError:
            raise
        except DawamError as error:  # The adapter has failed, and not the hook.
            raise ProviderError(str(error), cause="setup") from None
        finally:
            self._sending -= 1
            if not self._sending:
                deadline.reschedule(now() + self._time_left)
        self.replies.append(reply)
        return reply


def _checked(name: str, value: object) -> str:
    """The HTTP library's own error would quote the value."""
    if not (_HEADER_NAME.fullmatch(name) and isinstance(value, str) and _HEADER_VALUE.fullmatch(value.strip())):
        what = name if _HEADER_NAME.fullmatch(name) else "a header's name"
        raise HookError(
            f"the hook around_request gave send a wrong value for {what}: it must be one line of ASCII text"
        )
    return value.strip()
