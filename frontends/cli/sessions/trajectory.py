"""`dawam log --atif`: read a session with its descendants and images, and print one trajectory."""

import json
from importlib.metadata import version
from pathlib import Path

from dawam.frontends.cli.connecting import connected
from dawam.frontends.cli.render.atif import AtifExport
from dawam.frontends.cli.text import command, note, out
from dawam.local.actions import listing
from dawam.session.errors import DawamError


async def write(session: str, images: Path | None) -> None:
    connection = await connected()
    logs = await listing.logs_of_tree(connection, session)
    export = AtifExport(logs, version("dawam"), images)
    if not (trajectory := export.trajectory(session)):
        raise DawamError(f"session {session!r} has no conversation yet. See: {command('status', session)}")
    if images:
        for name, image in export.images.items():
            images.mkdir(parents=True, exist_ok=True)
            (images / name).write_bytes(await listing.read_blob(connection, image.blob))
    elif export.images:
        note("Images are only named. Add --images DIR to keep them.")
    # The output is ASCII, because Harbor reads the file in its locale's encoding.
    out(json.dumps(trajectory, indent=2))
