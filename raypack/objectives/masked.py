"""Masked language modelling, with a number of chosen tokens that is known before the draw."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from raypack.core.draw import RowDraw
from raypack.core.field import IGNORE, Column, Field
from raypack.core.ragged import Int64Array, Ragged, stretches
from raypack.core.randomness import DRAW_BITS
from raypack.objectives.denoising import USUAL_RATE, Denoising
from raypack.objectives.setup import ObjectiveSetup

if TYPE_CHECKING:
    from torch import Tensor


MASKS = ("[MASK]", "<mask>", "<MASK>", "<|mask|>")
MASKED_SHARE, RANDOM_SHARE = 0.8, 0.1


@dataclass(frozen=True)
class Masked(Denoising):
    """BERT's objective. Of the chosen tokens, 80% become the mask, 10% a random token, and 10% stay."""

    name = "masked"
    drawn = "masks"
    excluded_keys = ("prompt", "labels", "loss_mask", "dropout")

    vocab_size: int = 0

    @classmethod
    def resolve(cls, setup: ObjectiveSetup) -> Field:
        setup.require_room()
        mask = setup.find_tokens("mask token", 1, [(token,) for token in (setup.mask_token, *MASKS) if token])
        return setup.field_with(cls(setup.asked.rate or USUAL_RATE, mask, setup.vocab_size), mask)

    def usable_tokens(self, field: Field, examples: Ragged) -> Int64Array:
        return examples.lengths - Ragged(np.isin(examples.values, field.special_ids), examples.offsets).sums()

    def count_labels(self, field: Field, segments: Ragged) -> Int64Array:
        """
        >>> Masked(0.25, ()).count_labels(Field("text", 16), Ragged.from_lists([[], [7], [7] * 14])).tolist()
        [0, 1, 4]
        """
        ordinary = self.usable_tokens(field, segments)
        return self.hidden(ordinary, most=ordinary)

    def tensors(self, field: Field, usual: list[Column]) -> list[Column]:
        return [*usual, Column("original_ids", "token", fill=field.pad_id, original_of="input_ids")]

    def draw(self, field: Field, draw: RowDraw) -> dict[str, "Tensor"]:
        runs = draw.runs
        ids, counters = (
            runs.spread(draw.rows.tokens(field).values, field.pad_id),
            runs.count_from(draw.first_counters()),
        )
        ranks = draw.random(counters).add_(~draw.is_ordinary(ids), alpha=2**DRAW_BITS)
        chosen = runs.smallest(ranks, self.label_counts(field, draw.rows))
        originals, chosen_counters = ids[chosen], counters[chosen]

        special = {token for token in field.special_ids if token < self.vocab_size}
        others = draw.random(~chosen_counters) % max(self.vocab_size - len(special), 1)
        for low, high in stretches(special):
            others.add_(others >= low, alpha=high - low + 1)
        fate = draw.random(chosen_counters + 2**62)
        fed = others.where(fate < round((MASKED_SHARE + RANDOM_SHARE) * 2**DRAW_BITS), originals)
        fed.masked_fill_(fate < round(MASKED_SHARE * 2**DRAW_BITS), self.tokens[0])
        labels = ids.new_full(ids.shape, IGNORE).index_copy_(0, chosen, originals)
        return {"input_ids": ids.index_copy(0, chosen, fed), "labels": labels, "original_ids": ids}
