"""T5's span corruption. The host knows every count, and the device draws where the spans lie."""

import numpy as np
import torch
from torch import Tensor

from raypack.core.field import Field
from raypack.core.ragged import Int64Array, Ragged, offsets_of, positions
from raypack.transform.objectives.draws import DRAW_BITS, draws
from raypack.transform.runs import Runs, upload


class Spans:
    """One draw for some segments. `firsts` has each one's first counter. Results are joined, without padding."""

    def __init__(self, segments: Ragged, firsts: Int64Array, field: Field, device: torch.device) -> None:
        assert field.spans
        self._field, self._device, self._ids = field, device, upload(segments.values, device).long()
        texts = segments.lengths - field.markers
        self._noise, self._counts = noise, counts = field.spans.chosen(texts), field.spans.spans(texts)
        numbers, owners = positions(counts), np.arange(len(counts)).repeat(counts)
        self._owners = owners
        self.sentinels = self._up(np.array(field.spans.tokens, np.int64)[numbers])

        # Each segment's kept tokens, and then its noise, are cut into parts after cells drawn at random.
        sizes = np.c_[texts - noise, noise] * (counts > 0)[:, None]
        edges, parts = offsets_of(sizes.ravel()), counts.repeat(2)
        runs = Runs(Ragged(sizes.ravel(), np.array([0, sizes.size])), int(edges[-1]), device=device)
        lasts = self._up(edges[1:][parts > 0] - 1)
        ranks = draws(runs.count_from(np.c_[firsts, firsts + sizes[:, 0]].ravel())).index_fill_(0, lasts, 2**DRAW_BITS)
        ends = torch.cat([lasts.new_full((1,), -1), runs.smallest(ranks, np.maximum(parts - 1, 0)), lasts])
        lengths, kept_at = ends.sort().values.diff(), 2 * offsets_of(counts)[owners] + numbers
        kept, self.lengths = lengths[self._up(kept_at)], lengths[self._up(kept_at + counts[owners])]
        skipped = segments.offsets[:-1] + len(field.start_marker) - edges[:-1:2]
        self.starts = (kept + self.lengths).cumsum(0) - self.lengths + self._up(skipped[owners])

    def inputs(self) -> Tensor:
        removed = (self.lengths - 1).cumsum(0)
        size = len(self._ids) - int((self._noise - self._counts).sum())
        return self._copied(size, self.starts - removed + self.lengths - 1, removed)

    def targets(self) -> Tensor:
        marker = np.array(self._field.end_marker, np.int64)
        ends = np.cumsum(self._noise + self._counts + len(marker))
        places = (self.lengths + 1).cumsum(0) - self.lengths - 1 + self._up(self._owners * len(marker))
        cells = self._copied(int(ends.max(initial=0)), places, self.starts - places - 1)
        last = (ends[:, None] - len(marker) + np.arange(len(marker))).ravel()
        return cells.index_copy_(0, self._up(last), self._up(np.tile(marker, len(ends))))

    def _copied(self, size: int, places: Tensor, shifts: Tensor) -> Tensor:
        """A sentinel at each place. The cells after it copy the ids that lie its shift further on."""
        steps = self._ids.new_ones(size).index_add_(0, places, shifts.diff(prepend=shifts.new_zeros(1)))
        return self._ids[(steps.cumsum(0) - 1).clamp_(0, len(self._ids) - 1)].index_copy_(0, places, self.sentinels)

    def _up(self, numbers: Int64Array) -> Tensor:
        return upload(numbers, self._device)
