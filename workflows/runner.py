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
    Attend,
    Check,
    Command,
    CommandResult,
    Configure,
    Failure,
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
from dawam.session.step_loop import Stepper
from dawam.session.turns.asking import Compacting

from .children import Tree
from .hosts import Hosts, assignment_of
from .payloads import Activity, ForkPosition, Order, Position, Question, Survey
from .scheduling import cause_of, run_activity


class Runner:
    def __init__(self, stepper: Stepper, hosts: Hosts, tree: Tree) -> None:
        self._tree = tree
        self._stepper = stepper
        self._hosts = hosts
        self._first_seq = stepper.state.seq + 1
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
            self._stepper.ended(key, result)

    async def _carry_out(self, command: Command, position: Position) -> CommandResult:
        state = self._stepper.state
        result: CommandResult
        match command:
            case Configure():
                result = await self._configure(Configuring.of(command, state))
            case Ask(turn=turn, compaction=cause):
                compacting = Compacting.of(cause, state) if cause else None
                question = Question(
                    **dict(position),
                    compacting=compacting,
                    hasty=state.ladder.is_hasty or None,
                    budgeted=has_budget(state) or None,
                )
                summary = f"turn {turn}: compaction" if cause else f"turn {turn}"
                result = await run_activity(Activity.ASK, question, Responded | Compacted | Failure, summary)
            case Check():
                result = await run_activity(Activity.CHECK, command, Verdict, "check the answer")
            case Operate():
                fresh = command.job.since >= self._first_seq and not command.in_background
                result = await self._hosts.operate(command, partial(self._order, command), fresh=fresh)
            case Preview():
                assert state.host
                result = await self._hosts.preview(self._plain_order(command, state.host), command.job.queue)
            case Rewind(seq=seq):
                assert state.forking and isinstance(state.forking.control, ForkAt)
                at = ForkPosition(**dict(position) | {"seq": seq}, recap=state.forking.control.recap)
                result = await run_activity(Activity.REWIND, at, Rewound | Failure, f"fork at {seq}")
            case Spawn():
                result = await self._tree.spawn(command)
            case Attend():
                result = await self._tree.attend(command)
            case _:
                assert_never(command)
        return result

    async def _configure(self, configuring: Configuring) -> Resolution | Failure:
        while True:
            result: Resolution | Survey | Failure = await run_activity(
                Activity.CONFIGURE, configuring, Resolution | Survey | Failure, "settings"
            )
            if not isinstance(result, Survey):
                return result
            site = await self._hosts.survey(result)
            if isinstance(site, Failure):
                return site
            configuring = configuring.model_copy(update={"site": site})

    def _order(self, command: Operate, move: Try) -> Order:
        """Made anew for each try, so that it has the restrictions of that moment."""
        assert command.job.host
        order = self._plain_order(command, command.job.host)
        assignment = order.assignment
        # A plain command has no use for these, so history need not hold them.
        is_plain_command = (command.job.operation.type, command.job.operation.version) == (BASH, 1)
        if not is_plain_command and (call := self._stepper.state.calls.get(command.call_id)):
            assignment = assignment.model_copy(update={"call_id": command.call_id, "input_id": call.input_id})
        if about := command.job.operation.about:
            assignment = assignment.model_copy(update={"subject": self._stepper.state.running_commands.get(about)})
        if command.in_background:
            assignment = assignment.model_copy(update={"in_background": True})
        return order.model_copy(
            update={
                "assignment": assignment if move.may_restart else without_restart(assignment),
                "cancel": command.cancel or None,
                "withhold": None if self._stepper.may_start(command) else True,
                "judged_path": self._stepper.judged_path(command),
            }
        )

    def _plain_order(self, command: Operate | Preview, host: str) -> Order:
        """The operation, and what it may reach."""
        stepper = self._stepper
        # The activity knows its session, so history need not hold the id again for every call.
        known = {"session": "", "root": stepper.state.root, "confined": None if stepper.has_shell(command) else True}
        call, files = stepper.state.calls.get(command.call_id), None
        if call and command.job.operation.file:
            files = stepper.state.files.for_change(command.job.operation.file, call.turn)
            tools = stepper.state.configuration.tools if stepper.state.configuration else ()
            if all(tool.name != "Read" for tool in tools):
                files = files.model_copy(update={"lacks_read": True})
        return Order(
            assignment=assignment_of(command).model_copy(update=known | {"files": files}),
            host=host,
            sandbox=stepper.isolation(command),
            strict=stepper.has_strict_sandbox(command) or None,
            may_leave=stepper.may_leave_sandbox(command) or None,
        )
