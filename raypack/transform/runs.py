"""Rows as runs of cells: a run for each segment, and one more for each row's padding.

The host works out a few numbers for each run. The device turns them into a number for each cell, so there is no
loop over rows, and nothing is read back.
"""

from functools import cached_property
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from raypack.ragged import Int64Array, Ragged, offsets_of, positions

CPU = torch.device("cpu")


def upload(array: npt.NDArray[Any], device: torch.device) -> Tensor:
    """The array on the device. A copy to a GPU goes through pinned memory, so the host does not wait for it."""
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def shift(cells: Tensor, ends: Int64Array, fill: int) -> Tensor:
    """Each cell's successor in its own run, and `fill` in each run's last. A run stops just before its end.

    >>> shift(torch.tensor([5, 6, 7, 8, 9]), ends=np.array([3, 5]), fill=0).tolist()
    [6, 7, 0, 9, 0]
    """
    return cells.roll(-1, 0).index_fill_(0, upload(ends[ends > 0] - 1, cells.device), fill)


class Runs:
    """Where segments and padding lie in rows of the given widths. Results are flat, one row after another.

    >>> runs = Runs(Ragged.from_lists([[2, 1], [3]]), widths=4)
    >>> runs.spread(torch.tensor([5, 6, 7, 8, 9, 2]), fill=0).tolist()
    [5, 6, 7, 0, 8, 9, 2, 0]
    >>> runs.segment_ids.tolist()
    [1, 1, 2, 0, 1, 1, 1, 0]
    >>> runs.positions.tolist()
    [0, 1, 0, 0, 0, 1, 2, 0]
    """

    def __init__(
        self,
        seq_lengths: Ragged,
        widths: int | Int64Array,
        side: Literal["right", "left"] = "right",
        device: torch.device = CPU,
    ) -> None:
        self.seq_lengths = seq_lengths
        self.device = device
        self._token_offsets = offsets_of(seq_lengths.values)
        row_offsets = self._token_offsets[seq_lengths.offsets]
        padding = widths - (row_offsets[1:] - row_offsets[:-1])
        if padding.min(initial=0) < 0:
            raise ValueError(f"row {padding.argmin()} is {-padding.min()} longer than its width")
        self._most_padding = int(padding.max(initial=0))

        segments_before_padding = seq_lengths.offsets[1:] if side == "right" else seq_lengths.offsets[:-1]
        padding_runs = segments_before_padding + np.arange(len(padding))
        self._is_segment = np.ones(len(seq_lengths.values) + len(padding), dtype=np.bool_)
        self._is_segment[padding_runs] = False
        lengths = self._by_run(seq_lengths.values, 0)
        lengths[padding_runs] = padding
        self._offsets = offsets_of(lengths)

        size = int(self._offsets[-1])
        # Given output_size, a GPU need not be asked for the total.
        self._run_of_cell = torch.repeat_interleave(upload(lengths, device), output_size=size)
        self._cells = torch.arange(size, device=device)

    @property
    def starts(self) -> Int64Array:
        """Each segment's first cell."""
        return self._offsets[:-1][self._is_segment]

    @property
    def ends(self) -> Int64Array:
        """The cell after each run, of padding too."""
        return self._offsets[1:]

    @cached_property
    def positions(self) -> Tensor:
        """Each cell's index within its run."""
        return self.count_from(0)

    @cached_property
    def segment_ids(self) -> Tensor:
        """Segments count from 1 in each row. Padding is 0."""
        return self._by_cell(self._by_run(positions(self.seq_lengths.lengths) + 1, 0))

    def count_from(self, firsts: int | Int64Array, padding: int = 0) -> Tensor:
        """Numbers that rise by one along each run, from the segment's entry in `firsts` or from `padding`."""
        return self._by_cell(self._by_run(firsts, padding) - self._offsets[:-1]).add_(self._cells)

    def spread(self, values: Tensor, fill: float) -> Tensor:
        """The segments' joined values in their cells, with `fill` as padding. A value may itself be a vector."""
        strip = values.new_full((self._most_padding, *values.shape[1:]), fill)
        return torch.cat([values, strip]).index_select(0, self._sources)

    @cached_property
    def _sources(self) -> Tensor:
        # Padding reads from a strip of fill behind the last value.
        return self.count_from(self._token_offsets[:-1], padding=self._token_offsets[-1])

    def _by_run(self, by_segment: int | Int64Array, padding: int) -> Int64Array:
        by_run = np.full(len(self._is_segment), padding, dtype=np.int64)
        by_run[self._is_segment] = by_segment
        return by_run

    def _by_cell(self, by_run: Int64Array) -> Tensor:
        return upload(by_run, self.device).index_select(0, self._run_of_cell)
