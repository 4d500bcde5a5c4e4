"""A small disk of a test's own, which can be filled and freed while the machine's disk is left alone."""

import errno
import os
import subprocess
from contextlib import contextmanager, suppress


class NoMountError(Exception):
    """This user or system cannot mount a tmpfs. `unshare --map-root-user --mount COMMAND` often can."""


class SmallDisk:
    def __init__(self, folder):
        self.folder = folder
        self._filler = folder / "filler"

    def fill(self, leaving=0):
        """Take all the room but `leaving` bytes. Call it again to take what others have freed since."""
        assert os.path.ismount(self.folder), "only a disk of our own may be filled"
        with self._filler.open("ab", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(2**20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
            file.truncate(max(0, file.tell() - leaving))

    def fill_inodes(self):
        """As on a full ext4, where no file or folder can be made. A tmpfs without room still allows those."""
        stats = os.statvfs(self.folder)
        self._remount(stats.f_files - stats.f_ffree)

    def free(self):
        self._remount(_INODES)
        with suppress(FileNotFoundError):
            self._filler.unlink()

    def _remount(self, inodes):
        subprocess.run(["mount", "-o", f"remount,nr_inodes={inodes}", self.folder], check=True)


_INODES = 100_000


@contextmanager
def small_disk(folder, megabytes=64):
    """Mount a tmpfs on the folder for as long as the block lasts. Raises NoMountError."""
    folder.mkdir(parents=True, exist_ok=True)
    options = f"size={megabytes}m,nr_inodes={_INODES},mode=700"
    try:
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise NoMountError(f"cannot mount a tmpfs: {error}") from None
    try:
        yield SmallDisk(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
