"""Sessions as wholes: copying a part of one into a new one, and removing one."""

import time
from collections.abc import Sequence

from ..session.errors import BlobError, DawamError, StoreUnavailableError, UnknownSessionError, UsageError
from ..session.forks import fork_beside
from ..session.inbox import SettingsPatch
from ..session.items import Item
from ..session.state import State
from ..workflows.payloads import Checkpoint
from .codec import payload_folder
from .logs import Logs, Tail
from .segments import Head, images_of

_SEGMENT_ITEMS = 2000


async def require_unused(logs: Logs, session: str) -> None:
    if (await logs.tail(session)).exists:
        raise UsageError(f"the session {session!r} exists already. Choose another id")


async def create(
    logs: Logs, session: str, previous: str | None, items: Sequence[Item], state: State, mail: Sequence[str] = ()
) -> None:
    """Make a session that no run has served yet. Its first input starts one."""
    for start in range(0, len(items), _SEGMENT_ITEMS):
        previous = await logs.segments.append(previous, items[start : start + _SEGMENT_ITEMS])
    await _write_fresh_head(logs, session, Checkpoint(state=state.trimmed(), segment=previous, mail=tuple(mail)))


async def fork(logs: Logs, parent: str, tail: Tail, at: int, child: str, settings: SettingsPatch, queue: str) -> None:
    """The child shares the parent's sealed segments, and gets a copy only of what is not sealed yet."""
    if not 0 < at <= tail.state.seq:
        raise UsageError(f"there is no item {at}: the log of {parent!r} runs from 1 to {tail.state.seq}")
    await require_unused(logs, child)
    state = State.of(item for item in await logs.read(tail) if item.seq <= at)
    draft = fork_beside(state, parent, settings, queue, time.time())
    shared = None
    async for key, segment, _ in logs.segments.chain(tail.segment):
        if segment.first <= at:
            shared = key
            break
    await create(logs, child, shared, [item for item in tail.items if item.seq <= at] + draft.items, draft.state)


async def remove(logs: Logs, session: str) -> None:
    """Delete a session's histories, and each blob that no other session needs."""
    store = logs.segments.store
    unneeded: set[str] = set()
    whole = await _own_blobs(logs, session, unneeded)
    try:
        needed = await _needed_by_others(logs, session)
    except StoreUnavailableError:
        raise
    except DawamError as error:
        if whole:
            raise DawamError(f"nothing was removed, since another session may need its blobs: {error}") from None
        # Or two damaged sessions would each keep the other from being removed.
        needed = unneeded
    await _write_fresh_head(logs, session, Checkpoint(state=State()))
    for key in [*(unneeded - needed), *await store.keys(payload_folder(session))]:
        await store.delete(key)
    # Temporal deletes in the background. While any run remains, the empty head hides it.
    if await logs.history.delete(session):
        await logs.segments.delete_head(session)


async def _own_blobs(logs: Logs, session: str, found: set[str]) -> bool:
    """Find as many as damage allows, and say whether that is all."""
    try:
        tail = await logs.tail(session)
        if not tail.exists:
            raise UnknownSessionError(session)
        await _blobs(logs, tail.segment, found)
        found.update(images_of(tail.items))
    except StoreUnavailableError:
        raise
    except BlobError:
        return False
    return True


async def _needed_by_others(logs: Logs, session: str) -> set[str]:
    needed: set[str] = set()
    async for head in logs.segments.heads(but=session):
        if isinstance(head, DawamError):
            raise head
        if head.is_empty and not await logs.history.runs(head.session):
            await logs.segments.delete_head(head.session)
        else:
            other = None if head.sealed else await logs.tail(head.session)
            await _blobs(logs, other.segment if other else head.checkpoint.segment, needed)
            needed.update(images_of(other.items) if other else ())
    return needed


async def _blobs(logs: Logs, segment_key: str | None, found: set[str]) -> None:
    async for key, segment, _ in logs.segments.chain(segment_key):
        if key in found:
            break
        found.update((key, segment.items, *segment.images))


async def _write_fresh_head(logs: Logs, session: str, checkpoint: Checkpoint) -> None:
    """Runs that Temporal still has under this id are not this session's."""
    latest = await logs.history.describe(session)
    started = latest.start_time.timestamp() if latest else 0
    await logs.segments.write_head(Head(session=session, checkpoint=checkpoint, started=started))
