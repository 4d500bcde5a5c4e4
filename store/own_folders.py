"""Who uses the folder that was made for a session, so that it is deleted with the last of them.

    folders/NAME/made/HOST        this host has made it, at the path that the key holds
    folders/NAME/users/SESSION    the session, a fork, a copy or a subagent works in it
    foldersof/SESSION/NAME        the same, to be found by the session
    unused/HOST/NAME              the host is to delete it

A folder with no key under `made` is never deleted, since its users may not all be known.
"""

import json
import re
from collections.abc import AsyncIterator
from pathlib import Path

from ..session.settings import OWN_FOLDERS
from . import notices
from .blobs import BlobStore, session_key

_RANDOM_NAME = re.compile(rf"(?:^|/){OWN_FOLDERS}/([0-9a-f]{{24}})$")
"""A folder there that an application has named may be meant to outlast its sessions."""


def _name(workspace: str | Path | None) -> str | None:
    found = _RANDOM_NAME.search(str(workspace))
    return found[1] if found else None


async def add_user(store: BlobStore, workspace: str | Path | None, session: str) -> None:
    if name := _name(workspace):
        await store.put(f"foldersof/{session_key(session)}/{name}", b"")
        await store.put(f"folders/{name}/users/{session_key(session)}", b"")


async def note_made(store: BlobStore, workspace: Path, host: str) -> None:
    if name := _name(workspace):
        await store.put(f"folders/{name}/made/{session_key(host)}", json.dumps([host, str(workspace)]).encode())


async def release(store: BlobStore, session: str) -> set[str]:
    """Take a removed session off its folders, and return the hosts that were told to delete one."""
    hosts = set()
    for own_key in await store.keys(f"foldersof/{session_key(session)}"):
        name = own_key.rpartition("/")[2]
        await store.delete(f"folders/{name}/users/{session_key(session)}")
        is_used = await store.keys(f"folders/{name}/users")
        for key in [] if is_used else await store.keys(f"folders/{name}/made"):
            if made := await store.get(key):
                host, path = json.loads(made)
                await store.put(f"unused/{session_key(host)}/{name}", path.encode())
                await notices.leave(store, host, session)
                await store.delete(key)
                hosts.add(host)
        await store.delete(own_key)
    return hosts


async def unused(store: BlobStore, host: str) -> AsyncIterator[Path]:
    """The folders that a host is to delete. Each is forgotten when the next is asked for."""
    for key in await store.keys(f"unused/{session_key(host)}"):
        path = (await store.get(key) or b"").decode()
        # An import may have come to use it while the host was away.
        if (name := _name(path)) and not await store.keys(f"folders/{name}/users"):
            yield Path(path)
        await store.delete(key)
