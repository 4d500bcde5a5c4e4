"""The budget's part of a session's state: what its tree has spent, and which requests have room reserved."""

from collections import Counter
from collections.abc import Collection

from dawam.session.log import items as log
from dawam.session.record import Record, StatePart
from dawam.session.subagents.protocol import Bulletin

from .spent import Estimate, Spent


class RequestSizes(Record):
    """The sizes of descendants' past requests. Subagents that start together tend to make similar ones."""

    largest: Estimate = Estimate()
    ended: dict[int, int] = {}
    """How many requests have ended, by the number of their turn."""

    def after(self, before: Bulletin, now: Bulletin) -> "RequestSizes":
        names = (before.requests or {}).keys() - (now.requests or {}).keys()
        if not names or now.spent == before.spent:
            return self
        tokens, cost = now.spent.tokens - before.spent.tokens, now.spent.known_cost - before.spent.known_cost
        each = Estimate(tokens=tokens // len(names), cost=cost / len(names))
        return RequestSizes(largest=each.or_more(self.largest), ended=Counter(self.ended) + Counter(map(_turn, names)))

    def samples(self, request: str) -> int:
        return self.ended.get(_turn(request), 0)


def _turn(request: str) -> int:
    return int(request.rpartition("/")[2])


class BudgetState(StatePart):
    spent: Spent = Spent()
    last_request: Estimate | None = None
    """What the latest request to the present model cost."""
    request_sizes: RequestSizes = RequestSizes()
    """They are counted from the last response that found no call open."""
    reserved: tuple[str, ...] = ()
    """The requests of this session and its descendants that the tree's budget has room for."""

    # Changes, which only `State` makes

    def pay_for_response(self, item: log.Responded) -> None:
        self.spent = self.spent.add_cut_off(item.cut_off).add(item.usage, item.cost, item.tokens)
        self.last_request = Estimate(tokens=item.tokens, cost=item.cost or 0)

    def pay_for_summary(self, item: log.Compacted) -> None:
        self.pay_for_cut_off(item.cut_off)
        if item.usage or item.estimated_tokens:
            self.spent = self.spent.add(item.usage, item.cost, item.estimated_tokens or 0)

    def pay_for_cut_off(self, estimate: Estimate | None) -> None:
        self.spent = self.spent.add_cut_off(estimate)

    def pay_for_unreported(self, call_id: str, last: Bulletin) -> None:
        """A child that was terminated never reports the cost of its last requests, so they count as estimated."""
        for name, request in (last.requests or {}).items():
            if request.started or f"{call_id}/{name}" in self.reserved:
                self.pay_for_cut_off(request.estimate)

    def count_bulletin(self, before: Bulletin | None, now: Bulletin) -> None:
        self.spent = self.spent.moved(before.spent if before else Spent(), now.spent)
        if before:
            self.request_sizes = self.request_sizes.after(before, now)

    def forget_request_sizes(self) -> None:
        self.request_sizes = RequestSizes()

    def reserve(self, item: log.Reserved, open_calls: Collection[str]) -> None:
        """An item that names a call replaces the reservations under that call. Any other replaces them all."""
        other_calls = set(open_calls) - {item.call_id} if item.call_id else set()
        kept = [name for name in self.reserved if name.partition("/")[0] in other_calls]
        self.reserved = (*kept, *item.requests)
