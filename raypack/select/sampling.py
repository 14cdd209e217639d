"""Chooses the records that a partial pass over a source takes."""

import numpy as np

from raypack.core.ragged import BoolArray, Int64Array
from raypack.core.randomness import GOLDEN

_SILVER = 0x6A09E667F3BCC909  # the fraction of the square root of 2, in 64 bits


def sampled(file_numbers: Int64Array, places: Int64Array, share: float, key: int) -> BoolArray:
    """Low-discrepancy (golden ratio) sampling, so that any stretch of records gives nearly its share.

    >>> np.flatnonzero(sampled(np.zeros(10, int), np.arange(10), share=0.3, key=0)).tolist()
    [0, 2, 5]
    """
    if share == 1:
        return np.ones(len(places), bool)
    draws = places.astype(np.uint64) * np.uint64(GOLDEN) + file_numbers.astype(np.uint64) * np.uint64(_SILVER)
    return draws + np.uint64(key) < np.uint64(int(share * 2**64))
