"""Finding and reading the sessions of a backtest. Only one session tree's logs are in memory for each reader."""

import asyncio
import os
import zipfile
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dawam.client.client import Client
from dawam.client.connection import Connection, ServerError
from dawam.client.reading.requests import PastRequest, past_request
from dawam.session.context.builder import build_context
from dawam.session.errors import DawamError, StoreUnavailableError, UnknownSessionError, UsageError
from dawam.session.log.items import Item, Spawned
from dawam.session.replay.deploys import Chosen, own_moments
from dawam.session.state import State
from dawam.store.blobs.base import BlobReader
from dawam.store.log.archive import Export

Source = str | Path
"""A session's id, or the path of an export."""
OUTAGES = (ServerError, StoreUnavailableError)
"""These end a backtest, since they would fail every other session too."""


@dataclass(frozen=True)
class Recording:
    session: str
    items: Sequence[Item]
    labels: dict[str, str]
    blobs: BlobReader
    export: str | None
    inherited: Chosen | None
    """For a subagent: the settings that its parent's senders chose."""


def source_of(given: str | os.PathLike[str]) -> Source:
    """Text names an export only if there is such a file, or it ends in .dawam.zip. An id may be any text."""
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"sessions: each is an id or the path of an export, not {type(given).__name__}")
    is_file = isinstance(given, str) and os.path.isfile(given)  # noqa: PTH113
    name = os.fspath(given)
    is_zip = name.endswith(".dawam.zip") or (is_file and (name.endswith(".zip") or zipfile.is_zipfile(name)))
    return name if isinstance(given, str) and not is_zip else Path(name)


async def labelled(connection: Connection, labels: Mapping[str, str]) -> list[str]:
    """Temporal's index knows the open sessions, and only the store knows those past Temporal's retention."""
    found = {summary.session async for summary in Client(connection).find(labels=labels)}
    async for head in connection.logs.segments.heads():
        if isinstance(head, OUTAGES):
            raise head
        if isinstance(head, DawamError) or head.parent or head.session in found:
            continue
        had_labels = labels.items() <= head.run_start.state.settings.labels().items()
        if had_labels and labels.items() <= (await Client(connection).labels(head.session)).items():
            found.add(head.session)
    return sorted(found)


async def recordings(connection: Connection, source: Source) -> AsyncIterator[Recording | str]:
    """Yield a session and its descendants. For one that cannot be read, yield its name and the reason."""
    try:
        export = await asyncio.to_thread(Export, source) if isinstance(source, Path) else None
    except DawamError as error:
        yield str(error)
        return
    waiting: list[tuple[str, Recording | None, Chosen | None]] = [(export.root if export else str(source), None, None)]
    while waiting:
        session, parent, inherited = waiting.pop(0)
        try:
            items, state, has_gap = await _read(connection, export, session)
        except OUTAGES:
            raise
        except DawamError as error:
            if not (parent and isinstance(error, UnknownSessionError)):  # A subagent may have been removed.
                yield f"{session}: {error}"
            continue
        # Anyone may have taken the id of a subagent that was removed.
        if parent and not (state.tree.parent and state.tree.parent.session == parent.session):
            continue
        if has_gap:
            yield f"{session}: its log is lost after item {state.seq}, so only the part before that is tried"
        if not (parent or export):
            inherited = await _inherited(connection, session, state)
        labels = (parent.labels if parent else {}) | state.settings.labels()
        file = str(source) if export else None
        yield (recording := Recording(session, items, labels, export or connection.store, file, inherited))
        waiting += [(child, recording, chosen) for child, chosen in _children(items, inherited).items()]


def _children(items: Sequence[Item], inherited: Chosen | None) -> dict[str, Chosen]:
    """The session's subagents, each with the settings that it has from a sender's choice."""
    moments = own_moments(items, inherited) if any(isinstance(item, Spawned) for item in items) else ()
    return {
        item.session: chosen.union(before.calls.open[item.call_id].overrides)
        for item, before, chosen in moments
        if isinstance(item, Spawned)
    }


async def _inherited(connection: Connection, session: str, state: State) -> Chosen | None:
    """For a subagent that is named by itself. If its parent is gone, all that it was opened with counts as chosen."""
    parent = state.tree.parent
    # Only a longer id can be a child's, so this cannot go round in a circle.
    if not (parent and len(parent.session) < len(session)):
        return None
    try:
        items, above, _ = await _read(connection, None, parent.session)
    except OUTAGES:
        raise
    except DawamError:
        return None
    return _children(items, await _inherited(connection, parent.session, above)).get(session)


async def request_in_export(path: Path, session: str | None, turn: int | None) -> PastRequest:
    export = await asyncio.to_thread(Export, path)
    session = session or export.root
    return await past_request(session, export.log(session), turn, export, build_context)


async def _read(connection: Connection, export: Export | None, session: str) -> tuple[list[Item], State, bool]:
    if export is None:
        view = await connection.existing_view(session)
        return await connection.logs.read(view), view.state, view.gap
    return export.log(session), export.states[session], False
