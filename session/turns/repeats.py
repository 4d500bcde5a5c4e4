"""Noticing a model that keeps making calls that fail, turn after turn."""

from dawam.session.log import items as log
from dawam.session.record import Record
from dawam.session.text import digest

TOLD_AT = 3
"""After this many turns with the same failure, a note tells the model that it is repeating itself."""
MOST_REPEATS = 6
"""After this many turns in which the same call fails in the same way, the input fails."""
MOST_INVALID = 12
"""After this many turns with calls that cannot be run, however they differ, the input fails."""
_REMEMBERED = 20
_WAITING = 5.0
"""A call that takes this many seconds to fail is not counted, since it may be a way to wait for something."""
_INVALID = "invalid"
"""The key under which all invalid calls are counted together."""
_NEVER_RAN = "!"
"""The prefix of the key of each invalid call."""


class Repeats(Record):
    """The results since the last sign of progress, which is a success that does not repeat an earlier one."""

    failures: dict[str, tuple[int, int]] = {}
    """For each failure: in how many turns it came, and the last of them."""
    successes: tuple[str, ...] = ()
    told: bool = False

    @property
    def count(self) -> int:
        """The number of turns with the most frequent failure."""
        return max((turns for key, (turns, _) in self.failures.items() if key != _INVALID), default=0)

    @property
    def is_hopeless(self) -> bool:
        invalid, _ = self.failures.get(_INVALID, (0, 0))
        return self.count >= MOST_REPEATS or invalid >= MOST_INVALID

    def after(self, result: log.Resulted, call: str, turn: int, seconds: float, *, is_valid: bool) -> "Repeats":
        """`call` is a digest of the call's name and arguments."""
        key = ("" if is_valid else _NEVER_RAN) + digest(call + result.text[:2000])
        if not result.is_error:
            return self if key in self.successes else self._after_progress(key, turn)
        if seconds >= _WAITING:
            return self
        failures = dict(self.failures)
        for one in [key] if is_valid else [key, _INVALID]:
            turns, last = failures.pop(one, (0, 0))
            failures[one] = turns + (turn != last), turn
        return self.model_copy(update={"failures": dict(list(failures.items())[-_REMEMBERED:])})

    def _after_progress(self, key: str, turn: int) -> "Repeats":
        """Forget the failures, except the invalid calls of this turn. Progress cannot make those valid."""
        lasting = {one: seen for one, seen in self.failures.items() if one[0] == _NEVER_RAN and seen[1] >= turn}
        successes = (*self.successes, key)[-_REMEMBERED:]
        return Repeats(failures=lasting, successes=successes, told=self.told and bool(lasting))
