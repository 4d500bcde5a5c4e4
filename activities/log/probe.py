"""Tells workflows whether they may set search attributes. `workflows/visibility.py` says why they must ask.

A yes from the server is kept, so a turn costs no request. If an attribute is removed later, the next task that sets it
fails, and its local activities run again. A question that comes a second time is therefore put to the server anew, and
one that comes a third time gets a no, whatever the server says.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from cachetools import LRUCache
from temporalio import activity
from temporalio.service import RPCError

from dawam.workflows.payloads import Activity

NO_SECONDS = 10
"""How long a no from the server is kept."""
_REST_SECONDS = 300
"""How long a run whose attributes were refused goes without them."""
_REMEMBERED = 2000

logger = logging.getLogger("dawam")


class Probe:
    def __init__(self, ask_server: Callable[[], Awaitable[str | None]]) -> None:
        """`ask_server` gives what is wrong with the namespace, if anything is."""
        self._ask_server = ask_server
        self._is_registered: bool | None = None
        self._checked = float("-inf")
        self._lock = asyncio.Lock()
        self._times_asked: LRUCache[str, int] = LRUCache(_REMEMBERED)
        self._resting_until: LRUCache[str, float] = LRUCache(_REMEMBERED)

    @activity.defn(name=Activity.PROBE)
    async def allows(self, _: None = None) -> bool:
        info, now = activity.info(), time.monotonic()
        run = info.workflow_run_id or ""
        question = f"{run} {info.activity_id}"
        times = 1 + (self._times_asked.get(question) or 0)
        self._times_asked[question] = times
        if times > 2 and self._is_registered:
            logger.warning("a task of %s keeps failing, so it goes without search attributes", info.workflow_id)
            self._resting_until[run] = now + _REST_SECONDS
        if times > 2 or now < (self._resting_until.get(run) or 0):
            return False
        async with self._lock:
            is_doubted = times > 1 if self._is_registered else now > self._checked + NO_SECONDS
            if is_doubted and self._checked < now:
                await self._check()
        return bool(self._is_registered)

    async def _check(self) -> None:
        try:
            problem = await self._ask_server()
        except RPCError as error:
            unknown = f"sessions cannot be found, since Temporal did not tell of its search attributes: {error.message}"
            problem = None if self._is_registered else unknown
        if problem and self._is_registered is not False:
            logger.info("%s", problem)
        self._is_registered, self._checked = problem is None, time.monotonic()
