"""A batch as the arguments of a transformers model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from raypack.core.field import IGNORE, Field, Shape
from raypack.errors import ConfigError
from raypack.integrations.step_labels import StepLabels


def model_inputs(
    batch: Mapping[str, Any],
    field: str | Sequence[str] | None = None,
    *,
    role: Literal["decoder", "tags"] | None = None,
    decoder_start_id: int | None = None,
) -> dict[str, Any]:
    """The arguments for `model(**inputs)`: for a causal field, an encoder with its decoder or tags, or those named.

    The loss, summed over micro-batches and averaged over ranks, is the mean over the step's trained tokens.
    `role` says what stands beside an encoder where a plain dict's columns cannot. `decoder_start_id` is the token
    that the model's decoder starts from, for the cases in docs/transform.md.
    """
    fields = _fields(batch)
    chosen = _choose(fields, field)
    if len(chosen) == 1:
        (only,) = chosen
        return _causal(only) if only.has("labels") else _encoder(only)
    source, target = sorted(chosen, key=lambda columns: columns.has("labels"))
    inputs = _encoder(source)
    if (role or _role_beside(source, target)) == "tags":
        inputs |= _tags(source, target)
    else:
        inputs |= _decoder(target, decoder_start_id)
    divisor = target.divisor(inputs["labels"])
    return inputs | {"labels": StepLabels.of(inputs["labels"], divisor), "num_items_in_batch": divisor}


@dataclass(frozen=True)
class _Columns:
    """One sequence field's part of a batch."""

    batch: Mapping[str, Any]
    name: str
    prefix: str
    field: Field | None  # unknown for a plain dict

    def has(self, column: str) -> bool:
        return self.prefix + column in self.batch

    def __getitem__(self, column: str) -> Tensor:
        # Ray gives int32, and a bucketed batch as [1, rows, width].
        return torch.as_tensor(self.batch[self.prefix + column]).long().flatten(end_dim=-2)

    @property
    def fed_ids(self) -> Tensor:
        return self["noised_input_ids" if self.has("noised_input_ids") else "input_ids"]

    @property
    def mask(self) -> Tensor:
        if not self.has("attention_mask"):
            raise ConfigError(
                f"Field {self.name or 'input_ids'} is packed, and transformers' encoders and encoder-decoder models "
                "cannot keep a row's examples apart. Set layout.mode: pad with a bucket section, or give "
                f"{self.prefix}segment_ids to a model that masks by them."
            )
        return self["attention_mask"]

    @property
    def safe_mask(self) -> Tensor:
        """A row with nothing to attend to is NaN in some kernels, so filler attends to its own padding."""
        mask = self.mask
        return mask | ~mask.any(dim=1, keepdim=True)

    def divisor(self, labels: Tensor) -> Tensor:
        """DDP divides the ranks' summed gradients by their number, so each divides by its share of the tokens."""
        count = self.batch.get(self.prefix + "num_trained_tokens", self.batch.get("num_trained_tokens"))
        if count is None:
            return (labels != IGNORE).sum().clamp(min=1)
        return torch.as_tensor(count).clamp(min=1) / self.batch.get("dp_size", 1)


def _fields(batch: Mapping[str, Any]) -> list[_Columns]:
    shape = getattr(batch, "shape", None)
    if isinstance(shape, Shape):
        return [_Columns(batch, field.name, field.prefix, field) for field in shape.fields]
    prefixes = [name.removesuffix("position_ids") for name in batch if name.endswith("position_ids")]
    fields = [_Columns(batch, prefix[:-1], prefix, None) for prefix in prefixes if prefix + "input_ids" in batch]
    if not fields:
        raise ConfigError(
            f"model_inputs needs input_ids and position_ids, and the batch has {', '.join(batch) or 'no columns'}. "
            "Take batches from raypack.Loader, or from raypack.dataset in its tensors form."
        )
    return fields


def _choose(fields: list[_Columns], wanted: str | Sequence[str] | None) -> list[_Columns]:
    """One field, or an encoder and a field with labels."""
    by_name = {columns.name: columns for columns in fields}
    names = list(by_name) if wanted is None or "" in by_name else [wanted] if isinstance(wanted, str) else wanted
    if unknown := [name for name in names if name not in by_name]:
        raise ConfigError(f"The batch has no field {unknown[0]}. It has {', '.join(by_name)}.")
    chosen = [by_name[name] for name in names]
    if len(chosen) == 1 and chosen[0].field and chosen[0].field.role == "tags":
        chosen += [columns for columns in fields if not columns.has("labels")]
        if len(chosen) != 2:
            raise ConfigError(f"Field {chosen[0].name} holds tags, which need one encoder field to go with them.")
    if len(chosen) != 1 and sorted(columns.has("labels") for columns in chosen) != [False, True]:
        raise ConfigError(
            f"The batch has the fields {', '.join(by_name)}. Name one, as in model_inputs(batch, {fields[0].name!r}), "
            "or a pair of an encoder and a field with labels."
        )
    return chosen


def _causal(columns: _Columns) -> dict[str, Any]:
    position_ids = columns["position_ids"]
    # The model shifts whole rows, so a label on a segment's first token would fall to the segment before it.
    labels = columns["labels"].masked_fill(position_ids == 0, IGNORE)
    inputs = {
        "input_ids": columns.fed_ids,
        "position_ids": position_ids,
        "labels": labels,
        "num_items_in_batch": columns.divisor(labels),
        # With a cache or an attention_mask, transformers ignores restarting positions and lets segments leak.
        "use_cache": False,
    }
    if columns.has("shift_labels"):
        inputs["shift_labels"] = columns["shift_labels"].contiguous()
    if columns.has("attention_mask"):
        return inputs | {"attention_mask": columns.safe_mask}
    starts = (position_ids.flatten() == 0).nonzero().flatten()
    bounds = torch.cat([starts, starts.new_full((1,), position_ids.numel())]).int()
    longest = int(position_ids.max()) + 1
    return inputs | {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


def _encoder(columns: _Columns) -> dict[str, Any]:
    # No position_ids: T5 takes none, and RoBERTa counts from 2.
    return {"input_ids": columns.fed_ids, "attention_mask": columns.safe_mask}


def _tags(source: _Columns, tags: _Columns) -> dict[str, Any]:
    if not torch.equal(source.mask, tags.mask):
        raise ConfigError(
            f"Field {tags.name} needs one tag for each token of {source.name}, markers included. "
            "Give both the same length, bos and eos."
        )
    return {"labels": tags["labels"]}


def _role_beside(source: _Columns, target: _Columns) -> str:
    if target.field:
        return target.field.role
    if not torch.equal(source.mask, target.mask):
        return "decoder"
    if ((target["labels"] == target.fed_ids) | (target.mask == 0)).all():
        return "tags"  # a decoder would be given the same arguments
    raise ConfigError(
        f"The columns do not show whether {target.name} is a decoder or tags. "
        'Call model_inputs(batch, role="decoder") or role="tags".'
    )


def _decoder(target: _Columns, start_id: int | None) -> dict[str, Any]:
    # A decoder's first token follows its start token directly, so any padding moves to the right.
    mask = target.mask
    order = (torch.arange(mask.shape[1], device=mask.device) + mask.argmax(dim=1, keepdim=True)) % mask.shape[1]
    ids, labels, mask = (cells.gather(1, order) for cells in (target.fed_ids, target["labels"], mask))

    if field := target.field:
        has_bos, hidden = bool(field.start_marker), field.masked or len(field.start_marker) > 1
    else:
        untrained = (labels == IGNORE) & (mask == 1)
        has_bos, hidden = bool(untrained[:, 0].any()), bool(untrained[:, 1:].any())
    # Left alone, the model makes its decoder's input from the labels. That would lose noise and untrained tokens.
    explicit = hidden or target.has("noised_input_ids") or start_id is not None

    if has_bos and (start_id is None or start_id == (field.start_marker[0] if field else int(ids[0, 0]))):
        labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE)
    elif explicit:
        if start_id is None and field is None:
            raise ConfigError(
                f"Field {target.name} has dropout and no BOS, so its decoder needs a start token. "
                "Call model_inputs(batch, decoder_start_id=model.config.decoder_start_token_id)."
            )
        start_id = field.pad_id if field and start_id is None else start_id
        ids = torch.nn.functional.pad(ids[:, :-1], (1, 0), value=start_id)
    return {"labels": labels, "use_cache": False} | ({"decoder_input_ids": ids} if explicit else {})
