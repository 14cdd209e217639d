"""Rows as runs of cells: a run for each segment, and one more for each row's padding.

The host works out a few numbers for each run. The device turns them into a number for each cell, so there is no
loop over rows, and nothing is read back.
"""

from functools import cached_property
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from raypack.core.compiled import compiled
from raypack.core.ragged import BoolArray, Int64Array, Ragged, offsets_of, positions

CPU = torch.device("cpu")
# On these, a compiled loop writes each cell once, where torch would take several passes through memory.
# Without numba, as on a machine that is set up only to test a GPU, the CPU runs the GPU's code.
HOST_DEVICES: tuple[str, ...] = ("cpu",) if find_spec("numba") else ()


def upload(array: npt.NDArray[Any], device: torch.device) -> Tensor:
    """The array on the device. A copy to a GPU goes through pinned memory, so the host does not wait for it."""
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor if device.type == "cpu" else tensor.to(device)


def tensor_dtype(values: npt.NDArray[Any]) -> np.dtype:
    """A batch has all its integers as int64."""
    return np.dtype(np.int64) if values.dtype.kind in "iu" else values.dtype


def shift(cells: Tensor, ends: Int64Array, fill: int) -> Tensor:
    """Each cell's successor in its own run, and `fill` in each run's last. A run stops just before its end.

    >>> shift(torch.tensor([5, 6, 7, 8, 9]), ends=np.array([3, 5]), fill=0).tolist()
    [6, 7, 0, 9, 0]
    """
    return cells.roll(-1, 0).index_fill_(0, upload(ends[ends > 0] - 1, cells.device), fill)


class Runs:
    """The places of segments and padding in rows of the given widths. Results are flat, one row after another.

    >>> runs = Runs(Ragged.from_lists([[2, 1], [3]]), widths=4)
    >>> runs.spread(np.array([5, 6, 7, 8, 9, 2]), fill=0).tolist()
    [5, 6, 7, 0, 8, 9, 2, 0]
    >>> runs.segment_ids().tolist()
    [1, 1, 2, 0, 1, 1, 1, 0]
    >>> runs.positions().tolist()
    [0, 1, 0, 0, 0, 1, 2, 0]
    """

    def __init__(
        self,
        seq_lengths: Ragged,
        widths: int | Int64Array,
        side: Literal["right", "left"] = "right",
        device: torch.device = CPU,
        multiple: int = 1,
    ) -> None:
        """Lays out the rows. With a `multiple` above 1, each segment is followed by a run that pads it to one."""
        self.seq_lengths = seq_lengths
        self.device = device
        self._widths, self._side, self._multiple = widths, side, multiple
        self._on_host = device.type in HOST_DEVICES
        self._token_offsets = offsets_of(seq_lengths.values)
        if seq_lengths.values.min(initial=0) < 0:
            raise ValueError("a segment has a negative length")
        self._runs_each = 1 + (multiple > 1)
        inner = (
            seq_lengths.values if multiple == 1 else np.c_[seq_lengths.values, -seq_lengths.values % multiple].ravel()
        )
        edges = seq_lengths.offsets * self._runs_each
        padding = widths - np.diff(offsets_of(inner)[edges])
        if np.count_nonzero(padding < 0):
            raise ValueError(f"row {padding.argmin()} is {-padding.min()} longer than its width")
        is_inner = np.ones(len(inner) + len(padding), dtype=np.bool_)
        is_inner[(edges[1:] if side == "right" else edges[:-1]) + np.arange(len(padding))] = False
        self._lengths = np.empty(len(is_inner), np.int64)
        self._lengths[is_inner], self._lengths[~is_inner] = inner, padding
        self._is_segment = is_inner
        if multiple > 1:
            self._is_segment[np.flatnonzero(is_inner)[1::2]] = False
        self._offsets = offsets_of(self._lengths)

    def scaled(self, size: int) -> "Runs":
        """The runs of the same rows for vectors, whose numbers each take a cell."""
        lengths = Ragged(self.seq_lengths.values.astype(np.int64) * size, self.seq_lengths.offsets)
        multiple = self._multiple * size if self._multiple > 1 else 1
        return self if size == 1 else Runs(lengths, self._widths * size, self._side, self.device, multiple)

    def joined(self) -> "Runs":
        """The runs of the same rows, with each row's segments joined into one."""
        totals = self.seq_lengths.sums()
        return Runs(Ragged(totals[totals > 0], offsets_of(totals > 0)), self._widths, self._side, self.device)

    @property
    def starts(self) -> Int64Array:
        """Each segment's first cell."""
        return self._offsets[:-1][self._is_segment]

    @property
    def ends(self) -> Int64Array:
        """The cell after each run, of padding too."""
        return self._offsets[1:]

    def lengths_between(self, rows: Int64Array) -> Ragged:
        """The runs' lengths, from each of these rows to the next. Each row has a run of padding, however short."""
        return Ragged(self._lengths, self.seq_lengths.offsets[rows] * self._runs_each + rows)

    def positions(self) -> Tensor:
        """Each cell's index within its run."""
        return self._by_cell(np.zeros_like(self._lengths), rising=True)

    def segment_ids(self) -> Tensor:
        """Segments count from 1 in each row. Padding is 0."""
        rows = self.seq_lengths.offsets
        numbers = np.arange(1, rows[-1] + 1) - rows[:-1].repeat(rows[1:] - rows[:-1])
        return self._by_cell(self._by_run(numbers, 0), rising=False)

    def count_from(self, firsts: Int64Array, padding: int = 0) -> Tensor:
        """Numbers that rise by one along each run, from the segment's entry in `firsts` or from `padding`."""
        return self._by_cell(self._by_run(firsts, padding), rising=True)

    def smallest(self, numbers: Tensor, counts: Int64Array) -> Tensor:
        """Picks the cells of each segment's `counts` smallest numbers, which are below 2**32. The earlier wins a tie.

        >>> Runs(Ragged.from_lists([[3, 2]]), widths=6).smallest(torch.tensor([7, 4, 4, 9, 1, 0]), np.array([2, 1]))
        tensor([1, 2, 4])
        """
        # One key holds the run, the number and the place, so one sort of plain values does for all segments.
        keys = self._by_cell(self._lengths, rising=False).mul_(numbers)
        keys.add_(self._by_cell(self._offsets[:-1] << 32, rising=True))
        keys = torch.from_numpy(np.sort(keys.numpy())) if self._on_host else keys.sort().values
        starts, ranks, lengths = (
            upload(array.astype(np.int64), self.device)
            for array in (self.starts.repeat(counts), positions(counts), self.seq_lengths.values.repeat(counts))
        )
        return starts + (keys[starts + ranks] - (starts << 32)) % lengths

    def spread(self, values: npt.NDArray[Any] | Tensor, fill: float) -> Tensor:
        """The segments' joined values in their cells, with `fill` as padding. Integers become int64."""
        if len(values) != self._token_offsets[-1]:
            raise ValueError(f"{len(values)} values for segments of {self._token_offsets[-1]}")
        if self._on_host:
            values = np.asarray(values)
            cells = np.empty(self._offsets[-1], tensor_dtype(values))
            compiled(_spread_runs)(values, self._is_segment, fill, self._offsets, cells)
            return torch.from_numpy(cells)
        uploaded = values if isinstance(values, Tensor) else upload(values, self.device)
        strip = uploaded.new_full((self._lengths[~self._is_segment].max(initial=0),), fill)
        laid = torch.cat([uploaded, strip]).index_select(0, self._sources)
        return laid if laid.is_floating_point() else laid.long()

    def _by_run(self, by_segment: Int64Array, padding: int) -> Int64Array:
        by_run = np.full(len(self._is_segment), padding, dtype=np.int64)
        by_run[self._is_segment] = by_segment
        return by_run

    def _by_cell(self, firsts: Int64Array, rising: bool) -> Tensor:
        if self._on_host:
            cells = np.empty(self._offsets[-1], np.int64)
            compiled(_count_runs)(firsts, int(rising), self._offsets, cells)
            return torch.from_numpy(cells)
        if not rising:
            return upload(firsts, self.device).index_select(0, self._run_of_cell)
        return self._by_cell(firsts - self._offsets[:-1], rising=False).add_(self._cells)

    @cached_property
    def _cells(self) -> Tensor:
        return torch.arange(int(self._offsets[-1]), device=self.device)

    @cached_property
    def _run_of_cell(self) -> Tensor:
        # Given output_size, a GPU need not be asked for the total.
        return torch.repeat_interleave(upload(self._lengths, self.device), output_size=int(self._offsets[-1]))

    @cached_property
    def _sources(self) -> Tensor:
        # Padding reads from a strip of fill behind the last value.
        return self.count_from(self._token_offsets[:-1], padding=self._token_offsets[-1])


def _count_runs(firsts: Int64Array, step: int, offsets: Int64Array, cells: Int64Array) -> None:
    for number, first in enumerate(firsts):
        run = cells[offsets[number] : offsets[number + 1]]
        for index in range(len(run)):
            run[index] = first + index * step


def _spread_runs(
    values: npt.NDArray[Any], is_segment: BoolArray, fill: float, offsets: Int64Array, cells: npt.NDArray[Any]
) -> None:
    for number in range(len(is_segment)):
        run = cells[offsets[number] : offsets[number + 1]]
        if is_segment[number]:
            for index in range(len(run)):
                run[index] = values[index]
            values = values[len(run) :]
        else:
            run[:] = fill
