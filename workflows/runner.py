"""Carries out the step loop's commands, each as an asyncio task that runs activities."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import assert_never

from temporalio import workflow
from temporalio.exceptions import ActivityError

from dawam.session.budget.spending import has_budget
from dawam.session.calls.dispatch import Try
from dawam.session.calls.files_read import FilesRead
from dawam.session.calls.operations import BASH, without_restart
from dawam.session.calls.permissions import Permissions
from dawam.session.calls.state import OpenOperation
from dawam.session.commands import (
    Ask,
    Check,
    Command,
    CommandResult,
    Configure,
    Failure,
    FetchInstructions,
    MonitorChild,
    Operate,
    PlaceUploads,
    Preview,
    Resolution,
    ReviewCalls,
    ReviewInput,
    ReviewResult,
    Rewind,
    Rewound,
    Spawn,
    Verdict,
)
from dawam.session.hooks.asking import session_info
from dawam.session.inputs.inbox import ForkAt
from dawam.session.log.items import Compacted, Responded
from dawam.session.settings.resolving import Configuring
from dawam.session.step_loop import StepLoop
from dawam.session.turns.asking import Compacting
from dawam.translators.tools.mcp import MCP

from .children import Tree
from .hooks import ask_hooks
from .hosts import Hosts, assignment_of
from .payloads import (
    STORE_MEMO,
    Activity,
    AskRequest,
    ForkPosition,
    InspectWorkspace,
    OperationRequest,
    PlaceRequest,
    Position,
)
from .scheduling import cause_of, run_activity


class Runner:
    def __init__(self, step_loop: StepLoop, hosts: Hosts, tree: Tree, unsent: Iterable[str]) -> None:
        """`unsent` has the ids of the operations that earlier runs have recorded, but have not sent to a host."""
        self._tree = tree
        self._step_loop = step_loop
        self._hosts = hosts
        self._first_seq = step_loop.state.seq + 1
        self._earlier_unsent = set(unsent)
        self._sent: set[str] = set()
        self._tasks: dict[str, asyncio.Task[None]] = {}

    @property
    def unsent(self) -> tuple[str, ...]:
        """The open operations that are known not to have started. If their host is gone, they can go to another."""
        operations = (one for call in self._step_loop.state.calls.open.values() for one in call.operations)
        return tuple(one.id for one in operations if one.host and self._is_fresh(one) and one.id not in self._sent)

    def _is_fresh(self, operation: OpenOperation) -> bool:
        return operation.since >= self._first_seq or operation.id in self._earlier_unsent

    def cancel(self, keys: Iterable[str]) -> None:
        for key in keys:
            if task := self._tasks.pop(key, None):
                task.cancel()

    def start(self, commands: dict[str, Command], position: Position) -> None:
        for key, command in commands.items():
            if isinstance(command, Operate):
                self._sent.add(command.open_operation.id)
            self._tasks[key] = asyncio.create_task(self._run(key, command, position))

    async def _run(self, key: str, command: Command, position: Position) -> None:
        try:
            result = await self._carry_out(command, position)
        except ActivityError as error:
            result = Failure(message=cause_of(error))
        # An activity can end in the same moment in which its task is cancelled.
        if self._tasks.get(key) is asyncio.current_task():
            del self._tasks[key]
            self._step_loop.ended(key, result)

    async def _carry_out(self, command: Command, position: Position) -> CommandResult:
        state = self._step_loop.state
        result: CommandResult
        match command:
            case Configure():
                result = await self._configure(Configuring.of(command, state, self._step_loop.session))
            case Ask(turn=turn, compaction=cause):
                compacting = Compacting.of(cause, state) if cause else None
                request = AskRequest(
                    **dict(position),
                    compacting=compacting,
                    skip_retries=state.turns.recovery.has_used_retries or None,
                    budgeted=has_budget(state) or None,
                    session=session_info(state, self._step_loop.session) if state.hooks.names else None,
                )
                summary = f"turn {turn}: compaction" if cause else f"turn {turn}"
                result = await run_activity(Activity.ASK, request, Responded | Compacted | Failure, summary)
            case Check():
                result = await run_activity(Activity.CHECK, command, Verdict, "check the answer")
            case Operate():
                fresh = self._is_fresh(command.open_operation) and not command.in_background
                result = await self._hosts.operate(command, partial(self._request, command), fresh=fresh)
            case Preview():
                assert state.host
                preview = self._base_request(command, state.host, self._step_loop.permissions(command))
                result = await self._hosts.preview(preview, command.open_operation.queue)
            case PlaceUploads():
                assert state.configuration
                queue = state.configuration.settings.operations_queue
                result = await self._hosts.place(PlaceRequest.of(command, state), queue)
            case Rewind(seq=seq):
                assert state.forking and isinstance(state.forking.control, ForkAt)
                at = ForkPosition(**dict(position) | {"seq": seq}, recap=state.forking.control.recap)
                result = await run_activity(Activity.REWIND, at, Rewound | Failure, f"fork at {seq}")
            case Spawn():
                result = await self._tree.spawn(command)
            case MonitorChild():
                result = await self._tree.monitor(command)
            case ReviewInput() | ReviewCalls() | ReviewResult() | FetchInstructions():
                result = await ask_hooks(self._step_loop, command)
            case _:
                assert_never(command)
        return result

    async def _configure(self, configuring: Configuring) -> Resolution | Failure:
        """Resolve settings. The activity may first ask for the workspace to be inspected, and is then run again."""
        while True:
            result: Resolution | InspectWorkspace | Failure = await run_activity(
                Activity.CONFIGURE, configuring, Resolution | InspectWorkspace | Failure, "settings"
            )
            if not isinstance(result, InspectWorkspace):
                return result
            workspace_info = await self._hosts.inspect(result)
            if isinstance(workspace_info, Failure):
                return workspace_info
            configuring = configuring.model_copy(update={"workspace_info": workspace_info})

    def _request(self, command: Operate, attempt: Try) -> OperationRequest:
        """Build the request for one try. Each try gets a new one, so that it has the restrictions of that moment."""
        state, operation = self._step_loop.state, command.open_operation.operation
        permissions = self._step_loop.permissions(command)
        assert command.open_operation.host
        if command.cancel:
            # A cancel needs no permissions. Without them, a host of an earlier release can read it too.
            request = OperationRequest(assignment=assignment_of(command), host=command.open_operation.host)
        else:
            request = self._base_request(command, command.open_operation.host, permissions)

        details: dict[str, object] = {}
        # A plain command has no use for the ids of its call and input, so history need not hold them.
        is_plain_command = (operation.type, operation.version) == (BASH, 1)
        if not is_plain_command and (call := state.calls.open.get(command.call_id)):
            details |= {"call_id": command.call_id, "input_id": call.input_id}
        if operation.about:
            details["subject"] = state.calls.running_commands.get(operation.about)
        if "after_call" in state.hooks.names:
            details["hides_output"] = True
        if "mcp_headers" in state.hooks.names and operation.type == MCP:
            details["headers_for"] = session_info(state, self._step_loop.session, state.calls.open.get(command.call_id))
        if command.in_background:
            details["in_background"] = True
        elif not command.cancel:
            details |= {"uploads": state.files.listing, "instructions": permissions.wanted_instructions}
        assignment = request.assignment.model_copy(update=details)

        has_moved = command.open_operation.moves or command.open_operation.host != state.host
        if has_moved and operation.claim == "store" and state.configuration:
            origin = {"store": workflow.memo_value(STORE_MEMO, None), "root": state.configuration.root}
            request = request.model_copy(update=origin)
        return request.model_copy(
            update={
                "assignment": assignment if attempt.may_restart else without_restart(assignment),
                "cancel": command.cancel or None,
                "withhold": None if permissions.may_start else True,
                "judged_path": permissions.judged_path,
            }
        )

    def _base_request(self, command: Operate | Preview, host: str, permissions: Permissions) -> OperationRequest:
        """The part of a request that running and previewing share: the operation, and what it may reach."""
        details = {
            # The activity knows its session, so history need not hold the id again for every call.
            "session": "",
            "root": self._step_loop.state.tree.root,
            "confined": None if permissions.has_shell else True,
            "files": self._files_read(command),
        }
        return OperationRequest(
            assignment=assignment_of(command).model_copy(update=details),
            host=host,
            sandbox=permissions.isolation,
            strict=permissions.has_strict_sandbox or None,
            read_only=permissions.is_read_only or None,
            may_leave=permissions.may_leave_sandbox or None,
            make_workspace=self._step_loop.state.settings.now.make_workspace,
        )

    def _files_read(self, command: Operate | Preview) -> FilesRead | None:
        """For an operation that changes a file: what the model had read when it made the call."""
        state, file = self._step_loop.state, command.open_operation.operation.file
        call = state.calls.open.get(command.call_id)
        if not (call and file):
            return None
        files = state.calls.files.for_change(file, call.turn)
        if state.configuration and any(tool.name == "Read" for tool in state.configuration.tools):
            return files
        return files.model_copy(update={"lacks_read": True})
