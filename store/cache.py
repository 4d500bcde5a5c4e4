"""A cache for values that differ widely in size."""

from collections.abc import Callable
from typing import TypeVar

from cachetools import LRUCache

T = TypeVar("T")


def weighted_cache(capacity: int, weight: Callable[[T], int]) -> LRUCache[str, T]:
    """A value that outweighs the whole cache is still kept, alone. Otherwise it would be loaded again for every use."""
    return LRUCache(capacity, getsizeof=lambda value: min(weight(value), capacity))
