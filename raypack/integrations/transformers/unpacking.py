"""Lays a packed batch's segments out as right-padded rows, for a model that cannot keep them apart in one row."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Unpacking:
    """Why a model needs a row for each segment, and what would be faster."""

    reason: str
    remedy: str = "Write the dataset with layout.mode: pad and a bucket section, which pads less."
    from_width: int = 0  # narrower rows go to the model as they are


class PaddedRows:
    """Moves values between a batch's `[rows, width]` and `[segments, longest segment]`. Their order stays the same.

    >>> rows = PaddedRows(torch.tensor([[1, 1, 1, 2, 0]]))
    >>> rows.to_model(torch.tensor([[5, 6, 7, 8, 9]]), fill=0).tolist()
    [[5, 6, 7], [8, 0, 0]]
    >>> rows.to_batch(torch.tensor([[5, 6, 7], [8, 9, 9]])).tolist()
    [[5, 6, 7, 8, 0]]
    """

    def __init__(self, segment_ids: Tensor) -> None:
        self._real = segment_ids > 0
        row_offsets = torch.arange(len(segment_ids), device=segment_ids.device)[:, None] * (segment_ids.max() + 1)
        lengths = (segment_ids + row_offsets)[self._real].unique_consecutive(return_counts=True)[1]
        if not len(lengths):  # a batch of filler still makes its forward pass, which the other ranks wait for
            lengths = lengths.new_zeros(1)
        self.mask = torch.arange(max(int(lengths.max()), 2), device=lengths.device) < lengths[:, None]

    def to_model(self, cells: Tensor, fill: int) -> Tensor:
        rows = cells.new_full(self.mask.shape, fill)
        rows[self.mask.to(cells.device)] = cells[self._real.to(cells.device)]
        return rows

    def to_batch(self, values: Tensor) -> Tensor:
        """Values may be vectors. The batch's padding gets zeros."""
        cells = values.new_zeros(self._real.shape + values.shape[2:])
        cells[self._real.to(values.device)] = values[self.mask.to(values.device)]
        return cells

    def describe(self, unpacking: Unpacking) -> str | None:
        """What to tell the user about this layout, or None for a batch of filler, which shows nothing of its cost."""
        if not (tokens := int(self.mask.sum())):
            return None
        return (
            f"{unpacking.reason}, so each example gets a padded row of its own. The results are the same. In this "
            f"batch {1 - tokens / self.mask.numel():.0%} of the cells are padding, and the model runs on "
            f"{self.mask.numel():,} cells in place of {self._real.numel():,}. {unpacking.remedy}"
        )
