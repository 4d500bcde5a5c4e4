"""A cache bounded by the weight of its values."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Lru(Generic[T]):
    """The newest value stays whatever it weighs, or a large one would be loaded again for every use."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._values: dict[str, tuple[T, int]] = {}

    def get(self, key: str) -> T | None:
        if key not in self._values:
            return None
        self._values[key] = entry = self._values.pop(key)
        return entry[0]

    def put(self, key: str, value: T, weight: int) -> None:
        self.discard(key)
        self._values[key] = value, weight
        self._room -= weight
        while self._room < 0 and len(self._values) > 1:
            self.discard(next(iter(self._values)))

    def discard(self, key: str) -> None:
        if key in self._values:
            self._room += self._values.pop(key)[1]
