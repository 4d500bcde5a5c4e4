"""Playing one recorded session's script to a live session. `session/replay/script.py` says what a script holds.

The player follows the live log, and takes each step once the session is ready for it. If the model is asked before its
next reply is due, the player says that it waits, as a real model does. A step that the session has no use for any more,
such as the approval of a call that is no longer held, is skipped.
"""

import asyncio
import math
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace

from dawam.activities.llm.base import ProviderError
from dawam.client import building
from dawam.client.client import Client
from dawam.session.context.messages import Reply, ToolCall
from dawam.session.inputs import inbox
from dawam.session.log import items as log
from dawam.session.log.items import Item
from dawam.session.replay.differences import Difference, Kind, recorded_status, reply_as_text, reply_of
from dawam.session.replay.script import Interrupt, RecordedCall, Say, Script, Send
from dawam.session.settings.fields import Settings, SettingsPatch
from dawam.session.state import State

Sending = Callable[[Send], Awaitable[None]]

_RULES = {"approvals", "allow"}
_WAITING = Reply(text="Waiting for the calls.")
_SUMMARY = Reply(text="The conversation so far was played from a recording.")
_NOT_ASKED = "not played, since the task ended before this turn"
_ENDED = "the recording has no further reply to this input"


class Player:
    def __init__(
        self,
        client: Client,
        session: str,
        recorded: str,
        script: Script,
        send: Sending | None,
        on_difference: Callable[[Difference], None],
        on_stuck: Callable[[], None],
    ) -> None:
        """`recorded` is the id of the recorded session. Without `send`, someone else sends the inputs.

        `on_stuck` is called if the session waits for a decision or a result that the recording lacks.
        """
        self.recorded = recorded
        self.has_ended = asyncio.Event()
        self._on_stuck = on_stuck
        self._client = client
        self._session = session
        self._script = script
        self._send = send
        self._on_difference = on_difference
        self._state = State()
        self._changed = asyncio.Condition()
        self._turn_seqs: list[int] = []
        self._replies: dict[int, Reply | ProviderError] = {}
        """By the seq of their turn."""
        self._last_reply = _WAITING
        self._last_calls: tuple[ToolCall, ...] = ()
        self._calls: dict[str, RecordedCall] = {}
        """The recorded call for each id of a live call or operation."""
        self._live_ids: dict[str, str] = {}
        """The live id of each recorded call that was made, and of each input that was sent."""
        self._shown_at: dict[str, int] = {}
        """By live id: the seq of a call's result, or of the item that let an input join or turned it away."""
        self._inputs = self._expected_inputs = 0
        self._judged: set[str] = set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._follow())
            for step in self._script.steps:
                match step:
                    case Send():
                        await self._until(lambda: not (self._send and self._state.inputs.unanswered))
                        await self._start(step)
                    case Say():
                        await self._say(step)
                    case Interrupt():
                        await self._interrupt(step)
                    case _:
                        await self._decide(step)
            await self._until(lambda: not self._state.inputs.unanswered)
            self.has_ended.set()
            await self._until(lambda: False)

    async def reply(self, seq: int) -> Reply | ProviderError:
        """The model's reply to the request that was made at this position of the log."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._state.seq >= seq)
            turn = max(one for one in self._turn_seqs if one <= seq)
            await self._changed.wait_for(lambda: turn in self._replies)
        return self._replies[turn]

    async def recorded_call(self, live_id: str) -> RecordedCall:
        """The recorded call for the id of a live call, or of one of its operations."""
        async with self._changed:
            await self._changed.wait_for(lambda: live_id in self._calls)
        return self._calls[live_id]

    # The steps

    async def _start(self, send: Send) -> None:
        await self._deliver(send)
        if self._send:
            await self._until(lambda: send.id in self._shown_at)
        else:
            await self._until(lambda: self._inputs >= self._expected_inputs)

    async def _deliver(self, send: Send) -> None:
        self._expected_inputs += 1
        if self._send:
            self._live_ids[send.id] = send.id
            await self._send(send)

    async def _say(self, say: Say) -> None:
        awaited = [self._live_ids[one] for one in say.after if one in self._live_ids]

        def is_over() -> bool:
            """The task may have ended sooner than it did. If the test sends the inputs, the next may have begun."""
            inputs = self._state.inputs
            return not (inputs.unanswered or inputs.queued) or self._inputs > self._expected_inputs

        def is_due() -> bool:
            needed = max((self._shown_at.get(one, math.inf) for one in awaited), default=0)
            return self._turn is not None and needed < self._turn.seq

        await self._until(lambda: is_over() or is_due())
        turn = None if is_over() else self._turn
        if not (turn or isinstance(say.response, str)):
            before = reply_as_text(reply_of(say.response))
            self._on_difference(
                Difference(session=self.recorded, turn=say.turn, kind="answer", before=before, after=_NOT_ASKED)
            )
        if turn:
            await self._reply_in(turn, say)
        else:
            for send in say.meanwhile:
                await self._start(send)

    async def _reply_in(self, turn: log.Turn, say: Say) -> None:
        """The task's next inputs are sent first. Their rules follow, since they came after this reply's calls."""
        rules: SettingsPatch = {}
        for send in say.meanwhile:
            rules |= {name: value for name, value in send.settings.items() if name in _RULES}
            await self._deliver(
                replace(send, settings={name: send.settings[name] for name in send.settings.keys() - _RULES})
            )
        self._replies[turn.seq] = self._reply_for(say)
        state = self._state
        await self._until(lambda: state.turns.current is not turn and not state.is_reviewing_calls, replies=False)
        if rules and self._send:
            await self._client.configure(self._session, Settings.model_validate(rules))

    def _reply_for(self, say: Say) -> Reply | ProviderError:
        if isinstance(say.response, str):
            return ProviderError(say.response, cause="setup")
        reply, self._last_calls = reply_of(say.response), say.response.calls or ()
        calls = tuple(call.model_copy(update={"arguments": self._live(call.arguments)}) for call in reply.calls)
        self._last_reply = Reply(text=reply.text, calls=calls, stop=reply.stop)
        return self._last_reply

    async def _interrupt(self, interrupt: Interrupt) -> None:
        finished = {self._live_ids.get(call_id) for call_id in interrupt.after}
        await self._until(lambda: finished.isdisjoint(self._state.calls.open))
        await self._client.interrupt(self._session)
        await self._until(lambda: not self._state.inputs.unanswered, replies=False)

    async def _decide(self, control: inbox.CallControl) -> None:
        call_id, calls = self._live_ids.get(control.call_id, ""), self._state.calls

        def is_ready() -> bool:
            call = calls.open.get(call_id)
            if call is None or isinstance(control, inbox.CancelCall):
                return True
            return bool(call.waiting_operation if isinstance(control, inbox.Complete) else call.operations)

        await self._until(is_ready)
        call = calls.open.get(call_id)
        if call and (call.held or not isinstance(control, inbox.Approve | inbox.Deny)):
            message = building.control(control.model_copy(update={"call_id": call_id}))
            await self._client._deliver(self._session, message)
            await self._until(lambda: self._state.inputs.has_seen(message.id), replies=False)

    def _live(self, arguments: str) -> str:
        """`Cancel` and `BashOutput` name another call."""
        return re.sub(r"call\d{5,}", lambda found: self._live_ids.get(found[0], found[0]), arguments)

    # Waiting

    @property
    def _turn(self) -> log.Turn | None:
        """The turn whose request awaits its reply."""
        turn = self._state.turns.current
        return turn if turn and turn.seq not in self._replies else None

    async def _until(self, condition: Callable[[], bool], *, replies: bool = True) -> None:
        """Wait for the condition. With `replies`, the turns that begin meanwhile get a stopgap."""
        async with self._changed:
            while True:
                if self._turn and self._turn.compaction:
                    self._replies[self._turn.seq] = _SUMMARY
                is_met = condition()
                if replies and not is_met and self._turn:
                    self._replies[self._turn.seq] = self._stopgap()
                elif replies and not is_met and self._rests():
                    self._on_stuck()
                self._changed.notify_all()
                if is_met:
                    return
                await self._changed.wait()

    def _stopgap(self) -> Reply | ProviderError:
        """What to say in a turn that the recording does not have."""
        if self._state.own_calls or self._state.turns.has_unseen_results:
            return _WAITING
        is_answer = not (self._last_reply.calls or self._last_reply is _WAITING)
        return self._last_reply if is_answer else ProviderError(_ENDED, cause="setup")

    def _rests(self) -> bool:
        """Whether only a person or an application could move the session on. A subagent has a player of its own."""
        state, calls = self._state, self._state.calls.open.values()
        has_work = state.turns.current or state.wants_turn or state.inputs.queued or state.settings.changes
        return bool(calls) and not has_work and all(call.awaits and not call.child for call in calls)

    # The live log

    async def _follow(self) -> None:
        async for update in self._client.watch(self._session):
            async with self._changed:
                for item in update if isinstance(update, list) else ():
                    self._state.apply(item)
                    self._read(item)
                self._changed.notify_all()

    def _read(self, item: Item) -> None:
        match item:
            case log.Received() | log.Crashed() | log.Rejected() | log.Controlled(control=inbox.Continue()):
                self._inputs += 1
                self._shown_at[item.id or ""] = item.seq
            case log.Turn():
                self._turn_seqs.append(item.seq)
            case log.Responded():
                recorded = [self._script.calls[call.id] for call in self._last_calls]
                for index, call in enumerate(item.calls or ()):
                    # The hook `around_request` may have added calls of its own.
                    self._calls[call.id] = recorded[index] if index < len(recorded) else RecordedCall(call, 0)
                    self._live_ids[self._calls[call.id].call.id] = call.id
            case log.Translated():
                self._calls |= {operation.id: self._calls[item.call_id] for operation in item.operations or ()}
                before, after = self._calls[item.call_id].status, recorded_status(item)
                if before and item.call_id not in self._judged and after not in ("refused", recorded_status(before)):
                    self._differs(item.call_id, "held" if item.held else "unasked", recorded_status(before), after)
                self._judged.add(item.call_id)
            case log.Resulted():
                self._shown_at[item.call_id] = item.seq
                recorded_call = self._calls[item.call_id]
                result, own = recorded_call.result, recorded_call.own_result
                # A call that is no longer held has no note of an approver's, and that is reported already.
                is_same = result and own and item.text in (result.text, own.text) and item.is_error == result.is_error
                is_refused_again = recorded_call.status and recorded_call.status.error and item.cause == "not-run"
                if result and not (is_same or is_refused_again or recorded_call.depends_on_timing):
                    self._differs(item.call_id, "result", result.text, item.text)

    def _differs(self, call_id: str, kind: Kind, before: str, after: str) -> None:
        turn, call = self._calls[call_id].turn, self._calls[call_id].call
        self._on_difference(
            Difference(session=self.recorded, turn=turn, kind=kind, before=before, after=after, call=call)
        )
