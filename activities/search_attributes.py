"""Whether a namespace has the search attributes that `find` needs, and how to register them."""

import shlex
from collections.abc import Iterable
from datetime import timedelta

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import ListSearchAttributesRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from dawam.workflows.visibility import TYPES

_TIMEOUT = timedelta(seconds=5)


def registration(namespace: str, names: Iterable[str] = TYPES) -> list[str]:
    """The arguments of the `temporal` command that registers attributes. It is safe to repeat."""
    flags = [word for name in names for word in ("--name", name, "--type", TYPES[name])]
    return ["operator", "search-attribute", "create", "--namespace", namespace, *flags]


async def problem(temporal: Client) -> str | None:
    """What a person must do before sessions can be found. Raises RPCError if the server will not tell."""
    try:
        request = ListSearchAttributesRequest(namespace=temporal.namespace)
        listed = await temporal.operator_service.list_search_attributes(request, timeout=_TIMEOUT)
    except RPCError:
        # Temporal Cloud keeps the operator API closed.
        missing = [] if await _can_query(temporal, TYPES) else [n for n in TYPES if not await _can_query(temporal, [n])]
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
