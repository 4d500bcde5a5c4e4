"""A session in one file: a ZIP of `manifest.json`, `log.jsonl` and the images under `blobs/`. It is not encrypted."""

import hashlib
import io
import time
import zipfile
import zlib
from pathlib import Path

from pydantic import ValidationError

from ..session import inbox
from ..session.coordinator import is_new
from ..session.draft import Draft
from ..session.errors import UsageError
from ..session.items import Aborted, Item, Resulted
from ..session.record import Versioned, explain
from ..session.state import State
from . import catalog
from .blobs import get_blob, put_blob, write_atomically
from .logs import Logs, Tail
from .segments import images_of, parse_items

MAX_BYTES = 2**30
_OPEN_AT_EXPORT = (
    "Outcome unknown: the session was exported while this call was open. It was not run again, but it may have taken "
    "effect."
)


class Manifest(Versioned):
    session: str
    seq: int
    mail: tuple[str, ...]
    """Inputs that were delivered, but that no worker had put in the log."""


async def export(logs: Logs, session: str, tail: Tail, path: Path) -> None:
    store, items = logs.segments.store, await logs.read(tail)
    letters = {text: inbox.read(text) for text in tail.mail}
    seen = await logs.segments.find_inputs(tail.segment, [mail.id for mail in letters.values() if mail.id])
    unread = [
        (await get_blob(store, mail.payload)).decode() if isinstance(mail, inbox.StoredInput) else text
        for text, mail in letters.items()
        if not isinstance(mail, inbox.Malformed) and is_new(tail.state, mail, seen)
    ]
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", Manifest(session=session, seq=tail.state.seq, mail=tuple(unread)).to_json())
        archive.writestr("log.jsonl", b"".join(item.to_json() + b"\n" for item in items))
        for key in images_of(items):
            archive.writestr(key, await get_blob(store, key))
    try:
        write_atomically(path, buffer.getvalue())
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


async def restore(logs: Logs, path: Path, session: str | None) -> str:
    """Make a session of an export, and return its id. Nothing is written unless the whole file is sound."""
    try:
        manifest, items, images = _read(path)
        draft = Draft(State.of(items), time.time())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError) as error:
        cause = explain(error) if isinstance(error, ValidationError) else str(error).strip('"')
        raise UsageError(f"{path} is not a sound export of a session: {cause}") from None
    session = session or manifest.session
    await catalog.require_unused(logs, session)
    for image in images:
        await put_blob(logs.segments.store, image)
    if draft.state.turn:
        # It is made again once the settings are resolved here.
        draft.add(Aborted(cause="interrupt"))
    for call_id, call in list(draft.state.calls.items()):
        draft.add(Resulted(call_id=call_id, tool=call.tool, text=_OPEN_AT_EXPORT, is_error=True))
    # The queue and host that it had may mean nothing here.
    draft.state.task_queue = draft.state.host = None
    await catalog.create(logs, session, None, items + draft.items, draft.state, manifest.mail)
    return session


def _read(path: Path) -> tuple[Manifest, list[Item], list[bytes]]:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise UsageError(f"{path} unpacks to more than the limit of {MAX_BYTES} bytes")
        manifest = Manifest.model_validate_json(archive.read("manifest.json"))
        items = parse_items(archive.read("log.jsonl"))
        if len(items) != manifest.seq or any(item.seq != seq for seq, item in enumerate(items, 1)):
            raise ValueError(f"its log does not hold the items 1 to {manifest.seq} in order")
        images = {key: archive.read(key) for key in images_of(items)}
    for key, image in images.items():
        if key != f"blobs/{hashlib.sha256(image).hexdigest()}":
            raise ValueError(f"{key} is damaged")
    return manifest, items, list(images.values())
