"""Which sessions work in each folder under `dawam-sessions/`, so that a folder is deleted only with the last of them.

Such a folder is made for one session, but its subagents and forks work there too, and any session may name it. Each has
a key under `folders/`. A folder goes by its name, since its whole path may differ from host to host.
"""

from collections.abc import Iterable
from pathlib import Path

from dawam.session.log.items import Configured, Item
from dawam.session.settings.fields import OWN_FOLDERS
from dawam.store.blobs.base import BlobStore, session_key


def containing(workspace: str | None) -> set[str]:
    """The session's own folders that this workspace is, or lies in."""
    path = Path(workspace or "")
    return {str(folder) for folder in (path, *path.parents) if folder.parent.name == OWN_FOLDERS}


def named_by(items: Iterable[Item]) -> set[str]:
    configurations = (item.configuration for item in items if isinstance(item, Configured))
    return {folder for one in configurations if one for folder in containing(one.workspace)}


async def add_user(store: BlobStore, session: str, folders: Iterable[str]) -> None:
    for folder in folders:
        await store.put(f"{_users(folder)}/{session_key(session)}", b"")


async def delete_user(store: BlobStore, session: str, folders: Iterable[str]) -> None:
    for folder in folders:
        await store.delete(f"{_users(folder)}/{session_key(session)}")


async def has_users(store: BlobStore, folder: str) -> bool:
    return bool(await store.keys(_users(folder)))


def _users(folder: str) -> str:
    return f"folders/{session_key(Path(folder).name)}"
