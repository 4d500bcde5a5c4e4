"""Noticing that a session's workflow has gone in the middle of its work. The log cannot say so, since it just ends."""

import asyncio
from collections.abc import AsyncIterator, Callable

from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError

from dawam.client.connection import Connection
from dawam.store.log.follower import Follower

NOTICE = "The work has stopped, since its workflow failed or was terminated or deleted. Send a message to go on"
_HALTED = (WorkflowExecutionStatus.FAILED, WorkflowExecutionStatus.TERMINATED, WorkflowExecutionStatus.TIMED_OUT)
_INTERVAL = 1


async def halts(
    connection: Connection, follower: Follower, is_awaited: Callable[[], object] = lambda: False
) -> AsyncIterator[bool]:
    """True when work has halted, and False when it goes on. `is_awaited` tells of work that is not in the log yet."""
    was_halted = False
    while True:
        await asyncio.sleep(_INTERVAL)
        state, is_halted = follower.state, False
        if state.inputs.unanswered or state.turns.current or state.calls.open or state.calls.background or is_awaited():
            try:
                latest = await connection.logs.history.describe(follower.session)
            except RPCError:
                continue
            is_halted = latest is None or latest.status in _HALTED
        if is_halted != was_halted:
            yield (was_halted := is_halted)
