"""A file that is replaced keeps all that is not its content."""

import errno
import os
import resource
import struct
import sys
from contextlib import contextmanager

import pytest

from dawam.activities.tools.files.access import FileScope, UnusableFileError
from dawam.activities.tools.files.saving import replace_file, rewrite

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")
_ENTRIES = [(1, 6, -1), (2, 6, 4321), (4, 4, -1), (16, 6, -1), (32, 0, -1)]
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in _ENTRIES)
"""It lets user 4321 write."""


@pytest.fixture
def file(bench):
    (file := bench.workspace / "a").write_text("old text\n")
    return file


@pytest.fixture
def folder(bench):
    yield (folder := os.open(bench.workspace, os.O_RDONLY))
    os.close(folder)


def set_attribute(path, name, value):
    if sys.platform != "linux":
        pytest.skip("Python sets attributes only on Linux")
    try:
        os.setxattr(path, name, value)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        pytest.skip(f"this file system has no {name}")


def owner_and_mode(file):
    return file.stat().st_uid, file.stat().st_gid, file.stat().st_mode & 0o7777


@contextmanager
def as_user(number):
    os.seteuid(number)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.mark.parametrize(
    ("tool", "arguments", "after"),
    [("Edit", {"old": "old ", "new": ""}, "text\n"), ("Write", {"content": "a longer text\n"}, "a longer text\n")],
)
async def test_hard_links_stay_one_file(bench, file, tool, arguments, after):
    (link := bench.home / "link").hardlink_to(file)
    await bench.call(tool, path="a", **arguments)
    assert (link.read_text(), link.samefile(file)) == (after, True)


@needs_root
async def test_owner_group_and_setuid_bits_are_kept(bench, file):
    os.chown(file, 1234, 5678)
    file.chmod(0o6750)
    await bench.call("Edit", path="a", old="old", new="new")
    assert (file.read_text(), owner_and_mode(file)) == ("new text\n", (1234, 5678, 0o6750))


@needs_root
@pytest.mark.parametrize("folder_mode", [0o777, 0o755])
def test_user_who_may_write_anothers_file_does_not_become_its_owner(bench, file, folder, folder_mode):
    os.chown(file, 1234, 5678)
    file.chmod(0o666)
    bench.workspace.chmod(folder_mode)
    with as_user(4321):
        replace_file(folder, "a", b"new")
    assert (file.read_text(), owner_and_mode(file)) == ("new", (1234, 5678, 0o666))
    assert list(bench.workspace.iterdir()) == [file]


@pytest.mark.parametrize(("name", "value"), [("user.origin", b"here"), ("system.posix_acl_access", ACL)])
async def test_attributes_and_acls_are_kept(bench, file, name, value):
    set_attribute(file, name, value)
    await bench.call("Edit", path="a", old="old", new="new")
    assert (file.read_text(), os.getxattr(file, name)) == ("new text\n", value)


async def test_file_does_not_gain_the_acl_that_its_folder_gives_to_new_files(bench, file):
    set_attribute(bench.workspace, "system.posix_acl_default", ACL)
    await bench.call("Edit", path="a", old="old", new="new")
    assert (file.read_text(), "system.posix_acl_access" in os.listxattr(file)) == ("new text\n", False)


def test_mode_that_is_given_is_set_and_a_symlink_is_not_followed(bench, file, folder):
    (bench.workspace / "link").symlink_to("a")
    (bench.workspace / "hard").hardlink_to(file)
    for name in ("a", "new", "link"):
        replace_file(folder, name, name.encode(), mode=0o750)
    found = {path.name: (path.read_text(), path.lstat().st_mode & 0o777) for path in bench.workspace.iterdir()}
    assert found == {"a": ("a", 0o750), "hard": ("a", 0o750), "new": ("new", 0o750), "link": ("link", 0o750)}


def test_linked_file_stays_whole_if_there_is_no_room_for_it_to_grow(bench, file, folder):
    (bench.workspace / "hard").hardlink_to(file)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            replace_file(folder, "a", b"x" * 200)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert file.read_text() == "old text\n"


def test_save_while_a_change_is_being_worked_out_is_not_lost(bench, file):
    def change(_):
        file.write_text("saved\n")
        return b"new\n", 1

    with pytest.raises(UnusableFileError, match="same moment"):
        rewrite(file, bench.workspace, FileScope(), change)
    assert (file.read_text(), list(bench.workspace.iterdir())) == ("saved\n", [file])
