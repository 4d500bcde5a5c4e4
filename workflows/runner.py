"""Keeps the work under way the same as the work that the state wants."""

import asyncio
from typing import assert_never

from temporalio import workflow
from temporalio.exceptions import ActivityError

from ..session.events import Ask, Command, Configure, Event, Failure, HostAway, Operate, Resolution, Rewind, Rewound
from ..session.items import Compacted, Responded
from ..session.operations import Assignment, Outcome
from ..session.state import State
from .display import label
from .hosts import Hosts
from .payloads import Activity, Compacting, Configuring, Order, Position, Question, Survey
from .scheduling import cause_of, run_activity

_Result = Resolution | Responded | Compacted | Outcome | HostAway | Rewound | Failure


class Runner:
    def __init__(self, hosts: Hosts, first_seq: int) -> None:
        self._hosts = hosts
        self._first_seq = first_seq
        self._tasks: dict[str, tuple[Command, asyncio.Task[None]]] = {}
        self.events: dict[str, Event] = {}
        """How commands ended, in the order they did."""

    def take_events(self) -> list[Event]:
        events, self.events = self.events, {}
        for key in events:
            del self._tasks[key]
        return list(events.values())

    def cancel_unwanted(self, wanted: dict[str, Command]) -> None:
        for key in [key for key in self._tasks if key not in wanted]:
            self._tasks.pop(key)[1].cancel()
            self.events.pop(key, None)

    def start_wanted(self, wanted: dict[str, Command], state: State, position: Position) -> None:
        for key, command in wanted.items():
            if key not in self._tasks:
                self._tasks[key] = command, asyncio.create_task(self._run(key, command, state, position))

    @property
    def under_way(self) -> int:
        return len(self._tasks)

    @property
    def only_watching(self) -> bool:
        """Whether a rollover now would waste nothing: the next run can attach to operations."""
        return all(isinstance(command, Operate) for command, _ in self._tasks.values())

    async def _run(self, key: str, command: Command, state: State, position: Position) -> None:
        try:
            result = await self._carry_out(command, state, position)
        except ActivityError as error:
            result = Failure(message=cause_of(error))
        if key in self._tasks and self._tasks[key][1] is asyncio.current_task():
            self.events[key] = Event(command, result)

    async def _carry_out(self, command: Command, state: State, position: Position) -> _Result:
        result: _Result
        match command:
            case Configure(patch=patch):
                current = state.configuration.settings if state.configuration else None
                result = await self._configure(Configuring(current=current, patch=patch, host=state.host))
            case Ask(turn=turn, compaction=None):
                result = await run_activity(Activity.ASK, position, Responded | Failure, f"turn {turn}")
            case Ask(turn=turn, compaction=cause):
                assert cause
                calls = tuple(f"- {call_id} {call.tool}: {call.preview}" for call_id, call in state.calls.items())
                compacting = Compacting(cause=cause, tokens=state.tokens, open_calls=calls)
                question = Question(**dict(position), compacting=compacting)
                result = await run_activity(Activity.ASK, question, Compacted | Failure, f"turn {turn}: compaction")
            case Operate():
                result = await self._operate(command)
            case Rewind(seq=seq):
                at = position.model_copy(update={"seq": seq})
                result = await run_activity(Activity.REWIND, at, Rewound | Failure, f"fork at {seq}")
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

    async def _operate(self, command: Operate) -> Outcome | HostAway:
        job, session = command.job, workflow.info().workflow_id
        assert job.host
        assignment = Assignment(operation=job.operation, session=session, workspace=job.workspace, context=job.context)
        order = Order(assignment=assignment, host=job.host, cancel=command.cancel or None)
        summary = label(f"cancel {command.summary}" if command.cancel else command.summary)
        return await self._hosts.operate(order, job.queue, summary, fresh=job.since >= self._first_seq)
