"""Finding sessions in Temporal's visibility store, which has a row for each run. See `workflows/visibility.py`.

A closed run can never change its row, so a session that was resumed also has old rows, with old labels. A closed run's
row is therefore used only after Temporal confirms that no later run has replaced it.
"""

import asyncio
import base64
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

from temporalio.client import WorkflowExecution
from temporalio.service import RPCError, RPCStatusCode

from dawam.activities import search_attributes
from dawam.client import building, sending
from dawam.client.connection import Connection
from dawam.session.errors import BlobError, UnknownSessionError, UsageError, VersionError
from dawam.session.inputs import inbox
from dawam.session.record import Record
from dawam.session.settings.fields import Settings
from dawam.session.status import Phase
from dawam.session.summary import Summary
from dawam.store.log.visibility import fetch_page
from dawam.workflows.payloads import WORKFLOW
from dawam.workflows.visibility import HELD, LABELS, PARENT, STATE, SUMMARY, term

MAX_PAGE = 200
_READS_AT_ONCE = 8
_OPEN, _ENDED = "ExecutionStatus = 'Running'", "ExecutionStatus != 'Running'"
_HAS_OTHERS = " AND ".join(f"{key.name} IS NOT NULL" for key in (LABELS, HELD, PARENT))
_LISTED = (
    f"WorkflowType = '{WORKFLOW}' AND ExecutionStatus != 'ContinuedAsNew' "
    f"AND ({STATE.name} IS NOT NULL OR ({_HAS_OTHERS}))"
)
"""Workers set no attribute unless all are registered. The query names all, so that it fails if one is not."""
_WRONG_TOKEN = "page: this is not a token that find_page gave"


class Page(Record):
    public = True

    summaries: tuple[Summary, ...]
    next: str | None
    """The token of the next page, or None after the last. A short page need not be the last."""


@dataclass(frozen=True)
class Filter:
    labels: Mapping[str, str] | None
    state: Phase | None
    held: bool | None
    descendants: bool

    def __post_init__(self) -> None:
        building.checked(Settings, labels=dict(self.labels) if isinstance(self.labels, Mapping) else self.labels)
        # The text "false", as a query string gives it, would count as true.
        if self.held not in (None, True, False):
            raise UsageError("held: it must be True, False or None")
        if self.state not in (None, *get_args(Phase)):
            raise UsageError(f"state: it must be one of {', '.join(get_args(Phase))}")

    @property
    def query(self) -> str:
        parts = [_LISTED, *(f"{LABELS.name} = '{term(*label)}'" for label in (self.labels or {}).items())]
        # A run that was terminated still has the attributes of an open one.
        if self.state == "closed":
            parts.append(f"({STATE.name} = 'closed' OR {_ENDED})")
        elif self.state:
            parts.append(f"{STATE.name} = '{self.state}' AND {_OPEN}")
        if self.held is not None:
            parts.append(f"{HELD.name} = true AND {_OPEN}" if self.held else f"({HELD.name} = false OR {_ENDED})")
        if not (self.descendants or self.held):
            parts.append(f"{PARENT.name} IS NULL")
        return " AND ".join(parts)

    def matches(self, summary: Summary) -> bool:
        """Check a result of the query again. SQLite ignores the case of labels, and attributes may be out of date."""
        has_labels = (self.labels or {}).items() <= summary.labels.items()
        has_state = self.state in (None, summary.state)
        lacks_held_call = self.held and not summary.held
        return has_labels and has_state and not lacks_held_call


async def find_page(connection: Connection, wanted: Filter, size: int, page: str | None) -> Page:
    if not (isinstance(size, int) and 1 <= size <= MAX_PAGE):
        raise UsageError(f"size: a page has 1 to {MAX_PAGE} summaries")
    token = _decode_token(page) if page else None
    # An attribute of the wrong type fails no query, which would then silently find nothing.
    if token is None and (problem := await search_attributes.problem(connection.temporal)):
        raise UsageError(problem)
    rows, token = await _list(connection, wanted.query, size, token)
    found: dict[str, Summary] = {}
    for row in await _current_rows(connection, rows):
        if (summary := await _summary(row)) and wanted.matches(summary):
            found.setdefault(row.id, summary)
    return Page(summaries=tuple(found.values()), next=_encode_token(token) if token else None)


def _encode_token(token: bytes) -> str:
    """Add a checksum to Temporal's page token, since the SDK would retry a damaged token for many seconds."""
    return base64.urlsafe_b64encode(token + zlib.crc32(token).to_bytes(4)).decode()


def _decode_token(page: str) -> bytes:
    with suppress(ValueError):
        if (token := base64.urlsafe_b64decode(page)[:-4]) and _encode_token(token) == page:
            return token
    raise UsageError(_WRONG_TOKEN)


async def labels(connection: Connection, session: str) -> dict[str, str]:
    """Read a session's labels from its latest run's memo, or from the log if there is no usable memo.

    The memo needs no search attributes and does not lag.
    """
    latest = await sending.latest_run(connection, session)
    if latest and latest.close_time:
        # The run may belong to a removed session, whose id a fork or an import has since taken.
        head = await connection.logs.segments.head(session)
        if head is None or head.run != latest.run_id:
            latest = None
    if latest and (summary := await _summary(latest)):
        return summary.labels
    view = await connection.logs.view(session, with_pending=True)
    if not view.exists:
        raise UnknownSessionError(session)
    # Between a run's registration and its first step, only the head has what it was started with.
    opening = view.head.run_start.opening if view.head and not view.state.seq else None
    unread = (inbox.settings_of(inbox.read(text)) for text in view.pending)
    return view.state.settings.labels([opening.settings if opening else {}, view.settings, *unread])


async def _list(
    connection: Connection, query: str, size: int, token: bytes | None
) -> tuple[list[WorkflowExecution], bytes | None]:
    listing = connection.temporal.list_workflows(query, page_size=size, next_page_token=token)
    try:
        await fetch_page(listing)
    except RPCError as error:
        if error.status not in (RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.UNKNOWN):
            raise
        if problem := await search_attributes.problem(connection.temporal, querying="always"):
            raise UsageError(problem) from None
        if token is not None:
            raise UsageError(_WRONG_TOKEN) from None
        await fetch_page(listing)  # The server may have learnt of a new attribute between the two queries.
    return list(listing.current_page or ()), listing.next_page_token


async def _summary(run: WorkflowExecution) -> Summary | None:
    try:
        summary: Summary | None = await run.memo_value(SUMMARY, None, type_hint=Summary)
    except BlobError as error:
        raise BlobError(f"{run.id}: {error}") from None
    if summary and run.close_time:
        return summary.model_copy(update={"state": "closed", "held": ()})
    return summary


async def _current_rows(connection: Connection, rows: list[WorkflowExecution]) -> list[WorkflowExecution]:
    """Drop the rows of replaced runs and of removed sessions."""
    reads = asyncio.Semaphore(_READS_AT_ONCE)

    async def look_up(session: str) -> str | None:
        async with reads:
            return await _current_run(connection, session)

    current = set(await asyncio.gather(*map(look_up, {row.id for row in rows if row.close_time})))
    return [row for row in rows if not row.close_time or row.run_id in current]


async def _current_run(connection: Connection, session: str) -> str | None:
    if not (latest := await connection.logs.history.describe(session)):
        return None
    try:
        head = await connection.logs.segments.head(session)
    except (BlobError, VersionError):
        return latest.run_id  # One session that cannot be read must not fail the listing of all.
    # Temporal deletes a removed session's runs in the background, so their rows stay for a while.
    if head is None or head.is_empty:
        return None
    # Until a worker has taken up the latest run, the row of the last one that registered is still the current one.
    return latest.run_id if latest.typed_search_attributes.get(STATE) else head.run
