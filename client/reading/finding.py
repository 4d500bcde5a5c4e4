"""Finding sessions in Temporal's visibility store, which has a row for each run. See `workflows/visibility.py`.

A closed run can never change its row, so a session that was resumed also has old rows, with old labels. A closed run's
row is therefore used only after Temporal confirms that no later run has replaced it.
"""

import asyncio
import base64
import zlib
from collections.abc import Mapping
from contextlib import aclosing, suppress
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
from dawam.store.log.history import listed_runs
from dawam.workflows.payloads import WORKFLOW
from dawam.workflows.visibility import HELD, LABELS, PARENT, STATE, SUMMARY, term

MAX_PAGE = 200
_MAX_LISTINGS = 10
"""The most requests to Temporal for one page. The page comes out short if they return mostly old rows."""
_READS_AT_ONCE = 8
_OPEN, _ENDED = "ExecutionStatus = 'Running'", "ExecutionStatus != 'Running'"
_LISTED = f"WorkflowType = '{WORKFLOW}' AND ExecutionStatus != 'ContinuedAsNew' AND {STATE.name} IS NOT NULL"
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
    # Workers set no attribute unless all are registered. A query that uses only some would silently find nothing.
    if token is None and (problem := await search_attributes.problem(connection.temporal)):
        raise UsageError(problem)
    found: dict[str, Summary] = {}
    current_rows = _CurrentRows(connection)
    for _ in range(_MAX_LISTINGS):
        rows, token = await _list(connection, wanted.query, size - len(found), token)
        for row in await current_rows.among(rows):
            if (summary := await _summary(row)) and wanted.matches(summary):
                found.setdefault(row.id, summary)
        if token is None or len(found) == size:
            break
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
    connection: Connection, query: str, size: int, token: bytes | None = None
) -> tuple[list[WorkflowExecution], bytes | None]:
    listing = connection.temporal.list_workflows(query, page_size=size, next_page_token=token)
    try:
        await listing.fetch_next_page()
    except RPCError as error:
        if token is None or error.status not in (RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.UNKNOWN):
            raise
        raise UsageError(await search_attributes.problem(connection.temporal) or _WRONG_TOKEN) from None
    return list(listing.current_page or ()), listing.next_page_token


async def _summary(run: WorkflowExecution) -> Summary | None:
    try:
        summary: Summary | None = await run.memo_value(SUMMARY, None, type_hint=Summary)
    except BlobError as error:
        raise BlobError(f"{run.id}: {error}") from None
    if summary and run.close_time:
        return summary.model_copy(update={"state": "closed", "held": ()})
    return summary


class _CurrentRows:
    """Selects each session's current row, and drops the rows of replaced runs and removed sessions."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)
        self._runs: dict[str, str | None] = {}

    async def among(self, rows: list[WorkflowExecution]) -> list[WorkflowExecution]:
        await asyncio.gather(*map(self._look_up, {row.id for row in rows if row.close_time} - self._runs.keys()))
        return [row for row in rows if not row.close_time or row.run_id == self._runs[row.id]]

    async def _look_up(self, session: str) -> None:
        async with self._reads:
            latest: WorkflowExecution | None = await self._connection.logs.history.describe(session)
            # No worker has taken up the latest run yet, so the previous run's row is still the current one.
            if latest and not latest.typed_search_attributes.get(STATE):
                async with aclosing(listed_runs(self._connection.temporal, session, _LISTED)) as rows:
                    latest = await anext(rows, None)
            self._runs[session] = latest.run_id if latest and not await self._is_removed(session) else None

    async def _is_removed(self, session: str) -> bool:
        """Temporal deletes a removed session's runs in the background, so their rows stay for a while."""
        try:
            head = await self._connection.logs.segments.head(session)
        except (BlobError, VersionError):
            return False  # One session that cannot be read must not fail the listing of all.
        return head is None or head.is_empty
