"""A session's folder of claims, and deleting from it without ever letting an operation start twice.

An order may come late: from a worker that was frozen, or from a log that was restored. So before a claim is deleted,
its operation is entered in a ledger, which whoever would start one reads under the claim's lock. A session's ledger
lasts as long as the session. When that is removed, its last claims go to the host's ledger, which keeps only its newest
entries.
"""

import time
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path

from dawam.activities.sandbox import folders
from dawam.store.blobs.disk import read_if_present, write_if_unchanged

from .claim import LEDGER, Claim, ledger_entry

KEPT_OUTPUTS = 100
KEPT_OUTPUT_BYTES = 100_000_000
_NEVER_CUT_BYTES = 10_000
"""The model was shown all of a command's output of this size, and was not told of its file."""
_HOST_LEDGER_BYTES = 2**15
_COMMAND_FILES = ("report", "latest", "seen", "early", "tty", "keys", "sandboxed")
_CANCEL_SECONDS = 5
_POLL_SECONDS = 0.05


class Claims:
    """What the folder holds at one moment. Whatever comes later is left alone."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, list[Path]] = {}
        for path in folder.glob("*"):
            self._files.setdefault(path.stem, []).append(path)
        self._outputs = list(folder.glob("output/*"))
        self._ids = [path.stem for paths in self._files.values() for path in paths if path.suffix == ".claim"]
        self.ended = sum(path.suffix == ".outcome" for paths in self._files.values() for path in paths)

    def sweep(self, open_ids: Collection[str]) -> None:
        """Delete the claims of operations that are over, and all but the newest of their long outputs."""
        over = [one for one in self._ids if one not in open_ids]
        self._enter(self._folder / LEDGER, over)
        spared = {*open_ids, *(one for one in over if not self._delete(one))}
        outputs = [(path.stat(), path) for path in self._outputs if path.stem not in spared]
        count = size = 0
        for stat, path in sorted(outputs, key=lambda output: output[0].st_mtime, reverse=True):
            if is_long := stat.st_size > _NEVER_CUT_BYTES:
                count, size = count + 1, size + stat.st_size
            if not is_long or count > KEPT_OUTPUTS or size > KEPT_OUTPUT_BYTES:
                path.unlink(missing_ok=True)

    def clear(self, open_ids: Collection[str] | None) -> bool:
        """End and delete the operations of a removed session, and say whether all have gone.

        If a new session has taken its id, `open_ids` are those that the new one still needs.
        """
        over = [one for one in self._ids if one not in (open_ids or ())]
        if open_ids is None:
            self._enter(self._folder.parent / LEDGER, over, _HOST_LEDGER_BYTES)
        else:
            self._enter(self._folder / LEDGER, over)
        deadline = time.monotonic() + _CANCEL_SECONDS
        while over := [one for one in over if not self._delete(one, cancel=True)]:
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        for path in self._outputs:
            if path.stem not in (open_ids or ()):
                path.unlink(missing_ok=True)
        folders.delete(folders.folder_of(self._folder))
        if open_ids is None:
            for path in (path for paths in self._files.values() for path in paths if path.is_file()):
                path.unlink(missing_ok=True)
            for folder in (self._folder / "output", self._folder):
                with suppress(OSError):
                    folder.rmdir()
        return True

    def _enter(self, ledger: Path, ids: list[str], limit: int = 0) -> None:
        while True:
            old = read_if_present(ledger)
            new = b"".join(entry for one in ids if (entry := ledger_entry(self._folder, one)) not in (old or b""))
            if not new or write_if_unchanged(ledger, ((old or b"") + new)[-limit:], old):
                return

    def _delete(self, operation_id: str, *, cancel: bool = False) -> bool:
        """False if the operation still runs."""
        with closing(Claim(self._folder, operation_id)) as claim:
            if not claim.try_lock():
                if cancel:
                    claim.cancel_marker.touch(0o600)
                return False
            if cancel:
                claim.output.unlink(missing_ok=True)
            for kind in (*_COMMAND_FILES, "outcome", "cancel", "claim"):
                claim.path(kind).unlink(missing_ok=True)
        return True
