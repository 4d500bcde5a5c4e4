"""Items that have been decided on but not yet recorded, and the state that they would lead to."""

from collections.abc import Sequence

from .items import Answered, AnswerState, Dequeued, Item
from .state import State


class Draft:
    def __init__(self, state: State, now: float) -> None:
        self.state = state.draft()
        self.now = round(now, 3)
        self.items: list[Item] = []

    def add(self, item: Item) -> None:
        item = item.model_copy(update={"seq": self.state.seq + 1, "at": self.now})
        self.state.apply(item)
        self.items.append(item)

    def answer(self, inputs: Sequence[str], state: AnswerState, text: str) -> None:
        if inputs:
            self.add(Answered(inputs=tuple(inputs), state=state, text=text))

    def dequeue(self, input_id: str) -> None:
        self.add(Dequeued(id=input_id, text=self.state.queued[input_id]))

    def abandon_inputs(self, why: str) -> None:
        """Give up answering. Queued inputs join the conversation first, so that no later turn misses them."""
        for input_id in list(self.state.queued):
            self.dequeue(input_id)
        self.answer(self.state.working + self.state.waiting, "stopped", why)
