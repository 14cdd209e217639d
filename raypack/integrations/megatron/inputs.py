"""`raypack.megatron_inputs`: a batch in Megatron's packed format, which it calls `thd`."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch

from raypack.core.field import IGNORE
from raypack.core.ragged import Int64Array, offsets_of, positions
from raypack.errors import ConfigError
from raypack.integrations.transformers.model_inputs import ModelTask
from raypack.transform.runs import upload


def megatron_inputs(batch: Mapping[str, Any], cp_rank: int = 0, cp_size: int = 1) -> dict[str, Any]:
    """Gives a causal batch as the arguments of a Megatron model, or one context-parallel rank's share of them.

    `tokens`, `labels`, `loss_mask`, `position_ids` and `padding_mask` have the shape `[1, tokens]`. The labels are
    shifted, and are -100 where the loss mask is 0. `padding_mask` is true on padding, which routers must leave out.
    `packed_seq_params` is a dict of the arguments of Megatron's `PackedSeqParams`, and describes the whole batch on
    every rank. Context parallelism needs a `layout.segment_multiple` of `2 * cp_size`.
    """
    if not (isinstance(cp_rank, Integral) and isinstance(cp_size, Integral) and 0 <= cp_rank < cp_size):
        raise ConfigError(f"cp_rank must be from 0 to cp_size - 1; got {cp_rank!r} of {cp_size!r}.")
    task = ModelTask(batch)
    if task.source or not (columns := task.target) or (columns.field and columns.field.role != "causal"):
        raise ConfigError("megatron_inputs needs a batch with one causal field.")
    segments = columns["segment_ids"]
    device, parts = segments.device, 2 * cp_size if cp_size > 1 else 1
    padded = _padded_lengths(segments.cpu().numpy())
    field = columns.field if not columns.has("attention_mask") else None
    # Lengths may suit the split by chance, so a dataset that does not promise it is refused at its first batch.
    if (padded % parts).any() or (field and field.segment_multiple % parts):
        key = "layout.length and layout.pad_multiple" if columns.has("attention_mask") else "layout.segment_multiple"
        raise ConfigError(
            f"Context parallelism over {cp_size} ranks cuts each sequence into {parts} equal parts. Write the dataset "
            f"with {key} set to {parts} or a multiple of it, and with padding on the right."
        )
    places = positions(padded)
    labels = columns["labels"].masked_fill(columns["position_ids"] == 0, IGNORE).flatten().roll(-1)
    cells = {"tokens": columns.fed_ids.flatten(), "labels": labels, "position_ids": upload(places, device)}
    cells["padding_mask"] = segments.flatten() == 0
    if cp_size > 1:
        # Under causal attention a late part costs more than an early one, so each rank takes one from either end.
        part = places // (padded // parts).repeat(padded)
        rank_cells = upload(np.flatnonzero((part == cp_rank) | (part == parts - 1 - cp_rank)), device)
        cells = {name: values[rank_cells] for name, values in cells.items()}
    cells["loss_mask"] = (cells["labels"] != IGNORE).to(torch.float32)
    # Transformer Engine turns FlashAttention 2 off if the bounds with and without padding differ. So padding counts as
    # the end of its sequence, where causal attention hides it from the tokens.
    bounds = upload(offsets_of(padded).astype(np.int32), device)
    parameters: dict[str, Any] = {"qkv_format": "thd"}
    for side in ("q", "kv"):
        parameters |= {f"cu_seqlens_{side}": bounds, f"cu_seqlens_{side}_padded": bounds}
        parameters[f"max_seqlen_{side}"] = int(padded.max())
    return {name: values[None] for name, values in cells.items()} | {"packed_seq_params": parameters}


def _padded_lengths(segments: Int64Array) -> Int64Array:
    """Each sequence's cells, with the padding after it. Padding that starts a row is a sequence.

    >>> _padded_lengths(np.array([[1, 0, 2, 2], [0, 0, 0, 0]])).tolist()
    [2, 2, 4]
    """
    begins = np.ones(segments.shape, bool)
    begins[:, 1:] = (segments[:, 1:] != segments[:, :-1]) & (segments[:, 1:] > 0)
    return np.diff(np.flatnonzero(begins), append=segments.size)
