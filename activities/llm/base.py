"""What an LLM adapter is."""

from collections.abc import Callable
from typing import Literal, Protocol

from ...session.errors import DawamError
from ...session.messages import Reply, Request


class ProviderError(DawamError):
    """A request failed. The message is the provider's, free of credentials and addresses."""

    def __init__(
        self,
        message: str,
        kind: Literal["transient", "permanent", "overflow"] = "permanent",
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after


class Adapter(Protocol):
    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        """Make one attempt, passing each piece of text to `on_text`, or raise ProviderError.

        Cancelling this closes the request. Retries are Temporal's.
        """
