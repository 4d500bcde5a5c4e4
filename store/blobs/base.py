"""The `BlobStore` protocol, its implementation in a local folder, and content addressing on top of any store."""

import asyncio
import errno
import hashlib
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar, runtime_checkable

from dawam.session.errors import BlobError, StoreUnavailableError

from .disk import delete_staged, files_under, read_if_present, write_atomically, write_if_absent, write_if_unchanged
from .room import with_room

T = TypeVar("T")
_RETRIES = 10
Change = Callable[[bytes | None], Awaitable[bytes]]
BACKTESTS = "backtests"
STORE_ID_KEY = "stamps/store"
"""Holds a random id, by which a worker can tell that it was given another store than a session's."""


class BlobReader(Protocol):
    """A store, or an export."""

    async def get(self, key: str) -> bytes | None:
        """The bytes, or None if there are none."""


class BlobStore(BlobReader, Protocol):
    """Bytes by key. A key is made of ASCII letters, digits and `/`."""

    async def put(self, key: str, data: bytes) -> None:
        """Store durably, replacing what was there. A reader sees the old bytes or the new, never a part."""

    async def delete(self, key: str) -> None:
        """Remove the key if it exists."""

    async def keys(self, folder: str) -> list[str]:
        """Every key that starts with `folder` and a slash."""


@runtime_checkable
class _Conditional(Protocol):
    """A store with a conditional put. An application's own store need not have one."""

    async def put_conditionally(self, key: str, change: Change) -> None: ...


@runtime_checkable
class _Exclusive(Protocol):
    """A store in which only one of several writers can create a key. Only such a store can keep claims."""

    async def put_if_absent(self, key: str, data: bytes) -> bool: ...


@runtime_checkable
class _Staging(Protocol):
    """A store in which a writer that is killed can leave bytes that no key names."""

    async def delete_half_written(self) -> None: ...


class FolderStore:
    """A blob store with one file for each key. While the disk is full, a put waits."""

    def __init__(self, root: Path) -> None:
        self._root = root

    async def get(self, key: str) -> bytes | None:
        return await asyncio.to_thread(read_if_present, self._root / key)

    async def put(self, key: str, data: bytes) -> None:
        await self._write(partial(write_atomically, self._root / key, data))

    async def put_conditionally(self, key: str, change: Change) -> None:
        while True:
            old = await self.get(key)
            if await self._write(partial(write_if_unchanged, self._root / key, await change(old), old)):
                return

    async def put_if_absent(self, key: str, data: bytes) -> bool:
        return await self._write(partial(write_if_absent, self._root / key, data))

    async def delete(self, key: str) -> None:
        def delete() -> None:
            (path := self._root / key).unlink(missing_ok=True)
            if key.count("/") > 1:
                with suppress(OSError):  # Remove the folder if that was its last file.
                    path.parent.rmdir()

        await asyncio.to_thread(delete)

    async def keys(self, folder: str) -> list[str]:
        paths = await asyncio.to_thread(files_under, self._root / folder)
        return [path.relative_to(self._root).as_posix() for path in paths if not path.name.startswith(".")]

    async def delete_half_written(self) -> None:
        await asyncio.to_thread(delete_staged, self._root)

    async def _write(self, write: Callable[[], T]) -> T:
        """`delete_half_written` also deletes the files of writes that are under way, so those start again."""
        attempt = partial(with_room, self._root, partial(asyncio.to_thread, write))
        for _ in range(_RETRIES):
            try:
                return await attempt()
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):  # The second is what NFS gives.
                    raise
        return await attempt()


async def update_blob(store: BlobStore, key: str, change: Change) -> None:
    """Replace a key's bytes with `change(old bytes)`.

    If another writer gets in between, `change` is called again with the new bytes. A store that has no conditional put
    cannot detect that, and the last writer wins.
    """
    if isinstance(store, _Conditional):
        await store.put_conditionally(key, change)
    else:
        await store.put(key, await change(await store.get(key)))


async def put_if_absent(store: BlobStore, key: str, data: bytes) -> bool:
    """Create a key, and return False if it exists. Raises BlobError if the store cannot do that in one step."""
    if not isinstance(store, _Exclusive):
        raise BlobError("this worker's store has no conditional put. Give all workers the same store")
    return await store.put_if_absent(key, data)


async def delete_half_written(store: BlobStore) -> None:
    if isinstance(store, _Staging):
        await store.delete_half_written()


async def can_keep_claims(store: BlobStore) -> bool:
    """Whether the store refuses to create a key twice. Some servers like S3 accept the condition and ignore it."""
    folder = f"probes/{uuid.uuid4().hex}"
    try:
        created = [await put_if_absent(store, f"{folder}/claim", data) for data in (b"first", b"second")]
        for key in await store.keys(folder):
            await store.delete(key)
    except StoreUnavailableError:
        raise
    except (BlobError, OSError):
        return False
    return created == [True, False]


def session_key(session: str) -> str:
    """A hash of a session's id, for use in keys and file names. The id itself may be any text."""
    return hashlib.sha256(session.encode()).hexdigest()[:32]


def blob_folder(session: str) -> str:
    """The folder of a session's log and images. `store/log/shared_blobs.py` says why each has its own."""
    return f"blobs/{session_key(session)}"


def claim_folder(session: str) -> str:
    """The folder of a session's claims: see `activities/operations/store_claims.py`."""
    return f"claims/{session_key(session)}"


def outcome_folder(session: str) -> str:
    """The folder of the outcomes that go with those claims."""
    return f"outcomes/{session_key(session)}"


def hook_folder(session: str) -> str:
    """The folder of a session's events, and of its outcomes as they were before `after_call`."""
    return f"hooks/{session_key(session)}"


def backtest_folder(session: str) -> str:
    """The folder of the replies that unfinished backtests have had: see `store/log/saved_replies.py`."""
    return f"{BACKTESTS}/{session_key(session)}"


def owner_of(key: str) -> str | None:
    """The `session_key` of the session whose folder holds this blob, or None if it is in no session's folder."""
    return key.split("/")[1] if key.count("/") == 2 else None


async def put_blob(store: BlobStore, data: bytes, folder: str = "blobs") -> str:
    """Store bytes under their hash, and return the key."""
    key = f"{folder}/{hashlib.sha256(data).hexdigest()}"
    await store.put(key, data)
    return key


async def get_blob(store: BlobReader, key: str) -> bytes:
    """Read a blob that `put_blob` stored, and check it against its hash."""
    data = await store.get(key)
    if data is None:
        raise BlobError(f"blob {key} is missing from the store. Check DAWAM_HOME or DAWAM_STORE, or restore it")
    if hashlib.sha256(data).hexdigest() != key.rpartition("/")[2]:
        raise BlobError(f"blob {key} is damaged: its hash differs. Restore it from a backup")
    return data
