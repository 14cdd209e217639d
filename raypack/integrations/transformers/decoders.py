"""How an encoder-decoder model makes its decoder's input from the labels."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from raypack.core.columns import IGNORE


@dataclass(frozen=True)
class DecoderForm:
    """The model's rule as plain values, since a DataLoader's workers cannot ask the model.

    >>> DecoderForm(start_id=2, pad_id=1, first="last token").input_ids(torch.tensor([[5, 6, 9, -100]])).tolist()
    [[9, 5, 6, 9]]
    """

    start_id: int | None = None
    pad_id: int | None = None
    first: Literal["start token", "last token"] | None = None  # mBART's is the last; None if the rule is not known

    @classmethod
    def of(cls, model: Any) -> Self:
        """The rule that gives what the model's own `prepare_decoder_input_ids_from_labels` does."""
        config = getattr(model, "config", None)
        start_id, pad_id = (getattr(config, name, None) for name in ("decoder_start_token_id", "pad_token_id"))
        if isinstance(pad_id, int) and hasattr(model, "prepare_decoder_input_ids_from_labels"):
            labels = pad_id + torch.tensor([[5, 6, 7, 8], [9, 4, 0, 0]])
            labels[1, 2:] = IGNORE
            try:
                expected = model.prepare_decoder_input_ids_from_labels(labels=labels.clone())
            except (AttributeError, TypeError, ValueError):  # it has no start token, and says so when it is run
                return cls(start_id)
            for form in (cls(start_id, pad_id, "last token"), cls(start_id, pad_id, "start token")):
                if (start_id is not None or form.first == "last token") and form.input_ids(labels).equal(expected):
                    return form
        return cls(start_id)

    def input_ids(self, labels: Tensor) -> Tensor:
        assert self.pad_id is not None
        ids = labels.masked_fill(labels == IGNORE, self.pad_id)
        if self.first == "last token":
            first = ids.gather(1, ((ids != self.pad_id).sum(1, keepdim=True) - 1).clamp(min=0))
            return torch.cat([first, ids[:, :-1]], dim=1)
        return torch.nn.functional.pad(ids[:, :-1], (1, 0), value=self.start_id)
