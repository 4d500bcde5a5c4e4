"""What a session has spent, its descendants included."""

from dawam.session.context.messages import Usage
from dawam.session.record import Record


class Estimate(Record):
    """The estimated cost of requests whose usage is not known, because they are still to be made or were cut off."""

    tokens: int = 0
    cost: float = 0
    """In US dollars. It is 0 if the price is unknown."""

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(tokens=self.tokens + other.tokens, cost=self.cost + other.cost)

    def __mul__(self, count: int) -> "Estimate":
        return Estimate(tokens=self.tokens * count, cost=self.cost * count)

    def or_more(self, other: "Estimate | None") -> "Estimate":
        """The larger of the two estimates, in tokens and in cost separately."""
        return Estimate(tokens=max(self.tokens, other.tokens), cost=max(self.cost, other.cost)) if other else self


class Spent(Record):
    """The tokens and cost of a session and its descendants."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    estimated_tokens: int = 0
    """The tokens of requests for which the provider reported no usage, such as those that were cut off."""
    known_cost: float = 0
    unpriced_turns: int = 0

    @property
    def cost(self) -> float | None:
        """In US dollars. None if a model's price is unknown."""
        return None if self.unpriced_turns else self.known_cost

    def add(self, usage: Usage | None, cost: float | None, estimate: int) -> "Spent":
        counted = usage or Usage()
        return Spent(
            input_tokens=self.input_tokens + counted.input_tokens,
            output_tokens=self.output_tokens + counted.output_tokens,
            cache_read_tokens=self.cache_read_tokens + (counted.cache_read_tokens or 0),
            cache_write_tokens=self.cache_write_tokens + (counted.cache_write_tokens or 0),
            estimated_tokens=self.estimated_tokens + (0 if usage else estimate),
            known_cost=self.known_cost + (cost or 0),
            unpriced_turns=self.unpriced_turns + (cost is None),
        )

    def add_cut_off(self, estimate: Estimate | None) -> "Spent":
        if estimate is None:
            return self
        return self.moved(Spent(), Spent(estimated_tokens=estimate.tokens, known_cost=estimate.cost))

    def moved(self, before: "Spent", after: "Spent") -> "Spent":
        """This total, after one part of it has changed from `before` to `after`."""
        return Spent(**{name: total - getattr(before, name) + getattr(after, name) for name, total in self})

    @property
    def tokens(self) -> int:
        """The tokens that count toward `max_tokens`."""
        return self.input_tokens + self.output_tokens + self.estimated_tokens
