"""Writing the log of a new session directly to the store, for a fork or an import."""

import time
from collections.abc import Sequence

from dawam.session.errors import UnknownSessionError, UsageError
from dawam.session.log.forks import fork_beside, with_lasting_settings
from dawam.session.log.items import Item
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State
from dawam.store.blobs.base import blob_folder
from dawam.workflows.payloads import RunStart

from . import expiries, own_folders, removal
from .reader import Logs, SessionView
from .segments import Head
from .shared_blobs import register_user

_SEGMENT_ITEMS = 2000


async def require_unused(logs: Logs, session: str) -> None:
    if (await logs.view(session)).exists:
        raise _id_in_use(session)


def _id_in_use(session: str) -> UsageError:
    return UsageError(f"the session {session!r} exists already. Choose another id")


async def create(
    logs: Logs,
    session: str,
    previous: str | None,
    items: Sequence[Item],
    state: State,
    pending: Sequence[str] = (),
    *,
    is_new: bool = False,
) -> None:
    """Store a session whose log is `items` after the segment `previous`. Its first input will start its first run.

    With `is_new`, this raises UsageError if another writer has taken the id in the meantime.
    """
    for start in range(0, len(items), _SEGMENT_ITEMS):
        previous = await logs.segments.append(previous, items[start : start + _SEGMENT_ITEMS], blob_folder(session))
    await register_user(logs, session, previous)
    settings = state.settings.after_inputs()
    await own_folders.add_user(logs.segments.store, session, own_folders.containing(settings.workspace))
    if settings.expire_after:
        await expiries.restart(logs.segments.store, session, settings.expire_after.total_seconds())

    async def require_no_head(replaced: Head | None) -> None:
        if replaced and not replaced.is_empty:
            raise _id_in_use(session)

    run_start = RunStart(state=state.trimmed(), segment=previous, pending=tuple(pending))
    await logs.segments.write_head(await logs.fresh_head(session, run_start), require_no_head if is_new else None)


async def fork(
    logs: Logs, parent: str, view: SessionView, at: int, child: str, settings: SettingsPatch, queue: str | None
) -> None:
    """Create the session `child` from the parent's items through `at`.

    The child shares the parent's segments that end by `at`, and gets a copy of the other items. So it holds on to
    nothing that came later, should the parent be erased. With no `queue`, it goes on the queue of its first input.
    """
    if not 0 < at <= view.state.seq:
        raise UsageError(f"there is no item {at}: the log of {parent!r} runs from 1 to {view.state.seq}")
    await require_unused(logs, child)
    kept = [item for item in await logs.read(view) if item.seq <= at]
    draft = fork_beside(kept, parent, with_lasting_settings(view.state, settings), queue or "", time.time(), view.state)
    draft.state.task_queue = queue
    configuration = draft.state.configuration
    has_remote_host = configuration and configuration.settings.operations_queue
    may_change_queue = queue is None or queue != view.state.task_queue
    if may_change_queue and not has_remote_host:
        # The parent's host may not serve this queue, and the fork would wait for it until `host_timeout`.
        draft.state.host = None
    shared, shared_through = view.segment, view.state.seq - len(view.items)
    async for _, segment, _ in logs.segments.chain(view.segment):
        if shared_through <= at:
            break
        shared, shared_through = segment.previous, min(shared_through, segment.first - 1)
    copied = [item for item in kept if item.seq > shared_through]
    await create(logs, child, shared, copied + draft.items, draft.state, is_new=True)
    # A removal that hides the parent after this will find the child, and keep its blobs. An earlier one may not have.
    if not (await logs.view(parent)).exists:
        await removal.remove(logs, child)
        raise UnknownSessionError(parent)
