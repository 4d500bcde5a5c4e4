"""The Updates, each of which waits for an input's answer.

`ask` also delivers the input. It becomes a pending input just as a signal does, so once the Update is accepted, the
input is handled whatever becomes of the Update. `answer` takes the id of an input that was sent before, and is how
Dawam's own client waits.

An answer can take days, and a run must be free to roll over meanwhile. So no run waits for its Updates. Temporal fails
those that are open when a run ends, and keeps no outcome for them, so the sender can send one again under the same
Update id. The input's own id keeps it from taking effect twice.

Replay must complete each Update at the same point in history. So Updates are settled only from what was recorded: the
state, the pending inputs, and the results of prefetches.
"""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

with workflow.unsafe.imports_passed_through():
    from dawam.session.inputs import inbox
    from dawam.session.inputs.interim import interim_answer
    from dawam.session.inputs.state import PENDING, Answer
    from dawam.session.step_loop import StepLoop

    from .payloads import Update, signal_text

# Temporal allows a workflow ten Updates in flight, and never tells it that a sender has left. So beyond this many
# waiters, the oldest `answer` returns `pending`. Its sender, if it is still there, then follows the log.
_MOST_WAITERS = 5
# The results of one workflow task travel in one message, which Temporal limits to 4 MB.
_BYTES_PER_TASK = 2**20


@dataclass(frozen=True)
class _Waiter:
    update: str
    input_id: str
    answer: asyncio.Future[Answer]
    takes_interim: bool


class Updates:
    def __init__(self, step_loop: StepLoop) -> None:
        self._step_loop = step_loop
        self._waiters: list[_Waiter] = []
        self._has_state = False
        self._returning = asyncio.Lock()
        self._returned = 0
        """The bytes of results since the last wait for another workflow task."""

    @property
    def awaited(self) -> set[str]:
        """The ids of the inputs that Updates wait for."""
        return {waiter.input_id for waiter in self._waiters}

    def validate(self, name: str, arguments: Sequence[RawValue]) -> None:
        """Refuse an Update, which then leaves nothing in history."""
        text = _text(arguments)
        if name == Update.ASK:
            if isinstance(incoming := inbox.read(text), inbox.Malformed):
                raise ApplicationError(incoming.reason, type="MalformedInput")
            if incoming.id is None:
                raise ApplicationError("an input needs an id", type="MalformedInput")
        elif name != Update.ANSWER:
            raise ApplicationError(f"a session has no Update {name[:80]!r}. Send an input with `{Update.ASK}`")
        elif self._answer_so_far(_input_id(text)).state == "unknown":
            raise ApplicationError("this run knows of no input with that id", type="UnknownInput")

    async def handle(self, name: str, arguments: Sequence[RawValue]) -> Answer | dict[str, Any]:
        text = _text(arguments)
        if name == Update.ANSWER:
            # Return a dict, which the codec may store by reference. A long `Answer` would go into history once more.
            return (await self._wait(name, _input_id(text))).model_dump(mode="json")
        self._step_loop.pending_inputs.add(text)
        incoming = self._step_loop.pending_inputs.unread[-1].parsed
        takes_interim = isinstance(incoming, inbox.ExternalInput) and bool(incoming.interim)
        answer = await self._wait(name, incoming.id or "", takes_interim)
        await self._find_room(len(answer.to_json()))
        return answer

    def begin(self) -> None:
        """Call this once the run has loaded its state. Until then, every input counts as pending."""
        self._has_state = True
        self.settle({})

    def settle(self, recalled: Mapping[str, Answer]) -> None:
        """Complete the Updates whose inputs are settled. `recalled` has answers that only the store remembers."""
        for waiter in list(self._waiters):
            interim = interim_answer(self._step_loop.state, waiter.input_id) if waiter.takes_interim else None
            answer = interim or recalled.get(waiter.input_id) or self._answer_so_far(waiter.input_id)
            if answer.state != "pending":
                self._release(waiter, answer)

    async def _wait(self, update: str, input_id: str, takes_interim: bool = False) -> Answer:
        waiter = _Waiter(update, input_id, asyncio.get_running_loop().create_future(), takes_interim)
        self._waiters.append(waiter)
        self.settle({})
        oldest = next((one for one in self._waiters if one.update == Update.ANSWER), None)
        if oldest and len(self._waiters) > _MOST_WAITERS:
            self._release(oldest, PENDING)
        return await waiter.answer

    def _release(self, waiter: _Waiter, answer: Answer) -> None:
        self._waiters.remove(waiter)
        waiter.answer.set_result(answer)

    def _answer_so_far(self, input_id: str) -> Answer:
        if not self._has_state:
            return PENDING
        return self._step_loop.pending_inputs.answer(self._step_loop.state, input_id)

    async def _find_room(self, size: int) -> None:
        """Wait for another workflow task, if this one may be too full for a result of this size."""
        async with self._returning:
            if self._returned and self._returned + size > _BYTES_PER_TASK:
                await workflow.sleep(0.001, summary="make room for a long answer")
                self._returned = 0
            self._returned += size


def _text(arguments: Sequence[RawValue]) -> str:
    return signal_text([argument.payload for argument in arguments])


def _input_id(text: str) -> str:
    """The input id in an argument's JSON. If there is none, the empty id, which no input has."""
    with suppress(ValueError, RecursionError):
        if isinstance(given := json.loads(text), str):
            return given
    return ""
