"""Finding a past turn in a log, and building its request's content again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from dawam.session.context.builder import Context, ContextBuilder
from dawam.session.context.conversation import asked_model, configuration_of
from dawam.session.context.messages import Usage
from dawam.session.log import items as log
from dawam.session.log.forks import Window
from dawam.session.log.items import Item
from dawam.session.settings.configuration import Configuration
from dawam.session.state import State
from dawam.session.turns.asking import Compacting
from dawam.session.turns.remedies import request_for

Ending = log.Responded | log.Compacted | log.Aborted


@dataclass(frozen=True)
class PastTurn:
    items: Sequence[Item]
    """The session's whole log, with abandoned branches."""
    turn: log.Turn
    ending: Ending | None
    """None if the request is still in flight, or if a gap has lost its end."""

    @cached_property
    def window(self) -> list[Item]:
        """The items that the request was built from."""
        window = Window()
        window.add(self.items[: self.turn.seq])
        return window.items

    @property
    def configuration(self) -> Configuration:
        return configuration_of(self.window)

    @property
    def model(self) -> str:
        return asked_model(self.window, self.configuration)

    @property
    def digest(self) -> str | None:
        return self.ending.digest if self.ending else None

    @property
    def usage(self) -> Usage | None:
        return self.ending.usage if isinstance(self.ending, log.Responded | log.Compacted) else None

    def context(self, build: ContextBuilder) -> Context | None:
        """The request's content. None for a compaction that had nothing to summarize, and so asked nothing."""
        if not self.turn.compaction:
            return request_for(self.window, build)
        return Compacting.of(self.turn.compaction, State.of(self.items[: self.turn.seq])).plan(self.window).request

    def context_under(self, configuration: Configuration, build: ContextBuilder) -> Context:
        """The content if this configuration had come just before the turn, as it does after a deploy."""
        *earlier, turn = self.window
        change = log.Configured(seq=turn.seq, at=turn.at, configuration=configuration, host="")
        if configuration.model != self.configuration.model:
            turn = turn.model_copy(update={"model": None})  # The fallback stood in for the old model.
        return request_for([*earlier, change, turn], build)


def past_turns(items: Sequence[Item]) -> Iterator[PastTurn]:
    turn = None
    for item in items:
        if isinstance(item, log.Turn):
            if turn:
                yield PastTurn(items, turn, None)
            turn = item
        elif turn and isinstance(item, Ending | log.Trial):
            yield PastTurn(items, turn, item.compaction if isinstance(item, log.Trial) else item)
            turn = None
    if turn:
        yield PastTurn(items, turn, None)
