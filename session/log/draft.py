"""Items that have been decided on but not yet recorded, and the state that they would lead to."""

from collections.abc import Sequence
from typing import Literal

from dawam.session.budget import spending
from dawam.session.inputs import inbox, queue
from dawam.session.inputs.content import typed_of
from dawam.session.state import State

from . import items as log
from .items import AnswerState, Item


class Draft:
    """The parts of the coordinator share one draft.

    Each item is applied as it is added, so all see its effect at once.
    """

    def __init__(self, state: State, now: float) -> None:
        self.state = state.draft()
        self.now = round(now, 3)
        self.items: list[Item] = []

    def add(self, item: Item) -> None:
        item = item.model_copy(update={"seq": self.state.seq + 1, "at": self.now})
        self.state.apply(item)
        self.items.append(item)

    def answer(
        self, inputs: Sequence[str], state: AnswerState, text: str, cause: Literal["hook"] | None = None
    ) -> None:
        if inputs:
            files = tuple(one.ref for one in self.state.files.for_answer(inputs))
            self.add(log.Answered(inputs=tuple(inputs), state=state, text=text, files=files or None, cause=cause))

    def abort_turn(self) -> None:
        if turn := self.state.turns.current:
            self.add(log.Aborted(cause="interrupt", turn=turn.number, cut_off=spending.estimate(self.state)))

    def join_text(self, text: inbox.ExternalInput) -> None:
        """Add an external input to the conversation, whether or not it was queued."""
        queued = self.state.inputs.queued.get(text.id)
        if queued and queued.received:
            self.add(log.Dequeued(id=text.id, text=text.text))
        else:
            # An `input` item with the delivery `queue` would mean, as it does in older logs, that it has not joined.
            delivery = None if text.delivery == "queue" else text.delivery
            interim = text.interim or None
            self.add(
                log.Received(
                    id=text.id,
                    text=text.text,
                    delivery=delivery,
                    interim=interim,
                    images=text.images,
                    files=text.files,
                    typed=typed_of(text.payload),
                )
            )

    def abandon_inputs(self, why: str) -> None:
        """Answer every unanswered or queued input as stopped.

        Queued text joins the conversation first, so that a later turn still sees it. That ends at the first input that
        needs other settings, since a later turn would act on it, and on those behind it, without those settings.
        """
        for queued in list(self.state.inputs.queued.values()):
            if not isinstance(queued.input, inbox.ExternalInput) or queue.needs_worker(self.state, queued.input):
                break
            self.join_text(queued.input)
        compactions = [control.id for control in self.state.inputs.compact_controls]
        self.answer([*self.state.inputs.unanswered, *self.state.inputs.queued, *compactions], "stopped", why)
