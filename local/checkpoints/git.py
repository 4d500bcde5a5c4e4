"""The bare git repository in which a session's snapshots and their content are stored, as blobs.

It has no index, refs or configuration, so a killed process leaves no git lock file behind. Git runs with an environment
that is built here. It is never pointed at a workspace's `.git`, whose configuration could name programs to run.
"""

import errno
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from dawam.activities.programs import path_outside
from dawam.session.errors import DawamError
from dawam.session.text import one_line
from dawam.store.blobs.disk import write_atomically

from .snapshot import Entry, blob_of, mode_of

_TIMEOUT_SECONDS = 60
_SPARE_BYTES = 200 * 10**6
"""The space to leave free for the server and the logs, which share the disk. At most a tenth of the disk."""
_SETTINGS = ("core.fsmonitor=false", "core.quotePath=false", "core.protectNTFS=false", "core.compression=1")


class SnapshotError(DawamError):
    """A snapshot could not be taken or read."""


class SnapshotsUnsupportedError(SnapshotError):
    """Snapshots cannot work for this workspace or on this machine, so a retry would not help."""


def blob_id(data: bytes) -> str:
    digest = hashlib.sha1(b"blob %d\0" % len(data), usedforsecurity=False)
    digest.update(data)
    return digest.hexdigest()


def joined(paths: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{path}\0" for path in paths))


def split(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


class Git:
    """Runs git in one session's bare repository. The caller must hold the `SnapshotStore`'s lock."""

    def __init__(self, folder: Path, workspace: Path) -> None:
        self.folder = folder
        self._packs = folder / "objects" / "pack"
        path = path_outside(workspace)
        if not (program := shutil.which("git", path=path)):
            raise SnapshotsUnsupportedError("git is not on PATH. Install it")
        self._command = [program, *(word for setting in _SETTINGS for word in ("-c", setting))]
        self._environment = {
            "PATH": path,
            "HOME": str(folder),
            "LC_ALL": "C",
            "GIT_DIR": str(folder),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            "GIT_FLUSH": "0",
        }
        if not (folder / "HEAD").exists():
            for needed in (self._packs, folder / "refs", folder / "info"):
                needed.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / "HEAD", b"ref: refs/heads/main\n")
        self._delete_abandoned()

    def run(self, *arguments: str, feed: bytes = b"", cwd: Path | None = None, **variables: str) -> bytes:
        try:
            done = subprocess.run(
                [*self._command, *arguments],
                input=feed,
                capture_output=True,
                cwd=cwd or self.folder,
                env=self._environment | variables,
                timeout=_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise SnapshotError(f"git {arguments[0]} took more than {_TIMEOUT_SECONDS} s") from None
        # A lookup that finds nothing exits with 1 and prints no error. `check-ignore` may print warnings even then.
        found_nothing = done.returncode == 1 and (not done.stderr or arguments[0] == "check-ignore")
        if done.returncode and not found_nothing:
            raise self._failed(done.stderr)
        return done.stdout

    @contextmanager
    def writing(self) -> Iterator[Callable[[bytes], str]]:
        """Yield a function that stores content and returns its id. The content is on disk once the block ends."""
        disk = shutil.disk_usage(self.folder)
        room = disk.free - min(_SPARE_BYTES, disk.total // 10)
        arguments = ("-c", "fastimport.unpackLimit=0", "fast-import", "--quiet", "--done", "--depth=0")
        with self.all_or_nothing(), self._piped(*arguments) as pipes:

            def write(data: bytes) -> str:
                nonlocal room
                room -= len(data)
                if room < 0:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                pipes[0].writelines([b"blob\ndata %d\n" % len(data), data])
                return blob_id(data)

            yield write
            pipes[0].write(b"done\n")

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If the block fails, delete the packs that it wrote. Git itself would keep even an unfinished pack."""
        earlier = set(self._packs.glob("*"))
        try:
            yield
        except BaseException as error:
            for path in set(self._packs.glob("*")) - earlier:
                path.unlink(missing_ok=True)
            self._delete_abandoned()
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise SnapshotError(f"the disk of {self.folder} is too full. Free some space") from None
            raise

    @contextmanager
    def reading(self) -> Iterator[Callable[[str], bytes]]:
        """Yield a function that returns the content with a given id."""
        with self._piped("cat-file", "--batch") as (requests, replies):

            def read(blob: str) -> bytes:
                requests.write(f"{blob}\n".encode())
                requests.flush()
                *_, size = replies.readline().split() or [b""]
                data = replies.read(int(size) + 1)[:-1] if size.isdigit() else None
                if data is None or blob_id(data) != blob:
                    raise SnapshotError(f"the checkpoints in {self.folder} are damaged. Delete that folder")
                return data

            yield read

    def diff(self, old: Mapping[str, Entry | None], new: Mapping[str, Entry | None]) -> bytes:
        """A git patch. Like any, it shows no folders, and of a file's mode only the executable bit."""
        trees = []
        for files in (old, new):
            with tempfile.TemporaryDirectory() as scratch:
                index = {"GIT_INDEX_FILE": f"{scratch}/index"}
                rows = joined(
                    f"{mode_of(one):o} {blob_of(one)}\t{path}" for path, one in files.items() if one and blob_of(one)
                )
                self.run("update-index", "-z", "--index-info", feed=rows, cwd=None, **index)
                trees.append(self.run("write-tree", feed=b"", cwd=None, **index).decode().strip())
        return self.run("diff-tree", "-p", "-M", "--no-ext-diff", "--no-textconv", *trees)

    def keep_only(self, blobs: Iterable[str]) -> None:
        """Put these blobs in one pack, and then delete all other content."""
        listed = "".join(f"{blob}\n" for blob in blobs).encode()
        with self.all_or_nothing():
            pack = self.run("pack-objects", "-q", "--window=0", str(self._packs / "pack"), feed=listed).decode().strip()
        for path in self._packs.iterdir():
            if path.stem != f"pack-{pack}":
                path.unlink()
        for loose in self._packs.parent.glob("??"):
            shutil.rmtree(loose)

    def pack_count(self) -> int:
        return len(list(self._packs.glob("*.pack")))

    def _delete_abandoned(self) -> None:
        for pattern in ("objects/pack/tmp_*", "objects/pack/*.keep", "fast_import_crash_*"):
            for abandoned in self.folder.glob(pattern):
                abandoned.unlink(missing_ok=True)

    def _failed(self, stderr: bytes) -> SnapshotError:
        return SnapshotError(f"git failed in {self.folder}: {one_line(stderr.decode(errors='replace'), 300)}")

    @contextmanager
    def _piped(self, *arguments: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """Run git while the block runs, and yield its stdin and stdout."""
        with tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(
                [*self._command, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                cwd=self.folder,
                env=self._environment,
            )
            assert process.stdin and process.stdout
            # If git has ended early, its error output, which is read below, says why.
            with suppress(BrokenPipeError), process:
                yield process.stdin, process.stdout
            if process.wait():
                errors.seek(0)
                raise self._failed(errors.read())
