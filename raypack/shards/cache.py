"""A least-recently-used cache with a budget."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """A least-recently-used cache that threads may share. Two of them may both load a key that is missing."""

    def __init__(self, budget: int, weigh: Callable[[T], int] | None = None) -> None:
        self.budget, self._weigh = budget, weigh
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._weight = 0
        self._lock = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable, load: Callable[[Any], T]) -> T:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
        value = load(key)
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value, self._weigh(value) if self._weigh else 1
                self._weight += self._entries[key][1]
            while self._weight > self.budget and len(self._entries) > 1:
                self._weight -= self._entries.popitem(last=False)[1][1]
        return value

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._weight -= self._entries.pop(key, (None, 0))[1]

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets it empty."""
        return Cache, (self.budget, self._weigh)
