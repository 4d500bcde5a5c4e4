"""Listing from Temporal's visibility store, which allows a whole namespace only ten requests a second by default."""

import asyncio
import random
import re
from collections.abc import AsyncIterator

from temporalio.client import Client, ScheduleAsyncIterator, WorkflowExecution, WorkflowExecutionAsyncIterator
from temporalio.service import RPCError, RPCStatusCode

from dawam.workflows.payloads import WORKFLOW

_PAUSE_SECONDS = 2
_SESSIONS = f"WorkflowType = '{WORKFLOW}'"


async def fetch_page(listing: WorkflowExecutionAsyncIterator | ScheduleAsyncIterator) -> None:
    """Fetch a listing's next page, and wait for as long as the rate limit requires. The SDK gives up after 10 s."""
    while True:
        try:
            return await listing.fetch_next_page()
        except RPCError as error:
            if error.status != RPCStatusCode.RESOURCE_EXHAUSTED:
                raise
        await asyncio.sleep(random.uniform(0, _PAUSE_SECONDS))


async def listed(temporal: Client, condition: str, *, among: str = _SESSIONS) -> AsyncIterator[WorkflowExecution]:
    """The runs, of any session, that meet a condition of a visibility query. `among` selects other workflows."""
    listing = temporal.list_workflows(f"{among} AND {condition}")
    while listing.current_page is None or listing.next_page_token:
        await fetch_page(listing)
        for run in listing.current_page or ():
            yield run


async def listed_runs(temporal: Client, session: str, condition: str) -> list[WorkflowExecution]:
    """The runs of one session that meet a condition."""
    if plain_part(session) == session:
        condition += f" AND WorkflowId = '{session}'"
    elif plain_part(session):
        condition += f" AND WorkflowId STARTS_WITH '{plain_part(session)}'"
    return [run async for run in listed(temporal, condition) if run.id == session]


def plain_part(workflow_id: str) -> str:
    """As much of the start of an id as a query can hold. The caller compares the rest.

    Each of Temporal's databases reads quotes and backslashes in its own way, and SQLite finds nothing for `"` or `\\`
    however they are escaped.
    """
    return re.split(r"""['"\\]""", workflow_id)[0]
