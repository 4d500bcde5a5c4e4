"""Finding a session's parent, ancestors and descendants, with no worker.

An id proves nothing: anyone may name a session `a/call00001`, and the id of a removed child can be used again.

Going up, the parent is the one that Temporal records for a child workflow. No sender can set it, and a rollover keeps
it. A subagent that a signal has resumed has no parent in Temporal, but its log names the parent of its first run.

Going down, a child is a session that its parent's log names, and whose own log names the same parent and the same
operation.
"""

import re
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from dawam.session.errors import BlobError, StoreUnavailableError
from dawam.session.log.calls import LoggedCalls
from dawam.session.log.forks import own_items
from dawam.session.log.items import Note
from dawam.session.subagents.protocol import Parent, child_id

from .reader import Logs, SessionView
from .segments import Head

SUBAGENT_ID = re.compile(r"/call\d+$")
"""Every subagent's id ends like this. A match proves nothing, and only saves reading the logs of other sessions."""


@dataclass
class Descendants:
    sessions: list[str] = field(default_factory=list)
    """Each session is listed after its parent."""
    absent: list[str] = field(default_factory=list)
    """The ids of children that were removed, or that never started."""


async def descendants(logs: Logs, session: str) -> Descendants:
    """Find the session's children, their children, and so on.

    Children that were started on an abandoned branch are included. Children of the session that this one was forked
    from are not.
    """
    found, parents = Descendants(), [session]
    while parents:
        children = await _children(logs, parents.pop(0))
        # A damaged log could lead back to a session that was already visited.
        new = [child for child in children.sessions if child != session and child not in found.sessions]
        found.sessions += new
        found.absent += children.absent
        parents += new
    return found


async def parent_of(logs: Logs, session: str) -> str | None:
    """The id of the workflow that started this session as its child. It may be an application's workflow."""
    latest = await logs.history.describe(session)
    if latest and latest.parent_id is not None:
        return latest.parent_id
    if not SUBAGENT_ID.search(session):
        return None
    view = await _view_unless_damaged(logs, session)
    parent = _logged_parent(view) if view and view.exists else None
    return parent.session if parent else None


async def ancestors(logs: Logs, session: str, *, through_forks: bool = False) -> AsyncGenerator[str, None]:
    """Yield the session's parent, then the parent's parent, and so on.

    With `through_forks`, a fork leads to the session that it was made from.
    """
    seen = {session}
    while True:
        lineage = (await logs.view(session)).state.lineage if through_forks else None
        above = lineage.parent if lineage else await parent_of(logs, session)
        # Ids can be used again, so the chain could lead in a circle.
        if above is None or above in seen:
            return
        seen.add(above)
        yield above
        session = above


async def _children(logs: Logs, parent: str) -> Descendants:
    try:
        view = await logs.view(parent)
        items = own_items(await logs.read(view))
    except StoreUnavailableError:
        raise
    except BlobError:
        return Descendants(await _children_by_heads(logs, parent))
    found = Descendants()
    for call in LoggedCalls.of(items):
        # Every call that asked for a child counts, since a run may be terminated before it records the child's start.
        if not (call.waiting and call.waiting.wait.on == "agent"):
            continue
        child = child_id(parent, call.id)
        child_view = await _view_unless_damaged(logs, child)
        if child_view is None:
            is_child = call.child is not None
        elif not child_view.exists:
            found.absent.append(child)
            continue
        elif named := _logged_parent(child_view):
            is_child = (named.session, named.operation) == (parent, call.waiting.id)
        else:
            # While a child has no log, only Temporal knows its parent.
            is_child = not child_view.state.seq and await parent_of(logs, child) == parent
        if is_child:
            found.sessions.append(child)
    log_has_gap = view.gap or any(isinstance(item, Note) and item.cause == "gap" for item in items)
    if log_has_gap:
        found.sessions += [child for child in await _children_by_heads(logs, parent) if child not in found.sessions]
    return found


async def _children_by_heads(logs: Logs, parent: str) -> list[str]:
    """Find children by reading every session's head. A damaged or incomplete log may not name all its children."""
    heads = [head async for head in logs.segments.heads() if isinstance(head, Head)]
    return sorted(head.session for head in heads if head.parent and head.parent.session == parent)


def _logged_parent(view: SessionView) -> Parent | None:
    return view.state.tree.parent or (view.head.parent if view.head else None)


async def _view_unless_damaged(logs: Logs, session: str) -> SessionView | None:
    try:
        return await logs.view(session)
    except StoreUnavailableError:
        raise
    except BlobError:
        return None
