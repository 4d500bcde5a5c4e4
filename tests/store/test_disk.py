import errno
import fcntl
import os

import pytest

from dawam.activities.operations.claim import Claim
from dawam.store.blobs.disk import write_atomically

F_FULLFSYNC = 51


@pytest.fixture
def flushed(monkeypatch):
    """The inodes that reach the disk on a system that has macOS's call."""
    inodes = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, call: inodes.append((call, os.fstat(descriptor).st_ino)))
    return inodes


async def test_blobs_and_claims_are_flushed_from_the_drives_cache_with_their_folders(tmp_path, flushed):
    write_atomically(blob := tmp_path / "new" / "blob", b"x")
    claim = Claim(tmp_path / "claims", "one")
    await claim.mark_started()
    claim.close()
    paths = [tmp_path, blob, blob.parent, claim.path("claim"), claim.folder, tmp_path]
    assert flushed == [(F_FULLFSYNC, path.stat().st_ino) for path in paths]


def test_file_system_without_a_full_flush_gets_a_plain_one(tmp_path, flushed, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(fcntl, "fcntl", unsupported)
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append(os.fstat(descriptor).st_ino))
    write_atomically(blob := tmp_path / "blob", b"x")
    assert flushed == [blob.stat().st_ino, tmp_path.stat().st_ino]
