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
from raypack.order.prefixes import plan_shared_micro_batches, prefix_tree
from raypack.rollouts.examples import Coverage, Rollouts
from raypack.transform.batch import Batch, BatchCuts
from raypack.transform.columns import SOURCE_ID, TREE_CELLS, TREE_ENDS, TREE_NODES
from raypack.transform.tensors import Transform


def pack(
    examples: Sequence[Mapping[str, Any]],
    max_tokens: int = 8192,
    dp_rank: int | None = None,
    dp_size: int | None = None,
    *,
    values: Collection[str] | Mapping[str, Coverage] = (),
    share_prefixes: bool = False,
    segment_multiple: int = 1,
) -> list[Batch]:
    """Packs one step's examples, and gives this rank's micro-batches, on the CPU and with the Loader's keys.

    An example is a dict with `input_ids`, optionally `labels` or a mask, and any other numbers or per-token lists.
    Its id is its place in the list. Every rank must pass the same examples. Each then works out the same plan, and gets
    equally many micro-batches, each of which is one row of at most `max_tokens`. `dp_rank` and `dp_size` default to
    those of Ray Train or torchrun.

    A mask is named `loss_mask`, `completion_mask`, `assistant_masks`, `assistant_mask`, `response_mask` or
    `action_mask`. If there is none, another list of zeros and ones is an error. `values` lists the keys that are no
    masks, whatever they hold and whatever their names. As a dict, it also says what each list has an entry for: every
    `token`, the `trained` ones, the `completion`, which is the last tokens, or the `example` as a whole.

    With `share_prefixes`, `log_probabilities`, `step_loss` and `token_logits` compute the tokens that examples begin
    with only once, and `max_tokens` counts those that are computed. `segment_multiple` pads each example to a multiple.
    """
    if not isinstance(max_tokens, Integral) or isinstance(max_tokens, bool) or not 2 <= max_tokens < 2**31:
        raise ConfigError(f"max_tokens must be a whole number from 2 on; got {max_tokens!r}.")
    if not isinstance(segment_multiple, Integral) or not 1 <= segment_multiple <= max_tokens:
        raise ConfigError(f"segment_multiple must be a whole number from 1 to max_tokens; got {segment_multiple!r}.")
    rank, ranks = Placement(0 if dp_rank is None and dp_size == 1 else dp_rank, dp_size).world
    usable = int(max_tokens - max_tokens % segment_multiple)
    names = [values] if isinstance(values, str) else values
    rollouts = Rollouts(examples, usable, dict(names) if isinstance(names, Mapping) else dict.fromkeys(names))
    if share_prefixes:
        bins = plan_shared_micro_batches(rollouts.ids, usable, ranks)[rank]
    else:
        bins = plan_micro_batches(-(-rollouts.lengths // segment_multiple) * segment_multiple, usable, ranks)[rank]
    bins.sort(key=lambda numbers: not len(numbers))  # filler comes last
    filled = [numbers for numbers in bins if len(numbers)]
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
    longest = int((rollouts.lengths + segment_multiple).sum()) if share_prefixes else max_tokens
    field = Field("input_ids", longest, masked=True, per_token=tuple(per_token), segment_multiple=int(segment_multiple))
    shape = Shape((field,), tuple(rollouts.values), pad_to="longest")
    edges, ones = np.minimum(np.arange(len(bins) + 1), len(filled)), np.ones(len(bins), np.int64)
    groups = Transform(shape, seed=0).batches(pa.table(columns), BatchCuts(edges, ones, ones))
    batches = [batch for group in groups for batch in group]

    counts = {
        "num_trained_tokens": rollouts.trained.sum(),
        "num_examples": (rollouts.trained > 0).sum(),
        "dp_size": ranks,
    }
    for batch, numbers in zip(batches, bins, strict=True):
        batch.update({name: torch.tensor(int(count)) for name, count in counts.items()})
        batch["last_in_step"], batch.micro_batches = torch.tensor(batch is batches[-1]), len(batches)
        for name, entry_shape in rollouts.entry_shapes.items():
            batch[name] = batch[name].unflatten(2, entry_shape)
        if share_prefixes:
            batch.update(_tree_entries(batch, [rollouts.ids[number] for number in numbers], segment_multiple))
            batch.most_nodes = int(max_tokens)
    return batches


def _tree_entries(batch: Batch, examples: list[np.ndarray], multiple: int) -> dict[str, Tensor]:
    """The nodes are padded to the multiple with copies of the first token, each of which sees only itself."""
    tree, real = prefix_tree(examples), np.flatnonzero(batch["segment_ids"][0].numpy())
    size = -(-max(len(tree.ends), 1) // multiple) * multiple
    nodes, cells = np.zeros(batch["input_ids"].shape[1], np.int64), np.zeros(size, np.int64)
    nodes[real], cells[tree.nodes] = tree.nodes, real
    ends = np.concatenate([tree.ends, np.arange(len(tree.ends), size) + 1])
    return {
        name: torch.from_numpy(entry)[None]
        for name, entry in [(TREE_NODES, nodes), (TREE_CELLS, cells), (TREE_ENDS, ends)]
    }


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
            example_pieces = pieces.setdefault(example, {}) if example >= 0 else {}
            if any(source != sources[row] or start == offset for source, start in example_pieces):
                raise ConfigError(
                    f"Two examples in this batch have the id {example}, as a mixture's can. Go by segment_ids instead."
                )
            example_pieces[sources[row], offset] = part
    return {
        example: torch.cat([example_pieces[key] for key in sorted(example_pieces)])
        if len(example_pieces) > 1
        else next(iter(example_pieces.values()))
        for example, example_pieces in pieces.items()
    }
