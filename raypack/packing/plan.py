"""Assigns examples to rows, from their lengths alone."""

from numbers import Integral
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from raypack.core import randomness
from raypack.core.ragged import Int64Array
from raypack.errors import RaypackError
from raypack.packing.best_fit import best_fit
from raypack.packing.bounds import histogram_bound, rows_lower_bound
from raypack.packing.fewest_rows import fewest_rows
from raypack.packing.first_fit import first_fit
from raypack.packing.histogram import deal
from raypack.packing.several_fields import pack_several

ALGORITHMS = ("auto", "best_fit", "first_fit")
MAX_CAPACITY = 2**31 - 1


class Packing(NamedTuple):
    """The row of each example, and a lower bound on the number of rows."""

    rows: Int64Array  # each example's
    lower_bound: int  # no packing has fewer rows


def plan_packing(
    lengths: npt.ArrayLike,
    capacity: npt.ArrayLike,
    *,
    algorithm: str = "auto",
    max_segments: int | None = None,
    seed: int = 0,
) -> Int64Array:
    """Gives each example a row number, from 0, so that no row holds more than `capacity` tokens.

    `lengths` is `[n]`, or `[n, k]` for examples of k fields, with k capacities or one for all. `algorithm` is
    `auto` (fewest rows), `best_fit` or `first_fit` (in input order). `seed` decides which of the examples of
    equal length goes where.

    >>> plan_packing([6, 5, 4, 5], 10).tolist()
    [1, 0, 1, 0]
    """
    if algorithm not in ALGORITHMS:
        why = "; concat cuts examples, so they have no single row" if algorithm == "concat" else ""
        raise RaypackError(f"algorithm must be one of {', '.join(ALGORITHMS)}, not {algorithm!r}{why}")
    if max_segments is not None and (not isinstance(max_segments, Integral) or max_segments < 1):
        raise RaypackError(f"max_segments must be a positive integer or None, not {max_segments!r}")
    if not isinstance(seed, Integral):
        raise RaypackError(f"seed must be an integer, not {seed!r}")
    return pack(*_checked(lengths, capacity), algorithm, max_segments, randomness.key("pack", seed)).rows


def pack(
    lengths: Int64Array,
    capacities: Int64Array,
    algorithm: str,
    max_segments: int | None,
    key: int,
    thrifty: bool = False,
) -> Packing:
    """Plans `[n, k]` lengths that each fit a row. `thrifty` keeps the search in proportion to n."""
    if len(lengths) == 0:
        return Packing(np.zeros(0, dtype=np.int64), 0)
    max_segments = int(min(max_segments or len(lengths), len(lengths)))
    if algorithm == "first_fit":
        rows = first_fit(lengths, capacities, max_segments=max_segments)
        return Packing(rows, rows_lower_bound(lengths, capacities, max_segments))
    if len(capacities) > 1:
        bound = rows_lower_bound(lengths, capacities, max_segments)
        return Packing(pack_several(lengths, capacities, algorithm, max_segments, bound, key), bound)
    sizes, counts = np.unique(lengths, return_counts=True)
    histogram, capacity = dict(zip(sizes.tolist(), counts.tolist(), strict=True)), int(capacities[0])
    bound = histogram_bound(sizes, counts, capacity, max_segments)
    if algorithm == "best_fit":
        patterns = best_fit(histogram, capacity, max_segments)
    else:
        patterns, bound = fewest_rows(histogram, capacity, max_segments, bound, thrifty)
    return Packing(deal(lengths[:, 0], patterns, key), bound)


def _checked(lengths: npt.ArrayLike, capacity: npt.ArrayLike) -> tuple[Int64Array, Int64Array]:
    needs, room = _integers("lengths", lengths), np.atleast_1d(_integers("capacity", capacity))
    if room.ndim != 1 or len(room) == 0 or room.min() < 1 or room.max() > MAX_CAPACITY:
        raise RaypackError(f"capacity must be from 1 to {MAX_CAPACITY:,}, or a list of such, not {capacity!r}")
    if needs.ndim == 1:
        needs = needs.reshape(-1, 1 if len(needs) else len(room))
    if needs.ndim != 2 or needs.shape[1] == 0:
        raise RaypackError(f"lengths must have the shape [n] or [n, k], not {list(needs.shape)}")
    if len(room) not in (1, needs.shape[1]):
        raise RaypackError(f"capacity has {len(room)} values, but lengths has {needs.shape[1]} for each example")
    room = np.resize(room, needs.shape[1])
    if (bad := (needs < 0) | (needs > room)).any():
        example, field = np.argwhere(bad)[0]
        which = f"example {example}" + (f", field {field}," if len(room) > 1 else "")
        if needs[example, field] < 0:
            raise RaypackError(f"{which} has the negative length {needs[example, field]}")
        raise RaypackError(
            f"{which} has length {needs[example, field]}, over the capacity of {room[field]}. "
            "Split, truncate or drop it first."
        )
    return needs, room


def _integers(name: str, values: npt.ArrayLike) -> Int64Array:
    try:
        array = np.asarray(values)
    except ValueError:
        raise RaypackError(f"{name} must be a rectangular array of integers") from None
    if array.size and array.dtype.kind not in "iu":
        raise RaypackError(f"{name} must hold integers, not {array.dtype}")
    return array.astype(np.int64, copy=False)
