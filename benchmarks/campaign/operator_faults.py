"""The faults that an operator can cause in Temporal, the store and the disk. Each returns whether it was injected."""

import asyncio
import os
import shutil
import signal
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress

from lab import patiently, poll
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import ResetReapplyExcludeType
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest, ResetWorkflowExecutionRequest
from temporalio.service import RPCError

from dawam.session.inputs import inbox
from dawam.session.log.items import used_ids
from dawam.store.blobs.base import FolderStore
from dawam.store.blobs.room import with_room
from dawam.store.log.segments import Segments
from support.disk import NoMountError, small_disk

from .records import Deletion
from .sessions import SETTLE_SECONDS

MEGABYTES = 4096
"""The disk's size. It is a tmpfs, so it takes only as much memory as its files do."""


@contextmanager
def disk_if_possible(folder):
    with ExitStack() as stack:
        try:
            disk = stack.enter_context(small_disk(folder, MEGABYTES))
        except NoMountError as error:
            disk = print(f"The fault full-disk is left out: {error}")
        yield disk


class OperatorFaults:
    def __init__(self, campaign):
        self.campaign, self.temporal, self.lab = campaign, campaign.temporal, campaign.lab
        self.logs = campaign.client._connection.logs
        self.tasks, self.deleting, self.copying = [], set(), asyncio.Lock()
        self.store, self.backup = self.lab.home / "store", None

    # In Temporal

    async def terminate(self, session):
        try:
            await patiently(self.temporal.get_workflow_handle(session).terminate)
        except RPCError:
            return False
        self.campaign.record_of(session).terminated = True
        return True

    async def reset(self, session, chance):
        """Reset to any workflow task of one of the session's last three runs, open or closed."""
        runs = await patiently(self.logs.history.runs, session)
        if not runs or session in self.deleting:
            return False
        run, record = chance.choice(sorted(runs, key=runs.get)[-3:]), self.campaign.record_of(session)
        has_log = (await patiently(self.logs.view, session)).state.seq
        try:
            events = (await patiently(self.temporal.get_workflow_handle(session, run_id=run).fetch_history)).events
            tasks = [one.event_id for one in events if one.HasField("workflow_task_completed_event_attributes")]
            if not tasks:
                return False
            request = ResetWorkflowExecutionRequest(
                namespace=self.temporal.namespace,
                workflow_execution=WorkflowExecution(workflow_id=session, run_id=run),
                workflow_task_finish_event_id=chance.choice(tasks),
                request_id=str(uuid.uuid4()),
                reset_reapply_exclude_types=chance.choice(
                    [[], [ResetReapplyExcludeType.RESET_REAPPLY_EXCLUDE_TYPE_SIGNAL]]
                ),
            )
            copy = (await patiently(self.temporal.workflow_service.reset_workflow_execution, request)).run_id
        except RPCError:
            return False
        record.reset_runs.append(copy)
        record.resets += [copy] if has_log else []
        for payloads in _replies_in_flight(events[: request.workflow_task_finish_event_id - 1]):
            record.replies_in_flight[(await self.logs.history.decode(payloads, None))["id"]] += 1
        return True

    async def abandon(self, root):
        """Terminate a root, and send it nothing until its commands and children have been ended."""
        await self.campaign.roots[root].sending.acquire()
        was_open = await self.terminate(root)
        self._leave_alone(root, self._await_orphans(root))
        return was_open

    async def delete(self, session, chance):
        """Delete the open run. The workers are paused meanwhile, so that it is known what its history held.

        Temporal takes some seconds to delete a run, and a root is sent nothing until it is gone. A child is resumed at
        its parent's request, which seals the run first, unless the workers stay paused.
        """
        record, is_root = self.campaign.record_of(session), session in self.campaign.roots
        # With no head, as after a restore, the latest run is the only trace of the others. See docs/sessions.md.
        if session in self.deleting or not await self.logs.segments.head(session):
            return False
        await record.sending.acquire()
        await patiently(self.logs.history.wait_for_buffered_signals, session)
        with self._workers_paused():
            deletion = await self._delete_open_run(session)
            if deletion and not is_root and chance.random() < 0.3:
                await self._until_gone(deletion.run)
        if deletion:
            self.deleting.add(session)
            record.deletions.append(deletion)
            record.terminated = True
        if deletion and is_root:
            self._leave_alone(session, self._after_deletion(session, deletion, is_abandoned=chance.random() < 0.5))
        else:
            record.sending.release()
            self.tasks += [asyncio.create_task(self._after_deletion(session, deletion))] if deletion else []
        return bool(deletion)

    @contextmanager
    def _workers_paused(self):
        for worker in self.campaign.all_workers:
            worker.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for worker in self.campaign.all_workers:
                worker.send_signal(signal.SIGCONT)

    async def _delete_open_run(self, session):
        deletion = None
        # What a worker had sent before its pause may still arrive.
        while (run := await patiently(self.logs.history.describe, session)) and not run.close_time:
            if deletion and (run.run_id, run.history_length) == (deletion.run.run_id, deletion.run.history_length):
                execution = WorkflowExecution(workflow_id=session, run_id=run.run_id)
                request = DeleteWorkflowExecutionRequest(
                    namespace=self.temporal.namespace, workflow_execution=execution
                )
                await patiently(self.temporal.workflow_service.delete_workflow_execution, request)
                return deletion
            deletion = await patiently(self._read_before_deletion, run)
        return None

    async def _until_gone(self, run):
        async def is_gone():
            return not await self.logs.history.read(run.id, run.run_id)

        if not await poll(is_gone, 2 * SETTLE_SECONDS):
            raise RuntimeError(f"Temporal has not deleted the run of {run.id}")

    async def _read_before_deletion(self, run):
        history = await self.logs.history.read(run.id, run.run_id, signals=True)
        view = await self.logs.view(run.id, with_pending=True)
        # The run of a reset has only copies of earlier items.
        items = [] if history.reset else history.items
        earlier = [item for item in await self.logs.read(view) if not items or item.seq < items[0].seq]
        signals = [inbox.read(text) for text in history.signals]
        handed_on = [inbox.read(text) for text in (view.head.run_start.pending if view.head else ())]
        # A signal that came while the run before was sealing is handed on too, though the head does not have it yet.
        handed_on += [inbox.read(text) for text in (view.pending if history.predecessor else ())]
        ids = {*used_ids(items), *(one.id for one in signals + handed_on), *(f"reset-{one.run}" for one in view.resets)}
        malformed = sum(isinstance(one, inbox.Malformed) for one in signals)
        wanted_replies = {one.id for one in signals if one.reply_to}
        return Deletion(run, items, ids - used_ids(earlier).keys(), wanted_replies, malformed)

    async def _after_deletion(self, session, deletion, *, is_abandoned=False):
        await self._until_gone(deletion.run)
        deletion.compare_with(await self.campaign.log(session))
        if deletion.was_sealed or not await self._backup_leads_to_runs(session):
            await self.back_up()
        if not deletion.was_sealed and deletion.items and session in self.campaign.roots:
            self.campaign.follow_again(session, deletion.items[0].seq - 1)
        self.deleting.remove(session)
        if is_abandoned:
            await self._await_orphans(session, deletion.items)

    async def _backup_leads_to_runs(self, session):
        """Once a session's latest run is deleted, only a head shows that it has had runs. See docs/sessions.md."""
        async with self.copying:
            head = self.backup and await Segments(FolderStore(self.backup)).head(session)
        return head and head.run and (not head.sealed or await patiently(self.logs.history.read, session, head.run))

    async def _await_orphans(self, root, lost=()):
        record = self.campaign.roots[root]
        items = [*record.followed[record.inherited :], *lost]
        calls = "".join(item.model_dump_json() for item in items if item.kind == "call")

        async def left():
            children = await self.campaign.runs(f"ExecutionStatus = 'Running' AND WorkflowId STARTS_WITH '{root}/'")
            commands = [nonce for nonce in self.campaign.model.commands() if nonce in calls]
            return [*(run.id for run in children), *commands]

        async def is_nothing_left():
            return not await left()

        if not await poll(is_nothing_left, SETTLE_SECONDS):
            self.campaign.problems.append(f"{root}: these outlived its workflow: {await patiently(left)}")

    def _leave_alone(self, root, until):
        """Aim no fault at the root until `until` is done. Then release the lock that has kept its senders waiting."""

        async def wait():
            try:
                await until
            finally:
                self.campaign.roots[root].sending.release()
                self.campaign.targets.append(root)

        self.campaign.targets.remove(root)
        self.tasks.append(asyncio.create_task(wait()))

    # To the store and the disk

    async def back_up(self):
        """The store's files are never changed in place, so hard links will do. Heads are copied before their blobs."""
        backup = self.lab.home / f"store-{uuid.uuid4().hex}"
        async with self.copying:
            await with_room(self.lab.home, lambda: asyncio.to_thread(_link_files, self.store.resolve(), backup))
            older, self.backup = self.backup, backup
            if older:
                await asyncio.to_thread(shutil.rmtree, older)

    async def restore(self):
        """Put the backup in the store's place while the workers run.

        The backup is from the last restore, or from when the store last got the only copy of something: a fork's
        beginning, a sealed run whose history was deleted, or the last trace of a session whose latest run was deleted.
        """
        if self.deleting:
            return False
        lost, link = self.store.resolve(), self.lab.home / "restored"
        link.symlink_to(self.backup)
        link.replace(self.store)
        self.backup = None
        await self.back_up()
        await asyncio.to_thread(shutil.rmtree, lost, ignore_errors=True)
        return True

    @contextmanager
    def full_disk(self, *, of_files):
        """Fill the disk that holds the server's database, the store and the claims. `of_files` uses up inodes too."""
        disk = self.lab.disk
        try:
            while not _resize(disk, shutil.disk_usage(disk.folder).used // 2**20 + 8):
                pass
            disk.fill()
            if of_files:
                with suppress(subprocess.CalledProcessError):  # A file was made since they were counted.
                    disk.fill_inodes()
            yield
        finally:
            _resize(disk, MEGABYTES)
            disk.free()


def make_store(home):
    """The store is a link, so that a backup can take its place in one step."""
    (home / "store-first").mkdir(mode=0o700)
    (home / "store").symlink_to(home / "store-first")


def _link_files(store, backup):
    shutil.rmtree(backup, ignore_errors=True)
    backup.mkdir(mode=0o700)
    for top in sorted(store.iterdir(), key=lambda path: path.name != "heads"):
        for folder, _, names in os.walk(top):
            (copy := backup / os.path.relpath(folder, store)).mkdir()
            for name in [name for name in names if not name.startswith(".")]:
                with suppress(FileNotFoundError):
                    os.link(f"{folder}/{name}", copy / name)


def _resize(disk, megabytes):
    return not subprocess.run(["mount", "-o", f"remount,size={megabytes}m", disk.folder], check=False).returncode


def _replies_in_flight(events):
    """The payloads of the replies that these events send, and do not confirm."""
    sent = {}
    for event in events:
        if (one := event.signal_external_workflow_execution_initiated_event_attributes).signal_name == "answer":
            sent[event.event_id] = one.input.payloads
        sent.pop(event.external_workflow_execution_signaled_event_attributes.initiated_event_id, None)
    return sent.values()
