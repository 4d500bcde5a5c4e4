"""A copy in the store of a session's latest settings and, if it has a budget, of what it has spent.

Until a run is sealed, these are otherwise only in its history. If that history is deleted or expires, the session must
not carry on without a restriction that it gained during the run, or spend its budget a second time. The
copy of the settings also names the session's host, so that a removal still reaches that.
"""

import asyncio
import json
from contextlib import suppress

from dawam.session.budget.spent import Spent
from dawam.session.errors import DawamError
from dawam.session.log.gaps import last_settings
from dawam.session.log.items import Configured
from dawam.session.settings.fields import SettingsPatch
from dawam.session.step_loop import Step
from dawam.store.blobs.base import BlobStore, session_key

_SAVE_SECONDS = 2
_HOST = "@host"


async def save(store: BlobStore, session: str, step: Step) -> None:
    """Save whichever of the two this step changes. Failures are ignored, so that an outage does not block the step."""
    with suppress(DawamError, OSError, TimeoutError):
        async with asyncio.timeout(_SAVE_SECONDS):
            if settings := last_settings(step.items):
                hosts = [item.host for item in step.items if isinstance(item, Configured)]
                await store.put(_key("settings", session), json.dumps(settings | {_HOST: hosts[-1]}).encode())
            if step.spent:
                await store.put(_key("spent", session), step.spent.to_json())


async def read(store: BlobStore, session: str) -> tuple[SettingsPatch, Spent]:
    settings, spent = await store.get(_key("settings", session)), await store.get(_key("spent", session))
    patch = {name: value for name, value in json.loads(settings or "{}").items() if name != _HOST}
    return patch, Spent.model_validate_json(spent or "{}")


async def host(store: BlobStore, session: str) -> str | None:
    found: str | None = json.loads(await store.get(_key("settings", session)) or "{}").get(_HOST)
    return found


async def delete(store: BlobStore, session: str) -> None:
    for what in ("settings", "spent"):
        await store.delete(_key(what, session))


def _key(what: str, session: str) -> str:
    return f"{what}/{session_key(session)}"
