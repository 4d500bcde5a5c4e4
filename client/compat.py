"""The sandbox that the first release kept only in this machine's hosting record, and not in a session's log.

A copy of a session has no record, so its log must get that sandbox as the copy is made. `local/hosting.py` owns the
record.
"""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from dawam.config import Config
from dawam.session.errors import UsageError
from dawam.session.record import explain
from dawam.session.settings.fields import SettingsPatch
from dawam.session.state import State
from dawam.store.blobs.base import session_key

from .connection import Connection


class _Record(BaseModel):
    settings: SettingsPatch


def _record(config: Config, session: str) -> Path:
    return config.folder() / "sessions" / f"{session_key(session)}.json"


async def unlogged_sandbox(connection: Connection, session: str, state: State) -> SettingsPatch:
    """The settings for the sandbox in the record of the session, or else of the nearest one that it was forked from."""
    is_remote = state.configuration and state.configuration.settings.operations_queue
    if is_remote or state.settings.restrictions({}).get("sandbox") is not None:
        return {}
    seen = {session}
    while not (path := _record(connection.config, session)).exists():
        if not state.lineage or state.lineage.parent in seen:
            return {}
        seen.add(session := state.lineage.parent)
        state = (await connection.logs.view(session)).state
    try:
        hosted = _Record.model_validate_json(path.read_bytes()).settings
    except ValidationError as error:
        raise UsageError(f"{path} is damaged: {explain(error)}. Delete it, and name the sandbox again") from None
    has_network = bool(hosted.get("sandbox_network", connection.config.sandbox_network))
    return {"sandbox": True, "sandbox_network": has_network} if hosted.get("sandbox") else {}
