"""Chooses the source of each position in a mixture, from integer weights alone.

Of the first `n` positions that reach a source, `floor(n * later / (own + later))` pass on to the later sources, where
`own` is its weight and `later` the sum of theirs. So every source is within a few units of its share at any position,
however small its weight.
"""

from collections.abc import Sequence
from fractions import Fraction
from math import gcd, lcm

import numpy as np

from raypack.core.ragged import Int64Array

RESOLUTION = 2**40  # the weights' sum stays near this, so that products with a block's positions fit 64 bits


def integer_weights(weights: Sequence[Fraction]) -> tuple[int, ...]:
    """In the same ratios: exactly where small integers allow, and never rounded to 0.

    >>> integer_weights([Fraction(1, 2), Fraction(0), Fraction(3, 4)])
    (2, 0, 3)
    """
    denominator = lcm(*(weight.denominator for weight in weights))
    whole = [int(weight * denominator) for weight in weights]
    divisor = gcd(*whole)
    whole = [weight // divisor for weight in whole]
    total = sum(whole)
    return tuple(whole if total <= RESOLUTION else (-(-weight * RESOLUTION // total) for weight in whole))


def counts_before(weights: Sequence[int], position: int) -> list[int]:
    """How many of the positions before this one each source takes.

    >>> counts_before([2, 1, 1], 7)
    [4, 2, 1]
    """
    counts, rest = [], sum(weights)
    for weight in weights:
        passed_on = position * (rest - weight) // max(rest, 1)
        counts.append(position - passed_on)
        position, rest = passed_on, rest - weight
    return counts


def sources_at(weights: Sequence[int], start: int, stop: int) -> Int64Array:
    """The source of each position.

    >>> sources_at([2, 1, 1], 0, 8).tolist()
    [0, 1, 0, 2, 0, 1, 0, 2]
    """
    sources, places, rest = np.empty(stop - start, np.int64), np.arange(stop - start), sum(weights)
    for source, weight in enumerate(weights):
        if not len(places):
            break
        start, remainder = divmod(start * (rest - weight), rest)
        passes_on = np.diff((remainder + np.arange(len(places) + 1) * (rest - weight)) // rest) > 0
        sources[places[~passes_on]] = source
        places, rest = places[passes_on], rest - weight
    return sources


def most_positions(weights: Sequence[int], room: Sequence[int]) -> int:
    """How far the mix can go before any source takes more than its room.

    >>> most_positions([2, 1, 1], [100, 2, 100])
    9
    """
    low, high = 0, sum(room) + 1
    while high - low > 1:
        middle = (low + high) // 2
        fits = all(count <= most for count, most in zip(counts_before(weights, middle), room, strict=True))
        low, high = (middle, high) if fits else (low, middle)
    return low
