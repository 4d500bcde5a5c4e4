"""A copy of each session's latest settings.

Until a run is sealed, only its history has them. If that is deleted or expires, the session must not go on without a
restriction that it had gained meanwhile.
"""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress

from ..session.errors import DawamError
from ..session.gaps import last_settings
from ..session.items import Item
from ..session.settings import SettingsPatch
from .blobs import BlobStore, session_key

_PATIENCE = 2


async def keep(store: BlobStore, session: str, items: Sequence[Item]) -> None:
    """If these items change the settings. A store that is away holds no step up."""
    if settings := last_settings(items):
        with suppress(DawamError, OSError, TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                await store.put(_key(session), json.dumps(settings).encode())


async def read(store: BlobStore, session: str) -> SettingsPatch:
    settings: SettingsPatch = json.loads(await store.get(_key(session)) or "{}")
    return settings


async def forget(store: BlobStore, session: str) -> None:
    await store.delete(_key(session))


def _key(session: str) -> str:
    return f"settings/{session_key(session)}"
