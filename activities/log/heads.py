"""Writing a session's head, the blob that says where its sealed log ends and which run continues it.

A run writes the head twice: unsealed when it begins (Open or Register), and sealed when it ends (Seal). Segments never
change, but the head is overwritten, so a write that arrives late could hide part of the log. Late writes do happen: an
attempt that Temporal has timed out, or whose run was terminated, may still be running on some worker.

So the write is conditional. It is checked against the very head that it replaces, and checked again if another writer
gets in between. It is refused in three cases:

1. This run is no longer the session's latest.
2. The stored head shows that this run has already ended.
3. The new head would name a blob that a restore of the store has just removed.

A restore can also come between the check and the write. So the segment is looked for again afterwards, and if it has
gone, the head that was replaced is put back.
"""

from temporalio.client import WorkflowExecutionDescription
from temporalio.exceptions import ApplicationError

from dawam.store.log.reader import Logs
from dawam.store.log.segments import Head, head_key
from dawam.workflows.payloads import RunStart

from .common import this_run, this_session


async def write_head(logs: Logs, run_start: RunStart, *, sealed: bool, has_appended: bool = False) -> None:
    """Write the head for the current activity's run. `has_appended` means that this activity wrote the segment."""
    latest = await _require_latest_run(logs, sealed=sealed)
    head = Head(
        session=this_session(),
        run_start=run_start,
        run=this_run(),
        started=latest.start_time.timestamp(),
        sealed=sealed,
    )

    # A retry that finds its own head replaces nothing, and is not checked.
    replaced: Head | None = head

    async def check(stored: Head | None) -> None:
        nonlocal replaced
        replaced = stored
        if stored and stored.run != head.run:
            # A successor may have written that head since Temporal was asked.
            await _require_latest_run(logs, sealed=sealed)
        if stored and _is_too_late(head, stored, was_reset=_was_reset(latest)):
            raise ApplicationError("this run has ended", non_retryable=True)
        await _require_blobs(logs, head, stored, has_appended=has_appended)

    await logs.segments.write_head(head, check)
    try:
        # A segment is written after its other blobs, so a backup that has it has those too.
        await _require_blobs(logs, head, replaced, has_appended=False)
    except ApplicationError:
        await _undo(logs, head, replaced)
        raise


async def _undo(logs: Logs, written: Head, replaced: Head | None) -> None:
    async def check(stored: Head | None) -> None:
        """The restore may have come after the write, and then there is nothing to undo."""
        if stored is None or stored.to_json() != written.to_json():
            raise ApplicationError("the store was restored while the head was being written")

    if replaced:
        await logs.segments.write_head(replaced, check)
    else:
        await check(await logs.segments.head(written.session))
        await logs.segments.store.delete(head_key(written.session))


async def _require_latest_run(logs: Logs, *, sealed: bool) -> WorkflowExecutionDescription:
    latest = await logs.history.describe(this_session())
    if latest is None or latest.run_id != this_run():
        raise ApplicationError("a later run has taken the session over", non_retryable=True)
    if not sealed and _was_reset(latest):
        raise ApplicationError("this run was reset", non_retryable=True)
    return latest


def _is_too_late(new: Head, stored: Head, *, was_reset: bool) -> bool:
    """Whether the stored head shows that the run which is writing has already ended."""
    session_was_removed = stored.run is None and stored.started == new.started
    if session_was_removed:
        return True
    if not new.sealed:
        return stored.run == new.run and stored.sealed

    # A seal must not shorten the log. The exception is a longer log that is older than this run: a restore can bring
    # back the head of a removed session that had the same id. A run that was reset gets no exception, because it is
    # a copy of an earlier point in the same log.
    stored_log_is_longer = stored.run_start.state.seq > new.run_start.state.seq
    is_of_removed_session = stored.started < new.started and not was_reset
    return stored_log_is_longer and not is_of_removed_session


async def _require_blobs(logs: Logs, new: Head, stored: Head | None, *, has_appended: bool) -> None:
    """The error is retryable, since the next attempt writes its blobs again or notices the restore."""
    segment = new.run_start.segment
    needed = set(await logs.segments.links(segment)) if has_appended else {segment}
    if stored:
        needed.discard(stored.run_start.segment)
    for key in needed:
        if key and await logs.segments.store.get(key) is None:
            raise ApplicationError("the store has lost a blob while the head was being written")


def _was_reset(run: WorkflowExecutionDescription) -> bool:
    return run.raw_description.workflow_extended_info.HasField("last_reset_time")
