"""The activities of the worker that holds a workspace."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path

from filelock import FileLock
from temporalio import activity
from temporalio.exceptions import ApplicationError

from ..session.errors import UsageError
from ..session.events import Failure
from ..session.messages import ToolDefinition
from ..session.operations import Operation, Outcome
from ..session.settings import Site
from ..store.blobs import write_atomically
from ..workflows.payloads import HANDOVER, Activity, Order, Survey
from .heartbeat import heartbeating
from .operations.base import OperationManager
from .operations.instructions import read_instructions
from .operations.sandbox import Sandbox
from .operations.skills import discover

ListTools = Callable[[], Awaitable[tuple[tuple[ToolDefinition, ...], tuple[str, ...]]]]


def host_id(folder: Path) -> str:
    """Names the disk that holds the operations' claims, and so lives on it."""
    path = folder / "host-id"
    with FileLock(folder / "host-id.lock"):
        if not path.exists():
            write_atomically(path, uuid.uuid4().hex[:12].encode())
    return path.read_text().strip()


class Host:
    def __init__(
        self,
        id: str,
        root: Path,
        manager: OperationManager,
        outlives_worker: Callable[[Operation], bool],
        sandbox: Sandbox | None,
        list_mcp_tools: ListTools | None,
    ) -> None:
        self.id = id
        self._root = root
        self._manager = manager
        self._outlives_worker = outlives_worker
        self._sandbox = sandbox
        self._list_mcp_tools = list_mcp_tools

    @activity.defn(name=Activity.LOCATE)
    async def locate(self, _: None) -> str:
        return self.id

    @activity.defn(name=Activity.SURVEY)
    async def survey(self, survey: Survey) -> Site | Failure:
        try:
            workspace = self._workspace(survey.workspace or "")
        except UsageError as error:
            return Failure(message=str(error))
        with heartbeating():
            skills, skill_warnings = await asyncio.to_thread(discover, workspace, self._sandbox)
            instructions, warnings = await asyncio.to_thread(read_instructions, workspace, self._sandbox)
            tools, tool_warnings = await self._list_mcp_tools() if self._list_mcp_tools else ((), ())
        return Site(
            host=self.id,
            workspace=str(workspace),
            instructions=instructions,
            skills=skills,
            tools=tools,
            warnings=(*warnings, *skill_warnings, *tool_warnings),
        )

    @activity.defn(name=Activity.OPERATE)
    async def operate(self, order: Order) -> Outcome | None:
        """Watch or cancel an operation. None means that it belongs to another host."""
        if order.host != self.id:
            return None
        if activity.is_worker_shutdown():
            raise ApplicationError("the worker is shutting down", type=HANDOVER)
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
                    raise ApplicationError("the worker is shutting down", type=HANDOVER)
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
