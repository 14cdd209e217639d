"""A prefix tree, from `pack(share_prefixes=True)`, as the arguments of a model."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

ATTENTIONS = ("sdpa", "eager", "flex_attention")  # those that take any mask
# For each type of layer that sees only some of the tokens before a token: the setting that says how many.
REACH_SETTINGS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


@dataclass(frozen=True)
class TreeForm:
    """The masks in which a model takes a tree. It uses a finished mask as it is, so any window has to be in it."""

    attention: str
    reaches: tuple[tuple[str, int | None], ...]  # each type of layer, with its window or the size of its chunks
    by_layer_type: bool  # it takes a dict of masks, and not the only one
    flat: ClassVar[bool] = False
    cu_seq_lens: ClassVar[bool] = False

    def arguments(self, input_ids: Tensor, position_ids: Tensor, ends: Tensor, dtype: torch.dtype) -> dict[str, Any]:
        """All rows are trees of one shape. `ends` has, for each node, the first node after its subtree."""
        masks = {
            kind: self._mask(partial(_sees, ends, position_ids[0], kind, reach), input_ids, dtype)
            for kind, reach in self.reaches
        }
        mask = masks if self.by_layer_type else next(iter(masks.values()))
        return {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": mask, "use_cache": False}

    def _mask(self, sees: Any, input_ids: Tensor, dtype: torch.dtype) -> Any:
        (rows, nodes), device = input_ids.shape, input_ids.device
        if self.attention == "flex_attention":
            from torch.nn.attention.flex_attention import create_block_mask

            return create_block_mask(lambda row, head, query, key: sees(query, key), rows, None, nodes, nodes, device)
        numbers = torch.arange(nodes, device=device)
        mask = sees(numbers[:, None], numbers[None, :])
        if self.attention == "eager":  # it adds the mask to its scores
            mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)
        return mask.expand(rows, 1, nodes, nodes)


def _sees(ends: Tensor, positions: Tensor, kind: str, reach: int | None, query: Tensor, key: Tensor) -> Tensor:
    """Whether a node attends to another: to itself and its ancestors, as far as the layer reaches."""
    is_ancestor = (key <= query) & (query < ends[key])
    if reach is None:
        return is_ancestor
    if kind == "chunked_attention":
        return is_ancestor & (positions[query] // reach == positions[key] // reach)
    return is_ancestor & (positions[key] > positions[query] - reach)


def tree_forms(config: Any) -> list[TreeForm]:
    """The forms to try, in order. There are none if a layer is no attention, or if its kernel takes no mask."""
    attention = getattr(config, "_attn_implementation", None)
    set_kinds = [kind for kind, setting in REACH_SETTINGS.items() if getattr(config, setting, None)]
    kinds = list(dict.fromkeys(getattr(config, "layer_types", None) or set_kinds[:1] or ["full_attention"]))
    if attention not in ATTENTIONS or not set(kinds) <= {"full_attention", *REACH_SETTINGS}:
        return []
    reaches = tuple((kind, getattr(config, REACH_SETTINGS[kind]) if kind in set_kinds else None) for kind in kinds)
    return [TreeForm(attention, reaches, by_type) for by_type in ([False, True] if len(kinds) == 1 else [True])]
