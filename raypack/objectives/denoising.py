"""What masked language modelling and span corruption share."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from raypack.core.field import Column, Field
from raypack.core.lists import RowArrays
from raypack.core.ragged import Int64Array, Ragged
from raypack.objectives.setup import NamedObjective

USUAL_RATE = 0.15


@dataclass(frozen=True)
class Denoising(NamedObjective):
    """An objective that hides a share of an encoder's tokens, and stores how many labels each segment gets."""

    roles = ("encoder",)

    rate: float
    tokens: tuple[int, ...]  # the mask token, or the sentinels

    def hidden(self, sizes: Any, most: Any) -> Int64Array:
        """How many of so many tokens are hidden: the rate's share, at least one, and never more than `most`."""
        return np.clip(np.rint(sizes * self.rate).astype(np.int64), 1, most)

    def count_labels(self, field: Field, segments: Ragged) -> Int64Array:
        raise NotImplementedError

    def columns(self, field: Field) -> tuple[Column, ...]:
        return (Column("label_counts", "segment"),)

    def entries(self, field: Field, segments: Ragged) -> dict[str, npt.NDArray[Any]]:
        return {"label_counts": self.count_labels(field, segments)}

    def label_counts(self, field: Field, rows: RowArrays) -> Int64Array:
        return rows.entries(field, "label_counts")
