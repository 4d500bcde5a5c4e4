"""Finding sessions in Temporal's visibility store, which has a row for each run. See `workflows/visibility.py`.

A closed run can never change its row, so a session that was resumed also has old rows, with old labels. A closed run's
row is therefore used only after Temporal confirms that no later run has replaced it.

Visibility cannot sort, and cannot read a memo. So a search for text skips rows here, and an order is made here, of the
first MAX_SORTED rows that the query gives.
"""

import asyncio
import base64
import zlib
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, get_args

from temporalio.client import WorkflowExecution
from temporalio.service import RPCError, RPCStatusCode

from dawam.activities import search_attributes
from dawam.client import building, sending
from dawam.client.connection import Connection
from dawam.session.errors import BlobError, DawamError, UnknownSessionError, UsageError, VersionError
from dawam.session.inputs import inbox
from dawam.session.record import Record
from dawam.session.settings.fields import Settings
from dawam.session.status import Phase
from dawam.session.summary import Summary
from dawam.store.log.visibility import fetch_page
from dawam.workflows.payloads import WORKFLOW
from dawam.workflows.visibility import FAILED, HELD, LABELS, PARENT, STATE, SUMMARY, term

Order = Literal["newest", "activity", "cost"]

MAX_PAGE = 200
MAX_SORTED = 1000
_SORT_KEYS: dict[Order, Callable[[Summary], tuple[float, ...]]] = {
    "activity": lambda summary: (summary.updated,),
    "cost": lambda summary: (summary.usage.cost or 0, summary.usage.input_tokens + summary.usage.output_tokens),
}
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
    is_partial: bool = False
    """There were too many sessions to sort, so all but the newest 1,000 are left out of the pages."""


@dataclass(frozen=True)
class Filter:
    labels: Mapping[str, str] | None
    state: Phase | None
    held: bool | None
    descendants: bool
    failed: bool | None = None
    text: str = ""
    where: Callable[[Summary], Awaitable[bool]] | None = None
    """A last test, which may take requests. It comes before a page is cut, or the pages would tell what failed it."""

    def __post_init__(self) -> None:
        building.checked(Settings, labels=dict(self.labels) if isinstance(self.labels, Mapping) else self.labels)
        # The text "false", as a query string gives it, would count as true.
        for name, value in (("held", self.held), ("failed", self.failed)):
            if value not in (None, True, False):
                raise UsageError(f"{name}: it must be True, False or None")
        if not isinstance(self.text, str):
            raise UsageError("text: it must be a string")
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
        if self.failed:
            parts.append(f"{LABELS.name} = '{FAILED}'")
        if not (self.descendants or self.held):
            parts.append(f"{PARENT.name} IS NULL")
        return " AND ".join(parts)

    def matches(self, summary: Summary) -> bool:
        """Check a result of the query again. SQLite ignores the case of labels, and attributes may be out of date."""
        has_labels = (self.labels or {}).items() <= summary.labels.items()
        has_state = self.state in (None, summary.state)
        lacks_held_call = self.held and not summary.held
        has_failure = self.failed in (None, bool(summary.failure))
        names = f"{summary.session} {summary.title or ''}".casefold()
        has_words = all(word in names for word in self.text.casefold().split())
        return has_labels and has_state and has_failure and has_words and not lacks_held_call


@dataclass(frozen=True)
class _Match:
    row: WorkflowExecution
    summary: Summary


async def find_page(connection: Connection, wanted: Filter, order: Order, size: int, page: str | None) -> Page:
    if not (isinstance(size, int) and 1 <= size <= MAX_PAGE):
        raise UsageError(f"size: a page has 1 to {MAX_PAGE} summaries")
    if order not in get_args(Order):
        raise UsageError(f"order: it must be one of {', '.join(get_args(Order))}")
    token = _decode_token(page) if page else None
    # An attribute of the wrong type fails no query, which would then silently find nothing.
    if token is None and (problem := await search_attributes.problem(connection.temporal)):
        raise UsageError(problem)
    if order == "newest":
        rows, token = await _list(connection, wanted.query, size, token)
        matches, is_partial = await _passing(wanted, await _matches(connection, wanted, rows), len(rows)), False
    else:
        # The token of a sorted page is just a position, so each page is sorted anew.
        if token and not token.isdigit():
            raise UsageError(_WRONG_TOKEN)
        start = int(token or 0)
        rows, is_partial = await _rows_to_sort(connection, wanted.query)
        matches = await _matches(connection, wanted, rows)
        matches.sort(key=lambda match: _SORT_KEYS[order](match.summary), reverse=True)
        matches = await _passing(wanted, matches, start + size + 1)
        token = b"%d" % (start + size) if start + size < len(matches) else None
        matches = matches[start : start + size]
    current = {row.run_id for row in await _current_rows(connection, [match.row for match in matches])}
    found: dict[str, Summary] = {}
    for match in matches:
        if match.row.run_id in current:
            found.setdefault(match.row.id, match.summary)
    return Page(summaries=tuple(found.values()), next=_encode_token(token) if token else None, is_partial=is_partial)


async def _rows_to_sort(connection: Connection, query: str) -> tuple[list[WorkflowExecution], bool]:
    """The newest rows, and whether there are more."""
    rows, token = await _list(connection, query, MAX_SORTED, None)
    # A full page has a token even if it is the last.
    while token and len(rows) <= MAX_SORTED:
        more, token = await _list(connection, query, MAX_SORTED + 1 - len(rows), token)
        rows += more
    return rows[:MAX_SORTED], len(rows) > MAX_SORTED


async def _matches(connection: Connection, wanted: Filter, rows: list[WorkflowExecution]) -> list[_Match]:
    """Some of the rows may have been replaced. Finding that out takes requests, so it is left for those of the page."""
    matches = []
    for row in rows:
        try:
            summary = await _summary(row)
        except DawamError:
            # An old row's memo may need a blob that has been removed, or a key that has been retired.
            if await _current_rows(connection, [row]):
                raise
            continue
        if summary and wanted.matches(summary):
            matches.append(_Match(row, summary))
    return matches


async def _passing(wanted: Filter, matches: list[_Match], most: int) -> list[_Match]:
    if not wanted.where:
        return matches
    passed: list[_Match] = []
    for match in matches:
        if len(passed) < most and await wanted.where(match.summary):
            passed.append(match)
    return passed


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
