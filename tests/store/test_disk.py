import asyncio
import errno
import fcntl
import os
import shutil
import sys

import pytest

from dawam.activities.operations.claim import Claim
from dawam.store.blobs import disk
from dawam.store.blobs.base import FolderStore, session_key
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


@pytest.mark.parametrize("folder", ["blobs", "blobs/gone"])
async def test_listing_goes_on_if_another_process_deletes_a_folder_meanwhile(tmp_path, monkeypatch, folder):
    def scandir(path):
        if str(path).endswith("gone"):
            shutil.move(path, tmp_path / "elsewhere")
        return real(path)

    store, real = FolderStore(tmp_path), os.scandir
    for key in ("blobs/gone/one", "blobs/kept/two"):
        await store.put(key, b"x")
    monkeypatch.setattr(os, "scandir", scandir)
    assert await store.keys(folder) == (["blobs/kept/two"] if folder == "blobs" else [])


async def test_folder_that_cannot_be_read_is_an_error_and_not_an_empty_list(tmp_path, monkeypatch):
    def scandir(path):
        raise PermissionError(errno.EACCES, "Permission denied", path)

    await (store := FolderStore(tmp_path)).put("heads/one", b"x")
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(PermissionError, match="heads"):
        await store.keys("heads")


async def test_file_that_a_killed_writer_left_is_no_key_and_is_deleted(tmp_path):
    writer = "import os, runpy, pathlib\n"
    writer += f"with runpy.run_path({disk.__file__!r})['replacing'](pathlib.Path('blobs/one')): os._exit(0)"
    await (await asyncio.create_subprocess_exec(sys.executable, "-c", writer, cwd=tmp_path)).wait()
    (left,) = (tmp_path / "blobs").iterdir()
    (own := left.with_name(".gitkeep")).touch()
    store = FolderStore(tmp_path)
    assert await store.keys("blobs") == [] and left.exists()
    await store.delete_half_written()
    assert (left.exists(), own.exists()) == (False, True)


async def test_half_written_files_of_earlier_releases_are_deleted_and_a_users_hidden_files_stay(tmp_path):
    left = ["heads/.k1ll3d_x", "blobs/.k1ll3d_x", f"blobs/{session_key('one')}/.k1ll3d_x"]
    own = [".eslintrc", "site/.htaccess", "src/blobs/.pylintrc"]
    for name in (*left, *own):
        write_atomically(tmp_path / name, b"x")
    await FolderStore(tmp_path).delete_half_written()
    assert [name for name in (*left, *own) if (tmp_path / name).exists()] == own


@pytest.mark.parametrize("method", ["put", "put_if_absent", "put_conditionally"])
async def test_write_that_is_under_way_outlasts_the_deletion_of_half_written_files(tmp_path, monkeypatch, method):
    def sync_then_lose_the_file(path):
        sync(path)
        if path.is_file() and not lost:
            disk.delete_staged(tmp_path)
            lost.append(not path.exists())

    async def change(old):
        return b"x"

    store, sync, lost = FolderStore(tmp_path), disk.sync, []
    monkeypatch.setattr(disk, "sync", sync_then_lose_the_file)
    result = await getattr(store, method)("blobs/one", change if method == "put_conditionally" else b"x")
    assert (lost, await store.get("blobs/one")) == ([True], b"x") and result is not False
