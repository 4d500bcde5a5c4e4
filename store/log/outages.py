"""Retrying a read during an outage of Temporal or of the blob store.

A reader that waits, such as a follower, retries until the outage ends. A one-off read or a delivery reports the error,
so that its caller can decide whether to try again.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from temporalio.service import RPCError, RPCStatusCode

from dawam.session.errors import StoreUnavailableError

T = TypeVar("T")

OUTAGE = {
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
    RPCStatusCode.INTERNAL,
    RPCStatusCode.RESOURCE_EXHAUSTED,
}
"""The statuses with which Temporal fails a request that may succeed later."""
PAUSE = 0.25
"""Seconds between two tries."""


@contextmanager
def suppress_outage() -> Iterator[None]:
    """Ignore an outage, in a loop that has its own pause or that yields. Elsewhere, use `retry_through_outages`."""
    try:
        yield
    except RPCError as error:
        if error.status not in OUTAGE:
            raise
    except StoreUnavailableError:
        pass


async def retry_through_outages(read: Callable[[], Awaitable[T]]) -> T:
    while True:
        with suppress_outage():
            return await read()
        await asyncio.sleep(PAUSE)
