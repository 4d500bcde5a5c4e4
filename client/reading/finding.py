"""Finding sessions in Temporal's visibility, where each run has a row. `workflows/visibility.py` fills them in.

A run that has closed can never change its row, so a session that was resumed has old rows, with old labels. A closed
run's row therefore counts only once Temporal has confirmed that no later one has replaced it.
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
_MOST_LISTINGS = 10
"""For one page. It comes out short if a session has that many stretches of old rows."""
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
            raise UsageError("held: it is True, False or None")
        if self.state not in (None, *get_args(Phase)):
            raise UsageError(f"state: it is one of {', '.join(get_args(Phase))}")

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

    def admits(self, summary: Summary) -> bool:
        """SQLite matches labels without regard to case, and attributes may be older than the summary."""
        has_labels = (self.labels or {}).items() <= summary.labels.items()
        return has_labels and self.state in (None, summary.state) and bool(summary.held or not self.held)


async def find_page(connection: Connection, wanted: Filter, size: int, page: str | None) -> Page:
    if not (isinstance(size, int) and 1 <= size <= MAX_PAGE):
        raise UsageError(f"size: a page has 1 to {MAX_PAGE} summaries")
    token = _token_in(page) if page else None
    # Workers set no attribute unless all are registered, which a query that names only some would not show.
    if token is None and (problem := await search_attributes.problem(connection.temporal)):
        raise UsageError(problem)
    found: dict[str, Summary] = {}
    standing = _Standing(connection)
    for _ in range(_MOST_LISTINGS):
        rows, token = await _list(connection, wanted.query, size - len(found), token)
        for row in await standing.among(rows):
            if (summary := await _summary(row)) and wanted.admits(summary):
                found.setdefault(row.id, summary)
        if token is None or len(found) == size:
            break
    return Page(summaries=tuple(found.values()), next=_page_of(token) if token else None)


def _page_of(token: bytes) -> str:
    """Temporal's SDK retries a damaged token for many seconds, so ours ends in a checksum."""
    return base64.urlsafe_b64encode(token + zlib.crc32(token).to_bytes(4)).decode()


def _token_in(page: str) -> bytes:
    with suppress(ValueError):
        if (token := base64.urlsafe_b64decode(page)[:-4]) and _page_of(token) == page:
            return token
    raise UsageError(_WRONG_TOKEN)


async def labels(connection: Connection, session: str) -> dict[str, str]:
    """From the latest run's memo, which needs no search attribute and does not lag. Failing that, from the log."""
    latest = await sending.latest_run(connection, session)
    if latest and latest.close_time:
        # The run may be of a removed session, whose id a fork or an import has taken.
        head = await connection.logs.segments.head(session)
        latest = latest if head and head.run == latest.run_id else None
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
    return summary.model_copy(update={"state": "closed", "held": ()}) if summary and run.close_time else summary


class _Standing:
    """Picks out the rows that stand for their sessions."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._gate = asyncio.Semaphore(_READS_AT_ONCE)
        self._runs: dict[str, str | None] = {}

    async def among(self, rows: list[WorkflowExecution]) -> list[WorkflowExecution]:
        await asyncio.gather(*map(self._look_up, {row.id for row in rows if row.close_time} - self._runs.keys()))
        return [row for row in rows if not row.close_time or row.run_id == self._runs[row.id]]

    async def _look_up(self, session: str) -> None:
        async with self._gate:
            latest: WorkflowExecution | None = await self._connection.logs.history.describe(session)
            # No worker has taken up the latest run yet, so the one before still stands for the session.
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
