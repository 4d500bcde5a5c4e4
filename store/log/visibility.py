"""Listing from Temporal's visibility store, which allows a whole namespace only ten requests a second by default."""

import asyncio
import random
import re
from collections.abc import AsyncIterator

from temporalio.client import Client, ScheduleAsyncIterator, WorkflowExecution, WorkflowExecutionAsyncIterator
from temporalio.service import RPCError, RPCStatusCode

from dawam.workflows.payloads import WORKFLOW

_PAUSE_SECONDS = 2


async def fetch_page(listing: WorkflowExecutionAsyncIterator | ScheduleAsyncIterator) -> None:
    """Fetch a listing's next page, and wait for as long as the rate limit requires. The SDK gives up after 10 s."""
    while True:
        try:
            return await listing.fetch_next_page()
        except RPCError as error:
            if error.status != RPCStatusCode.RESOURCE_EXHAUSTED:
                raise
        await asyncio.sleep(random.uniform(0, _PAUSE_SECONDS))


async def listed(temporal: Client, condition: str) -> AsyncIterator[WorkflowExecution]:
    """The runs, of any session, that meet a condition of a visibility query."""
    listing = temporal.list_workflows(f"WorkflowType = '{WORKFLOW}' AND {condition}")
    while listing.current_page is None or listing.next_page_token:
        await fetch_page(listing)
        for run in listing.current_page or ():
            yield run


async def listed_runs(temporal: Client, session: str, condition: str) -> list[WorkflowExecution]:
    """The runs of one session that meet a condition.

    Each of Temporal's databases reads quotes and backslashes in its own way, and SQLite finds nothing for `"` or `\\`
    however they are escaped. So the query has only the part of the id before them, and the rest is compared here.
    """
    plain = re.split(r"""['"\\]""", session)[0]
    if plain == session:
        condition += f" AND WorkflowId = '{session}'"
    elif plain:
        condition += f" AND WorkflowId STARTS_WITH '{plain}'"
    return [run async for run in listed(temporal, condition) if run.id == session]
