"""The search attributes by which sessions are found: registering them, checking them, and the Probe activity."""

import asyncio
import logging
import shlex
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Literal, Protocol

from cachetools import LRUCache
from temporalio import activity
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest, ListSearchAttributesRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from dawam.workflows.payloads import Activity
from dawam.workflows.visibility import TYPES

_TIMEOUT = timedelta(seconds=5)
_CACHE_SECONDS = 15
"""How long a worker waits for the server's caches to learn of the attributes that it has registered."""
_KINDS = {
    "Keyword": IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD,
    "KeywordList": IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD_LIST,
    "Bool": IndexedValueType.INDEXED_VALUE_TYPE_BOOL,
}

Querying = Literal["never", "without operator API", "always"]
"""When a check may use a visibility query."""


def registration(namespace: str, names: Iterable[str] = TYPES) -> list[str]:
    """The arguments of the `temporal` command that registers attributes. It is safe to repeat."""
    flags = [word for name in names for word in ("--name", name, "--type", TYPES[name])]
    return ["operator", "search-attribute", "create", "--namespace", namespace, *flags]


async def register(temporal: Client) -> None:
    """Register the attributes that the namespace lacks, if the server lets this client do so."""
    with suppress(RPCError, TimeoutError):
        present = await _registered(temporal)
        if absent := {name: _KINDS[kind] for name, kind in TYPES.items() if name not in present}:
            request = AddSearchAttributesRequest(namespace=temporal.namespace, search_attributes=absent)
            try:
                await temporal.operator_service.add_search_attributes(request, timeout=_TIMEOUT)
            except RPCError:
                # Another worker may have been quicker.
                if not absent.keys() <= (await _registered(temporal)).keys():
                    raise
            async with asyncio.timeout(_CACHE_SECONDS):
                while not await _can_query(temporal, TYPES):  # noqa: ASYNC110
                    await asyncio.sleep(0.5)


async def _registered(temporal: Client) -> dict[str, int]:
    request = ListSearchAttributesRequest(namespace=temporal.namespace)
    return dict((await temporal.operator_service.list_search_attributes(request, timeout=_TIMEOUT)).custom_attributes)


async def problem(temporal: Client, *, querying: Querying = "never") -> str | None:
    """What the user must do before sessions can be found, or None if nothing is known to be wrong.

    Temporal Cloud does not offer the operator API, and elsewhere it shows a new attribute before workflows can set it.
    Only a visibility query settles both, and that may raise RPCError.
    """
    missing: list[str] = []
    mistyped: list[str] = []
    may_query = querying == "always"
    try:
        present = await _registered(temporal)
    except RPCError:
        may_query = querying != "never"
    else:
        missing = [name for name, kind in TYPES.items() if present.get(name) != _KINDS[kind]]
        mistyped = [name for name in missing if name in present]
    if may_query and not missing and not await _can_query(temporal, TYPES):
        missing = list(TYPES)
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


class _AskServer(Protocol):
    async def __call__(self, *, querying: Querying) -> str | None: ...


class Probe:
    """The Probe activity, which tells a workflow whether it may set search attributes.

    `workflows/visibility.py` says why a workflow must ask. A yes from the server is cached, so a turn costs no request.
    If an attribute is removed later, the next workflow task that sets it fails, and its local activities run again. So
    when the same activity asks a second time, the server is checked again. The third time, the answer is always no.

    Where the operator API is closed, a check takes a visibility query, which no turn should wait for. So there the
    first answer is yes, and a failed task corrects it. After a no, the server is checked again in the background.
    """

    def __init__(self, ask_server: _AskServer) -> None:
        """`ask_server` returns what is wrong with the namespace, or None."""
        self._ask_server = ask_server
        self._is_registered: bool | None = None
        self._checked = float("-inf")
        self._lock = asyncio.Lock()
        self._rechecking: asyncio.Task[None] | None = None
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
        if self._is_registered is False:
            if now > self._checked + RECHECK_SECONDS and (self._rechecking is None or self._rechecking.done()):
                self._rechecking = asyncio.create_task(self._check("always"))
            return False
        if times > 1 or self._is_registered is None:
            async with self._lock:
                was_checked_meanwhile = self._checked >= now
                if not was_checked_meanwhile:
                    await self._check("without operator API" if times > 1 else "never")
        return bool(self._is_registered)

    async def _check(self, querying: Querying) -> None:
        try:
            trouble = await self._ask_server(querying=querying)
        except RPCError as error:
            unknown = f"sessions cannot be found, since Temporal did not list its search attributes: {error.message}"
            trouble = None if self._is_registered else unknown
        if trouble and self._is_registered is not False:
            logger.info("%s", trouble)
        self._is_registered, self._checked = trouble is None, time.monotonic()
