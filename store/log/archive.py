"""Exporting a session and its descendants to one ZIP file, and importing such a file. The file is not encrypted.

It holds `manifest.json`, the session's `log.jsonl`, the descendants' logs under `descendants/`, and the images under
`blobs/`. `session/log/importing.py` says how the imported copies differ from the originals.
"""

import hashlib
import io
import re
import time
import zipfile
import zlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field, ValidationError

from dawam.session.errors import DawamError, UnknownSessionError, UsageError
from dawam.session.log import importing
from dawam.session.log.draft import Draft
from dawam.session.log.items import Closed, Item, Opened
from dawam.session.record import Record, Versioned, explain
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State
from dawam.session.subagents.protocol import Parent, child_id
from dawam.store.blobs.codec import get_if_present
from dawam.store.blobs.disk import write_atomically

from . import creation, removal
from .descendants import descendants
from .reader import Logs
from .segments import images_of, parse_items

MAX_BYTES = 2**30

UnloggedSandbox = Callable[[str, State], Awaitable[SettingsPatch]]


class Entry(Record):
    session: str
    seq: int
    pending: tuple[str, ...] = Field(alias="mail")
    """The inputs that had been delivered, but that no worker had logged yet."""
    sandbox: SettingsPatch | None = None
    """Sandbox settings that are missing from the log. See `client/compat.py`."""


class Manifest(Entry, Versioned):
    descendants: tuple[Entry, ...] | None = None
    """Each descendant is listed after its parent."""
    lost_images: tuple[str, ...] | None = None
    """The images that the logs refer to, but that the store no longer had."""


@dataclass
class _Copy:
    """A session that is about to be imported."""

    session: str
    original: Entry
    items: list[Item]
    draft: Draft
    """What the import adds to those items."""
    pending: list[str]


def _log_name(number: int) -> str:
    return f"descendants/{number}.jsonl" if number else "log.jsonl"


async def export(logs: Logs, session: str, path: Path, unlogged_sandbox: UnloggedSandbox) -> None:
    entries: list[Entry] = []
    images: set[str] = set()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for member in (session, *(await descendants(logs, session)).sessions):
            view = await logs.view(member, with_pending=True)
            if not view.exists:
                raise UnknownSessionError(member)
            if member != session and not view.state.seq:
                continue  # No worker has opened this child, so it has no log to export.
            items, sandbox = await logs.read(view), await unlogged_sandbox(member, view.state)
            archive.writestr(_log_name(len(entries)), b"".join(item.to_json() + b"\n" for item in items))
            pending = tuple(await logs.unread(view))
            entries.append(Entry(session=member, seq=view.state.seq, pending=pending, sandbox=sandbox or None))
            images.update(images_of(items))
        found = {key: await get_if_present(logs.segments.store, key) for key in sorted(images)}
        lost = tuple(key for key, image in found.items() if image is None)
        manifest = Manifest(**dict(entries[0]), descendants=tuple(entries[1:]) or None, lost_images=lost or None)
        archive.writestr("manifest.json", manifest.to_json())
        for key, image in found.items():
            if image is not None:
                archive.writestr(key, image)
    try:
        write_atomically(path, buffer.getvalue())
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


async def restore(
    logs: Logs, path: Path, session: str | None, queue: str | None, unlogged_sandbox: UnloggedSandbox
) -> str:
    """Import an export, and return the root session's id. Nothing is written unless the whole file is valid."""
    try:
        copies, images = _read(path, session)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError) as error:
        cause = explain(error) if isinstance(error, ValidationError) else str(error).strip('"')
        raise UsageError(f"{path} is not a valid export of a session: {cause}") from None
    for copy in copies:
        await creation.require_unused(logs, copy.session)
        sandbox = copy.original.sandbox or await unlogged_sandbox(copy.original.session, copy.draft.state)
        _adapt_to_destination(copy.draft, sandbox, queue)
    made: list[str] = []
    try:
        # The root goes first. If this process is killed, removing the root then removes all that it has written.
        for copy in copies:
            for key in images.keys() & images_of(copy.items):
                await logs.segments.store.put(key, images[key])
            items = copy.items + copy.draft.items
            await creation.create(logs, copy.session, None, items, copy.draft.state, copy.pending, is_new=True)
            made.append(copy.session)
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


def _read(path: Path, session: str | None) -> tuple[list[_Copy], dict[str, bytes]]:
    """Read and check an export. Returns its sessions, root first, and its images by key."""
    copies: dict[str, _Copy] = {}
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise UsageError(f"{path} unpacks to more than the limit of {MAX_BYTES} bytes")
        manifest = Manifest.model_validate_json(archive.read("manifest.json"))
        for number, entry in enumerate((manifest, *(manifest.descendants or ()))):
            items = parse_items(archive.read(_log_name(number)))
            if len(items) != entry.seq or any(item.seq != seq for seq, item in enumerate(items, 1)):
                raise ValueError(f"{_log_name(number)} does not hold the items 1 to {entry.seq} in order")
            copies[entry.session] = _copy(entry, items, copies, session or manifest.session)
        needed_images = {key for copy in copies.values() for key in images_of(copy.items)}
        images = {key: archive.read(key) for key in sorted(needed_images.difference(manifest.lost_images or ()))}
    for key, image in images.items():
        if not re.fullmatch(f"blobs/([0-9a-f]{{32}}/)?{hashlib.sha256(image).hexdigest()}", key):
            raise ValueError(f"{key} is damaged")
    return list(copies.values()), images


def _copy(entry: Entry, items: list[Item], earlier: dict[str, _Copy], root: str) -> _Copy:
    """Give one exported session its new id. `earlier` has the copies made so far, keyed by their originals' ids."""
    logged_parent = State.of(items).tree.parent
    if not earlier:
        session, parent = root, None
    elif logged_parent and _is_new_child(entry.session, logged_parent, earlier):
        parent = earlier[logged_parent.session].session
        session = child_id(parent, logged_parent.call_id)
    else:
        raise ValueError(f"{entry.session[:200]!r} is not the child of a session that is listed before it")
    items = importing.renamed(items, session, parent, root)
    draft = Draft(State.of(items), time.time())
    pending = importing.detach(draft, entry.pending, logged_parent.operation if logged_parent else None)
    return _Copy(session, entry, items, draft, pending)


def _is_new_child(session: str, parent: Parent, earlier: dict[str, _Copy]) -> bool:
    """Whether the session is listed for the first time, after its parent, and under the id that the parent gave it."""
    if parent.session not in earlier or session in earlier:
        return False
    is_call_id = re.fullmatch("call[0-9]{5,12}", parent.call_id) is not None
    return is_call_id and session == child_id(parent.session, parent.call_id)
