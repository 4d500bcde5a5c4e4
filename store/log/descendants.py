"""Finding a session's parent, ancestors and descendants, with no worker.

An id proves nothing: anyone may name a session `a/call00001`, and the id of a removed child can be used again.

Going up, the parent is the one that Temporal records for a child workflow. No sender can set it, and a rollover keeps
it. A subagent that a signal has resumed has none, but its log names the parent that Temporal gave its first run.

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
    """Each comes after its parent."""
    absent: list[str] = field(default_factory=list)
    """The ids of children that were removed, or that never started."""


async def descendants(logs: Logs, session: str) -> Descendants:
    """Those of abandoned branches count. Those of the session that this one was forked from do not."""
    found, parents = Descendants(), [session]
    while parents:
        children = await _children(logs, parents.pop(0))
        # Only damage can lead back to a session that was met before.
        new = [child for child in children.sessions if child != session and child not in found.sessions]
        found.sessions += new
        found.absent += children.absent
        parents += new
    return found


async def parent_of(logs: Logs, session: str) -> str | None:
    """The workflow that started this session as its child. It may be one of the application's, and so no session."""
    latest = await logs.history.describe(session)
    if latest and latest.parent_id is not None:
        return latest.parent_id
    if not SUBAGENT_ID.search(session):
        return None
    view = await _view_unless_damaged(logs, session)
    parent = _logged_parent(view) if view and view.exists else None
    return parent.session if parent else None


async def ancestors(logs: Logs, session: str, *, through_forks: bool = False) -> AsyncGenerator[str, None]:
    """The session's parent, then that one's parent, and so on.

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
        return Descendants(await _claiming(logs, parent))
    found = Descendants()
    for call in LoggedCalls.of(items):
        # Every call that asked for a child counts, since a run may be terminated before it records the child's start.
        if not (call.waiting and call.waiting.wait.on == "agent"):
            continue
        child = child_id(parent, call.id)
        own = await _view_unless_damaged(logs, child)
        if own is None:
            is_child = call.child is not None
        elif not own.exists:
            found.absent.append(child)
            continue
        elif named := _logged_parent(own):
            is_child = (named.session, named.operation) == (parent, call.waiting.id)
        else:
            # While a child has no log, only Temporal knows its parent.
            is_child = not own.state.seq and await parent_of(logs, child) == parent
        if is_child:
            found.sessions.append(child)
    if view.gap or any(isinstance(item, Note) and item.cause == "gap" for item in items):
        found.sessions += [child for child in await _claiming(logs, parent) if child not in found.sessions]
    return found


async def _claiming(logs: Logs, parent: str) -> list[str]:
    """A log that is not whole may not name all its children, so every session is asked for its parent."""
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
