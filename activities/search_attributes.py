"""The search attributes by which sessions are found: checking that they are registered, and the Probe activity."""

import asyncio
import logging
import shlex
import time
from collections.abc import Awaitable, Callable, Iterable
from datetime import timedelta

from cachetools import LRUCache
from temporalio import activity
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import ListSearchAttributesRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from dawam.workflows.payloads import Activity
from dawam.workflows.visibility import TYPES

_TIMEOUT = timedelta(seconds=5)


def registration(namespace: str, names: Iterable[str] = TYPES) -> list[str]:
    """The arguments of the `temporal` command that registers attributes. It is safe to repeat."""
    flags = [word for name in names for word in ("--name", name, "--type", TYPES[name])]
    return ["operator", "search-attribute", "create", "--namespace", namespace, *flags]


async def problem(temporal: Client) -> str | None:
    """What the user must do before sessions can be found, or None. Raises RPCError if the server cannot be asked."""
    try:
        request = ListSearchAttributesRequest(namespace=temporal.namespace)
        listed = await temporal.operator_service.list_search_attributes(request, timeout=_TIMEOUT)
    except RPCError:
        # Temporal Cloud does not offer the operator API, so try the attributes in queries.
        if await _can_query(temporal, TYPES):
            return None
        missing = [name for name in TYPES if not await _can_query(temporal, [name])]
        mistyped = []
    else:
        kinds = {name: IndexedValueType.Name(kind).replace("_", "") for name, kind in listed.custom_attributes.items()}
        missing = [name for name, kind in TYPES.items() if kinds.get(name) != f"INDEXEDVALUETYPE{kind.upper()}"]
        mistyped = [name for name in missing if name in kinds]
    if not missing:
        return None
    first = f"First remove {', '.join(mistyped)}, whose type is wrong. " if mistyped else ""
    return (
        f"sessions cannot be found, since the namespace {temporal.namespace} lacks search attributes. {first}"
        "Register them in the namespace's settings on Temporal Cloud, or else with:\n"
        f"  temporal {shlex.join(registration(temporal.namespace, missing))}"
    )


async def _can_query(temporal: Client, names: Iterable[str]) -> bool:
    query = " AND ".join(["WorkflowId = 'dawam-probe'", *(f"{name} IS NOT NULL" for name in names)])
    try:
        await temporal.list_workflows(query, page_size=1, rpc_timeout=_TIMEOUT).fetch_next_page()
    except RPCError as error:
        if error.status != RPCStatusCode.INVALID_ARGUMENT:
            raise
        return False
    return True


RECHECK_SECONDS = 10
"""How long the server's answer is cached when the attributes are missing."""
_DISABLED_SECONDS = 300
"""How long a run goes without attributes after its task has failed repeatedly."""
_REMEMBERED = 2000

logger = logging.getLogger("dawam")


class Probe:
    """The Probe activity, which tells a workflow whether it may set search attributes.

    `workflows/visibility.py` says why a workflow must ask. A yes from the server is cached, so a turn costs no request.
    If an attribute is removed later, the next workflow task that sets it fails, and its local activities run again. So
    when the same activity asks a second time, the server is checked again. The third time, the answer is always no.
    """

    def __init__(self, ask_server: Callable[[], Awaitable[str | None]]) -> None:
        """`ask_server` returns what is wrong with the namespace, or None."""
        self._ask_server = ask_server
        self._is_registered: bool | None = None
        self._checked = float("-inf")
        self._lock = asyncio.Lock()
        self._times_asked: LRUCache[str, int] = LRUCache(_REMEMBERED)
        self._disabled_until: LRUCache[str, float] = LRUCache(_REMEMBERED)

    @activity.defn(name=Activity.PROBE)
    async def allows(self, _: None = None) -> bool:
        info, now = activity.info(), time.monotonic()
        run = info.workflow_run_id or ""
        question = f"{run} {info.activity_id}"
        times = 1 + (self._times_asked.get(question) or 0)
        self._times_asked[question] = times
        if times > 2 and self._is_registered:
            logger.warning("a task of %s keeps failing, so it goes without search attributes", info.workflow_id)
            self._disabled_until[run] = now + _DISABLED_SECONDS
        if times > 2 or now < (self._disabled_until.get(run) or 0):
            return False
        async with self._lock:
            is_stale = times > 1 if self._is_registered else now > self._checked + RECHECK_SECONDS
            was_checked_meanwhile = self._checked >= now
            if is_stale and not was_checked_meanwhile:
                await self._check()
        return bool(self._is_registered)

    async def _check(self) -> None:
        try:
            trouble = await self._ask_server()
        except RPCError as error:
            unknown = f"sessions cannot be found, since Temporal did not list its search attributes: {error.message}"
            trouble = None if self._is_registered else unknown
        if trouble and self._is_registered is not False:
            logger.info("%s", trouble)
        self._is_registered, self._checked = trouble is None, time.monotonic()
