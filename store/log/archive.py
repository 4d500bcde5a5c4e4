"""Exporting a session and its descendants to one ZIP file, and importing such a file. The file is not encrypted.

It holds `manifest.json`, the session's `log.jsonl`, the descendants' logs under `descendants/`, and the images and
the chunks of files under `blobs/`. `pending/` has the uploads that only unread inputs refer to. Blobs are copied one at
a time, so a session's files may be larger than the memory.

`session/log/importing.py` says how the imported copies differ from the originals.
"""

import asyncio
import hashlib
import re
import time
import zipfile
import zlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import Field, ValidationError

from dawam.session.errors import DawamError, UnknownSessionError, UsageError
from dawam.session.inputs import inbox
from dawam.session.inputs.content import files_in
from dawam.session.log import importing
from dawam.session.log.draft import Draft
from dawam.session.log.items import Closed, Item, Opened
from dawam.session.record import Record, Versioned, explain
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State
from dawam.session.subagents.protocol import Parent, child_id
from dawam.store.blobs.base import BlobStore, session_key
from dawam.store.blobs.codec import get_if_present
from dawam.store.blobs.disk import replacing
from dawam.store.blobs.files import reference_key, referred_file

from . import creation, removal
from .descendants import descendants
from .reader import Logs
from .segments import blobs_in, parse_items

MAX_BYTES = 2**30
"""The most that the compressed members of an export may unpack to. Blobs are not compressed."""

UnloggedSandbox = Callable[[str, State], Awaitable[SettingsPatch]]


class Entry(Record):
    session: str
    seq: int
    pending: tuple[str, ...] = Field(alias="mail")
    """The inputs that had been delivered, but that no worker had logged yet."""
    sandbox: SettingsPatch | None = None
    """Sandbox settings that are missing from the log. See `client/compat.py`."""
    uploads: tuple[str, ...] | None = None
    """The blobs of the uploads that `pending` refers to. An import puts them in the copy's own folders."""


class Manifest(Entry, Versioned):
    descendants: tuple[Entry, ...] | None = None
    """Each descendant is listed after its parent."""
    lost_images: tuple[str, ...] | None = None
    """The blobs that the logs refer to, but that the store no longer had."""


@dataclass
class _Copy:
    """A session that is about to be imported."""

    session: str
    original: Entry
    items: list[Item]
    draft: Draft
    """What the import adds to those items."""
    pending: list[str]
    blobs: dict[str, str] = field(default_factory=dict)
    """The key in the store of each member of the archive that this session needs."""


class Export:
    """Reads an export where it lies. Whatever is wrong with the file raises UsageError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.logs: dict[str, list[Item]] = {}
        self.states: dict[str, State] = {}
        with self.opened() as archive:
            if sum(member.file_size for member in archive.infolist() if member.compress_type) > MAX_BYTES:
                raise UsageError(f"{path} unpacks to more than the limit of {MAX_BYTES} bytes")
            self.manifest = Manifest.model_validate_json(archive.read("manifest.json"))
            for number, entry in enumerate((self.manifest, *(self.manifest.descendants or ()))):
                items = self.logs[entry.session] = parse_items(archive.read(_log_name(number)))
                if len(items) != entry.seq or any(item.seq != seq for seq, item in enumerate(items, 1)):
                    raise ValueError(f"{_log_name(number)} does not hold the items 1 to {entry.seq} in order")
                try:
                    self.states[entry.session] = State.of(items)
                except (AssertionError, LookupError, StopIteration):
                    raise ValueError(f"the items of {_log_name(number)} do not fit together") from None
        self.root = self.manifest.session

    def log(self, session: str) -> list[Item]:
        if session not in self.logs:
            raise UnknownSessionError(session, f"{self._path} has: {', '.join(self.logs)}")
        return self.logs[session]

    def blob(self, key: str) -> bytes | None:
        with self.opened() as archive:
            return archive.read(key) if key in archive.namelist() else None

    async def get(self, key: str) -> bytes | None:
        return await asyncio.to_thread(self.blob, key)

    @contextmanager
    def opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self._path) as archive:
                yield archive
        except OSError as error:
            raise UsageError(f"cannot read {self._path}: {error.strerror or error}") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError) as error:
            cause = explain(error) if isinstance(error, ValidationError) else str(error).strip('"')
            raise UsageError(f"{self._path} is not a valid export of a session: {cause}") from None


def _log_name(number: int) -> str:
    return f"descendants/{number}.jsonl" if number else "log.jsonl"


async def export(logs: Logs, session: str, path: Path, unlogged_sandbox: UnloggedSandbox) -> None:
    try:
        with replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            await _write(logs, session, archive, unlogged_sandbox)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


async def _write(logs: Logs, session: str, archive: zipfile.ZipFile, unlogged_sandbox: UnloggedSandbox) -> None:
    store = logs.segments.store
    entries: list[Entry] = []
    blobs: set[str] = set()

    async def add_blob(key: str, name: str) -> bool:
        if (data := await get_if_present(store, key)) is not None:
            await asyncio.to_thread(archive.writestr, name, data, zipfile.ZIP_STORED)
        return data is not None

    for member in (session, *(await descendants(logs, session)).sessions):
        view = await logs.view(member, with_pending=True)
        if not view.exists:
            raise UnknownSessionError(member)
        if member != session and not view.state.seq:
            continue  # No worker has opened this child, so it has no log to export.
        items, sandbox = await logs.read(view), await unlogged_sandbox(member, view.state)
        archive.writestr(_log_name(len(entries)), b"".join(item.to_json() + b"\n" for item in items))
        pending = tuple(await logs.unread(view))
        uploads = [key for key in await _uploads_of(store, member, pending) if await add_blob(key, f"pending/{key}")]
        entry = Entry(session=member, seq=view.state.seq, pending=pending, sandbox=sandbox or None)
        entries.append(entry.model_copy(update={"uploads": tuple(uploads) or None}))
        blobs.update(blobs_in(items))
    lost = tuple([key for key in sorted(blobs) if not await add_blob(key, key)])
    manifest = Manifest(**dict(entries[0]), descendants=tuple(entries[1:]) or None, lost_images=lost or None)
    archive.writestr("manifest.json", manifest.to_json())


async def _uploads_of(store: BlobStore, session: str, pending: Sequence[str]) -> list[str]:
    """The keys of the blobs that the references in these inputs need."""
    keys: set[str] = set()
    for message in map(inbox.read, pending):
        for part in files_in(message.payload) if isinstance(message, inbox.ExternalInput) else ():
            if part.ref:
                with suppress(UsageError):  # The copy will reject this input, as the original would.
                    keys.update((await referred_file(store, session, part)).chunks, [reference_key(session, part)])
    return sorted(keys)


async def restore(
    logs: Logs, path: Path, session: str | None, queue: str | None, unlogged_sandbox: UnloggedSandbox
) -> str:
    """Import an export, and return the root session's id. Nothing is written unless the whole file is valid."""
    copies = await asyncio.to_thread(_read, path, session)
    for copy in copies:
        await creation.require_unused(logs, copy.session)
        sandbox = copy.original.sandbox or await unlogged_sandbox(copy.original.session, copy.draft.state)
        _adapt_to_destination(copy.draft, sandbox, queue)
    made: list[str] = []
    try:
        # The root goes first, and each session before its files. If this process is killed, removing the root then
        # removes all that it has written.
        for copy in copies:
            items = copy.items + copy.draft.items
            await creation.create(logs, copy.session, None, items, copy.draft.state, copy.pending, is_new=True)
            made.append(copy.session)
            with zipfile.ZipFile(path) as archive:
                for name, key in copy.blobs.items():
                    await logs.segments.store.put(key, await asyncio.to_thread(archive.read, name))
    except BaseException:
        with suppress(DawamError, OSError):
            for member in reversed(made):
                await removal.remove(logs, member)
        raise
    return copies[0].session


def _adapt_to_destination(draft: Draft, sandbox: SettingsPatch, queue: str | None) -> None:
    """Log the sandbox settings that the original's log lacked, and put the copy on its new queue."""
    if sandbox:
        closed = draft.state.closed
        draft.add(Opened(task_queue=draft.state.task_queue or "", settings=sandbox))
        if closed:
            draft.add(Closed(reason=closed))
    # The original's queue and host may not exist where it is imported.
    draft.state.task_queue, draft.state.host = queue, None


def _read(path: Path, session: str | None) -> list[_Copy]:
    """Read and check an export. Returns its sessions, root first."""
    copies: dict[str, _Copy] = {}
    export = Export(path)
    manifest = export.manifest
    with export.opened() as archive:
        for entry in (manifest, *(manifest.descendants or ())):
            copies[entry.session] = _copy(entry, export, copies, session or manifest.session)
        for copy in copies.values():
            copy.blobs = {key: key for key in set(blobs_in(copy.items)).difference(manifest.lost_images or ())}
            for key in copy.original.uploads or ():
                copy.blobs[f"pending/{key}"] = re.sub("/.*/", f"/{session_key(copy.session)}/", key)
        for name in sorted({name for copy in copies.values() for name in copy.blobs}):
            digest = hashlib.sha256(archive.read(name)).hexdigest()
            if not re.fullmatch(f"(blobs/([0-9a-f]{{32}}/)?|pending/(blobs|payloads)/[0-9a-f]{{32}}/){digest}", name):
                raise ValueError(f"{name} is damaged")
    return list(copies.values())


def _copy(entry: Entry, export: Export, earlier: dict[str, _Copy], root: str) -> _Copy:
    """Give one exported session its new id. `earlier` has the copies made so far, keyed by their originals' ids."""
    logged_parent = export.states[entry.session].tree.parent
    if not earlier:
        session, parent = root, None
    elif logged_parent and _is_new_child(entry.session, logged_parent, earlier):
        parent = earlier[logged_parent.session].session
        session = child_id(parent, logged_parent.call_id)
    else:
        raise ValueError(f"{entry.session[:200]!r} is not the child of a session that is listed before it")
    items = importing.renamed(export.logs[entry.session], session, parent, root)
    draft = Draft(State.of(items), time.time())
    pending = importing.detach(draft, entry.pending, logged_parent.operation if logged_parent else None)
    return _Copy(session, entry, items, draft, pending)


def _is_new_child(session: str, parent: Parent, earlier: dict[str, _Copy]) -> bool:
    """Whether the session is listed for the first time, after its parent, and under the id that the parent gave it."""
    if parent.session not in earlier or session in earlier:
        return False
    is_call_id = re.fullmatch("call[0-9]{5,12}", parent.call_id) is not None
    return is_call_id and session == child_id(parent.session, parent.call_id)
