"""Finding the sandbox settings of a session that the first release started.

That release kept them only in this machine's hosting record, and not in the session's log. A fork or an import has no
hosting record, so the settings must be added to its log when it is made. `local/hosting.py` owns the record.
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
    """The sandbox settings in the session's hosting record, or nothing if the log already has some.

    If the session has no record, the nearest session that it was forked from and that has one is used.
    """
    is_remote = state.configuration and state.configuration.settings.operations_queue
    if is_remote:
        return {}
    is_logged = state.settings.restrictions({}).get("sandbox") is not None
    if is_logged:
        return {}
    seen = {session}
    while not (path := _record(connection.config, session)).exists():
        if not state.lineage or state.lineage.parent in seen:
            return {}
        session = state.lineage.parent
        seen.add(session)
        state = (await connection.logs.view(session)).state
    try:
        hosted = _Record.model_validate_json(path.read_bytes()).settings
    except ValidationError as error:
        raise UsageError(f"{path} is damaged: {explain(error)}. Delete it, and name the sandbox again") from None
    has_network = bool(hosted.get("sandbox_network", connection.config.sandbox_network))
    return {"sandbox": True, "sandbox_network": has_network} if hosted.get("sandbox") else {}
