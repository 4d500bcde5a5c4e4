"""The records of work that can outlive its workflow.

- An operation's record is a file on the host that runs it, since only that host can cancel it. The file is deleted when
  the operation ends.
- A child's record is a key in the blob store, since any worker can stop a child. The child deletes the key when it
  closes. A restore of the store could lose the key, so the worker that wrote it also keeps a copy in a file.

A record's name is its file name for an operation, and its key for a child.
"""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from temporalio.client import WorkflowExecutionStatus

from dawam.activities.operations.base import OperationManager
from dawam.session.calls.operations import Assignment, Outcome
from dawam.session.record import Record
from dawam.store.blobs.base import session_key
from dawam.store.blobs.disk import read_if_present
from dawam.store.blobs.encryption import Keyring, decrypted, encrypted
from dawam.store.log.reader import Logs
from dawam.store.log.segments import CHILDREN, child_key

RUNNING = "running"
"""The name of the folder that holds a host's records. It is beside the folder of claims."""


class Work(Record):
    """An open operation of a session. Exactly one of `assignment` and `child` is set."""

    namespace: str
    """The namespace's id. A record may be from another server, and then a missing workflow has not been deleted."""
    session: str
    operation: str
    assignment: Assignment | None = None
    child: str | None = None


class Records:
    def __init__(self, logs: Logs, folder: Path, keyring: Keyring | None) -> None:
        self._history = logs.history
        self._store = logs.segments.store
        self._folder = folder
        self._keyring = keyring
        self.namespace = ""
        """The id of the worker's namespace, which is set when the worker starts."""
        self.own: set[str] = set()
        """The names of the records that this worker has written."""

    async def read(self, name: str) -> Work | None:
        if name.startswith(f"{CHILDREN}/"):
            data = await self._store.get(name)
        else:
            data = decrypted(read_if_present(self._folder / name), self._keyring, name)
        return Work.model_validate_json(data) if data else None

    def add_operation(self, assignment: Assignment) -> None:
        session, operation, name = assignment.session, assignment.operation.id, _file_name(assignment)
        work = Work(namespace=self.namespace, session=session, operation=operation, assignment=assignment)
        (self._folder / name).write_bytes(encrypted(work.to_json(), self._keyring))
        self.own.add(name)

    def remove_operation(self, assignment: Assignment) -> None:
        with suppress(OSError):
            (self._folder / _file_name(assignment)).unlink()

    def operation_names(self) -> list[str]:
        return [path.name for path in self._folder.glob("*-*")]

    async def add_child(self, session: str, operation: str, child: str) -> None:
        work = Work(namespace=self.namespace, session=session, operation=operation, child=child)
        await self._store.put(child_key(child), work.to_json())
        self.own.add(child_key(child))
        with suppress(OSError):
            (self._folder / CHILDREN).mkdir(exist_ok=True)
            (self._folder / child_key(child)).write_bytes(work.to_json())

    async def remove_child(self, child: str) -> None:
        (self._folder / child_key(child)).unlink(missing_ok=True)
        await self._store.delete(child_key(child))

    async def child_names(self) -> list[str]:
        """List the children's records, and put back those that the store has lost.

        If a copy has no key in the store, either the child has closed, or a restore has removed the key.
        """
        keys = list(await self._store.keys(CHILDREN))
        copies = {f"{CHILDREN}/{path.name}" for path in (self._folder / CHILDREN).glob("*")}
        for key in copies - set(keys):
            data = read_if_present(self._folder / key)
            if not data or (work := Work.model_validate_json(data)).namespace != self.namespace:
                continue
            latest = await self._history.describe(work.child or "")
            if latest and latest.status == WorkflowExecutionStatus.COMPLETED:
                (self._folder / key).unlink(missing_ok=True)
            else:
                await self._store.put(key, work.to_json())
                keys.append(key)
        return keys


class RecordingManager:
    """Wraps an operation manager, and keeps a record of each operation until it has ended."""

    def __init__(self, manager: OperationManager, records: Records) -> None:
        self._manager = manager
        self._records = records
        self.attached: Counter[str] = Counter()
        """By record name, how many activities of this worker are awaiting the operation."""

    async def watch(self, assignment: Assignment) -> Outcome:
        name = _file_name(assignment)
        with suppress(OSError):  # On a full disk, running the operation without a record is better than not running it.
            self._records.add_operation(assignment)
        self.attached[name] += 1
        try:
            outcome = await self._manager.watch(assignment)
        finally:
            self.attached -= Counter([name])
        if not outcome.runs_on:
            self._records.remove_operation(assignment)
        return outcome

    async def cancel(self, assignment: Assignment) -> Outcome:
        outcome = await self._manager.cancel(assignment)
        if not outcome.runs_on:
            self._records.remove_operation(assignment)
        return outcome


def forget_session(folder: Path, session: str) -> None:
    """Delete the records of all of a session's operations, and its own if it is a child."""
    for path in (*folder.glob(f"{session_key(session)}-*"), folder / child_key(session)):
        path.unlink(missing_ok=True)


def _file_name(assignment: Assignment) -> str:
    return f"{session_key(assignment.session)}-{session_key(assignment.operation.id)}"
