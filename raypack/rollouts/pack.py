"""`raypack.pack` and `raypack.unpack`: one step's examples, such as RL rollouts, packed in memory."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from raypack.core.field import Field, Shape
from raypack.core.ragged import Ragged, list_array, offsets_of
from raypack.errors import ConfigError
from raypack.load.ranks import Placement
from raypack.order.micro_batches import plan_micro_batches
from raypack.rollouts.examples import Rollouts
from raypack.transform.batch import Batch, BatchCuts
from raypack.transform.columns import SOURCE_ID
from raypack.transform.tensors import Transform


def pack(
    examples: Sequence[Mapping[str, Any]],
    max_tokens: int = 8192,
    dp_rank: int | None = None,
    dp_size: int | None = None,
    *,
    values: Collection[str] = (),
) -> list[Batch]:
    """Packs one step's examples, and gives this rank's micro-batches, on the CPU and with the Loader's keys.

    An example is a dict with `input_ids`, optionally `labels` or a mask, and any other numbers or per-token lists.
    Its id is its place in the list. Every rank must pass the same examples. Each then works out the same plan, and gets
    equally many micro-batches, each of which is one row of at most `max_tokens`. `dp_rank` and `dp_size` default to
    those of Ray Train or torchrun.

    A mask is named `loss_mask`, `completion_mask`, `assistant_masks`, `assistant_mask`, `response_mask` or
    `action_mask`. If there is none, another list of zeros and ones is an error. `values` lists the keys that are no
    masks, whatever they hold and whatever their names.
    """
    if not isinstance(max_tokens, Integral) or isinstance(max_tokens, bool) or not 2 <= max_tokens < 2**31:
        raise ConfigError(f"max_tokens must be a whole number from 2 on; got {max_tokens!r}.")
    rank, ranks = Placement(0 if dp_rank is None and dp_size == 1 else dp_rank, dp_size).world
    rollouts = Rollouts(examples, max_tokens, [values] if isinstance(values, str) else list(values))
    bins = plan_micro_batches(rollouts.lengths, max_tokens, ranks)[rank]
    filled = [own for own in bins if len(own)]
    chosen, rows = np.concatenate(bins), offsets_of(list(map(len, filled)))
    cells = offsets_of(rollouts.lengths[chosen])[rows]

    ids, labels, per_token = rollouts.tokens(chosen)
    columns = {
        "input_ids": Ragged(ids, cells).to_arrow(),
        "labels": Ragged(labels, cells).to_arrow(),
        "seq_lengths": Ragged(rollouts.lengths[chosen], rows).to_arrow(),
        "example_ids": Ragged(chosen, rows).to_arrow(),
        SOURCE_ID: pa.array(np.zeros(len(filled), np.int64)),
    }
    columns |= {key.name: Ragged(flat, cells * (key.size or 1)).to_arrow() for key, flat in per_token.items()}
    columns |= {name: list_array(array.take(chosen), rows) for name, array in rollouts.values.items()}
    field = Field("input_ids", max_tokens, masked=True, per_token=tuple(per_token))
    shape = Shape((field,), tuple(rollouts.values), pad_to="longest")
    edges, ones = np.minimum(np.arange(len(bins) + 1), len(filled)), np.ones(len(bins), np.int64)
    groups = Transform(shape, seed=0).batches(pa.table(columns), BatchCuts(edges, ones, ones))
    batches = [batch for group in groups for batch in group]

    counts = {
        "num_trained_tokens": rollouts.trained.sum(),
        "num_examples": (rollouts.trained > 0).sum(),
        "dp_size": ranks,
    }
    for batch in batches:
        batch.update({name: torch.tensor(int(count)) for name, count in counts.items()})
        batch["last_in_step"], batch.micro_batches = torch.tensor(batch is batches[-1]), len(batches)
        # With these, `model_inputs` need read nothing back once the batch has been moved to a GPU.
        for name, count in counts.items():
            batch.note(name, int(count))
        lengths = batch["seq_lengths"][0].numpy()
        batch.note("position_ids", lengths if lengths.any() else np.array([batch["input_ids"].shape[1]]))
    return batches


def unpack(tensor: Tensor, batch: Mapping[str, Any], field: str | None = None) -> dict[int, Tensor]:
    """Cuts a `[rows, width, ...]` tensor into its examples' parts, by example id, without padding.

    The batch is from `pack` or from a Loader. If it has several sequence fields, `field` names the tensor's. Gradients
    flow through the parts. The pieces of a split example that are in this batch are joined.
    """
    prefix = "" if field is None or "segment_ids" in batch else f"{field}_"
    if f"{prefix}segment_ids" not in batch:
        names = [name.removesuffix("_segment_ids") for name in batch if name.endswith("_segment_ids")]
        raise ConfigError(f"unpack needs a batch's segment_ids. Give `field` as one of: {', '.join(names) or 'none'}.")
    segments = batch[f"{prefix}segment_ids"]
    if tensor.shape[:2] != segments.shape:
        raise ConfigError(f"unpack needs a tensor of the shape {[*segments.shape]} and more; got {[*tensor.shape]}.")
    ids, lengths = batch["example_ids"].tolist(), batch[f"{prefix}seq_lengths"].tolist()
    offsets = batch.get(f"{prefix}example_offsets", torch.zeros_like(batch["example_ids"])).tolist()
    sources = batch["source_ids"].tolist() if "source_ids" in batch else [0] * len(ids)
    pieces: dict[int, dict[tuple[int, int], Tensor]] = {}
    for row, real in enumerate((segments > 0).to(tensor.device)):
        parts = tensor[row][real].split(lengths[row])
        for example, offset, part in zip(ids[row], offsets[row], parts, strict=True):
            own = pieces.setdefault(example, {}) if example >= 0 else {}
            if any(source != sources[row] or start == offset for source, start in own):
                raise ConfigError(
                    f"Two examples in this batch have the id {example}, as a mixture's can. Go by segment_ids instead."
                )
            own[sources[row], offset] = part
    return {
        example: torch.cat([own[key] for key in sorted(own)]) if len(own) > 1 else next(iter(own.values()))
        for example, own in pieces.items()
    }
