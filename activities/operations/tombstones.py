"""Tombstones, which keep an operation from starting again after its claim has been deleted.

An operation with no claim looks as if it had never started. Yet a request to run it can arrive long after it has ended:
from a worker that was frozen, or from a log that was restored. So cleanup writes a tombstone before it deletes a claim,
and the manager looks for one, under the claim's lock, before it starts anything.

A tombstone is eight bytes of a hash. Each session has one file of them, which lasts as long as the session. When a
session is removed its folder goes too, so the tombstones of its remaining claims go to one file for the whole host.
That file keeps only the newest.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from dawam.store.blobs.disk import read_if_present, write_if_unchanged

_FILE_NAME = "spent"
_HOST_FILE_BYTES = 2**15
"""Room for 4,096 tombstones."""


def exists(folder: Path, operation_id: str) -> bool:
    """`folder` is the session's folder of claims, here and below."""
    tombstone = _tombstone(folder, operation_id)
    return any(tombstone in (read_if_present(place / _FILE_NAME) or b"") for place in (folder, folder.parent))


def add_to_session(folder: Path, operation_ids: Iterable[str]) -> None:
    _append(folder / _FILE_NAME, [_tombstone(folder, one) for one in operation_ids])


def add_to_host(folder: Path, operation_ids: Iterable[str]) -> None:
    _append(folder.parent / _FILE_NAME, [_tombstone(folder, one) for one in operation_ids], _HOST_FILE_BYTES)


def _tombstone(folder: Path, operation_id: str) -> bytes:
    return hashlib.sha256(f"{folder.name}/{operation_id}".encode()).digest()[:8]


def _append(path: Path, tombstones: list[bytes], max_bytes: int | None = None) -> None:
    """Tries again whenever another process has written the file in the meantime."""
    while True:
        stored = read_if_present(path)
        old = stored or b""
        new = b"".join(tombstone for tombstone in tombstones if tombstone not in old)
        if not new:
            return
        content = old + new
        if max_bytes:
            content = content[-max_bytes:]
        if write_if_unchanged(path, content, stored):
            return
