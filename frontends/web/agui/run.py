"""The handler of `POST /ag-ui`. It delivers a run's inputs, and streams the session tree until the run ends."""

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder
from starlette.responses import Response

from dawam.frontends.web.access import RefusalError
from dawam.frontends.web.chats.decisions import LateDecisions
from dawam.frontends.web.chats.run import LogReader, Run, whole_log
from dawam.frontends.web.events import event_stream
from dawam.frontends.web.request import ApiRequest
from dawam.session.errors import DawamError
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.log.forks import current_branch
from dawam.session.state import State

from .ending import last_event
from .inputs import inputs_of, latest_messages
from .messages import ClientMessages, SessionMessages
from .parts import read_run
from .resuming import ResumeError, decisions

Events = AsyncIterator[ag.BaseEvent]


async def ag_ui(request: ApiRequest) -> Response:
    """One run of AG-UI, whose threadId is the session. A run that is sent again repeats nothing."""
    given = await read_run(request)
    await request.caller.require_writable(given.thread_id, may_be_absent=True)
    items = await whole_log(request, given.thread_id)
    run = Run(request, given.thread_id, items)
    warnings: list[str] = []
    try:
        inputs = await inputs_of(request, given, run.state, warnings)
    except ResumeError as error:
        return event_stream(_encoded(request, given, _failing(error)))
    await run.send(inputs)
    return event_stream(_encoded(request, given, _events(given, run, items, warnings)), run.closing)


async def _failing(error: ResumeError) -> Events:
    yield ag.RunErrorEvent(message=str(error), code="400")


async def _encoded(request: ApiRequest, run: ag.RunAgentInput, events: Events) -> AsyncIterator[bytes]:
    encoder = EventEncoder()
    started = ag.RunStartedEvent(thread_id=run.thread_id, run_id=run.run_id, protocol_version=ag.PROTOCOL_VERSION)
    yield encoder.encode(started).encode()
    try:
        async for event in events:
            yield encoder.encode(event).encode()
    except (DawamError, RefusalError) as error:
        refusal = request.refusal(error)
        yield encoder.encode(ag.RunErrorEvent(message=str(refusal), code=str(refusal.status))).encode()


async def _events(given: ag.RunAgentInput, run: Run, items: list[log.Item], warnings: Sequence[str]) -> Events:
    root = _SessionEvents(run.reader, ClientMessages(given.messages))
    late = LateDecisions(list(decisions(given)), names_approver=run.request.caller.access.details)

    def notices(items: Iterable[log.Item]) -> Iterator[ag.BaseEvent]:
        found = late.notices(items, run.state)
        return root.messages.add(ag.AssistantMessage(id=f"late-{call_id}", content=text) for call_id, text in found)

    for warning in warnings:
        yield ag.CustomEvent(name="warning", value=warning)
    unsent = run.unread & {message.id for message in given.messages}
    only_catches_up = not (run.sent or given.resume or latest_messages(given, run.state))
    for event in root.messages.catch_up(items, unsent, from_the_start=only_catches_up):
        yield event
    async for event in root.take(current_branch(items)):
        yield event
    for event in notices(items):
        yield event
    items.clear()  # Free the log, since the run may stay open for long.

    async for new_items in run.follow(_awaited(given, run.state, run.sent)):
        async for event in root.take(new_items) if new_items else root.live():
            yield event
        for event in notices(new_items):
            yield event

    last = last_event(given, run.ending)
    outcome = last.outcome if isinstance(last, ag.RunFinishedEvent) else None
    interrupts = outcome.interrupts if isinstance(outcome, ag.RunFinishedInterruptOutcome) else []
    async for event in root.close([one.id for one in interrupts]):
        yield event
    yield last


def _awaited(run: ag.RunAgentInput, state: State, sent: Sequence[inbox.Input]) -> list[str]:
    """The inputs whose answers end the run. The answer to the last one is the run's outcome."""
    own = [message.id for message in latest_messages(run, state)]
    if own and not any(isinstance(one, inbox.ControlInput) for one in sent):
        return own
    # With nothing under way, this may be a run that was sent again after its work had ended.
    seen = [one.id for one in run.messages if isinstance(one, ag.UserMessage) and state.inputs.has_seen(one.id)]
    return [*state.inputs.unanswered, *state.inputs.queued, *own] or seen[-1:]


class _SessionEvents:
    """The events of one session of the run's tree, including those of its subagents."""

    def __init__(self, reader: LogReader, client: ClientMessages, path: str | None = None) -> None:
        self.messages = SessionMessages(client, reader.request.session_path(reader.session), path)
        self.reader = reader
        self._children: dict[str, _SessionEvents] = {}

    async def take(self, items: Iterable[log.Item]) -> Events:
        messages = self.messages
        for item in items:
            if isinstance(item, log.Resulted) and (child := self._children.pop(item.call_id, None)):
                async for event in child.close([]):
                    yield event
                path = messages.path_of(item.call_id)
                if item.is_error:
                    yield ag.SubagentErrorEvent(subagent_run_id=path, message=item.text)
                else:
                    yield ag.SubagentFinishedEvent(subagent_run_id=path, result=item.text)
            for event in messages.take(item):
                yield event
            if isinstance(item, log.Spawned):
                has_ended = messages.client.has_result(messages.path_of(item.call_id), only_ours=True)
                if not has_ended:
                    yield self._start(item)

    async def live(self) -> Events:
        """Events for the reply that is being written, for what the session waits for, and for its subagents' work."""
        for event in self.messages.live(self.reader.live):
            yield event
        if (fields := self.reader.new_live_fields()) is not None:
            yield ag.CustomEvent(name="live", value=fields, subagent_run_id=self.messages.path)
        for child in self._children.values():
            async for event in child.take(await child.reader.new_items()):
                yield event
            async for event in child.live():
                yield event

    async def close(self, interrupts: Sequence[str]) -> Events:
        """End the message that is being streamed, report the open subagents as suspended, and stop following."""
        if self.messages.path:
            # A subagent's follower may lag behind what its parent has logged about it, so read its log directly.
            items = await whole_log(self.reader.request, self.reader.session)
            async for event in self.take(item for item in items if item.seq > self.reader.seq):
                yield event
        for event in self.messages.close():
            yield event
        for call_id, child in self._children.items():
            async for event in child.close(interrupts):
                yield event
            path = self.messages.path_of(call_id)
            own = [one for one in interrupts if one.rpartition("/")[0] == path]
            outcome = ag.SubagentFinishedSuspendedOutcome(interrupt_ids=own or None)
            yield ag.SubagentFinishedEvent(subagent_run_id=path, outcome=outcome)
        self.reader.close()

    def _start(self, item: log.Spawned) -> ag.SubagentStartedEvent:
        path = self.messages.path_of(item.call_id)
        subagent_task: Any = self.messages.calls[item.call_id].operations[0].input
        reader = LogReader(self.reader.request, item.session, self.reader.changed)
        self._children[item.call_id] = _SessionEvents(reader, self.messages.client, path)
        return ag.SubagentStartedEvent(
            subagent_run_id=path,
            name=subagent_task.get("agent") or "agent",
            description=subagent_task["task"],
            parent_tool_call_id=path,
            parent_subagent_run_id=self.messages.path,
        )
