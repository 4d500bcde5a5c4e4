"""The blob store: a small protocol, a folder that meets it, and content addressing on top."""

import asyncio
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Protocol

from ..session.errors import BlobError


class BlobStore(Protocol):
    """Bytes by key. A key is made of ASCII letters, digits and `/`."""

    async def get(self, key: str) -> bytes | None:
        """The bytes, or None if there are none."""

    async def put(self, key: str, data: bytes) -> None:
        """Store durably, replacing what was there. A reader sees the old bytes or the new, never a part."""

    async def delete(self, key: str) -> None:
        """Remove the key if it exists."""

    async def keys(self, folder: str) -> list[str]:
        """Every key that starts with `folder` and a slash."""


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root

    async def get(self, key: str) -> bytes | None:
        try:
            return await asyncio.to_thread((self._root / key).read_bytes)
        except FileNotFoundError:
            return None

    async def put(self, key: str, data: bytes) -> None:
        await asyncio.to_thread(write_atomically, self._root / key, data)

    async def delete(self, key: str) -> None:
        await asyncio.to_thread((self._root / key).unlink, missing_ok=True)

    async def keys(self, folder: str) -> list[str]:
        paths = await asyncio.to_thread(lambda: [path for path in (self._root / folder).rglob("*") if path.is_file()])
        return [path.relative_to(self._root).as_posix() for path in paths if not path.name.startswith(".")]


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file with one that only its user can read, in a way that survives a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    Path(file.name).replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def session_key(session: str) -> str:
    """Stands for a session in keys and file names, since its id may be any text."""
    return hashlib.sha256(session.encode()).hexdigest()[:32]


async def put_blob(store: BlobStore, data: bytes, folder: str = "blobs") -> str:
    """Store bytes under their hash, and return the key."""
    key = f"{folder}/{hashlib.sha256(data).hexdigest()}"
    await store.put(key, data)
    return key


async def get_blob(store: BlobStore, key: str) -> bytes:
    data = await store.get(key)
    if data is None:
        raise BlobError(f"blob {key} is missing from the store. Check DAWAM_HOME or DAWAM_STORE, or restore it")
    if hashlib.sha256(data).hexdigest() != key.rpartition("/")[2]:
        raise BlobError(f"blob {key} is damaged: its hash differs. Restore it from a backup")
    return data
