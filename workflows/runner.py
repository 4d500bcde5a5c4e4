"""Carries out the stepper's commands, each as a task that runs activities."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import assert_never

from temporalio.exceptions import ActivityError

from dawam.session.budget.spending import has_budget
from dawam.session.calls.dispatch import Try
from dawam.session.calls.operations import BASH, without_restart
from dawam.session.commands import (
    Ask,
    Check,
    Command,
    CommandResult,
    Configure,
    Failure,
    MonitorChild,
    Operate,
    Preview,
    Resolution,
    Rewind,
    Rewound,
    Spawn,
    Verdict,
)
from dawam.session.inputs.inbox import ForkAt
from dawam.session.log.items import Compacted, Responded
from dawam.session.settings.resolving import Configuring
from dawam.session.step_loop import StepLoop
from dawam.session.turns.asking import Compacting

from .children import Tree
from .hosts import Hosts, assignment_of
from .payloads import Activity, AskRequest, ForkPosition, InspectWorkspace, OperationRequest, Position
from .scheduling import cause_of, run_activity


class Runner:
    def __init__(self, step_loop: StepLoop, hosts: Hosts, tree: Tree) -> None:
        self._tree = tree
        self._step_loop = step_loop
        self._hosts = hosts
        self._first_seq = step_loop.state.seq + 1
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def cancel(self, keys: Iterable[str]) -> None:
        for key in keys:
            if task := self._tasks.pop(key, None):
                task.cancel()

    def start(self, commands: dict[str, Command], position: Position) -> None:
        for key, command in commands.items():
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
                result = await self._configure(Configuring.of(command, state))
            case Ask(turn=turn, compaction=cause):
                compacting = Compacting.of(cause, state) if cause else None
                question = AskRequest(
                    **dict(position),
                    compacting=compacting,
                    skip_retries=state.turns.recovery.has_used_retries or None,
                    budgeted=has_budget(state) or None,
                )
                summary = f"turn {turn}: compaction" if cause else f"turn {turn}"
                result = await run_activity(Activity.ASK, question, Responded | Compacted | Failure, summary)
            case Check():
                result = await run_activity(Activity.CHECK, command, Verdict, "check the answer")
            case Operate():
                fresh = command.open_operation.since >= self._first_seq and not command.in_background
                result = await self._hosts.operate(command, partial(self._request, command), fresh=fresh)
            case Preview():
                assert state.host
                result = await self._hosts.preview(
                    self._plain_request(command, state.host), command.open_operation.queue
                )
            case Rewind(seq=seq):
                assert state.forking and isinstance(state.forking.control, ForkAt)
                at = ForkPosition(**dict(position) | {"seq": seq}, recap=state.forking.control.recap)
                result = await run_activity(Activity.REWIND, at, Rewound | Failure, f"fork at {seq}")
            case Spawn():
                result = await self._tree.spawn(command)
            case MonitorChild():
                result = await self._tree.monitor(command)
            case _:
                assert_never(command)
        return result

    async def _configure(self, configuring: Configuring) -> Resolution | Failure:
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

    def _request(self, command: Operate, action: Try) -> OperationRequest:
        """Made anew for each try, so that it has the restrictions of that moment."""
        assert command.open_operation.host
        request = self._plain_request(command, command.open_operation.host)
        assignment = request.assignment
        # A plain command has no use for these, so history need not hold them.
        is_plain_command = (command.open_operation.operation.type, command.open_operation.operation.version) == (
            BASH,
            1,
        )
        if not is_plain_command and (call := self._step_loop.state.calls.open.get(command.call_id)):
            assignment = assignment.model_copy(update={"call_id": command.call_id, "input_id": call.input_id})
        if about := command.open_operation.operation.about:
            assignment = assignment.model_copy(
                update={"subject": self._step_loop.state.calls.running_commands.get(about)}
            )
        if command.in_background:
            assignment = assignment.model_copy(update={"in_background": True})
        return request.model_copy(
            update={
                "assignment": assignment if action.may_restart else without_restart(assignment),
                "cancel": command.cancel or None,
                "withhold": None if self._step_loop.may_start(command) else True,
                "judged_path": self._step_loop.judged_path(command),
            }
        )

    def _plain_request(self, command: Operate | Preview, host: str) -> OperationRequest:
        """The operation, and what it may reach."""
        step_loop = self._step_loop
        # The activity knows its session, so history need not hold the id again for every call.
        known = {
            "session": "",
            "root": step_loop.state.tree.root,
            "confined": None if step_loop.has_shell(command) else True,
        }
        call, files = step_loop.state.calls.open.get(command.call_id), None
        if call and command.open_operation.operation.file:
            files = step_loop.state.calls.files.for_change(command.open_operation.operation.file, call.turn)
            tools = step_loop.state.configuration.tools if step_loop.state.configuration else ()
            if all(tool.name != "Read" for tool in tools):
                files = files.model_copy(update={"lacks_read": True})
        return OperationRequest(
            assignment=assignment_of(command).model_copy(update=known | {"files": files}),
            host=host,
            sandbox=step_loop.isolation(command),
            strict=step_loop.has_strict_sandbox(command) or None,
            may_leave=step_loop.may_leave_sandbox(command) or None,
        )
