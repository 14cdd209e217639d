"""Puts start and end markers around examples."""

from collections.abc import Iterable
from itertools import chain, pairwise

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from raypack.core.memory import pooled
from raypack.core.ragged import LONG, BoolArray, Ragged, offsets_of


def surround(
    sequences: Ragged,
    start: np.ndarray,
    end: np.ndarray,
    starts: BoolArray,
    ends: BoolArray,
    out: np.ndarray | None = None,
) -> Ragged:
    """`start` goes before the sequences where `starts` is true, and `end` after those where `ends` is.

    `out` is as in `joined`.

    >>> both, first = np.array([True, True]), np.array([True, False])
    >>> surround(Ragged.from_lists([[5, 6], [7]]), np.array([1]), np.array([2]), first, both).tolist()
    [[1, 5, 6, 2], [7, 2]]
    """
    lengths = sequences.lengths + len(start) * starts + len(end) * ends
    if lengths.sum() == len(sequences.values):
        return sequences
    return joined(repeated(start, starts), sequences, repeated(end, ends), dtype=sequences.values.dtype, out=out)


def repeated(marker: npt.ArrayLike, wanted: BoolArray) -> Ragged:
    """The marker where it is wanted, and an empty sequence elsewhere."""
    return Ragged(np.tile(marker, int(wanted.sum())), offsets_of(np.size(marker) * wanted))


def joined(*parts: Ragged, dtype: npt.DTypeLike = np.int32, out: np.ndarray | None = None) -> Ragged:
    """Each sequence of the first part, followed by the same one of the others. The result may be the start of `out`."""
    offsets = np.sum([part.offsets for part in parts], axis=0)
    if offsets[-1] > LONG * len(parts[0]):
        pieces = [[part.values[start:stop] for start, stop in pairwise(part.offsets.tolist())] for part in parts]
        values = np.empty(offsets[-1], dtype) if out is None else out[: offsets[-1]]
        return Ragged(np.concatenate(list(chain(*zip(*pieces, strict=True))), out=values, casting="unsafe"), offsets)
    import pyarrow.compute as pc

    binaries = [_as_binary(Ragged(part.values.astype(dtype, copy=False), part.offsets)) for part in parts]
    # Joined as byte strings, each sequence is one memcpy.
    whole = pc.binary_join_element_wise(*binaries, _as_binary(Ragged.from_lists([[]]))[0])
    return Ragged(np.frombuffer(whole.buffers()[2] or b"", dtype, count=offsets[-1]), offsets)


def _as_binary(sequences: Ragged) -> pa.Array:
    data = np.ascontiguousarray(sequences.values).view(np.uint8)
    buffers = [None, pa.py_buffer(sequences.offsets * sequences.values.itemsize), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(sequences), buffers)


def add_markers(
    ids: Ragged, trained: Ragged | None, start: tuple[int, ...], end: tuple[int, ...], out: np.ndarray | None = None
) -> tuple[Ragged, Ragged | None]:
    """Marks every sequence but the empty ones, once. An end marker is trained on if anything before it is."""
    starts, ends = lacking_markers(ids, start, end)
    marked = surround(ids, np.array(start), np.array(end), starts, ends, out)
    if trained is None:
        return marked, None
    mask = surround(trained, np.zeros(len(start), bool), np.ones(len(end), bool), starts, ends)
    if end and (idle := np.flatnonzero(ends & (trained.sums() == 0))).size:
        mask = Ragged(mask.values.copy(), mask.offsets)
        mask.values[mask.offsets[idle + 1, None] - 1 - np.arange(len(end))] = False
    return marked, mask


def lacking_markers(ids: Ragged, start: tuple[int, ...], end: tuple[int, ...]) -> tuple[BoolArray, BoolArray]:
    """Which sequences are to get the start marker, and which the end marker."""
    filled = ids.lengths > 0
    return filled & ~_holds(ids, start, ids.offsets[:-1]), filled & ~_holds(ids, end, ids.offsets[1:] - len(end))


def _holds(ids: Ragged, marker: tuple[int, ...], places: np.ndarray) -> BoolArray:
    holds = ids.lengths >= len(marker)
    holds[holds] = (ids.values[places[holds, None] + np.arange(len(marker))] == marker).all(axis=1)
    return holds


def collect_marked(parts: Iterable[Ragged], start: tuple[int, ...], end: tuple[int, ...], room: int) -> Ragged:
    """The parts with their markers, joined while only one is held. Room that stays unused is never touched."""
    values, lengths, filled = pooled(room, np.int32), [np.zeros(0, np.int64)], 0
    for part in parts:
        if (most := filled + len(part.values) + len(part) * len(start + end)) > len(values):
            values = np.concatenate([values[:filled], np.empty(most, np.int32)])
        marked = add_markers(part, None, start, end, out=values[filled:])[0]
        values[filled : filled + len(marked.values)] = marked.values  # NumPy skips this where they lie there already
        lengths.append(marked.lengths)
        filled += len(marked.values)
    return Ragged(values[:filled], offsets_of(np.concatenate(lengths)))
