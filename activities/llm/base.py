"""The interface of an LLM adapter, and the error that an adapter raises."""

from collections.abc import Callable
from typing import Protocol

from dawam.session.context.messages import Reply, Request
from dawam.session.errors import DawamError
from dawam.session.turns.asking import Cause, Kind


class ProviderError(DawamError):
    """A request failed. The message is the provider's, free of credentials and addresses."""

    def __init__(
        self,
        message: str,
        kind: Kind = "permanent",
        retry_after: float | None = None,
        *,
        cause: Cause | None = None,
        was_cut_off: bool = False,
    ) -> None:
        """With no `cause`, a permanent error may be due to the request's content, and a transient one is an outage."""
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
        self.cause = cause
        self.was_cut_off = was_cut_off
        """Whether the response had begun, so that the provider may bill it."""


class Adapter(Protocol):
    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        """Make one attempt, passing each piece of text to `on_text`, or raise ProviderError.

        Cancelling this must close the request. Do not retry: Temporal does that.
        """
