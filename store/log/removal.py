"""Removing a session and its descendants from the store and from Temporal, so that a crash at any point does no harm.

1. `plan` reads what there is to delete, and changes nothing.
2. `hide` stores the plans, and replaces each head with an empty one, which hides the session and its runs. The removal
   is decided when the root's head is replaced. Its log is then no longer needed to finish.
3. `ask_hosts` and `finish` delete what the plans name. The root's plan goes last, since it has the labels by which an
   erasure that is run again finds it.

An input may come at any time, and must reach either the whole old session or a wholly new one. So `hide` first marks
the head, and then asks Temporal whether a run has begun. If one has, it gives up. A run that begins later and reads the
marked head takes the mark off (`Logs.view`), and the conditional write of the empty head then fails. A run that reads
the empty head starts a new session with the same id. `finish` leaves alone whatever belongs to that.
An expiry hides each descendant in the same way, and leaves one that has had an input meanwhile to expire by itself.

Two removals of one session may run at once. Both then finish the plans that were made before it was hidden.

Temporal deletes runs in the background, so the empty head has to stay until they are gone. A key under `heads/removed/`
marks it as left over, and a later removal deletes it.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from dawam.session.errors import BlobError, DawamError, StoreUnavailableError
from dawam.session.log.items import Configured, Forked, Item, OperationChanged, Translated, files_of
from dawam.session.record import Versioned
from dawam.session.state import State
from dawam.store.blobs.base import backtest_folder, blob_folder, claim_folder, hook_folder, outcome_folder, session_key
from dawam.store.blobs.codec import payload_folder
from dawam.workflows.payloads import OWN_QUEUE, RunStart

from . import deletion_requests, expiries, own_folders, settings_and_spend, shared_blobs, workflow_runs
from .reader import Logs
from .segments import REMOVED_HEADS, Head, HeadChangedError, blobs_in, child_key

_PLANS = "removals"
_EMPTY_HEADS_PER_REMOVAL = 10


class Plan(Versioned):
    """What there is to delete of one session."""

    session: str
    at: float
    run: str | None = None
    started: float = 0
    """`run` is the session's latest, and this is when it began."""
    last_input: float = 0
    blobs: frozenset[str] = frozenset()
    shared: frozenset[str] = frozenset()
    """Those of the blobs that other sessions needed. They stay if that cannot be checked again."""
    unshared: frozenset[str] = frozenset()
    """The keys that no other session can need: large payloads, claims, outcomes, hooks' events, backtests' replies."""
    hosts: frozenset[str] = frozenset()
    folders: frozenset[str] = frozenset()
    labels: dict[str, str] = {}
    descendants: tuple[str, ...] | None = None
    """Only the plan of the removal's root has this."""
    is_expiry: bool = False
    """Nobody asked for this removal just now, so an input may well be on its way."""
    is_hidden: bool = False


async def plan(logs: Logs, session: str, labels: Mapping[str, str] = {}, *, is_expiry: bool = False) -> Plan:
    """`labels` are those by which the session was found. Its log may not have them yet."""
    store, latest = logs.segments.store, await logs.history.describe(session)
    blobs, items, state = set(await store.keys(blob_folder(session))), [], State()
    is_damaged, has_gap, last_input = False, False, 0.0
    try:
        view = await logs.view(session, with_pending=is_expiry)
        state, has_gap, last_input = view.state, view.gap, view.last_input
        blobs.update(blobs_in(view.items))
        async for key, segment, _ in logs.segments.chain(view.segment):
            blobs.update((key, *segment.blobs))
        items = await logs.read(view)
    except StoreUnavailableError:
        raise
    except BlobError:
        is_damaged = True
    try:
        shared = await shared_blobs.needed(logs, blobs, apart_from=session)
    except StoreUnavailableError:
        raise
    except DawamError as error:
        if not is_damaged:
            raise DawamError(f"nothing was removed, since another session may need its blobs: {error}") from None
        # This session is damaged too, so remove it and keep its blobs. A refusal would leave two damaged sessions
        # blocking each other.
        shared = blobs
    is_incomplete = is_damaged or has_gap
    saved, _ = await settings_and_spend.read(store, session) if is_incomplete else ({}, None)
    folders = own_folders.named_by(items) | own_folders.containing(state.settings.after_inputs(saved).workspace)
    hosts = _hosts_of(items, has_folders=bool(folders))
    if is_incomplete:
        hosts.update(filter(None, [state.host, await settings_and_spend.host(store, session)]))
    return Plan(
        session=session,
        at=time.time(),
        run=latest.run_id if latest else None,
        started=latest.start_time.timestamp() if latest else 0,
        last_input=last_input,
        blobs=frozenset(blobs),
        shared=frozenset(shared),
        unshared=frozenset(await _unshared_keys(logs, session)),
        hosts=frozenset(hosts),
        folders=frozenset(folders),
        labels=state.settings.labels() | dict(labels),
        is_expiry=is_expiry,
    )


async def hide(logs: Logs, plans: Sequence[Plan]) -> list[Plan]:
    """Hide a closed session, whose plan comes first, and its descendants, and return the plans to finish.

    If the session has been resumed since its plan was made, nothing is changed and nothing is returned.
    """
    root, *others = plans
    if await _is_decided(logs, root) and (earlier := await unfinished(logs, root.session)):
        return earlier
    root = root.model_copy(update={"descendants": tuple(one.session for one in others)})
    for one in (root, *others):
        await logs.segments.store.delete(_finished_key(one.session))  # An earlier session of this id may have left one.
        await _write(logs, one)
    if not await _hide_unless_resumed(logs, root):
        for one in plans:
            await logs.segments.store.delete(_plan_key(one.session))
        return []
    await _write(logs, root.model_copy(update={"is_hidden": True}))
    return await unfinished(logs, root.session)


async def unfinished(logs: Logs, session: str) -> list[Plan]:
    """The plans of a removal that has hidden this session and has not finished. This hides any descendant it missed."""
    root = await _read(logs, _plan_key(session))
    if root is None or not await _is_decided(logs, root):
        return []
    plans, kept = [], list[str]()
    for one in filter(None, [root, *[await _read(logs, _plan_key(child)) for child in root.descendants or ()]]):
        if one.is_hidden:
            plans.append(one)
            continue
        hidden: Plan | None = one
        if one.session.startswith(tuple(kept)):
            hidden = None
        elif not await _is_decided(logs, one):
            hidden = await _hide_descendant(logs, one)
        if hidden:
            plans.append(hidden.model_copy(update={"is_hidden": True}))
            await _write(logs, plans[-1])
        else:
            kept.append(f"{one.session}/")
            await logs.segments.store.delete(_plan_key(one.session))
    return plans


async def under_way(logs: Logs) -> list[Plan]:
    """The plan of each session that has been hidden and is not yet deleted."""
    plans = [await _read(logs, key) for key in await logs.segments.store.keys(_PLANS)]
    return [one for one in plans if one and await _is_decided(logs, one)]


async def ask_hosts(logs: Logs, one: Plan) -> None:
    store = logs.segments.store
    still_used = set()
    if one.folders and await _has_new_session(logs, one):
        still_used = own_folders.named_by(await logs.read(await logs.view(one.session)))
    await own_folders.delete_user(store, one.session, one.folders - still_used)
    for host in one.hosts:
        await deletion_requests.add(store, host, one.session, one.folders, one.labels, one.at)


async def finish(logs: Logs, one: Plan) -> None:
    """Delete a hidden session's histories, and each of its blobs that no other session needs."""
    store, session = logs.segments.store, one.session
    # List first. If no new session has begun by the end of that, everything listed is the old one's.
    stored_since = {*await store.keys(blob_folder(session)), *await _unshared_keys(logs, session)} - one.blobs
    runs = await workflow_runs.of_session(logs.history, session)
    has_new_session = await _has_new_session(logs, one)

    # Check again now that this session is hidden. It may have been forked since the plan was made, and two that are
    # removed at once could each keep a blob for the other.
    try:
        spared = await shared_blobs.needed(logs, one.blobs)
    except StoreUnavailableError:
        raise
    except DawamError:
        spared = set(one.shared)
    keys = (one.blobs - spared) | one.unshared
    if not has_new_session:
        keys |= {child_key(session), *shared_blobs.user_keys(session, one.blobs)}
        # A sender stores the large parts of an input before it sends the input.
        keys |= set(await store.keys(backtest_folder(session))) if one.is_expiry else stored_since
        await settings_and_spend.delete(store, session)
    for key in keys:
        await store.delete(key)

    for run in runs:
        if not has_new_session or run.start_time.timestamp() <= (one.started if run.id == session else one.at):
            await workflow_runs.delete(logs.history, run.id, run.run_id)
    if not await _has_new_session(logs, one):
        # An expiry that is cut off is found again by its record, so it deletes that itself.
        if not (one.is_expiry and one.descendants is not None):
            await expiries.restart(store, session, 0)
        await store.put(_finished_key(session), b"")
        await _drop_if_unneeded(logs, _finished_key(session))
    await store.delete(_plan_key(session))


async def remove(logs: Logs, session: str) -> None:
    """Remove one session that has never run, such as a part of an import that failed."""
    for one in await hide(logs, [await plan(logs, session)]):
        await own_folders.delete_user(logs.segments.store, session, one.folders)
        await finish(logs, one)


async def is_half_removed(logs: Logs, session: str) -> bool:
    """Whether a removal has hidden the session but has not finished. An earlier release left no plan in that case."""
    head = await logs.segments.head(session)
    if head is None or not head.is_empty:
        return False
    if await logs.segments.store.get(_finished_key(session)) is not None:
        return False
    return not (await logs.view(session)).exists


async def drop_empty_heads(logs: Logs) -> None:
    """Delete the empty heads of a few earlier removals, if Temporal has deleted their runs by now."""
    for key in (await logs.segments.store.keys(REMOVED_HEADS))[:_EMPTY_HEADS_PER_REMOVAL]:
        with suppress(DawamError):
            await _drop_if_unneeded(logs, key)


async def _hide_descendant(logs: Logs, one: Plan) -> Plan | None:
    """Returns the plan to finish, or None if the descendant is to stay."""
    if one.is_expiry:
        await workflow_runs.terminate(logs.history, one.session, workflow_runs.EXPIRED)
        has_new_input = (await logs.view(one.session, with_pending=True)).last_input > one.last_input
        return one if not has_new_input and await _hide_unless_resumed(logs, one) else None
    await workflow_runs.terminate(logs.history, one.session, "its parent was removed")
    await logs.segments.write_head(head := await logs.fresh_head(one.session, RunStart(state=State())))
    return one.model_copy(update={"started": head.started})


async def _hide_unless_resumed(logs: Logs, one: Plan) -> bool:
    """Returns whether the session is now hidden."""
    head = None
    try:
        head = await logs.segments.head(one.session)
    except StoreUnavailableError:
        raise
    except BlobError:
        pass  # No run can go on from a damaged head.
    with suppress(HeadChangedError):
        if head:
            await logs.segments.replace_head(head, head := head.model_copy(update={"removing": one.started}))
        latest = await logs.history.describe(one.session)
        if not latest or (latest.close_time and latest.start_time.timestamp() <= one.started):
            empty = Head(session=one.session, run_start=RunStart(state=State()), started=one.started)
            await logs.segments.replace_head(head, empty)
            return True
        if head:
            await logs.segments.replace_head(head, head.model_copy(update={"removing": None}))
    return await _is_decided(logs, one)  # Another removal may have come first.


async def _is_decided(logs: Logs, one: Plan) -> bool:
    if one.is_hidden:
        return True
    with suppress(BlobError):
        head = await logs.segments.head(one.session)
        return head is not None and head.is_empty and head.started == one.started
    return False


async def _has_new_session(logs: Logs, one: Plan) -> bool:
    head, latest = await logs.segments.head(one.session), await logs.history.describe(one.session)
    return bool((head and not head.is_empty) or (latest and latest.start_time.timestamp() > one.started))


async def _unshared_keys(logs: Logs, session: str) -> list[str]:
    folders = payload_folder, outcome_folder, claim_folder, hook_folder, backtest_folder
    return [key for folder in folders for key in await logs.segments.store.keys(folder(session))]


def _hosts_of(items: Iterable[Item], *, has_folders: bool) -> set[str]:
    """The hosts that may hold something of this session: claims, uploads, checkpoints or its own folder."""
    hosts, has_used_disk = set[str](), has_folders
    for item in items:
        match item:
            case Forked(parent=str()) if not has_folders:
                hosts, has_used_disk = set(), False
            case Configured(host=host) | OperationChanged(host=str(host)):
                hosts.add(host)
            case Translated(operations=operations) if operations:
                has_used_disk = True
        is_local = item.kind == "opened" and item.task_queue.startswith(OWN_QUEUE)
        has_uploads = files_of(item) or (item.kind == "note" and item.cause == "uploads")
        has_used_disk = has_used_disk or is_local or bool(has_uploads)
    return hosts if has_used_disk else set()


async def _drop_if_unneeded(logs: Logs, finished_key: str) -> None:
    head = await logs.segments.head_at(finished_key.rpartition("/")[2])
    if head and head.is_empty:
        if await logs.history.describe(head.session) or await logs.history.runs(head.session):
            return
        await logs.segments.delete_head(head.session)
    await logs.segments.store.delete(finished_key)


async def _read(logs: Logs, key: str) -> Plan | None:
    data = await logs.segments.store.get(key)
    return Plan.model_validate_json(data) if data else None


async def _write(logs: Logs, one: Plan) -> None:
    await logs.segments.store.put(_plan_key(one.session), one.to_json())


def _plan_key(session: str) -> str:
    return f"{_PLANS}/{session_key(session)}"


def _finished_key(session: str) -> str:
    return f"{REMOVED_HEADS}/{session_key(session)}"
