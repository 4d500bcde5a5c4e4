"""Noticing a model that makes calls which fail, turn after turn, and learns nothing from them."""

from dawam.session.log import items as log
from dawam.session.record import Record
from dawam.session.text import digest

TOLD_AT = 3
MOST_REPEATS = 6
"""Turns in which the same call fails in the same way."""
MOST_INVALID = 12
"""Turns with calls that cannot be run, however they differ."""
_REMEMBERED = 20
_WAITING = 5.0
"""A call that takes this many seconds to fail may be a way to wait for something."""
_INVALID = "invalid"
_NEVER_RAN = "!"


class Repeats(Record):
    """The results since the last one that showed progress, which is a success that is not itself a repeat."""

    failures: dict[str, tuple[int, int]] = {}
    """For each failure: in how many turns it came, and the last of them."""
    successes: tuple[str, ...] = ()
    told: bool = False

    @property
    def count(self) -> int:
        """Of the failure that came most often."""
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
        """No progress can make an invalid call valid, so one that comes in every turn still counts."""
        lasting = {one: seen for one, seen in self.failures.items() if one[0] == _NEVER_RAN and seen[1] >= turn}
        successes = (*self.successes, key)[-_REMEMBERED:]
        return Repeats(failures=lasting, successes=successes, told=self.told and bool(lasting))
