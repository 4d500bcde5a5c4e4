"""The commands that only read: `log`, `status` and `ls`."""

import asyncio
import json as json_module
import shutil
import time
from collections.abc import Iterator

from rich.cells import cell_len

from ..client import Client
from ..session.errors import DawamError, UsageError
from ..session.forks import current_branch
from ..session.items import Item
from ..session.status import Status
from ..store.live import Live
from . import narration
from .connecting import connected
from .text import Code, command, note, out
from .timeline import chart
from .transcript import entry

_READS_AT_ONCE = 8


async def log(session: str, *, json: bool, everything: bool, follow: bool, timeline: bool) -> None:
    if timeline and (json or follow):
        raise UsageError("--timeline goes with neither --json nor --follow")
    client = Client(await connected())
    items = await client.log(session, abandoned=True)
    branch = {item.seq for item in current_branch(items)}
    shown = [item for item in items if everything or item.seq in branch]

    def line(item: Item, abandoned: bool = False) -> str:
        return item.to_json().decode() if json else entry(item, abandoned=abandoned)

    if timeline:
        out("\n".join(chart(shown, shutil.get_terminal_size().columns, time.time())))
    elif shown:
        out("\n".join(line(item, item.seq not in branch) for item in shown))
    elif not follow:
        note(f"No worker has taken the session up yet. See: {command('status', session)}")
    if follow:
        async for item in client.follow(session, after=len(items)):
            if not isinstance(item, Live):
                out(line(item))


async def status(session: str, *, json: bool) -> None:
    connection = await connected()
    found = await Client(connection).status(session)
    if json:
        out(found.to_json().decode())
        return
    rows = [
        ("state", found.state),
        ("waiting for", found.waiting_for),
        ("model", found.model),
        ("workspace", found.workspace),
        ("queue", found.task_queue),
        ("forked from", _lineage(found)),
        ("usage", narration.usage(found.usage)),
        ("request", f"turn {found.turn}" if found.turn else None),
    ]
    for label, calls in (("running", found.running_calls), ("needs approval", found.pending_approvals)):
        for call in calls:
            age = narration.duration(time.time() - call.started, 0)
            rows.append((label, f"{call.call_id} {age} · {call.tool}: {call.preview}"))
    rows.append(("Temporal UI", connection.link(session)))
    out("\n".join(f"{label:<16}{value}" for label, value in rows if value))


async def ls(*, tree: bool, limit: int, json: bool) -> int:
    connection = await connected()
    client, gate = Client(connection), asyncio.Semaphore(_READS_AT_ONCE)
    with connection.explaining():
        ids, errors = await connection.logs.sessions()
    statuses: dict[str, Status | None] = dict.fromkeys(ids[:limit])

    updated: dict[str, float] = {}

    async def read(session: str) -> None:
        try:
            async with gate:
                statuses[session], tail = await asyncio.gather(client.status(session), client._tail(session))
                updated[session] = tail.state.at
        except DawamError as error:
            errors.append(DawamError(f"{session}: {error}"))

    await asyncio.gather(*map(read, statuses))
    readable = {session: found for session, found in statuses.items() if found}
    if json:
        for session, found in readable.items():
            row = {"session": session, "updated": updated[session] or None, **found.model_dump(mode="json")}
            out(json_module.dumps(row, ensure_ascii=False))
    elif readable:
        named = _tree(readable) if tree else ((session, session) for session in readable)
        _print_table([_row(name, readable[session], updated[session]) for name, session in named])
    elif not errors:
        note('No sessions yet. Start one with: dawam run "PROMPT"')
    if len(ids) > limit:
        note(f"{len(ids) - limit} older sessions are not shown. Raise --limit to see them.")
    for error in errors:
        note(f"dawam: {error}")
    return Code.FAILED if errors else Code.ANSWERED


def _tree(statuses: dict[str, Status]) -> Iterator[tuple[str, str]]:
    """Each session's id, drawn and plain."""
    unlisted = dict(statuses)

    def parent(session: str) -> str | None:
        lineage = statuses[session].lineage
        return lineage.parent if lineage and lineage.parent in statuses else None

    def branch(session: str, lead: str, below: str) -> Iterator[tuple[str, str]]:
        del unlisted[session]
        yield lead + session, session
        children = [other for other in unlisted if parent(other) == session][::-1]
        for child in children:
            last = child == children[-1]
            yield from branch(child, below + ("└─ " if last else "├─ "), below + ("   " if last else "│  "))

    # Roots first. Only a reused id can make a cycle, which has none.
    for session in sorted(statuses, key=lambda session: parent(session) is not None):
        if session in unlisted:
            yield from branch(session, "", "")


def _row(name: str, found: Status, updated: float) -> tuple[str, ...]:
    state = "needs approval" if found.pending_approvals else "no worker" if found.waiting_for else found.state
    age = f"{narration.duration(time.time() - updated, 0)} ago" if updated else ""
    cost = narration.cost(found.usage.cost).removeprefix("cost ")
    return name, state, age, str(found.usage.turns), cost, found.model or "", _lineage(found) or ""


def _print_table(sessions: list[tuple[str, ...]]) -> None:
    rows = [("SESSION", "STATE", "UPDATED", "TURNS", "COST", "MODEL", "FORKED FROM"), *sessions]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        out("  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip())


def _lineage(found: Status) -> str | None:
    return f"{found.lineage.parent} at {found.lineage.seq}" if found.lineage else None
