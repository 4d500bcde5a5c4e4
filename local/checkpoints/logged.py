"""What logs say of who may have changed a file: the task's own, its subagents', and those of other sessions."""

import asyncio
import math
import posixpath
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from dawam.session.calls.files_read import FileUse
from dawam.session.calls.operations import AGENT, BASH, CANCEL, WAIT, Operation
from dawam.session.errors import DawamError
from dawam.session.log.forks import own_items
from dawam.session.log.items import Configured, Item, OperationChanged, Resulted, Spawned, Translated
from dawam.session.settings.configuration import Configuration
from dawam.store.log.reader import Logs
from dawam.store.log.segments import Head
from dawam.translators.tools.bash import BASH_INPUT, BASH_OUTPUT
from dawam.translators.tools.files import EDIT, READ, SKILL_USE, VIEW_IMAGE, WRITE

_WRITE_NOTHING = (READ, VIEW_IMAGE, SKILL_USE, BASH_OUTPUT, WAIT, AGENT, CANCEL)
_AT_ONCE = 8


@dataclass(frozen=True)
class Call:
    """An operation that may have written files. It ran between two items of the session that is being undone."""

    first: int
    last: float = math.inf
    file: str | None = None
    """For a file tool, the last name of its path. Any other call is a command, which may have written anything."""
    is_logged: bool = False
    """A file tool's result says what it changed."""


@dataclass
class Work:
    calls: dict[str, Call] = field(default_factory=dict)
    """By operation."""
    changes: list[FileUse] = field(default_factory=list)
    children: dict[str, Call] = field(default_factory=dict)
    """The subagents' sessions, each with the call that started it."""
    left_sandbox: bool = False


def may_write(operation: Operation) -> bool:
    return operation.type not in _WRITE_NOTHING


def path_of(operation: Operation) -> str | None:
    """The path that a file tool is to change, as the model gave it."""
    if operation.type in (EDIT, WRITE) and isinstance(operation.input, dict):
        return str(operation.input["path"])
    return None


def work_in(items: Sequence[Item], point: int) -> Work:
    """The calls of one log that had no result at the point. One that was only ever held did not run."""
    work, is_sandboxed = Work(), False
    # A fork gives a second result to a call that was open at its point. The first says what the call did.
    results = {item.call_id: item for item in reversed(items) if isinstance(item, Resulted)}
    planned: dict[str, Operation] = {}
    for item in items:
        started: Sequence[Operation] = ()
        if isinstance(item, Configured) and item.configuration:
            is_sandboxed = _has_sandbox(item.configuration)
        elif isinstance(item, Translated):
            planned |= {one.id: one for one in item.operations or ()}
            started = () if item.held else item.operations or ()
        elif isinstance(item, OperationChanged) and item.state == "running" and item.id in planned:
            started = [planned[item.id]]
        if not isinstance(item, Translated | OperationChanged | Spawned):
            continue
        result = results.get(item.call_id)
        call = Call(item.seq, result.seq if result else math.inf)
        if call.last <= point or (result and result.cause == "not-run"):
            continue
        if isinstance(item, Spawned):
            work.children[item.session] = call
        for operation in filter(may_write, started):
            if path := path_of(operation):
                is_logged = bool(result and (result.file or result.cause == "failed"))
                call = replace(call, file=posixpath.basename(path), is_logged=is_logged)
            elif operation.type not in (BASH, BASH_INPUT) or operation.unsandboxed or not is_sandboxed:
                work.left_sandbox = True
            work.calls.setdefault(operation.id, call)
    later = (item for item in items if isinstance(item, Resulted) and item.seq > point)
    work.changes = [one.file for one in later if one.file and one.file.changed]
    return work


async def work_of_tree(logs: Logs, done: Sequence[Item], point: int) -> Work:
    """As `work_in`, with all descendants. Their calls count as running for as long as the `Agent` call did."""
    work = work_in(done, point)
    unread = list(work.children.items())
    for session, call in unread:
        if not (items := await logs.read(await logs.view(session))):
            # The subagent was removed, so nothing tells what it did.
            work.calls[session] = call
            continue
        own = work_in(items, 0)
        work.calls |= {key: replace(one, first=call.first, last=call.last) for key, one in own.calls.items()}
        work.changes += own.changes
        work.left_sandbox |= own.left_sandbox
        new = dict.fromkeys(own.children.keys() - work.children.keys(), call)
        work.children |= new
        unread += new.items()
    return work


async def claimed_by_others(logs: Logs, ours: Collection[str], workspace: Path, since: float) -> list[FileUse]:
    """What the file tools of other sessions have changed since a time."""
    slots = asyncio.Semaphore(_AT_ONCE)

    async def claims(head: Head) -> list[FileUse]:
        state = head.run_start.state
        # A log that cannot be read claims nothing, and the person is asked about its files.
        with suppress(DawamError):
            async with slots:
                view = await logs.view(head.session)
                if view.state.at >= since and _may_reach(view.state.configuration, workspace):
                    items = own_items(await logs.read(view, state.seq if state.at < since else 0))
                    results = [item for item in items if isinstance(item, Resulted) and item.at >= since]
                    return [one.file for one in results if one.file and one.file.changed]
        return []

    heads = [head async for head in logs.segments.heads() if isinstance(head, Head) and head.session not in ours]
    active = [head for head in heads if not head.sealed or head.run_start.state.at >= since]
    return [use for uses in await asyncio.gather(*map(claims, active)) for use in uses]


def _may_reach(configuration: Configuration | None, workspace: Path) -> bool:
    if configuration is None or not _has_sandbox(configuration):
        return True
    theirs = Path(configuration.workspace)
    return theirs.is_relative_to(workspace) or workspace.is_relative_to(theirs)


def _has_sandbox(configuration: Configuration) -> bool:
    return bool(configuration.settings.sandbox) and not configuration.no_sandbox
