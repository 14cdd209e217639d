"""Packed rows as an encoder's arguments, in each of the forms that may keep their examples apart."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from raypack.core.ragged import Int64Array
from raypack.integrations.transformers.causal import flash_arguments
from raypack.integrations.transformers.unpacking import Unpacking


@dataclass(frozen=True)
class EncoderForm:
    """The arguments in which an encoder takes packed rows."""

    first_position: int = 0  # RoBERTa counts on from its pad id
    mask: torch.dtype | None = None  # of a block mask: bool, or a float type to be added to the scores
    window: int | None = None  # how far a token sees in the model's sliding layers
    unpacking: Unpacking | None = None  # if it needs a padded row for each segment
    flat: ClassVar[bool] = False

    @property
    def cu_seq_lens(self) -> bool:
        return self.mask is None

    def arguments(
        self, input_ids: Tensor, position_ids: Tensor, run_lengths: Int64Array | None = None
    ) -> dict[str, Any]:
        inputs = {"input_ids": input_ids, "position_ids": position_ids + self.first_position}
        if self.mask is None:
            return inputs | flash_arguments(position_ids, run_lengths)
        runs = (position_ids == 0).cumsum(1)
        blocks = runs[:, None, :, None] == runs[:, None, None, :]
        if self.window is None:
            return inputs | {"attention_mask": self._typed(blocks)}
        # A model takes a finished mask as it is, so the window has to be in it.
        masks = {"full_attention": blocks, "sliding_attention": blocks.tril(self.window).triu(-self.window)}
        return inputs | {"attention_mask": {kind: self._typed(mask) for kind, mask in masks.items()}}

    def _typed(self, allowed: Tensor) -> Tensor:
        assert self.mask is not None
        if self.mask == torch.bool:
            return allowed
        return torch.zeros_like(allowed, dtype=self.mask).masked_fill_(~allowed, torch.finfo(self.mask).min)


def encoder_forms(config: Any, dtype: torch.dtype, longest: int) -> list[list[EncoderForm]]:
    """Groups of forms, in the order in which they are tried. Those in one group differ only in their positions."""
    after_pad = (getattr(config, "pad_token_id", None) or 0) + 1
    # On a GPU, a position that the model has no embedding for would end the process.
    fits = after_pad + longest <= (getattr(config, "max_position_embeddings", None) or after_pad + longest)
    window = getattr(config, "sliding_window", None) or None
    masks = [(None, None), (torch.bool, window), (dtype, window)]
    return [[EncoderForm(first, *mask) for first in ([0, after_pad] if fits else [0])] for mask in masks]
