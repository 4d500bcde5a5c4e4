"""Reads from logs which calls may have changed files: a task's own calls, its subagents', and other sessions'.

Undo must take back only a task's own changes. A file tool's result records exactly what it changed. A command records
nothing, so all that a log can say is when it ran. `attribution.py` combines both with the workspace's snapshots.
"""

import asyncio
import math
import posixpath
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from dawam.session.calls.files_read import FileUse
from dawam.session.calls.operations import AGENT, BASH, CANCEL, EDIT, WAIT, WRITE, Operation
from dawam.session.errors import DawamError
from dawam.session.log.calls import LoggedCall, LoggedCalls, OperationStart
from dawam.session.log.forks import own_items
from dawam.session.log.items import Configured, Item, Resulted
from dawam.session.settings.configuration import Configuration
from dawam.store.log.reader import Logs
from dawam.store.log.segments import Head
from dawam.translators.tools.bash import BASH_INPUT, BASH_OUTPUT
from dawam.translators.tools.builtin import READING_TOOLS, TOOL_OF_TYPE

_READING_TYPES = [kind for kind, tool in TOOL_OF_TYPE.items() if tool in READING_TOOLS]
_WRITE_NOTHING = (*_READING_TYPES, BASH_OUTPUT, WAIT, AGENT, CANCEL)
_READS_AT_ONCE = 8


@dataclass(frozen=True)
class Call:
    """An operation that may have written files.

    It ran from the item `first` to the item `last`, in the log of the session that is being undone.
    """

    first: int
    last: float = math.inf
    file: str | None = None
    """For a file tool, the file's base name. Any other call counts as a command, which may have written anything."""
    is_recorded: bool = False
    """Whether this is a file tool whose result says what it changed, or that it failed."""


@dataclass
class Work:
    calls: dict[str, Call] = field(default_factory=dict)
    """By operation id."""
    changes: list[FileUse] = field(default_factory=list)
    """What the file tools changed, as their results record it."""
    children: dict[str, Call] = field(default_factory=dict)
    """The subagents' sessions, each with the call that started it."""
    left_sandbox: bool = False
    """Whether any call other than a file tool may have run outside the sandbox."""


def may_write(operation: Operation) -> bool:
    return operation.type not in _WRITE_NOTHING


def path_of(operation: Operation) -> str | None:
    """The path that a file tool is to change, as the model gave it."""
    if operation.type in (EDIT, WRITE) and isinstance(operation.input, dict):
        return str(operation.input["path"])
    return None


def work_in(items: Sequence[Item], point: int) -> Work:
    """What the calls in one log did, counting only those that had no result yet at the item `point`."""
    work = Work()
    configurations = {one.seq: one.configuration for one in items if isinstance(one, Configured) and one.configuration}
    calls = [call for call in LoggedCalls.of(items) if _may_have_run_after(call, point)]
    for call in calls:
        last = call.result.seq if call.result else math.inf
        if call.child:
            work.children[call.child.session] = Call(call.child.seq, last)
        for start in call.starts:
            operation = start.operation
            if not may_write(operation):
                continue
            if path := path_of(operation):
                is_recorded = bool(call.result and (call.result.file or call.result.cause == "failed"))
                work.calls.setdefault(operation.id, Call(start.seq, last, posixpath.basename(path), is_recorded))
            else:
                work.calls.setdefault(operation.id, Call(start.seq, last))
                work.left_sandbox |= not _ran_in_sandbox(start, configurations)
    later = (item for item in items if isinstance(item, Resulted) and item.seq > point)
    work.changes = [one.file for one in later if one.file and one.file.changed]
    return work


def _may_have_run_after(call: LoggedCall, point: int) -> bool:
    return call.result is None or (call.result.seq > point and call.result.cause != "not-run")


def _ran_in_sandbox(start: OperationStart, configurations: Mapping[int, Configuration]) -> bool:
    """`configurations` has the log's configurations by seq."""
    if start.operation.type not in (BASH, BASH_INPUT) or start.operation.unsandboxed:
        return False
    earlier = [seq for seq in configurations if seq < start.seq]
    return bool(earlier) and _has_sandbox(configurations[max(earlier)])


async def work_of_tree(logs: Logs, done: Sequence[Item], point: int) -> Work:
    """Like `work_in`, but with all descendants. Their calls count as running for as long as the `Agent` call ran."""
    work = work_in(done, point)
    unread = list(work.children.items())
    for session, call in unread:
        if not (items := await logs.read(await logs.view(session))):
            # The subagent was removed, so it counts as a command that may have written anything.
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
    """What the file tools of all sessions but `ours` have changed since a time."""
    slots = asyncio.Semaphore(_READS_AT_ONCE)

    async def changes_of(head: Head) -> list[FileUse]:
        state = head.run_start.state
        # If a log cannot be read, its changes stay unexplained, and undo asks the person about those files.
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
    return [use for uses in await asyncio.gather(*map(changes_of, active)) for use in uses]


def _may_reach(configuration: Configuration | None, workspace: Path) -> bool:
    """Whether a session with this configuration can write in the workspace."""
    if configuration is None or not _has_sandbox(configuration):
        return True
    theirs = Path(configuration.workspace)
    return theirs.is_relative_to(workspace) or workspace.is_relative_to(theirs)


def _has_sandbox(configuration: Configuration) -> bool:
    return bool(configuration.settings.sandbox) and not configuration.no_sandbox
