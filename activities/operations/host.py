"""The activities that need the workspace's disk: inspecting it, placing uploads, previewing and running work.

Several hosts may poll one task queue, but a session's files are on just one. So each request names its host. Any other
that receives it says when that host was last seen, and the workflow decides what to do: see session/calls/dispatch.py.
"""

import asyncio
import os
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from temporalio import activity

from dawam.activities.credentials import Credentials
from dawam.activities.heartbeat import handover, heartbeating, slow_interval
from dawam.activities.mcp.servers import McpServers, ToolListing
from dawam.activities.sandbox.factory import Sandboxes
from dawam.activities.tools.files.access import FileScope
from dawam.activities.tools.files.preview import preview
from dawam.activities.workspace.inspection import inspect_workspace
from dawam.activities.workspace.own_folders import make_own_folder, worker_folder_of
from dawam.activities.workspace.path_names import check_name
from dawam.activities.workspace.placing import Placer
from dawam.session.calls.operations import BASH, WITHHELD, Assignment, Confinement, Outcome, without_restart
from dawam.session.commands import Failure, HostStatus
from dawam.session.errors import DawamError, UsageError
from dawam.session.files import Placed
from dawam.session.settings.configuration import WorkspaceInfo
from dawam.session.subagents.protocol import Diff
from dawam.session.text import clean
from dawam.store.blobs.base import STORE_ID_KEY, BlobStore
from dawam.workflows.payloads import Activity, InspectWorkspace, LocateHost, OperationRequest, PlaceRequest

from .base import OperationManager
from .claim import NEVER_STARTED
from .last_seen import LastSeen
from .live_output import LiveOutput
from .manager import LocalManager
from .start_time import StartTime

_MAY_NOT_LEAVE = Outcome(
    state="failed", error="Not run: this host's sandbox has changed, and no one has allowed the call to leave it."
)


@activity.defn(name=Activity.OPERATE)
async def no_host(_: OperationRequest) -> None:
    """`Operate` on a worker that holds no workspace. Every operation belongs to another host."""


def host_marker_key(host: str) -> str:
    """The key that a host writes to show that it uses this blob store."""
    return f"hosts/{host}"


def _symlink_problem(path: str, workspace: Path) -> str | None:
    """What to tell the model if a symbolic link redirects this path. None if none does."""
    real = Path(os.path.realpath(workspace / path))
    if real == Path(os.path.normpath(workspace / path)):
        return None
    # The session may have no right to know where a link leads outside the workspace.
    where = f"to {real.relative_to(workspace)}" if real.is_relative_to(workspace) else "out of the workspace"
    return clean(f"a symbolic link leads this path {where}. Rules on paths apply here, so give the file's real path.")


class Host:
    def __init__(
        self,
        id: str,
        root: Path,
        manager: OperationManager,
        local: LocalManager,
        sandboxes: Sandboxes,
        servers: McpServers | None,
        credentials: Credentials,
        store: BlobStore,
        live_output: LiveOutput,
        last_seen: LastSeen,
        *,
        placer: Placer,
        host_timeout: float,
        has_own_manager: bool,
        is_shared: bool,
    ) -> None:
        """`manager` runs the operations. It is `local`, or the application's own, which may delegate to `local`.

        A shared worker never reads above a session's workspace. The worker of `run` or `chat` does, up to the top of
        the repository.
        """
        self._is_shared = is_shared
        self._placer = placer
        self._live_output = live_output
        self.id = id
        self.last_seen = last_seen
        self._host_timeout = host_timeout
        self._root = root
        self._manager = manager
        self._local = local
        self._sandboxes = sandboxes
        self._servers = servers
        self._credentials = credentials
        self._store = store
        self._store_id = ""
        self._has_own_manager = has_own_manager
        self._start_time = StartTime()

    @activity.defn(name=Activity.LOCATE)
    async def locate(self, request: LocateHost | None) -> HostStatus | str:
        """An earlier release's request is None, and is answered with this host's id alone."""
        if activity.is_worker_shutdown():
            raise handover()
        return await self.last_seen.status(request.host, was_missed=request.was_missed) if request else self.id

    @activity.defn(name=Activity.INSPECT)
    async def inspect(self, inspection: InspectWorkspace) -> WorkspaceInfo | Failure | HostStatus:
        with heartbeating():
            await self._store.put(host_marker_key(self.id), self.id.encode())
            if inspection.host in (None, self.id):
                return await self.inspect_directly(inspection)
            return await self.inspect_for_absent_host(inspection)

    async def inspect_for_absent_host(self, inspection: InspectWorkspace) -> WorkspaceInfo | Failure | HostStatus:
        """Inspect this host's folder of the same path. Return the other host's status if it must be waited for."""
        status = await self.last_seen.status(inspection.host or "", was_missed=bool(inspection.host_is_away))
        if inspection.if_away == "move" and inspection.workspace:
            workspace = self._same_place_here(inspection.workspace, inspection.root)
            inspection = inspection.model_copy(update={"workspace": workspace})
        found = await self.inspect_directly(inspection) if inspection.if_away else None
        if not isinstance(found, WorkspaceInfo):
            return status
        if inspection.if_away == "move":
            return found
        absence = "brief" if status.unseen < self._host_timeout else "long"
        return found.model_copy(update={"host": inspection.host, "absence": absence})

    async def inspect_directly(self, inspection: InspectWorkspace) -> WorkspaceInfo | Failure:
        """Inspect the workspace without scheduling an activity, for code that already runs on this host."""
        try:
            make, confined = bool(inspection.make_workspace), bool(inspection.confined)
            workspace = self._workspace(inspection.workspace or "", make=make, may_lack_own_folder=confined)
            workspace_info = await asyncio.to_thread(
                inspect_workspace, inspection, self.id, workspace, self._sandboxes, looks_above=not self._is_shared
            )
            mcp = await self._servers.list_tools(inspection.headers_for) if self._servers else ToolListing()
        except UsageError as error:
            return Failure(message=clean(str(error)))
        # Only prose is redacted. A weak password such as `postgres` may also be part of a path or a name.
        redact = self._credentials.redact
        agents = workspace_info.agents and tuple(
            agent.model_copy(
                update={"description": redact(agent.description), "system_prompt": redact(agent.system_prompt)}
            )
            for agent in workspace_info.agents
        )
        skills = tuple(
            skill.model_copy(update={"description": redact(skill.description)}) for skill in workspace_info.skills
        )
        warnings = [*workspace_info.warnings, *mcp.warnings, *map(clean, self._credentials.warnings())]
        return workspace_info.model_copy(
            update={
                "instructions": redact(workspace_info.instructions),
                "host_description": redact(workspace_info.host_description),
                "skills": skills,
                "agents": agents,
                "tools": mcp.tools,
                "incomplete": mcp.is_incomplete or None,
                "server_instructions": dict(mcp.instructions) or None,
                "warnings": tuple(redact(warnings)),
                "root": str(self._root),
                "keeps_claims": self._has_own_manager or None,
            }
        )

    @activity.defn(name=Activity.PREVIEW)
    async def preview(self, request: OperationRequest) -> Diff:
        with heartbeating():
            assignment = await self._assignment(request)
            workspace = Path(assignment.workspace)
            sandbox = self._sandboxes.open(workspace, assignment.session, assignment.confinement, assignment.root)
            # Anyone who may read the session sees the diff, and on a shared worker that may be a customer.
            scope = FileScope(sandbox, confined=self._is_shared or bool(assignment.confined))
            try:
                self._workspace(assignment.workspace)
            except UsageError as error:
                return Diff(state="partial", text=clean(f"[No diff: {error}]"))
            diff = await asyncio.to_thread(preview, assignment, scope, self._credentials)
            return diff.model_copy(update={"text": self._credentials.redact(diff.text)})

    @activity.defn(name=Activity.PLACE)
    async def place(self, request: PlaceRequest) -> Placed:
        with heartbeating():
            workspace = None
            with suppress(UsageError):  # The next operation reports what is wrong with the workspace.
                workspace = self._workspace(request.workspace) if request.host == self.id else None
            return await self._placer.place(request, activity.info().workflow_id or "", workspace)

    @activity.defn(name=Activity.OPERATE)
    async def operate(self, request: OperationRequest) -> Outcome | HostStatus:
        """Await an operation, starting it if it never has started, or cancel it."""
        if activity.is_worker_shutdown():
            raise handover()
        if request.host != self.id:
            return await self.last_seen.status(request.host)
        if request.store:
            await self._require_store(request.store)
        assignment = await self._assignment(request)
        # A cancel arrives as a separate request, so this activity needs no fast heartbeats to learn of one.
        with self._heartbeating(assignment):
            if request.cancel:
                return await self._manager.cancel(assignment)
            try:
                # A session's own folder is made here if its workspace has just moved to this host.
                is_own_folder = worker_folder_of(Path(assignment.workspace)) == self._root
                make = is_own_folder or bool(request.make_workspace)
                workspace = self._workspace(assignment.workspace, must_exist=make, make=make, may_lack_own_folder=True)
            except UsageError as error:
                if await self._local.has_started(assignment):
                    return await self._await_outcome(without_restart(assignment))
                return Outcome(state="failed", error=str(error))
            refusal, info = self._refusal(request, assignment), activity.info()
            has_waited = self._start_time.found_waiting(info.scheduled_time, info.started_time)
            if assignment.uploads and not (refusal or has_waited):
                assignment, refusal = await self._placer.prepare(assignment, workspace)
            if (refusal or has_waited) and await self._local.has_started(assignment):
                return await self._await_outcome(without_restart(assignment) if refusal else assignment)
            if has_waited:
                # The rules may have been tightened while no worker ran, so make the workflow send a fresh request.
                raise handover()
            if refusal:
                # Cancelling settles the claim, so no other attempt can start it. One may just have done so.
                outcome = await self._manager.cancel(assignment)
                return refusal if outcome.error == NEVER_STARTED else outcome
            return await self._await_outcome(assignment)

    async def _require_store(self, store_id: str) -> None:
        """In another store, this host would find no claim, and would start the operation a second time."""
        if self._store_id != store_id:
            self._store_id = (await self._store.get(STORE_ID_KEY) or b"").decode()
        if self._store_id != store_id:
            raise DawamError("a worker with another blob store took this over. Give all workers the same DAWAM_STORE")

    def _heartbeating(self, assignment: Assignment) -> AbstractContextManager[object]:
        if assignment.operation.type != BASH or assignment.hides_output:
            return heartbeating(slow_interval)
        return self._live_output.sending(assignment, self._local.output_buffer(assignment))

    async def _assignment(self, request: OperationRequest) -> Assignment:
        """The request's assignment, with its session and the stricter of the requested sandbox and this host's own."""
        assignment = request.assignment
        confinement = self._sandboxes.confinement(
            request.sandbox, strict=bool(request.strict), read_only=bool(request.read_only)
        )
        if request.may_leave and not confinement.is_strict:
            # A call that did not ask to leave the sandbox does so only if the sandbox is still unavailable.
            problem = await asyncio.to_thread(self._sandboxes.problem, Path(assignment.workspace))
            if assignment.operation.unsandboxed or problem:
                confinement = Confinement(isolation="none")
        workspace = self._same_place_here(assignment.workspace, request.root)
        return assignment.model_copy(
            update={"session": activity.info().workflow_id, "workspace": workspace, "confinement": confinement}
        )

    def _same_place_here(self, workspace: str, other_root: str | None) -> str:
        """Where a workspace of another worker is under this one's folder, as when each release has its own folder."""
        path = Path(workspace)
        if other_root is None or path.is_relative_to(self._root) or not path.is_relative_to(other_root):
            return workspace
        return str(self._root / path.relative_to(other_root))

    def _refusal(self, request: OperationRequest, assignment: Assignment) -> Outcome | None:
        """The outcome to report if the operation may not start here."""
        if request.withhold:
            return WITHHELD
        if assignment.operation.unsandboxed and assignment.confinement and assignment.confinement.isolation != "none":
            return _MAY_NOT_LEAVE
        if request.judged_path and (
            problem := _symlink_problem(request.judged_path, Path(request.assignment.workspace))
        ):
            return Outcome(state="failed", error=f"Not run: {problem}")
        return None

    async def _await_outcome(self, assignment: Assignment) -> Outcome:
        outcome = asyncio.ensure_future(self._manager.watch(assignment))
        shutdown = asyncio.ensure_future(activity.wait_for_worker_shutdown())
        try:
            # On shutdown, a command is left to the next worker. Work that would die with this process may finish first.
            ends = [outcome, shutdown] if self._local.outlives_worker(assignment.operation) else [outcome]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if not outcome.done():
                raise handover()
            return outcome.result()
        finally:
            outcome.cancel()
            shutdown.cancel()

    def _workspace(
        self, path: str, *, must_exist: bool = True, make: bool = False, may_lack_own_folder: bool = False
    ) -> Path:
        """The real path of a workspace. Creates it with `make`, or if it is a session's own. Raises UsageError."""
        try:
            workspace = (self._root / path).resolve()
            missing = must_exist and not workspace.is_dir()
        except (OSError, RuntimeError, ValueError) as error:
            raise UsageError(f"the workspace cannot be used: {error}") from None
        check_name(workspace, "the workspace")
        if not workspace.is_relative_to(self._root):
            raise UsageError(f"the workspace {workspace} is outside this worker's own, {self._root}")
        is_own_folder = worker_folder_of(workspace) == self._root
        if missing and (make or is_own_folder):
            try:
                if is_own_folder:
                    make_own_folder(workspace)
                else:
                    workspace.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                # A worker with only the application's tools may run in a folder that it cannot write to.
                if not may_lack_own_folder:
                    raise UsageError(f"cannot make the session's folder {workspace}: {error.strerror}") from None
        elif missing:
            raise UsageError(f"the workspace {workspace} is not a folder")
        return workspace
