"""A keyed permutation that gives any of its positions at once, with no table."""

import numpy as np

from raypack.core import randomness
from raypack.core.ragged import Int64Array

ROUNDS = 6
SMALL = 4096  # a Feistel network of few bits is a poor shuffle, and a table this small costs nothing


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
