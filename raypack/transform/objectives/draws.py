"""Draws from a hash, in integer arithmetic alone, so that every device makes the same."""

import numpy as np
import torch
from torch import Tensor

from raypack.core.field import Field
from raypack.core.ragged import Int64Array
from raypack.core.randomness import GOLDEN, MULTIPLIERS, SHIFTS, hashed

DRAW_BITS = 31
CACHE_CELLS = 1 << 15  # the hash takes some twenty passes, so a CPU takes as much at a time as its cache holds


def first_counters(key: int, ids: Int64Array) -> Int64Array:
    """Where each example's (or batch's) own stretch of counters begins, with room to count on from there."""
    return (hashed(key, ids) >> np.uint64(2)).astype(np.int64)


def draws(counters: Tensor) -> Tensor:
    """The top `DRAW_BITS` of `randomness.hashed(0, counters)`. Its last shift cannot reach them, so it is left out.

    >>> draws(torch.tensor([7])).item() == int(hashed(0, 7)[0]) >> (64 - DRAW_BITS)
    True
    """
    if counters.is_cpu and len(counters) > CACHE_CELLS:
        return torch.cat([draws(part) for part in counters.split(CACHE_CELLS)])
    bits = counters * _signed(GOLDEN)
    for shift, multiplier in zip(SHIFTS, MULTIPLIERS, strict=False):
        bits.bitwise_xor_(_shifted_right(bits, shift)).mul_(_signed(multiplier))
    return _shifted_right(bits, 64 - DRAW_BITS)


def is_ordinary(input_ids: Tensor, field: Field) -> Tensor:
    ordinary = torch.ones_like(input_ids, dtype=torch.bool)
    # Special ids come in a few stretches, and two comparisons for each cost far less than torch.isin.
    for low, high in stretches({*field.special_ids, *field.start_marker, *field.end_marker}):
        ordinary.logical_and_((input_ids < low).logical_or_(input_ids > high))
    return ordinary


def stretches(ids: set[int]) -> list[tuple[int, int]]:
    """
    >>> stretches({0, 1, 2, 100})
    [(0, 2), (100, 100)]
    """
    lows = sorted(token for token in ids if token - 1 not in ids)
    highs = sorted(token for token in ids if token + 1 not in ids)
    return list(zip(lows, highs, strict=True))


def _signed(bits: int) -> int:
    """torch has little arithmetic on uint64, and int64 products wrap to the same bits."""
    return bits - 2**64 if bits >= 2**63 else bits


def _shifted_right(bits: Tensor, shift: int) -> Tensor:
    return (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)
