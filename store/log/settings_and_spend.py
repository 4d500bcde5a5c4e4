"""A copy in the store of a session's latest settings and, if it has a budget, of what it has spent.

Until a run is sealed, these are otherwise only in its history. If that history is deleted or expires, the session must
not carry on without a restriction that it gained during the run, or spend its budget a second time.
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

_SAVE_SECONDS = 2


async def save(store: BlobStore, session: str, step: Step) -> None:
    """Save whichever of the two this step changes. Failures are ignored, so that an outage does not block the step."""
    with suppress(DawamError, OSError, TimeoutError):
        async with asyncio.timeout(_SAVE_SECONDS):
            if settings := last_settings(step.items):
                await store.put(_key("settings", session), json.dumps(settings).encode())
            if step.spent:
                await store.put(_key("spent", session), step.spent.to_json())


async def read(store: BlobStore, session: str) -> tuple[SettingsPatch, Spent]:
    settings, spent = await store.get(_key("settings", session)), await store.get(_key("spent", session))
    return json.loads(settings or "{}"), Spent.model_validate_json(spent or "{}")


async def delete(store: BlobStore, session: str) -> None:
    for what in ("settings", "spent"):
        await store.delete(_key(what, session))


def _key(what: str, session: str) -> str:
    return f"{what}/{session_key(session)}"
