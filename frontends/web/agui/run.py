"""The handler of `POST /ag-ui`. It delivers a run's inputs, and streams the session tree until the run ends."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import anyio
from ag_ui import core as ag
from ag_ui.encoder import EventEncoder
from starlette.responses import Response

from dawam import Live
from dawam.client.reading.following import HALTED
from dawam.frontends.web import redaction
from dawam.frontends.web.access import RefusalError
from dawam.frontends.web.events import event_stream, next_entries
from dawam.frontends.web.followers import SharedFollower
from dawam.frontends.web.request import ApiRequest
from dawam.local.approval_card import DiffWait
from dawam.session.errors import DawamError, UnknownSessionError
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.log.forks import current_branch
from dawam.session.state import State

from .body import read_run
from .ending import ending
from .inputs import inputs_of, latest_messages
from .messages import ClientMessages, SessionMessages
from .resuming import LateDecisions, ResumeError

Events = AsyncIterator[ag.BaseEvent]


async def ag_ui(request: ApiRequest) -> Response:
    """One run of AG-UI, whose threadId is the session. A run that is sent again repeats nothing."""
    run, caller = await read_run(request), request.caller
    session = run.thread_id
    await caller.require_writable(session, may_be_absent=True)
    # Read the log itself. The shared follower may lag behind what another server has already sent this client.
    items = await _whole_log(request, session)
    state = State.of(items)
    warnings: list[str] = []
    try:
        sent = await inputs_of(run, state, warnings)
    except ResumeError as error:
        return event_stream(_encoded(request, run, _failing(error)))
    # All the inputs are checked before any is sent, so a refused run has no effect.
    signals = [await caller.admit(session, one) for one in sent]
    for signal in signals:
        if signal:
            await caller.deliver(session, signal)
    closing = anyio.Event()
    events = _events(request, run, items, state, sent, warnings, closing)
    return event_stream(_encoded(request, run, events), closing)


async def _failing(error: ResumeError) -> Events:
    yield ag.RunErrorEvent(message=str(error), code="400")


async def _whole_log(request: ApiRequest, session: str) -> list[log.Item]:
    with suppress(UnknownSessionError):
        items = await request.caller.client.log(session, abandoned=True)
        await request.caller.require_visible(session)
        return [redaction.reworded(item, details=request.caller.access.details) for item in items]
    return []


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


async def _events(
    request: ApiRequest,
    run: ag.RunAgentInput,
    items: list[log.Item],
    state: State,
    sent: Sequence[inbox.Input],
    warnings: Sequence[str],
    closing: anyio.Event,
) -> Events:
    changed, awaited = asyncio.Event(), _awaited(run, state, sent)
    closed = asyncio.create_task(closing.wait())
    closed.add_done_callback(lambda _: changed.set())
    request.cleanup.callback(closed.cancel)
    diff_wait = DiffWait(changed.set)
    request.cleanup.callback(diff_wait.close)
    # The run must not end while an input is unread, since the state may still hold an earlier rejection of its id.
    unread = {one.id for one in sent if not state.inputs.has_seen(one.id)}
    root = _SessionEvents(request, changed, run.thread_id, SessionMessages(ClientMessages(run.messages)))
    late = LateDecisions(run, names_approver=request.caller.access.details)
    for warning in warnings:
        yield ag.CustomEvent(name="warning", value=warning)
    unsent = unread & {message.id for message in run.messages}
    only_catches_up = not (sent or run.resume or latest_messages(run, state))
    for event in root.messages.catch_up(items, unsent, from_the_start=only_catches_up):
        yield event
    async for event in root.take(current_branch(items)):
        yield event
    for event in root.messages.add(late.notices(items, state)):
        yield event
    items.clear()  # Free the log, since the run may stay open for long.

    while unread or not (last := ending(run, state, awaited, sent, request.caller, diff_wait)):
        changed.clear()
        # Send an error, because a client treats a stream that simply ends as a success.
        if closing.is_set():
            raise RefusalError(503, "the server is shutting down. The work goes on: send the run again")
        new_items = await root.new_items()
        for item in new_items:
            state.apply(item)
        rejected = {item.id for item in new_items if isinstance(item, log.Rejected)}
        unread = {input_id for input_id in unread - rejected if not state.inputs.has_seen(input_id)}
        async for event in root.take(new_items):
            yield event
        for event in root.messages.add(late.notices(new_items, state)):
            yield event
        if not new_items:
            if not unread and root.is_halted:
                raise RefusalError(409, "the session's workflow failed or was terminated. A new message resumes it")
            async for event in root.live():
                yield event
            await changed.wait()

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

    def __init__(self, request: ApiRequest, changed: asyncio.Event, session: str, messages: SessionMessages) -> None:
        self.messages = messages
        self._request = request
        self._changed = changed
        self._session = session
        self._seq = 0
        self._follower: SharedFollower | None = None
        self._reading = request.cleanup.enter_context(ExitStack())
        self._children: dict[str, _SessionEvents] = {}
        self._sent_live: dict[str, object] = {}

    @property
    def is_halted(self) -> bool:
        """A follower that lags behind this run is not trusted, since another server may have resumed the session."""
        return self._follower is not None and self._follower.seq == self._seq and self._follower.live == HALTED

    async def new_items(self) -> list[log.Item]:
        """The items that have not been passed to `take` yet, up to the end of a step."""
        if self._follower is None:
            self._follower = self._reading.enter_context(self._request.followers.reading(self._session, self._changed))
        items: list[log.Item] = []
        caller, after = self._request.caller, self._seq
        while entries := await next_entries(caller, self._session, self._follower, after):
            items += [redaction.reworded(entry.item, details=caller.access.details) for entry in entries]
            after = items[-1].seq
        return items

    async def take(self, items: Iterable[log.Item]) -> Events:
        messages = self.messages
        for item in items:
            self._seq = item.seq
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
        live = self._follower.live if self._follower else Live()
        for event in self.messages.live(live):
            yield event
        if (rest := redaction.live(live, details=self._request.caller.access.details)) != self._sent_live:
            self._sent_live = rest
            yield ag.CustomEvent(name="live", value=rest, subagent_run_id=self.messages.path)
        for child in self._children.values():
            async for event in child.take(await child.new_items()):
                yield event
            async for event in child.live():
                yield event

    async def close(self, interrupts: Sequence[str]) -> Events:
        """End the message that is being streamed, report the open subagents as suspended, and stop following."""
        if self.messages.path:
            # A subagent's follower may lag behind what its parent has logged about it, so read its log directly.
            items = await _whole_log(self._request, self._session)
            async for event in self.take(item for item in items if item.seq > self._seq):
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
        self._reading.close()

    def _start(self, item: log.Spawned) -> ag.SubagentStartedEvent:
        path = self.messages.path_of(item.call_id)
        subagent_task: Any = self.messages.calls[item.call_id].operations[0].input
        self._children[item.call_id] = _SessionEvents(
            self._request, self._changed, item.session, SessionMessages(self.messages.client, path)
        )
        return ag.SubagentStartedEvent(
            subagent_run_id=path,
            name=subagent_task.get("agent") or "agent",
            description=subagent_task["task"],
            parent_tool_call_id=path,
            parent_subagent_run_id=self.messages.path,
        )
