"""Copies of a session's latest settings and, under a budget, of what it has spent.

Until a run is sealed, only its history has them. If that is deleted or expires, the session must not go on without a
restriction that it had gained meanwhile, or spend its budget a second time.
"""

import asyncio
import json
from contextlib import suppress

from dawam.session.budget.spent import Spent
from dawam.session.errors import DawamError
from dawam.session.log.gaps import last_settings
from dawam.session.settings.fields import SettingsPatch
from dawam.session.step_loop import Step
from dawam.store.blobs.base import BlobStore, session_key

_PATIENCE = 2


async def keep(store: BlobStore, session: str, step: Step) -> None:
    """Whichever of the two the step changes. A store that is away holds no step up."""
    with suppress(DawamError, OSError, TimeoutError):
        async with asyncio.timeout(_PATIENCE):
            if settings := last_settings(step.items):
                await store.put(_key("settings", session), json.dumps(settings).encode())
            if step.spent:
                await store.put(_key("spent", session), step.spent.to_json())


async def read(store: BlobStore, session: str) -> tuple[SettingsPatch, Spent]:
    settings, spent = await store.get(_key("settings", session)), await store.get(_key("spent", session))
    return json.loads(settings or "{}"), Spent.model_validate_json(spent or "{}")


async def forget(store: BlobStore, session: str) -> None:
    for what in ("settings", "spent"):
        await store.delete(_key(what, session))


def _key(what: str, session: str) -> str:
    return f"{what}/{session_key(session)}"
