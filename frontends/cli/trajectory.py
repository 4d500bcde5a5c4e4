"""`dawam log --atif`: read a session with its descendants and images, and print one trajectory."""

import json
from importlib.metadata import version
from pathlib import Path

from dawam.client.client import Client
from dawam.session.errors import DawamError
from dawam.store.blobs.base import get_blob
from dawam.store.log.descendants import descendants

from .connecting import connected
from .render.atif import Translation
from .text import command, note, out


async def write(session: str, images: Path | None) -> None:
    connection = await connected()
    client = Client(connection)
    logs = {session: await client.log(session, abandoned=True)}
    with connection.explaining():
        for child in (await descendants(connection.logs, session)).sessions:
            logs[child] = await client.log(child, abandoned=True)
    translation = Translation(logs, version("dawam"), images)
    if not (trajectory := translation.trajectory(session)):
        raise DawamError(f"session {session!r} has no conversation yet. See: {command('status', session)}")
    if images:
        for name, image in translation.images.items():
            images.mkdir(parents=True, exist_ok=True)
            (images / name).write_bytes(await get_blob(connection.logs.segments.store, image.blob))
    elif translation.images:
        note("Images are only named. Add --images DIR to keep them.")
    # In ASCII, since Harbor reads the file in its locale's encoding.
    out(json.dumps(trajectory, indent=2))
