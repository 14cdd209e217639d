"""Turns causal rows into a model's arguments, in each of the formats that models take."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from raypack.core.field import IGNORE, Shape
from raypack.core.ragged import Int64Array, offsets_of
from raypack.integrations.transformers.unpacking import Unpacking
from raypack.transform.runs import upload

Arrangement = Literal["packed", "right", "left"]  # packed, or padded on that side


def arrangement_of(shape: Shape) -> Arrangement:
    return "packed" if shape.isolates else shape.pad_side


@dataclass(frozen=True)
class InputFormat:
    """The set of arguments in which a model takes causal rows."""

    position_ids: bool = True
    cu_seq_lens: bool = True  # for flash and linear attention
    seq_idx: bool = False  # for convolutions and state-space layers
    flat: bool = False  # all rows as one
    position_axes: int | None = None  # as in Qwen2.5-VL: the text's positions, and three for rotating
    shifted_labels: bool = False  # the model does not shift them itself
    virtual_tokens: bool = False  # the model puts tokens of its own before a row's, as in prompt tuning
    classifier: bool = False  # the model gives one result for a row, so its label is the row's class
    few_outputs: bool = False  # it gives scores for each token, but not one for each id of the vocabulary
    unpacking: Unpacking | None = None  # if it needs a padded row for each segment

    def for_padded_rows(self) -> "InputFormat":
        """The format in which the same model takes rows that are padded on the right."""
        return replace(self, position_ids=False, position_axes=None, flat=False)


# Groups of forms, in the order in which they are tried. Those in one group differ only in their positions.
FORMS: dict[Arrangement, list[list[InputFormat]]] = {
    "packed": [
        [InputFormat()],
        [InputFormat(seq_idx=True)],
        [InputFormat(seq_idx=True, flat=True)],
        [InputFormat(flat=True)],
        [InputFormat(position_axes=4)],
        [InputFormat(cu_seq_lens=False)],
        [InputFormat(cu_seq_lens=False, seq_idx=True)],
    ],
    "right": [[InputFormat(position_ids=False)]],  # a model's own count is right, wherever it starts
    "left": [[InputFormat(), InputFormat(position_ids=False)]],
}


def causal_arguments(
    form: InputFormat,
    input_ids: Tensor,
    position_ids: Tensor,
    labels: Tensor,
    attention_mask: Tensor | None,
    run_lengths: Int64Array | None = None,
) -> dict[str, Any]:
    """Rows without a mask are packed. Given the lengths of the positions' runs, nothing is read from the device."""
    # The model shifts whole rows, so a label on a segment's first token would fall to the segment before it.
    labels = labels.masked_fill(position_ids == 0, IGNORE)
    if form.shifted_labels:
        labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE)
    cells = {"input_ids": input_ids, "position_ids": position_ids, "labels": labels}
    if not form.position_ids:
        del cells["position_ids"]
    if attention_mask is not None:
        cells["attention_mask"] = attention_mask
    elif form.seq_idx:
        cells["seq_idx"] = ((position_ids == 0).flatten().cumsum(0) - 1).int().view_as(position_ids)
    # With a cache or an attention_mask, transformers ignores restarting positions and lets segments leak.
    inputs: dict[str, Any] = {name: rows.reshape(1, -1) if form.flat else rows for name, rows in cells.items()}
    inputs["use_cache"] = False
    if form.position_axes:
        inputs["position_ids"] = position_ids.repeat(form.position_axes, 1, 1)
    if attention_mask is None and form.cu_seq_lens:
        inputs |= flash_arguments(position_ids, run_lengths)
    return inputs


def flash_arguments(position_ids: Tensor, run_lengths: Int64Array | None) -> dict[str, Any]:
    if run_lengths is None:
        run_lengths = np.diff(np.flatnonzero(position_ids.cpu().numpy() == 0), append=position_ids.numel())
    bounds = upload(offsets_of(run_lengths[run_lengths > 0]).astype(np.int32), position_ids.device)
    longest = int(run_lengths.max())
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


def for_trained_places(inputs: dict[str, Any]) -> dict[str, Any]:
    """Adds the argument that limits the logits to the places that predict a label in any row."""
    next_tokens = torch.nn.functional.pad(inputs["labels"][:, 1:], (0, 1), value=IGNORE)
    predicts = (next_tokens != IGNORE).any(dim=0)
    predicts[0] |= ~predicts.any()  # a batch with nothing to train on still needs a gradient
    places = predicts.nonzero()[:, 0]
    labels = next_tokens[:, places].contiguous()
    return inputs | {"labels": labels, "shift_labels": labels, "logits_to_keep": places}
