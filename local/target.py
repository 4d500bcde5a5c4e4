"""Working out who is to serve a session, and under which settings the next input is sent."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dawam.activities.workspace.path_names import check_name
from dawam.client import building, schedules, sending
from dawam.client.client import Client
from dawam.client.connection import Connection
from dawam.client.presence import is_polled
from dawam.config import Config
from dawam.session.errors import UsageError
from dawam.session.inputs import inbox
from dawam.session.settings import restrictions
from dawam.session.settings.configuration import RuleLists
from dawam.session.settings.fields import MOST_ALLOWED, Policy, SettingsPatch
from dawam.session.settings.rule_checks import impossible_rules
from dawam.session.state import State
from dawam.session.subagents.protocol import check_session_id
from dawam.store.log.reader import SessionView

from .checkpoints.checkpointer import Checkpointer
from .hosting import Hosting, local_file, record_origin, used_in
from .kept_rules import KeptRules
from .models import check_model, default_model
from .serving import is_own_queue, is_served, serving_controls
from .workers import SessionWorker

_MOVE_POLL_SECONDS = 0.05

logger = logging.getLogger("dawam")


@dataclass(frozen=True)
class Choices:
    """What the user chose for this command. Whatever is left out stays as the session had it."""

    session: str | None = None
    """None starts a session with a new id."""
    task_queue: str | None = None
    """Leaves the session to the workers of this queue."""
    workspace: Path | None = None
    settings: SettingsPatch = field(default_factory=dict)
    """The session's settings, other than its workspace and approvals."""
    rules: Mapping[Policy, Sequence[str]] = field(default_factory=dict)
    """The calls to allow, to ask about and to deny. A list that is given replaces the session's list of that kind."""
    worker_settings: dict[str, Any] = field(default_factory=dict)
    """Fields of Config, as JSON, for a worker on this machine. The hosting record keeps them."""
    attended: bool = False
    """Whether a person stays to answer questions. This affects the default tools, so the hosting record keeps it."""
    checkpoints: bool | None = None
    """Whether to take checkpoints. None keeps the earlier choice. If there was none, they are taken if `attended`."""
    mcp_servers: dict[str, Any] | None = None
    """The MCP servers that an editor gave. The hosting record keeps them."""

    @property
    def replaced_rules(self) -> RuleLists | None:
        """The lists that replace those which the session has kept from earlier workers.

        A chosen `ask` or `deny` list is empty here, because its rules are sent as the session's own `approvals`.
        """
        lists = {policy: rules if policy == "allow" else () for policy, rules in self.rules.items()}
        return RuleLists.model_validate(lists) if lists else None

    def rule_settings(self, earlier: Mapping[str, Policy]) -> SettingsPatch:
        """The chosen rules as session settings. `earlier` is the session's current `approvals`."""
        approvals, policies = dict(earlier), sorted(one for one in self.rules if one != "allow")
        for policy in policies:  # "deny" comes last, and so wins for a tool that is in both lists.
            approvals = {name: rule for name, rule in approvals.items() if rule != policy}
            approvals |= dict.fromkeys(self.rules[policy], policy)
        allow = {"allow": list(self.rules["allow"])} if "allow" in self.rules else {}
        if not policies:
            return allow
        return {"approvals": approvals, **allow}


class ServedElsewhereError(UsageError):
    """Worker settings were chosen for a session that another worker serves."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(f"{', '.join(names)} cannot apply, since another worker serves this session")
        self.names = names


@dataclass(frozen=True)
class Target:
    """A session, and the plan for serving it."""

    connection: Connection
    session: str
    view: SessionView
    """The session as it was when `find_target` read it."""
    queue: str
    hosting: Hosting | None
    """None if this machine is never to serve the session."""
    settings: SettingsPatch
    """What to send with the first input."""
    choices: Choices
    checkpointer: Checkpointer | None = None
    """None if no checkpoints are wanted."""
    kept_rules: KeptRules | None = None
    """None if the session is not one that gets the rules kept for a workspace."""

    @property
    def client(self) -> Client:
        return Client(self.connection, self.queue)

    @property
    def model(self) -> str | None:
        """The model that will get the next input."""
        return self.view.state.settings.after_inputs(self.settings).model or self.connection.config.model

    def host_rules(self, state: State) -> RuleLists:
        """The rules of the workers that have served the session, and of the one that this machine gives it."""
        earlier = state.settings.worker_rules or RuleLists()
        own = self.connection.config.model_dump(include={"ask", "deny", "allow"}) if self.hosting else {}
        # An earlier worker's `allow` lifts nothing but its `ask`.
        allow = dict.fromkeys([*((earlier.ask and earlier.allow) or ()), *own.get("allow", ())])
        return earlier.with_restrictions_of(RuleLists(**own)).model_copy(update={"allow": tuple(allow)})

    def check_rules(self, rules: Sequence[str]) -> None:
        """Refuse a rule that can match no call, as far as this machine can tell. The worker checks it again."""
        if problem := impossible_rules(rules):
            raise UsageError(problem)
        if self.hosting and self._knows_every_tool(self.hosting):
            SessionWorker(self.connection, self.hosting, self.queue).check_rules(rules)

    def _knows_every_tool(self, hosting: Hosting) -> bool:
        """The tools of MCP servers are known only once a worker has asked those."""
        return not (
            _is_remote(self.settings, self.view.state) or self.connection.config.mcp_config or hosting.mcp_servers
        )

    async def is_served(self) -> bool:
        return await is_served(self.connection, self.session, self.queue)

    async def prepare(self, *, needs_key: bool = False, can_ask: bool = True) -> bool:
        """Refuse what cannot work, before anything is sent. Then move the session, if another queue was chosen.

        `can_ask` says that a person is there to approve commands, in case no sandbox is available.

        Returns whether this machine will serve the session in place of a shared queue's absent workers. The user should
        be told of that, since those workers' tools will not apply.
        """
        connection = self.connection
        serves_here = False
        if self.hosting and not await self.is_served():
            serves_here = True
            check_model(self.model or default_model()[0], needs_key=needs_key)
            self._check_worker(self.hosting, can_ask=can_ask)
            self.hosting.save(connection.config)
        elif unmet := await self._unmet_worker_settings():
            raise ServedElsewhereError(unmet)
        elif self.hosting and (record := Hosting.load(connection.config, self.session)):
            # Update the record for the background worker that takes over from the current one.
            chosen = self.hosting.model_dump(include={"attended", "checkpoints", "mcp_servers", "kept_rules"})
            record.model_copy(update=chosen).save(connection.config)
        self._note_use()
        await self._move()
        if not serves_here:
            return False
        # A subagent is on its ancestor's own queue, which is not a shared queue either.
        sessions = [self.session, *await connection.ancestors(self.session)]
        return not any(is_own_queue(one, self.queue) for one in sessions)

    def _note_use(self) -> None:
        """Mark the session as just used. `latest_session` goes by the modification times of these files."""
        config = self.connection.config
        if not self.hosting or _is_remote(self.settings, self.view.state):
            record_origin(config, self.session, (self.choices.workspace or Path()).expanduser().resolve())
        for path in (local_file(config, self.session, "json"), local_file(config, self.session, "from")):
            if path.exists():
                path.touch()

    def _check_worker(self, hosting: Hosting, *, can_ask: bool) -> None:
        worker = SessionWorker(self.connection, hosting, self.queue)
        worker.require_hooks(self.view.state)
        kept = self.view.state.settings
        settings = kept.after_inputs(self.settings)
        if self._knows_every_tool(hosting):
            worker.check_rules([rule for rules in self.choices.rules.values() for rule in rules])
            # On the session's own queue, the user chose its tools, and may drop one as a deploy would.
            if not is_own_queue(self.session, self.queue):
                worker.require_tools(self.view.state)
        if not (settings.operations_queue or can_ask):
            worker.require_sandbox(restrictions.on_calls(settings, kept.worker_rules))

    async def _unmet_worker_settings(self) -> list[str]:
        """The names of the chosen worker settings that the worker which serves the session would not apply."""
        earlier = await Hosting.recall(self.connection, self.session) if self.hosting else None
        recorded = earlier.settings if earlier else {}
        chosen = dict(self.choices.worker_settings)
        # Without a glob, `expose` also travels as the session's `tools`, which any worker honours.
        if self.settings.get("tools") is not None or chosen.get("expose") == "*":
            chosen.pop("expose", None)
        # For a queue's workers, --no-sandbox only lifts the sandbox that the session has kept, so it can always be met.
        unset = {"sandbox": None if self.hosting else False}
        return [name for name, value in chosen.items() if value != recorded.get(name, unset.get(name, False))]

    async def _move(self) -> None:
        if self.choices.task_queue:
            await schedules.move(self.connection, self.session, self.queue)
        found = await sending.locate(self.connection, self.session)
        if found.queue in (None, self.queue):
            return
        move = building.control(inbox.Move(task_queue=self.queue))
        # A terminated session has left its children on the old queue, and cannot tell them to move.
        children = [] if found.is_open else await self._open_children(self.session)
        if not (found.is_open or children):
            await sending.deliver(self.connection, self.session, move, self.queue)
            return
        async with serving_controls(self.connection, self.session):
            for session in (self.session, *children):
                await sending.deliver(self.connection, session, move, self.queue)
            await self._until_moved(self.session)

    async def _until_moved(self, session: str) -> None:
        """Wait until the session and its descendants have moved. Each needs the old queue's worker for that."""
        while (found := await sending.locate(self.connection, session)).is_open and found.queue != self.queue:  # noqa: ASYNC110
            await asyncio.sleep(_MOVE_POLL_SECONDS)
        for child in await self._open_children(session):
            await self._until_moved(child)

    async def _open_children(self, session: str) -> list[str]:
        calls = (await self.connection.view(session)).state.calls.open.values()
        children = [call.child.session for call in calls if call.child and call.child.session and not call.ended]
        return [child for child in children if (await sending.locate(self.connection, child)).is_open]


async def find_target(
    connection: Connection, choices: Choices, notify: Callable[[str], None] = logger.warning
) -> Target:
    """Decide how the session will be served. This changes nothing. `notify` later gets warnings about checkpoints."""
    session = f"s-{secrets.token_hex(4)}" if choices.session is None else choices.session
    check_session_id(session)
    earlier = await Hosting.recall(connection, session)
    view, found = await connection.view(session), await sending.locate(connection, session)
    settings = _settings_to_send(choices, view.state, connection.config.session_defaults(only_chosen=True))
    worker_settings = _worker_settings(choices, earlier, connection.config)
    connection = replace(connection, config=connection.config.changed(**worker_settings))
    queue = (
        choices.task_queue or found.queue or await _scheduled_queue(connection, choices) or sending.own_queue(session)
    )
    # A session that a queue's workers serve now is never served here, not even while they restart. Taking over would
    # silently drop their sandbox and their rules.
    may_serve = not choices.task_queue and (is_own_queue(session, queue) or not await is_polled(connection, queue))
    checkpoints = _wants_checkpoints(choices, earlier)
    workspace = _local_workspace(settings, view.state, earlier)
    gets_kept_rules = may_serve and _is_users_own(session, queue, view.state, settings)
    kept_rules = KeptRules.of(connection.config, workspace) if gets_kept_rules else None
    given_earlier = (earlier and earlier.kept_rules) or ()
    kept = _kept_to_give(choices, kept_rules)
    settings |= _with_kept_rules(choices, view.state, kept, given_earlier)
    hosting = None
    if may_serve:
        # The modules of newly chosen tools or hooks are looked for in the current folder.
        names_modules = choices.worker_settings.get("tools") or choices.worker_settings.get("hooks")
        tools_folder = earlier.folder if earlier and not names_modules else str(Path.cwd())
        is_attended = choices.attended or (earlier and earlier.attended)
        hosting = Hosting(
            session=session,
            workspace=workspace,
            folder=tools_folder,
            settings=worker_settings,
            attended=True if is_attended else None,
            checkpoints=checkpoints,
            mcp_servers=_mcp_servers(choices, earlier),
            replaced_rules=choices.replaced_rules,
            kept_rules=tuple(dict.fromkeys([*given_earlier, *kept])) or None,
        )
        check_name(hosting.workspace, "the workspace")
        check_name(hosting.folder, "the current folder")
    checkpointer = Checkpointer(connection, session, hosting, notify) if checkpoints else None
    return Target(connection, session, view, queue, hosting, settings, choices, checkpointer, kept_rules)


async def latest_session(connection: Connection, workspace: Path) -> str:
    """The session that was last run in a workspace, or from there on the workers of a queue."""
    workspace = workspace.expanduser().resolve()
    for session in used_in(connection.config, workspace):
        # A process may have ended before its session began.
        if (await sending.locate(connection, session)).exists:
            return session
    raise UsageError(f"no session has been run in {workspace} yet")


def _is_users_own(session: str, queue: str, state: State, settings: SettingsPatch) -> bool:
    """Whether the session is the user's own, and works on this machine.

    One of `serve` or of a worker is on a shared queue, and may be a tenant's. A subagent can gain no right.
    """
    return is_own_queue(session, queue) and not (state.settings.bounds or _is_remote(settings, state))


def _kept_to_give(choices: Choices, kept_rules: KeptRules | None) -> tuple[str, ...]:
    """An empty `--allow` asks for no exceptions at all."""
    wants_none = "allow" in choices.rules and not choices.rules["allow"]
    return () if wants_none or not kept_rules else kept_rules.read()


def _with_kept_rules(choices: Choices, state: State, kept: Sequence[str], earlier: Sequence[str]) -> SettingsPatch:
    """The session's `allow` with the kept rules in place of those that it was given earlier, if that changes it."""
    present = choices.rules.get("allow", state.settings.after_inputs().allow or ())
    staying = [rule for rule in present if rule in kept or rule not in earlier or "allow" in choices.rules]
    allow = list(dict.fromkeys([*staying, *kept]))[:MOST_ALLOWED]
    return {} if allow == list(present) else {"allow": allow}


async def _scheduled_queue(connection: Connection, choices: Choices) -> str | None:
    """A session that was scheduled before it began belongs where its firings are served."""
    return await schedules.queue_of(connection, choices.session) if choices.session else None


def _wants_checkpoints(choices: Choices, earlier: Hosting | None) -> bool | None:
    if choices.checkpoints is not None:
        return choices.checkpoints
    if earlier and earlier.checkpoints is not None:
        return earlier.checkpoints
    return True if choices.attended else None


def _mcp_servers(choices: Choices, earlier: Hosting | None) -> dict[str, Any] | None:
    """An editor's list replaces the earlier one, even if it is empty."""
    if choices.mcp_servers is not None:
        return choices.mcp_servers or None
    return earlier.mcp_servers if earlier else None


def _worker_settings(choices: Choices, earlier: Hosting | None, config: Config) -> dict[str, Any]:
    """The settings for the hosting record: the earlier ones, then this process's permission rules, then the choices.

    Rules from this process's variables and settings file are recorded too, and hold until those or a flag give others.
    """
    kept = {name: value for name, value in (earlier.settings if earlier else {}).items() if name not in choices.rules}
    rules = config.model_dump(mode="json", include={"ask", "deny", "allow"}, exclude_unset=True)
    return kept | rules | choices.worker_settings


def _settings_to_send(choices: Choices, state: State, defaults: SettingsPatch) -> SettingsPatch:
    present, settings = state.settings.after_inputs(), dict(choices.settings)
    # This process's defaults only start a session. They never change one that has a configuration.
    if not state.configuration:
        settings = {name: value for name, value in defaults.items() if name not in present.model_fields_set} | settings
    settings |= choices.rule_settings(present.approvals or {})
    # A session keeps the sandbox that it has had, so a flag that loosens the worker's must loosen the session's too.
    kept = state.settings.restrictions({})
    if kept.get("sandbox") and choices.worker_settings.get("sandbox") is False:
        settings["sandbox"] = False
    if kept.get("sandbox_network") is False and choices.worker_settings.get("sandbox_network"):
        settings["sandbox_network"] = True
    if workspace := choices.workspace:
        is_here = not _is_remote(settings, state) and (not choices.task_queue or workspace.exists())
        settings["workspace"] = str(workspace.expanduser().resolve() if is_here else workspace)
        check_name(settings["workspace"], "the workspace")
    elif settings.get("operations_queue") not in (None, present.operations_queue):
        settings["workspace"] = None  # The old folder means nothing on the new host.
    return settings


def _is_remote(settings: SettingsPatch, state: State) -> bool:
    return bool(state.settings.after_inputs(settings).operations_queue)


def _local_workspace(settings: SettingsPatch, state: State, earlier: Hosting | None) -> str:
    if _is_remote(settings, state):
        return str(Path.cwd())
    # Any sender can ask for a workspace, so only one that some worker has accepted is trusted.
    accepted = earlier.workspace if earlier else state.settings.now.workspace
    return settings.get("workspace") or accepted or str(Path.cwd())
