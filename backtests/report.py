"""What a backtest has found. It is filled in as the backtest runs."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, get_args

from dawam.session.budget.spent import Spent
from dawam.session.replay.differences import Difference, Kind
from dawam.session.text import safe

from . import text

_SHOWN = 5


@dataclass
class Totals:
    """The sums over the turns that were compared, for the recording, the baseline or the change."""

    usage: Spent = field(default_factory=Spent)
    other_calls: int = 0
    other_answers: int = 0
    """In how many turns the calls, or else the answer, differ from the recording."""

    @property
    def cost(self) -> float | None:
        """In US dollars. None if a model's price is unknown."""
        return self.usage.cost


@dataclass
class Group:
    """Differences of one kind. Only the first few are kept, so the memory does not grow with their number."""

    count: int = 0
    first: list[Difference] = field(default_factory=list)


@dataclass(repr=False)
class Report:
    """Print it for the text that `dawam backtest` shows."""

    stage: Literal["reading", "asking", "done"] = "reading"
    sessions: int = 0
    """Subagents included."""
    calls: int = 0
    differences: list[Difference] = field(default_factory=list)
    """It stays empty if `on_difference` takes them."""
    counts: Counter[str] = field(default_factory=Counter)
    """The number of differences of each kind."""
    groups: dict[tuple[bool, int, str], Group] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """Each session that could not be read and each turn that could not be asked, with the reason."""
    warnings: list[str] = field(default_factory=list)

    # The rest is only for `requests`.

    budget: float | None = None
    turns: int = 0
    changes: Counter[str] = field(default_factory=Counter)
    """In how many of those turns the model, the system prompt, the tools or the settings are not the recorded ones."""
    kept: Counter[str] = field(default_factory=Counter)
    """For each setting: in how many turns the worker's default has no effect, since the sender chose a value."""
    requests: int = 0
    estimate: Spent = field(default_factory=Spent)
    """What those requests will use, if the provider caches nothing and its replies are as long as before."""
    saved: int = 0
    """The replies that an earlier run of this backtest left. They are not among `requests`."""
    spent: float = 0
    """In US dollars, as far as prices are known, with what that earlier run spent."""
    compared: int = 0
    """The turns that have been asked and compared."""
    retrying: str | None = None
    """The provider's latest error, until the next reply comes."""
    recorded: Totals = field(default_factory=Totals)
    baseline: Totals | None = None
    changed: Totals = field(default_factory=Totals)
    stopped: Literal["budget", "provider"] | None = None
    """Why the remaining turns were not asked."""

    @property
    def is_complete(self) -> bool:
        return not (self.problems or self.stopped)

    @property
    def passed(self) -> bool:
        """Whether everything was tried, and nothing differs."""
        return self.is_complete and not self.counts

    def count(self, difference: Difference) -> None:
        self.counts[difference.kind] += 1
        tool = difference.call.name if difference.call else ""
        key = difference.baseline is not None, get_args(Kind).index(difference.kind), tool
        group = self.groups.setdefault(key, Group())
        group.count += 1
        group.first = sorted([*group.first, difference], key=in_order)[:_SHOWN]

    def __repr__(self) -> str:
        return safe("\n".join([*text.differences(self), *text.summary(self), *self.warnings, *self.problems]))


def in_order(difference: Difference) -> tuple[str, str, int]:
    return difference.export or "", difference.session, difference.turn
