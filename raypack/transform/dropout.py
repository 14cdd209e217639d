"""Token dropout."""

import torch
from torch import Tensor

from raypack.core.field import Field
from raypack.core.randomness import DRAW_BITS
from raypack.transform.draws import draws, is_ordinary


def noised(input_ids: Tensor, real: Tensor, counters: Tensor, field: Field) -> Tensor:
    """`input_ids` with the field's share of its ordinary tokens replaced."""
    assert field.dropout_id is not None
    dropped = (draws(counters) < round(field.dropout * 2**DRAW_BITS)).logical_and_(real)
    return torch.where(dropped.logical_and_(is_ordinary(input_ids, field)), field.dropout_id, input_ids)
