"""Randomness as a hash of what it is for, so that no cluster, retry or NumPy release changes it."""

import numpy as np
import numpy.typing as npt
import xxhash

# SplitMix64's constants. The torch kernel for dropout uses them too.
GOLDEN = 0x9E3779B97F4A7C15
MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
SHIFTS = (30, 27, 31)
DRAW_BITS = 31  # of the random numbers that dropout and the objectives draw on a device


def key(*parts: int | str) -> int:
    """A 64-bit key from a purpose and its numbers, such as `key("dropout", seed, epoch)`."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, parts)).encode())


def hashed(key: int, values: npt.ArrayLike) -> npt.NDArray[np.uint64]:
    """64 well-mixed bits for each integer. Under one key, different integers never collide."""
    bits = np.atleast_1d(np.asarray(values)).astype(np.uint64) * np.uint64(GOLDEN) + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(SHIFTS[0]))) * np.uint64(MULTIPLIERS[0])
    bits = (bits ^ (bits >> np.uint64(SHIFTS[1]))) * np.uint64(MULTIPLIERS[1])
    return bits ^ (bits >> np.uint64(SHIFTS[2]))


def permutation(key: int, count: int) -> npt.NDArray[np.int64]:
    """The numbers below `count` in an order that the key decides.

    >>> sorted(permutation(key("example"), 4).tolist())
    [0, 1, 2, 3]
    """
    return np.argsort(hashed(key, np.arange(count)))
