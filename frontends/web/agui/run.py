"""The route: it delivers a run's inputs, and follows the session and its subagents until the run ends."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import ExitStack, suppress

import anyio
from ag_ui import core as ag
from ag_ui.encoder import EventEncoder
from starlette.responses import Response

from dawam.frontends.web import shown
from dawam.frontends.web.access import RefusalError
from dawam.frontends.web.exchange import Exchange, stream
from dawam.frontends.web.feeds import Feed
from dawam.frontends.web.routes import Route
from dawam.local.approval_card import DiffWait
from dawam.session.errors import DawamError, UnknownSessionError
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.log.forks import current_branch
from dawam.session.state import State
from dawam.store.live import HALTED, Live

from .body import read_run
from .ending import ending
from .inputs import inputs_of, latest_messages
from .messages import Mirror, Thread
from .resuming import LateDecisions, ResumeError

Events = AsyncIterator[ag.BaseEvent]


async def ag_ui(exchange: Exchange) -> Response:
    """One run of AG-UI, whose threadId is the session. A run that is sent again repeats nothing."""
    run, caller = await read_run(exchange), exchange.caller
    session = run.thread_id
    await caller.require_written(session, may_be_absent=True)
    # Not from the feed, which may lag behind what the client has had from another server.
    items = await _whole_log(exchange, session)
    state = State.of(items)
    warnings: list[str] = []
    try:
        sent = await inputs_of(run, state, warnings)
    except ResumeError as error:
        return stream(_encoded(exchange, run, _failing(error)))
    for signal in [await caller.admit(session, one) for one in sent]:
        if signal:
            await caller.deliver(session, signal)
    closing = anyio.Event()
    return stream(_encoded(exchange, run, _events(exchange, run, items, state, sent, warnings, closing)), closing)


async def _failing(error: ResumeError) -> Events:
    yield ag.RunErrorEvent(message=str(error), code="400")


async def _whole_log(exchange: Exchange, session: str) -> list[log.Item]:
    with suppress(UnknownSessionError):
        items = await exchange.caller.client.log(session, abandoned=True)
        await exchange.caller.require_seen(session)
        return [shown.reworded(item, details=exchange.caller.access.details) for item in items]
    return []


async def _encoded(exchange: Exchange, run: ag.RunAgentInput, events: Events) -> AsyncIterator[bytes]:
    encoder = EventEncoder()
    started = ag.RunStartedEvent(thread_id=run.thread_id, run_id=run.run_id, protocol_version=ag.PROTOCOL_VERSION)
    yield encoder.encode(started).encode()
    try:
        async for event in events:
            yield encoder.encode(event).encode()
    except (DawamError, RefusalError) as error:
        refusal = exchange.refusal(error)
        yield encoder.encode(ag.RunErrorEvent(message=str(refusal), code=str(refusal.status))).encode()


async def _events(
    exchange: Exchange,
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
    exchange.stack.callback(closed.cancel)
    diff_wait = DiffWait(changed.set)
    exchange.stack.callback(diff_wait.close)
    # An id that was rejected before still has that verdict, until the session has read it again.
    unread = {one.id for one in sent if not state.inputs.has_seen(one.id)}
    root = _Member(exchange, changed, run.thread_id, Thread(Mirror(run.messages)))
    late = LateDecisions(run, names_approver=exchange.caller.access.details)
    for warning in warnings:
        yield ag.CustomEvent(name="warning", value=warning)
    unsent = unread & {message.id for message in run.messages}
    only_catches_up = not (sent or run.resume or latest_messages(run, state))
    for event in root.thread.catch_up(items, unsent, from_the_start=only_catches_up):
        yield event
    async for event in root.take(current_branch(items)):
        yield event
    for event in root.thread.add(late.notices(items, state)):
        yield event
    items.clear()

    while unread or not (last := ending(run, state, awaited, sent, exchange.caller, diff_wait)):
        changed.clear()
        # The client takes a stream that merely ends for a success.
        if closing.is_set():
            raise RefusalError(503, "the server is shutting down. The work goes on: send the run again")
        news = await root.news()
        for item in news:
            state.apply(item)
        rejected = {item.id for item in news if isinstance(item, log.Rejected)}
        unread = {input_id for input_id in unread - rejected if not state.inputs.has_seen(input_id)}
        async for event in root.take(news):
            yield event
        for event in root.thread.add(late.notices(news, state)):
            yield event
        if not news:
            if not unread and root.is_halted:
                raise RefusalError(409, "the session's workflow failed or was terminated. A new message resumes it")
            async for event in root.live():
                yield event
            await changed.wait()

    outcome = last.outcome if isinstance(last, ag.RunFinishedEvent) else None
    interrupts = outcome.interrupts if isinstance(outcome, ag.RunFinishedInterruptOutcome) else []
    async for event in root.leave([one.id for one in interrupts]):
        yield event
    yield last


def _awaited(run: ag.RunAgentInput, state: State, sent: Sequence[inbox.Input]) -> list[str]:
    """The inputs whose answers end the run. The last of them gives its outcome."""
    own = [message.id for message in latest_messages(run, state)]
    if own and not any(isinstance(one, inbox.ControlInput) for one in sent):
        return own
    # With nothing under way, this may be a run that was sent again after its work had ended.
    seen = [one.id for one in run.messages if isinstance(one, ag.UserMessage) and state.inputs.has_seen(one.id)]
    return [*state.inputs.unanswered, *state.inputs.queued, *own] or seen[-1:]


class _Member:
    """A session of the tree that the run shows."""

    def __init__(self, exchange: Exchange, changed: asyncio.Event, session: str, thread: Thread) -> None:
        self.thread = thread
        self._exchange = exchange
        self._changed = changed
        self._session = session
        self._seq = 0
        self._feed: Feed | None = None
        self._reading = exchange.stack.enter_context(ExitStack())
        self._children: dict[str, _Member] = {}
        self._told: dict[str, object] = {}

    @property
    def is_halted(self) -> bool:
        """A feed that lags may not know of a resume through another server."""
        return self._feed is not None and self._feed.seq == self._seq and self._feed.live == HALTED

    async def news(self) -> list[log.Item]:
        """The items that have not been taken, up to the end of a step."""
        if self._feed is None:
            self._feed = self._reading.enter_context(self._exchange.feeds.reading(self._session, self._changed))
        items: list[log.Item] = []
        while entries := await self._exchange.read(self._session, self._feed, items[-1].seq if items else self._seq):
            items += [shown.reworded(entry.item, details=self._exchange.caller.access.details) for entry in entries]
        return items

    async def take(self, items: Iterable[log.Item]) -> Events:
        thread = self.thread
        for item in items:
            self._seq = item.seq
            if isinstance(item, log.Resulted) and (child := self._children.pop(item.call_id, None)):
                async for event in child.leave([]):
                    yield event
                path = thread.path_of(item.call_id)
                if item.is_error:
                    yield ag.SubagentErrorEvent(subagent_run_id=path, message=item.text)
                else:
                    yield ag.SubagentFinishedEvent(subagent_run_id=path, result=item.text)
            for event in thread.take(item):
                yield event
            if isinstance(item, log.Spawned) and not thread.mirror.has_result(
                thread.path_of(item.call_id), only_ours=True
            ):
                yield self._start(item)

    async def live(self) -> Events:
        """The text in flight, what holds the session up, and whatever the subagents have done."""
        live = self._feed.live if self._feed else Live()
        for event in self.thread.live(live):
            yield event
        if (rest := shown.live(live, details=self._exchange.caller.access.details)) != self._told:
            self._told = rest
            yield ag.CustomEvent(name="live", value=rest, subagent_run_id=self.thread.path)
        for child in self._children.values():
            async for event in child.take(await child.news()):
                yield event
            async for event in child.live():
                yield event

    async def leave(self, interrupts: Sequence[str]) -> Events:
        """Close all that is open. A subagent's feed may lag behind what its parent has heard, so its log is read."""
        if self.thread.path:
            async for event in self.take(
                one for one in await _whole_log(self._exchange, self._session) if one.seq > self._seq
            ):
                yield event
        for event in self.thread.close():
            yield event
        for call_id, child in self._children.items():
            async for event in child.leave(interrupts):
                yield event
            path = self.thread.path_of(call_id)
            own = [one for one in interrupts if one.rpartition("/")[0] == path]
            outcome = ag.SubagentFinishedSuspendedOutcome(interrupt_ids=own or None)
            yield ag.SubagentFinishedEvent(subagent_run_id=path, outcome=outcome)
        self._reading.close()

    def _start(self, item: log.Spawned) -> ag.SubagentStartedEvent:
        path, subagent_task = self.thread.path_of(item.call_id), self.thread.subagent_tasks[item.call_id]
        self._children[item.call_id] = _Member(
            self._exchange, self._changed, item.session, Thread(self.thread.mirror, path)
        )
        return ag.SubagentStartedEvent(
            subagent_run_id=path,
            name=subagent_task.get("agent") or "agent",
            description=subagent_task["task"],
            parent_tool_call_id=path,
            parent_subagent_run_id=self.thread.path,
        )


ROUTE = Route("POST", "/ag-ui", ag_ui, "text/event-stream", body=ag.RunAgentInput)
