"""Random numbers from a hash, in integer arithmetic alone, so that every device gives the same."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from raypack.core.field import Field
from raypack.core.lists import RowArrays
from raypack.core.ragged import Int64Array, Ragged, stretches
from raypack.core.randomness import DRAW_BITS, GOLDEN, MULTIPLIERS, SHIFTS, hashed, key
from raypack.transform.columns import NOISE_KEY, STORED_SEED
from raypack.transform.runs import Runs, upload

CACHE_CELLS = 1 << 15  # the hash takes some twenty passes, so a CPU takes as much at a time as its cache holds


@dataclass(frozen=True)
class Draw:
    """What an objective makes one sequence's tensors from: some rows, where their cells lie, and random numbers."""

    field: Field
    rows: RowArrays
    runs: Runs
    boundaries: dict[str, Tensor]  # segment_ids, position_ids and, when padding, attention_mask
    seed: int
    epoch: int

    def first_counters(self) -> Int64Array:
        """The counter of each segment's first token. The tokens after it count on from there, as for dropout."""
        ids, objective = self.rows["example_ids"], self.field.objective
        fixed = objective.fixed_seed
        if fixed is None and STORED_SEED in self.rows.names and len(self.rows.table):
            fixed = int(self.rows.table[STORED_SEED][0].as_py())
        occasion: tuple[int | str, int | str] = (self.seed, self.epoch) if fixed is None else (fixed, 0)
        salts: Int64Array | int = 0
        if fixed is None and NOISE_KEY in self.rows.names:
            salts, occasion = self.rows.table[NOISE_KEY].to_numpy().repeat(ids.lengths), (self.seed, "mixture")
        purpose = key(objective.name, *occasion, self.field.prefix)
        return first_counters(purpose, ids.values ^ salts) + self.rows.example_offsets(self.field)

    def random(self, counters: Tensor) -> Tensor:
        """A number of DRAW_BITS bits for each counter."""
        return draws(counters)

    def is_ordinary(self, input_ids: Tensor) -> Tensor:
        return is_ordinary(input_ids, self.field)

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        return upload(array, self.runs.device)

    def runs_of(self, lengths: Int64Array) -> Runs:
        """Runs of these lengths, one after another without padding."""
        return Runs(Ragged(lengths, np.array([0, len(lengths)])), int(lengths.sum()), device=self.runs.device)


def first_counters(purpose: int, ids: Int64Array) -> Int64Array:
    """The first counter of each example or batch, with room to count on from there."""
    return (hashed(purpose, ids) >> np.uint64(2)).astype(np.int64)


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


def _signed(bits: int) -> int:
    """torch has little arithmetic on uint64, and int64 products wrap to the same bits."""
    return bits - 2**64 if bits >= 2**63 else bits


def _shifted_right(bits: Tensor, shift: int) -> Tensor:
    return (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)
