"""One source's endless order: pass after pass, each a new permutation of all its units."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raypack.core import randomness
from raypack.core.ragged import BoolArray, Int64Array, offsets_of

ROUNDS = 6
SMALL = 4096  # a Feistel network of few bits is a poor shuffle, and a table this small costs nothing


WINDOW_SHARDS = 1024  # at least; a rank holds the indexes of one window's shards


class Stretch(NamedTuple):
    """Positions `start` to `stop` within one window of one pass."""

    shards: Int64Array
    key: int | None
    start: int
    stop: int
    size: int  # of the window, in units


def _window_count(shards: int) -> int:
    return max(shards // WINDOW_SHARDS, 1)


def windows_of(shards: int, key: int) -> list[Int64Array]:
    """The shards of each window. Of every so many neighbours one goes to each, so all draw evenly from all inputs."""
    count = _window_count(shards)
    numbers = np.arange(-(-shards // count) * count).reshape(-1, count)
    dealt = np.take_along_axis(numbers, np.argsort(randomness.hashed(key, numbers), axis=1), axis=1)
    return [column[column < shards] for column in dealt.T]


class Shuffle:
    """The endless shuffled order of one source's units."""

    def __init__(self, shard_units: Int64Array, key: int | None, shards: range | None = None) -> None:
        """Orders the units of all shards, or of `shards` alone. Without a key, every pass is in the stored order."""
        self._shard_units, self._key = shard_units, key
        self.shards = shards = range(len(shard_units)) if shards is None else shards
        self.size = int(shard_units[shards.start : shards.stop].sum())
        self.window_shards = -(-len(shards) // _window_count(len(shards)))  # at most
        self._latest: tuple[int, list[Int64Array], Int64Array] | None = None

    @cached_property
    def _shard_starts(self) -> Int64Array:
        return offsets_of(self._shard_units[: self.shards.stop])

    def has(self, units: Int64Array) -> BoolArray:
        return (units >= self._shard_starts[self.shards.start]) & (units < self._shard_starts[-1])

    def positions_of(self, units: Int64Array, number: int) -> Int64Array:
        """The positions of the units within the pass of that number."""
        windows, starts = self._windows(number)
        shards, positions = np.searchsorted(self._shard_starts, units, side="right") - 1, np.empty_like(units)
        for index, window in enumerate(windows):
            chosen = np.flatnonzero(np.isin(shards, window))
            before = offsets_of(self._shard_units[window])[np.searchsorted(window, shards[chosen])]
            within = before + units[chosen] - self._shard_starts[shards[chosen]]
            if self._key is not None:
                key = randomness.key(self._key, "units", number, index)
                within = permuted(key, int(starts[index + 1] - starts[index]), within, inverse=True)
            positions[chosen] = starts[index] + within
        return positions

    def units(self, start: int, stop: int) -> Int64Array:
        """The units at these positions. Position `size` is the first of the second pass.

        >>> Shuffle(np.array([2, 1]), None).units(1, 5).tolist()
        [1, 2, 0, 1]
        """
        return np.concatenate([np.zeros(0, np.int64), *map(self.units_of, self.stretches(start, stop))])

    def units_of(self, stretch: Stretch) -> Int64Array:
        within = np.arange(stretch.start, stretch.stop)
        if stretch.key is not None:
            within = permuted(stretch.key, stretch.size, within)
        starts = offsets_of(self._shard_units[stretch.shards])
        member = np.searchsorted(starts, within, side="right") - 1
        return self._shard_starts[stretch.shards[member]] + within - starts[member]

    def stretches(self, start: int, stop: int) -> Iterator[Stretch]:
        while start < stop:
            number, position = divmod(start, self.size)
            windows, starts = self._windows(number)
            window = int(np.searchsorted(starts, position, side="right")) - 1
            first, size = position - int(starts[window]), int(starts[window + 1] - starts[window])
            count = min(size - first, stop - start)
            key = None if self._key is None else randomness.key(self._key, "units", number, window)
            yield Stretch(windows[window], key, first, first + count, size)
            start += count

    def _windows(self, number: int) -> tuple[list[Int64Array], Int64Array]:
        """A pass's windows, and the position at which each starts."""
        latest = self._latest
        if latest is None or latest[0] != number:
            shards = len(self.shards)
            if self._key is None:
                windows = np.array_split(np.arange(shards), _window_count(shards))
            else:
                windows = windows_of(shards, randomness.key(self._key, "windows", number))
            windows = [window + self.shards.start for window in windows]
            latest = self._latest = number, windows, offsets_of([self._shard_units[window].sum() for window in windows])
        return latest[1:]


def permuted(key: int, count: int, positions: Int64Array, inverse: bool = False) -> Int64Array:
    """The numbers at these positions, in the key's permutation of all those below `count` or in its inverse.

    >>> sorted(permuted(7, 5000, np.arange(5000)).tolist()) == list(range(5000))
    True
    """
    if count <= SMALL:
        table = randomness.permutation(key, count)
        return (np.argsort(table) if inverse else table)[positions]
    network = _inverse_feistel if inverse else _feistel
    numbers = network(key, count, positions.astype(np.uint64))
    outside = np.flatnonzero(numbers >= count)
    while len(outside):  # cycle walking: the network permutes up to a power of two
        numbers[outside] = network(key, count, numbers[outside])
        outside = outside[numbers[outside] >= count]
    return numbers.astype(np.int64)


def _feistel(key: int, count: int, numbers: np.ndarray) -> np.ndarray:
    """The halves differ by a bit where that keeps the range under twice `count`, so they swap widths each round."""
    bits = (count - 1).bit_length()
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = numbers >> np.uint64(right_bits), numbers & np.uint64((1 << right_bits) - 1)
    for number in range(ROUNDS):
        scrambled = randomness.hashed(randomness.key(key, number), right) >> np.uint64(64 - left_bits)
        left, right, left_bits, right_bits = right, left ^ scrambled, right_bits, left_bits
    return left << np.uint64(right_bits) | right


def _inverse_feistel(key: int, count: int, numbers: np.ndarray) -> np.ndarray:
    """An even number of rounds leaves the halves at the widths that they began with."""
    bits = (count - 1).bit_length()
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = numbers >> np.uint64(right_bits), numbers & np.uint64((1 << right_bits) - 1)
    for number in reversed(range(ROUNDS)):
        scrambled = randomness.hashed(randomness.key(key, number), left) >> np.uint64(64 - right_bits)
        left, right, left_bits, right_bits = right ^ scrambled, left, right_bits, left_bits
    return left << np.uint64(right_bits) | right
