"""One source's endless order: pass after pass, each a new permutation of all its units."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from raypack.core import randomness
from raypack.core.ragged import Int64Array, offsets_of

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

    def __init__(self, shard_units: Int64Array, key: int | None) -> None:
        """Without a key, every pass is in the stored order."""
        self._shard_units, self._key = shard_units, key
        self._shard_starts = offsets_of(shard_units)
        self.size = int(self._shard_starts[-1])
        self.window_shards = -(-len(shard_units) // _window_count(len(shard_units)))  # at most
        self._latest: tuple[int, list[Int64Array], Int64Array] | None = None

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
            shards = len(self._shard_units)
            if self._key is None:
                windows = np.array_split(np.arange(shards), _window_count(shards))
            else:
                windows = windows_of(shards, randomness.key(self._key, "windows", number))
            latest = self._latest = number, windows, offsets_of([self._shard_units[window].sum() for window in windows])
        return latest[1:]


def permuted(key: int, count: int, positions: Int64Array) -> Int64Array:
    """The numbers at these positions, in the key's permutation of all those below `count`.

    >>> sorted(permuted(7, 5000, np.arange(5000)).tolist()) == list(range(5000))
    True
    """
    if count <= SMALL:
        return randomness.permutation(key, count)[positions]
    numbers = _feistel(key, count, positions.astype(np.uint64))
    outside = np.flatnonzero(numbers >= count)
    while len(outside):  # cycle walking: the network permutes up to a power of two
        numbers[outside] = _feistel(key, count, numbers[outside])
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
