"""Working out from the flags of `run` and `chat` which session is meant, and who is to serve it."""

import asyncio
import secrets
from dataclasses import dataclass, replace
from pathlib import Path

from .. import sending
from ..activities.configure import NO_MODEL, misspelt_rules
from ..activities.llm.providers import PROVIDERS, Providers
from ..client import Client
from ..config import Config, flag
from ..connection import Connection
from ..presence import is_polled
from ..session import inbox
from ..session.errors import UsageError
from ..session.state import State
from ..store.logs import Tail
from .connecting import connected
from .flags import Flags
from .hosting import Hosting, local_file
from .serving import caretaker, is_served, session_worker, standing_in
from .text import note

_STARTING_SETTINGS = {"model", "system_prompt", "effort", "context_window", "max_turns", "retry_for"}
_WORKER_FLAGS = ("tools", "mcp_config", "sandbox", "sandbox_network")


@dataclass(frozen=True)
class Target:
    connection: Connection
    session: str
    tail: Tail
    queue: str
    hosting: Hosting | None
    """None if this command is never to serve the session."""
    settings: inbox.SettingsPatch
    flags: Flags

    @property
    def client(self) -> Client:
        return Client(self.connection, self.queue)

    @property
    def model(self) -> str | None:
        """The one that the next input is for."""
        return self.settings.get("model") or _model(self.tail.state) or self.connection.config.model

    async def prepare(self, *, needs_key: bool = False) -> None:
        """Refuse what cannot work, before anything is sent. Then move the session if it is told to."""
        connection, hosting = self.connection, self.hosting
        served = hosting is None or await is_served(connection, self.session, self.queue)
        if hosting and not served:
            _check_model(self.model, needs_key=needs_key)
            worker = session_worker(connection, hosting, self.queue)
            remote = (_known(self.tail.state) | self.settings).get("operations_queue")
            # The tools of MCP servers are known only later, when the worker checks the rules again.
            known_now = not (remote or connection.config.mcp_config)
            if known_now and (problem := misspelt_rules(self.flags.approvals(), worker._known)):
                raise UsageError(problem)
            hosting.save(connection.config)
            if self.queue != sending.own_queue(self.session):
                note(f"No worker polls the queue {self.queue}. Serving this session with your own tools and policy.")
        elif changed := self._unmet_flags():
            flags = ", ".join(map(flag, changed))
            raise UsageError(f"{flags} cannot apply, since another worker serves this session. Give it to that worker")
        elif (record := local_file(connection.config, self.session, "json")).exists():
            record.touch()  # For --continue.
        found = await sending.locate(connection, self.session)
        if found.queue and found.queue != self.queue:
            move = inbox.Move(task_queue=self.queue)
            if found.is_open:
                old = found.queue
                async with standing_in(connection, self.session, old, lambda: caretaker(connection, self.session, old)):
                    await self.client._control(self.session, move)
                    await _moved(connection, self.session, self.queue)
            else:
                await sending.deliver(connection, self.session, sending.control(move), self.queue)

    def _unmet_flags(self) -> list[str]:
        earlier = Hosting.load(self.connection.config, self.session) if self.hosting else None
        given, had = self.flags.host_settings(), earlier.settings if earlier else {}
        return [name for name in _WORKER_FLAGS if name in given and given[name] != had.get(name, False)]


async def find_target(flags: Flags) -> Target:
    config, settings = Config.load(), flags.settings()
    if flags.latest and flags.session is not None:
        raise UsageError("give --session or --continue, not both")
    if not (flags.task_queue or flags.session or flags.latest):
        _check_model(flags.model or config.model)
    connection = await connected(config)
    session = await _choose_session(flags, connection)
    earlier = Hosting.load(config, session)
    host_settings = (earlier.settings if earlier else {}) | flags.host_settings()
    connection = replace(connection, config=Config.load(**host_settings))
    with connection.explaining():
        tail, found = await connection.logs.tail(session), await sending.locate(connection, session)
    configuration, known = tail.state.configuration, _known(tail.state)
    if not configuration:
        settings = config.model_dump(include=(_STARTING_SETTINGS & config.model_fields_set) - set(known)) | settings
    if flags.ask is not None or flags.deny is not None:
        settings["approvals"] = flags.approvals(known.get("approvals") or {})
    remote = bool(settings.get("operations_queue") or known.get("operations_queue"))
    hosting = None
    if flags.workspace:
        is_here = not remote and (not flags.task_queue or flags.workspace.exists())
        settings["workspace"] = str(flags.workspace.expanduser().resolve() if is_here else flags.workspace)
    elif flags.operations_queue and flags.operations_queue != known.get("operations_queue"):
        settings["workspace"] = None
    queue = flags.task_queue or found.queue or sending.own_queue(session)
    # Taking over while a queue's worker restarts would drop its sandbox and its policy unasked.
    if not flags.task_queue and (queue == sending.own_queue(session) or not await is_polled(connection, queue)):
        # Only a workspace that some worker has accepted is trusted: any sender can ask for one.
        remembered = earlier.workspace if earlier else configuration and configuration.workspace
        hosting = Hosting(
            session=session,
            workspace=str(Path.cwd()) if remote else settings.get("workspace") or remembered or str(Path.cwd()),
            folder=earlier.folder if earlier and not flags.tools else str(Path.cwd()),
            settings=host_settings,
        )
    return Target(connection, session, tail, queue, hosting, settings, flags)


async def _choose_session(flags: Flags, connection: Connection) -> str:
    if flags.latest:
        workspace = (flags.workspace or Path()).expanduser().resolve()
        for hosting in Hosting.in_workspace(connection.config, workspace):
            # A command may have ended before its session began.
            if (await sending.locate(connection, hosting.session)).exists:
                return hosting.session
        raise UsageError(f"no session has been run in {workspace} yet")
    session = f"s-{secrets.token_hex(4)}" if flags.session is None else flags.session
    sending.check_session_id(session)
    return session


def _known(state: State) -> inbox.SettingsPatch:
    """The session's settings, with those that no worker has accepted yet."""
    return (state.configuration.settings.model_dump() if state.configuration else {}) | (state.requested or {})


def _model(state: State) -> str | None:
    return _known(state).get("model")


def _check_model(model: str | None, *, needs_key: bool = False) -> None:
    if not model:
        raise UsageError(NO_MODEL)
    prefix, _, name = str(model).partition(":")
    if needs_key or prefix not in PROVIDERS or not name.strip():
        Providers().resolve(str(model))


async def _moved(connection: Connection, session: str, queue: str) -> None:
    while (found := await sending.locate(connection, session)).is_open and found.queue != queue:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
