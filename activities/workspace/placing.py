"""Bringing a session's uploads from the store to this host: when they are new, and again before each operation.

`session/files.py` explains the two moments, and `uploads.py` does the work on the disk.
"""

import asyncio
import json
import logging
import os
import re
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from cachetools import LRUCache

from dawam.activities.tools.files.access import as_text
from dawam.activities.tools.files.line_ends import with_lf
from dawam.session.calls.operations import FUNCTION, Assignment, Outcome
from dawam.session.errors import BlobError, StoreUnavailableError
from dawam.session.files import PDF, Placed, StoredFile, documents_among
from dawam.session.record import Record
from dawam.session.text import clean, digest
from dawam.store.blobs.base import BlobStore, blob_folder, put_blob, session_key
from dawam.store.blobs.codec import get_if_present
from dawam.store.blobs.disk import sync
from dawam.store.blobs.files import read_file
from dawam.store.cache import weighted_cache
from dawam.workflows.payloads import PlaceRequest

from .uploads import Upload, UploadFolder

logger = logging.getLogger(__name__)
_UNCHANGED = 1_000_000_000
"""The modification time of a copy for function tools. Any other shows that a tool has written to it."""


class _Listing(Record):
    uploads: tuple[Upload, ...] = ()


class Placer:
    def __init__(self, store: BlobStore, records: Path) -> None:
        self._store = store
        self._records = records
        self._listings: LRUCache[str, _Listing] = weighted_cache(20_000, lambda listing: len(listing.uploads) + 1)

    async def place(self, request: PlaceRequest, session: str, workspace: Path | None) -> Placed:
        """With no `workspace`, the session's host is away. The files then get the paths that it will try first."""
        uploads = {one.id: one for one in await self._listed(request.listing)}
        folder = UploadFolder(self._records, session_key(session), workspace) if workspace else None
        lines: list[str] = []
        texts: dict[int, list[str]] = {}
        share = text_share([one.file for one in request.files], request.text_limit)
        for new in request.files:
            upload = Upload(id=digest(f"{new.seq} {new.index} {new.file.blob}"), file=new.file)
            told = {one.path for one in uploads.values() if one.id != upload.id}
            text = ""
            try:
                if request.text_limit:
                    text = await text_for_model(self._store, new.file, share)
                if folder:
                    path = await self._ensure(upload, folder)
                else:
                    path = next(one for one in upload.possible_paths if one not in told)
                upload, where = upload.model_copy(update={"path": path}), f"is at {path}"
            except StoreUnavailableError:
                raise
            except (OSError, BlobError) as error:
                where = f"could not be put in the workspace: {_cause(error)}"
            uploads[upload.id] = upload
            lines.append(f"{new.file.name} ({new.file.size:,} bytes) {where}")
            siblings = [one.file for one in request.files if one.seq == new.seq]
            is_left_out = new.file.media_type == PDF and new.file not in documents_among(siblings)
            remark = ". It is too large to be shown here" if is_left_out else ""
            texts.setdefault(new.seq, []).append(f"[The file {lines[-1]}{remark}]{text}")
        listing = await put_blob(self._store, _Listing(uploads=tuple(uploads.values())).to_json(), blob_folder(session))
        return Placed(
            summary="\n".join(lines), texts={seq: "\n".join(parts) for seq, parts in texts.items()}, listing=listing
        )

    async def prepare(self, assignment: Assignment, workspace: Path) -> tuple[Assignment, Outcome | None]:
        """Fetch any upload that this host lacks. The outcome is a refusal, if the call may meet the wrong file."""
        folder = UploadFolder(self._records, session_key(assignment.session), workspace)
        is_function = assignment.operation.type.startswith(FUNCTION)
        uploads = await self._listed(assignment.uploads)
        found = await asyncio.to_thread(lambda: [folder.find(one) for one in uploads])
        copies: dict[str, str] = {}
        moves: list[str] = []
        for upload, path in zip(uploads, found, strict=True):
            try:
                if is_function:
                    copy = str(await self._own_copy(upload, folder))
                    copies |= dict.fromkeys(filter(None, (upload.file.name, upload.path)), copy)
                if not upload.path or path == upload.path or not os.access(workspace, os.W_OK):
                    continue
                is_named = _names(assignment, upload.path) and folder.holds_another(upload)
                now = path or await self._ensure(upload, folder)
                if now != upload.path and (is_named or not path):
                    moves.append(f"{upload.path} is now at {now}")
            except StoreUnavailableError:
                raise
            except (OSError, BlobError) as error:
                logger.warning("cannot fetch an upload of session %r: %s", assignment.session, _cause(error))
        if is_function:
            return assignment.model_copy(update={"upload_paths": copies}), None
        why = f"Not run: another file has the name of an upload here, so {', and '.join(moves)}. Make the call again."
        return assignment, Outcome(state="failed", cause="not-run", error=why) if moves else None

    async def _listed(self, key: str | None) -> tuple[Upload, ...]:
        """A restore of the store can lose the list. The session then goes on without its earlier uploads."""
        if key is None:
            return ()
        if (listing := self._listings.get(key)) is None:
            if (data := await get_if_present(self._store, key)) is None:
                return ()
            listing = self._listings[key] = _Listing.model_validate_json(data)
        return listing.uploads

    async def _ensure(self, upload: Upload, folder: UploadFolder) -> str:
        if path := await asyncio.to_thread(folder.find, upload):
            return path
        async with self._fetched(upload.file, folder) as fetched:
            return await asyncio.to_thread(folder.add, upload, fetched)

    async def _own_copy(self, upload: Upload, folder: UploadFolder) -> Path:
        copy = folder.own / upload.id / upload.file.name
        if not copy.exists() or copy.stat().st_mtime != _UNCHANGED:
            async with self._fetched(upload.file, folder) as fetched:
                os.utime(fetched, (_UNCHANGED, _UNCHANGED))
                await asyncio.to_thread(sync, fetched)
                copy.parent.mkdir(exist_ok=True)
                fetched.replace(copy)
        return copy

    @asynccontextmanager
    async def _fetched(self, file: StoredFile, folder: UploadFolder) -> AsyncIterator[Path]:
        folder.own.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor, name = tempfile.mkstemp(dir=folder.own)
        try:
            with os.fdopen(descriptor, "wb") as temporary:
                async for chunk in read_file(self._store, file):
                    await asyncio.to_thread(temporary.write, chunk)
            yield Path(name)
        finally:
            Path(name).unlink(missing_ok=True)


def text_share(files: Sequence[StoredFile], limit: int) -> int:
    """How many characters each of these files may show, if all may show `limit`. Small ones leave room for the rest."""
    sizes = sorted(file.size for file in files if file.media_type != PDF)
    while len(sizes) > 1 and sizes[0] * len(sizes) <= limit:
        limit -= sizes.pop(0)
    return limit // max(len(sizes), 1)


async def text_for_model(store: BlobStore, file: StoredFile, limit: int) -> str:
    """What a model that cannot read the workspace is shown of a file: at most `limit` characters of its text."""
    if file.media_type == PDF:
        return ""
    async with aclosing(read_file(store, file)) as chunks:
        start = (await anext(chunks))[: (limit + 1) * 4]  # A character or a byte-order mark has 4 bytes at most.
    if (text := as_text(start)) is None:
        return "\n[It is not text, so it is not shown]"
    is_cut = len(text) > limit or len(start) < file.size
    shown = clean(with_lf(text[:limit].encode()).decode())
    ending = f"Only the start of {file.name} is shown, and the rest is left out" if is_cut else f"End of {file.name}"
    if "\ufffd" in shown:
        ending += ". Each \ufffd stands for a byte that is not UTF-8. If those matter, ask for a copy saved as UTF-8"
    return f"\n{shown}\n[{ending}]"


def _names(assignment: Assignment, path: str) -> bool:
    arguments = json.dumps(assignment.operation.input, ensure_ascii=False)
    return re.search(rf"{re.escape(path)}(?![\w-])", arguments) is not None


def _cause(error: OSError | BlobError) -> str:
    return str(error.strerror) if isinstance(error, OSError) else "the store has lost it"
