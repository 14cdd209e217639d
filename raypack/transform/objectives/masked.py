"""Masked language modelling, with a number of chosen tokens that is known before the draw."""

import torch
from torch import Tensor

from raypack.core.field import IGNORE, Field
from raypack.core.ragged import Int64Array
from raypack.transform.objectives.draws import DRAW_BITS, draws, is_ordinary, stretches
from raypack.transform.runs import Runs

MASKED_SHARE, RANDOM_SHARE = 0.8, 0.1


def masked(ids: Tensor, runs: Runs, firsts: Int64Array, counts: Int64Array, field: Field) -> tuple[Tensor, Tensor]:
    """The input and the labels. `firsts` has each segment's first counter, and `counts` how many it has chosen."""
    assert field.objective
    counters = runs.count_from(firsts)
    chosen = runs.smallest(draws(counters).add_(~is_ordinary(ids, field), alpha=2**DRAW_BITS), counts)
    originals, own = ids[chosen], counters[chosen]
    fate, size = draws(own + 2**62), field.objective.vocab_size
    special = {token for token in field.special_ids if token < size}
    others = draws(~own) % max(size - len(special), 1)
    for low, high in stretches(special):
        others.add_(others >= low, alpha=high - low + 1)
    fed = torch.where(fate < round((MASKED_SHARE + RANDOM_SHARE) * 2**DRAW_BITS), others, originals)
    fed.masked_fill_(fate < round(MASKED_SHARE * 2**DRAW_BITS), field.objective.tokens[0])
    return ids.index_copy(0, chosen, fed), torch.full_like(ids, IGNORE).index_copy_(0, chosen, originals)
