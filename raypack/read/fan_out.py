"""Example ids for records that give several examples each.

An example id is `slot << 40 | place`, and places below 2**39 are records. The upper half of a slot's places is shared
out among its records in their order, and a record's examples count up from the start of its share. So the ids are
unique and rise with the input, and each tells its record with no count from the file's start.

A worker cannot know whether a record of another chunk gives several examples. So wherever any record could, all get
such ids. Datasets stored by earlier releases may have both kinds in one file, so compare them by `record_ids`.

No file's length is known here, so shares shrink along the file: each doubling of a number has the same room as the one
before. That is done for a place's upper 19 bits and again for its lower 20, since a file of lines has few records in
each block of 2**20 places.
"""

import numpy as np

from raypack.core.chunk import Origin
from raypack.core.ragged import BoolArray, Int64Array, positions
from raypack.read.limits import PLACE_BITS, PLACE_MASK

HALF = 1 << (PLACE_BITS - 1)
_LOW_BITS = 20
_HIGH_DOUBLINGS, _LOW_DOUBLINGS = 20, 21  # stored ids depend on these


def fan_out(
    origin: Origin, ids: Int64Array, counts: Int64Array, several: BoolArray, faults: dict[int, str]
) -> tuple[Int64Array, Int64Array]:
    """Makes `counts` examples, at least one, of each id. Gives each example's index into `ids`, and its own id.

    Only files with a record that is marked in `several` get new ids. The added examples are counted. A record that
    has no room for its examples stays one, and goes into `faults`. The ids may come from an earlier call.

    >>> ids, several = np.array([7, 8, 1 << 40]), np.array([True, False, False])
    >>> parents, made = fan_out(Origin(), ids, np.array([2, 1, 1]), several, {})
    >>> parents.tolist(), (made - made[0])[:2].tolist(), record_ids(made).tolist()
    ([0, 0, 1, 2], [0, 1], [7, 7, 8, 1099511627776])
    """
    records = record_ids(ids) if origin.can_fan_out else ids
    _, firsts, owners = np.unique(records, return_index=True, return_inverse=True)
    starts, room = _shares(records)
    room, totals = room * origin.can_fan_out, np.add.reduceat(counts, firsts)[owners]
    moved = np.isin(ids >> PLACE_BITS, ids[several] >> PLACE_BITS)
    for index in np.flatnonzero(moved & (totals > np.maximum(room, 1))).tolist():
        faults.setdefault(
            index,
            f"it gives {totals[index]:,} examples, and this far into its file there are ids for {room[index]:,}. "
            "Split the file, or give fewer",
        )
    moved &= totals <= room
    parents = np.arange(len(ids)).repeat(np.where(moved, counts, 1))
    if origin.repeat:
        origin.counts.records_repeated += len(parents) - len(ids)
    else:
        origin.counts.records_added += len(parents) - len(ids)
    return parents, np.where(moved[parents], starts[parents] + positions(np.bincount(owners[parents])), ids[parents])


def shared_out_ids(ids: Int64Array) -> Int64Array:
    """The ids with each record's own replaced by the first of its share. A record that has no share keeps its own.

    >>> (shared_out_ids(np.array([0, HALF + 1])) - HALF).tolist()
    [0, 1]
    """
    starts, room = _shares(ids)
    return np.where((ids & PLACE_MASK < HALF) & (room > 0), starts, ids)


def record_ids(ids: Int64Array) -> Int64Array:
    """The id that each example's record has where it gives one example. Sorting by these gives the input's order."""
    offsets = (ids & PLACE_MASK) - HALF
    high, rest, room = _owners(np.maximum(offsets, 0), np.full(len(ids), HALF), _HIGH_DOUBLINGS)
    low = _owners(rest, room, _LOW_DOUBLINGS)[0]
    return np.where(offsets < 0, ids, ids & ~PLACE_MASK | high << _LOW_BITS | low)


def stable_ids(ids: Int64Array) -> Int64Array:
    """Ids that do not depend on whether other records gave several examples: each first example has its record's."""
    records = record_ids(ids)
    return np.where(ids == _shares(records)[0], records, ids)


def _shares(records: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Each record's first id, and how many it has."""
    places = records & (HALF - 1)
    outer, room = _share_out(places >> _LOW_BITS, np.full(len(records), HALF), _HIGH_DOUBLINGS)
    inner, room = _share_out(places & ((1 << _LOW_BITS) - 1), room, _LOW_DOUBLINGS)
    return (records & ~PLACE_MASK) + HALF + outer + inner, room


def _share_out(numbers: Int64Array, total: Int64Array, doublings: int) -> tuple[Int64Array, Int64Array]:
    """The start and size of each number's share of a total.

    >>> [own.tolist() for own in _share_out(np.arange(7), np.full(7, 24), 3)]
    [[0, 8, 12, 16, 18, 20, 22], [8, 4, 4, 2, 2, 2, 2]]
    """
    doubling, each = np.frexp(numbers + 1)[1].astype(np.int64) - 1, total // doublings
    return doubling * each + (numbers + 1 - (1 << doubling)) * (each >> doubling), each >> doubling


def _owners(offsets: Int64Array, total: Int64Array, doublings: int) -> tuple[Int64Array, Int64Array, Int64Array]:
    """The reverse: the number whose share holds each offset, the offset within that share, and the share's size."""
    each = np.maximum(total // doublings, 1)
    doubling, rest = np.divmod(offsets, each)
    size = np.maximum(each >> doubling, 1)
    return (1 << doubling) - 1 + rest // size, rest % size, size
