"""The commands that only read: `log`, `status` and `ls`."""

import asyncio
import json as json_module
import shutil
import sys
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from rich.cells import cell_len, set_cell_size

from dawam.client.client import Client
from dawam.frontends.cli.quiet import connect_quietly
from dawam.frontends.cli.render import formatting
from dawam.frontends.cli.render.atif import AtifExport
from dawam.frontends.cli.render.cards import card_lines
from dawam.frontends.cli.render.timeline import chart
from dawam.frontends.cli.render.transcript import entry
from dawam.frontends.cli.text import ExitCode, command, note, out
from dawam.local.actions import listing
from dawam.local.actions.listing import MAX_SORTED, Order
from dawam.local.approval_card import UNSANDBOXED, always_rules
from dawam.session.errors import DawamError, UsageError
from dawam.session.log.forks import current_branch
from dawam.session.log.items import Item
from dawam.session.status import Status, TaskFailure
from dawam.session.subagents.protocol import CallStatus, WaitsFor
from dawam.store.live import Live

_READS_AT_ONCE = 8
_COLUMNS = ("SESSION", "STATE", "UPDATED", "TURNS", "COST", "MODEL", "FORKED FROM", "TITLE")
_LEAST_NEEDED_FIRST = ("MODEL", "TURNS", "FORKED FROM", "COST", "UPDATED")
_TITLE_ROOM = 30
"""A terminal loses columns until the titles have this much room."""
_FAILURES: dict[TaskFailure, str] = {"failed": "failed", "limit": "hit a limit"}
_LABELS: dict[WaitsFor | None, str] = {
    None: "running",
    "approval": "needs approval",
    "question": "needs an answer",
    "result": "waiting",
    "client": "waiting",
    "timer": "sleeping",
    "slot": "starting",
    "agent": "agent",
}


async def log(session: str, *, json: bool, everything: bool, follow: bool, timeline: bool) -> None:
    if timeline and (json or follow):
        raise UsageError("--timeline cannot be used with --json or --follow")
    client = Client(await connect_quietly())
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
        note(f"No worker has started the session yet. See: {command('status', session)}")
    if follow:
        async for item in client.follow(session, after=len(items)):
            if not isinstance(item, Live):
                out(line(item))


async def log_as_atif(session: str, images: Path | None) -> None:
    """Print a session and its descendants as one trajectory, and write its images to the folder `images`."""
    connection = await connect_quietly()
    logs = await listing.logs_of_tree(connection, session)
    export = AtifExport(logs, version("dawam"), images)
    if not (trajectory := export.trajectory(session)):
        raise DawamError(f"session {session!r} has no conversation yet. See: {command('status', session)}")
    if images:
        for name, image in export.images.items():
            images.mkdir(parents=True, exist_ok=True)
            (images / name).write_bytes(await listing.read_blob(connection, image.blob))
    elif export.images:
        note("Images are only named. Add --images DIR to keep them.")
    # The output is ASCII, because Harbor reads the file in its locale's encoding.
    out(json_module.dumps(trajectory, indent=2))


async def status(session: str, *, json: bool) -> None:
    connection = await connect_quietly()
    found = await Client(connection).status(session, output=True)
    if json:
        out(found.to_json().decode())
        return
    rows = [
        ("title", found.title),
        ("state", found.state),
        ("last task", found.failure and _FAILURES[found.failure]),
        ("waiting for", found.waiting_for),
        ("model", found.model),
        ("workspace", found.workspace),
        ("queue", found.task_queue),
        ("forked from", _lineage(found)),
        ("labels", "\n".join(f"{key}={value}" for key, value in found.labels.items())),
        ("parent", found.parent),
        ("agents", f"{found.agents} started" if found.agents else None),
        ("usage", formatting.usage(found)),
        ("request", f"turn {found.turn}" if found.turn else None),
    ]
    rows += [
        ("background" if call.background else _LABELS[call.waits_for], _call(call, session))
        for call in (*found.running_calls, *found.pending_approvals)
    ]
    rows.append(("Temporal UI", connection.link(session)))
    # Further lines are indented, so that text from a model cannot be mistaken for a row.
    out("\n".join(f"{label:<16}{value}".replace("\n", "\n" + " " * 18) for label, value in rows if value))


def _call(call: CallStatus, session: str) -> str:
    now = time.time()
    preview = "" if call.waits_for in ("question", "approval") else f": {call.preview}"
    lines = [f"{call.call_id} {formatting.duration(now - call.started, 0)} · {call.tool}{preview}"]
    if call.waits_for == "approval":
        card = "\n".join(line.text for line in card_lines(call, call.arguments, call.session or session))
        if card:
            lines += [f"│ {row}" for row in card.split("\n")]
        if call.unsandboxed:
            lines.append(UNSANDBOXED)
    elif call.child:
        lines.append(" · ".join(filter(None, (call.child, call.detail))))
    elif call.detail and call.waits_for != "timer":
        lines.append(f"for {call.detail}" if call.waits_for in ("result", "client") else call.detail)
    if call.output:
        lines += [f"│ {line}" for line in call.output.split("\n")]
    if call.always:
        lines.append(f"--always would allow {always_rules(call)}")
    if call.until:
        left = f"in {formatting.duration(call.until - now, 0)}" if call.until > now else "overdue"
        lines.append(f"until {time.strftime('%Y-%m-%d %H:%M:%S %Z', time.localtime(call.until))} ({left})")
    return "\n".join(lines)


async def ls(*, tree: bool, limit: int, json: bool, labels: dict[str, str], failed: bool, order: Order) -> int:
    connection = await connect_quietly()
    gate = asyncio.Semaphore(_READS_AT_ONCE)
    errors: list[DawamError] = []
    is_search, is_partial = failed or order != "newest", False
    if is_search:
        parents, is_partial = await listing.first_matches(
            connection, labels, order, limit, failed=failed, descendants=tree
        )
    else:
        parents, errors = await listing.sessions_with_parents(connection, labels)
    roots = [session for session, parent in parents.items() if not parent]
    below = _descendants(roots[:limit], parents)
    statuses: dict[str, Status | None] = dict.fromkeys([*roots[:limit], *(below if tree else ())])
    updated: dict[str, float] = {}

    async def read(session: str) -> None:
        try:
            async with gate:
                statuses[session], updated[session] = await listing.status_and_time(connection, session)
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
        rows = [_COLUMNS, *(_row(name, readable[session], updated[session]) for name, session in named)]
        out(_fitted(rows, shutil.get_terminal_size().columns, order) if sys.stdout.isatty() else formatting.table(rows))
    elif not errors:
        note("No session matches." if labels or is_search else 'No sessions yet. Start one with: dawam run "PROMPT"')
    if below and not (tree or json):
        note("Subagents' sessions are not shown. Add --tree to see them.")
    if len(roots) > limit:
        rest = "More" if is_search else f"{len(roots) - limit} older"
        note(f"{rest} sessions are not shown. Raise --limit to see them.")
    if is_partial:
        note(f"Only the newest {MAX_SORTED:,} sessions were sorted. Narrow them down with --label.")
    for error in errors:
        note(f"dawam: {error}")
    return ExitCode.FAILED if errors else ExitCode.OK


def _descendants(sessions: list[str], parents: dict[str, str | None]) -> list[str]:
    above = set(sessions)
    children = sorted(session for session, parent in parents.items() if parent in above)
    if not children:
        return []
    return children + _descendants(children, parents)


def _tree(statuses: dict[str, Status]) -> Iterator[tuple[str, str]]:
    """For each session in tree order, its id with the tree's lines before it, and its plain id."""
    unlisted = dict(statuses)

    def parent(session: str) -> str | None:
        found = statuses[session]
        origin = found.lineage.parent if found.lineage else found.parent
        return origin if origin in statuses else None

    def branch(session: str, lead: str, below: str) -> Iterator[tuple[str, str]]:
        del unlisted[session]
        yield lead + session, session
        under = [other for other in unlisted if parent(other) == session]
        # Subagents in the order of their calls, and then forks from the oldest on.
        subagents = [one for one in under if statuses[one].parent]
        forks = [one for one in reversed(under) if not statuses[one].parent]
        children = subagents + forks
        for child in children:
            last = child == children[-1]
            yield from branch(child, below + ("└─ " if last else "├─ "), below + ("   " if last else "│  "))

    # Start from the roots. Any session left over is in a cycle, which a reused id can make.
    for session in sorted(statuses, key=lambda session: parent(session) is not None):
        if session in unlisted:
            yield from branch(session, "", "")


def _row(name: str, found: Status, updated: float) -> tuple[str, ...]:
    age = f"{formatting.duration(time.time() - updated, 0)} ago" if updated else ""
    cost = "unknown" if found.usage.cost is None else formatting.cost(found.usage.cost)
    turns = str(found.usage.turns)
    return name, _state(found), age, turns, cost, found.model or "", _lineage(found) or "", found.title or ""


def _fitted(rows: list[tuple[str, ...]], width: int, order: Order) -> str:
    """The table for a terminal. It loses columns and then the ends of titles, but never a part of an id."""
    columns = {column[0]: column for column in zip(*rows, strict=True) if any(column[1:])}
    titles = columns.pop("TITLE", ("",) * len(rows))

    def room() -> int:
        return width - sum(max(map(cell_len, column)) + 2 for column in columns.values())

    sorted_by = {"cost": "COST", "activity": "UPDATED"}.get(order)
    for name in _LEAST_NEEDED_FIRST:
        if name != sorted_by and room() < min(max(map(cell_len, titles)), _TITLE_ROOM):
            columns.pop(name, None)
    return formatting.table(list(zip(*columns.values(), (_cut(title, room()) for title in titles), strict=True)))


def _cut(text: str, room: int) -> str:
    if cell_len(text) <= room:
        return text
    return set_cell_size(text, room - 1) + "…" if room > 1 else ""


def _state(found: Status) -> str:
    if found.pending_approvals:
        return _LABELS["approval"]
    if any(call.waits_for == "question" for call in found.running_calls):
        return _LABELS["question"]
    if found.waiting_for:
        return "no worker"
    return _FAILURES[found.failure] if found.failure else found.state


def _lineage(found: Status) -> str | None:
    return f"{found.lineage.parent} at {found.lineage.seq}" if found.lineage else None
