"""The activities of the worker that holds a workspace."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from temporalio import activity

from ..session.errors import UsageError
from ..session.events import Failure
from ..session.messages import ToolDefinition
from ..session.operations import Operation, Outcome
from ..session.settings import Site
from ..session.text import clean
from ..store.blobs import BlobStore
from ..workflows.payloads import Activity, Order, Survey
from .credentials import Credentials
from .heartbeat import handover, heartbeating
from .operations.base import OperationManager
from .operations.instructions import read_instructions
from .operations.sandbox import Sandbox
from .operations.skills import discover

ListTools = Callable[[], Awaitable[tuple[tuple[ToolDefinition, ...], tuple[str, ...]]]]


@activity.defn(name=Activity.OPERATE)
async def no_host(_: Order) -> None:
    """A worker that holds no workspace is no operation's host."""


def mark_of(host: str) -> str:
    """The key by which a host shows that it uses this blob store."""
    return f"hosts/{host}"


class Host:
    def __init__(
        self,
        id: str,
        root: Path,
        manager: OperationManager,
        outlives_worker: Callable[[Operation], bool],
        sandbox: Sandbox | None,
        list_mcp_tools: ListTools | None,
        credentials: Credentials,
        store: BlobStore,
    ) -> None:
        self.id = id
        self._root = root
        self._manager = manager
        self._outlives_worker = outlives_worker
        self._sandbox = sandbox
        self._list_mcp_tools = list_mcp_tools
        self._credentials = credentials
        self._store = store

    @activity.defn(name=Activity.LOCATE)
    async def locate(self, _: None) -> str:
        return self.id

    @activity.defn(name=Activity.SURVEY)
    async def survey(self, survey: Survey) -> Site | Failure:
        with heartbeating():
            await self._store.put(mark_of(self.id), self.id.encode())
            return await self.look(survey)

    async def look(self, survey: Survey) -> Site | Failure:
        try:
            workspace = self._workspace(survey.workspace or "")
            skills, skill_warnings = await asyncio.to_thread(discover, workspace, self._sandbox)
            instructions, warnings = await asyncio.to_thread(read_instructions, workspace, self._sandbox)
            tools, tool_warnings = await self._list_mcp_tools() if self._list_mcp_tools else ((), ())
        except UsageError as error:
            return Failure(message=clean(str(error)))
        # Only prose is redacted. A weak password such as `postgres` may also be part of a path or a name.
        redact = self._credentials.redact
        return Site(
            host=self.id,
            workspace=str(workspace),
            instructions=redact(instructions),
            skills=tuple(skill.model_copy(update={"description": redact(skill.description)}) for skill in skills),
            tools=tools,
            warnings=tuple(redact([*warnings, *skill_warnings, *tool_warnings])),
        )

    @activity.defn(name=Activity.OPERATE)
    async def operate(self, order: Order) -> Outcome | None:
        """Watch or cancel an operation. None means that it belongs to another host."""
        if order.host != self.id:
            return None
        if activity.is_worker_shutdown():
            raise handover()
        assignment = order.assignment
        with heartbeating():
            if order.cancel:
                return await self._manager.cancel(assignment)
            try:
                self._workspace(assignment.workspace, must_exist=False)
            except UsageError as error:
                return Outcome(state="failed", error=str(error))
            watch = asyncio.ensure_future(self._manager.watch(assignment))
            shutdown = asyncio.ensure_future(activity.wait_for_worker_shutdown())
            try:
                # What would die with this process is given the time to end. The rest is left to the next worker.
                ends = [watch, shutdown] if self._outlives_worker(assignment.operation) else [watch]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                if not watch.done():
                    raise handover()
                return watch.result()
            finally:
                watch.cancel()
                shutdown.cancel()

    def _workspace(self, path: str, *, must_exist: bool = True) -> Path:
        try:
            workspace = (self._root / path).resolve()
            missing = must_exist and not workspace.is_dir()
        except (OSError, RuntimeError) as error:
            raise UsageError(f"the workspace cannot be used: {error}") from None
        if not workspace.is_relative_to(self._root):
            raise UsageError(f"the workspace {workspace} is outside this worker's own, {self._root}")
        if missing:
            raise UsageError(f"the workspace {workspace} is not a folder")
        return workspace
