"""A batch as the arguments of a transformers model."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from raypack.core.field import IGNORE, Field, Shape
from raypack.core.ragged import Int64Array
from raypack.errors import ConfigError
from raypack.integrations.transformers.accumulation import check_own_loss, checked_accumulation
from raypack.integrations.transformers.causal import Arrangement, InputFormat, causal_arguments
from raypack.integrations.transformers.encoders import EncoderForm
from raypack.integrations.transformers.step_labels import StepLabels
from raypack.integrations.transformers.trial import ModelRequirements, encoder_form_of, requirements_of, unwrapped
from raypack.transform.batch import Batch

Names = str | Sequence[str] | None
RoleBeside = Literal["decoder", "tags"] | None


def model_inputs(
    batch: Mapping[str, Any],
    field: Names = None,
    *,
    model: Any = None,
    accumulation: int | None = None,
    role: RoleBeside = None,
    decoder_start_id: int | None = None,
) -> dict[str, Any]:
    """Turns a batch into the arguments for `model(**inputs)`. Of several fields, `field` names the one or two to use.

    Given the `model`, they are in the form that it needs, and one that would let examples leak is refused.
    The loss, summed over micro-batches and averaged over ranks, is the mean over the step's trained tokens. Where a
    framework divides each loss by its accumulation steps, give that number as `accumulation`.
    `role` says what stands beside an encoder where a plain dict's columns cannot. `decoder_start_id` is the token
    that the model's decoder starts from, for the cases in docs/transform.md.
    """
    task = ModelTask(batch, field, role)
    inputs = task.arguments(model, decoder_start_id)
    if task.labelled is None:
        return inputs
    scale = checked_accumulation(batch, model, accumulation)
    divisor = task.labelled.divisor(inputs["labels"], scale)
    if task.source is not None:
        return inputs | {"labels": StepLabels.of(inputs["labels"], divisor), "num_items_in_batch": divisor}
    if model is not None:
        needs = task.labelled.requirements_of(model)
        check_own_loss(needs, type(unwrapped(model)).__name__, batch, _number(batch, "dp_size") or 1, scale)
        if not needs.takes_count:
            return inputs
    return inputs | {"num_items_in_batch": divisor}


class ModelTask:
    """The fields that one call of a model takes: an encoder's, one with labels, or both."""

    def __init__(self, batch: Mapping[str, Any], field: Names = None, role: RoleBeside = None) -> None:
        chosen = _choose(_fields(batch), field)
        self.source = next((columns for columns in chosen if columns.is_encoder), None)
        self.target = next((columns for columns in chosen if not columns.is_encoder), None)
        self._role = role

    @property
    def labelled(self) -> "FieldColumns | None":
        """The field whose count weighs the loss, if there is one."""
        return self.target or (self.source if self.source and self.source.own_labels is not None else None)

    @property
    def has_decoder(self) -> bool:
        source, target = self.source, self.target
        if source is None or target is None:
            return source is not None and source.has("decoder_segment_ids")
        return (self._role or _role_beside(source, target)) != "tags"

    def arguments(
        self, model: Any = None, start_id: int | None = None, form: Any = None, own_start: int | None = None
    ) -> dict[str, Any]:
        """With plain labels, and nothing that weighs the loss. `form` and `own_start` stand for an absent model."""
        source, target = self.source, self.target
        if source is None:
            assert target is not None
            form = form or (InputFormat() if model is None else target.requirements_of(model).form)
            if not form.classifier:
                return _causal(target, form)
            if target.field and not target.field.isolate:
                raise ConfigError("A classifier gives one result for a row. Write the dataset with layout.mode: pad.")
            self.source, self.target = replace(target, classified=True), None  # to this model, it is an encoder's field
            return _classifier(self.source, form)
        if target is None:
            if self.has_decoder:
                return _padded_encoder(source) | {"labels": source["labels"], "use_cache": False}
            labels = source.own_labels
            if labels is not None and not source.has("labels"):
                return _padded_encoder(source) | _token_types(source, model) | {"labels": labels}
            return _encoder(source, model, form) | ({} if labels is None else {"labels": labels})
        if not self.has_decoder:
            return _encoder(source, model, form) | _tags(source, target)
        own_start = own_start if model is None else _decoder_start_of(model)
        return _padded_encoder(source) | _decoder(target, start_id, own_start)


def _decoder_start_of(model: Any) -> int | None:
    return getattr(getattr(unwrapped(model), "config", None), "decoder_start_token_id", None)


def class_field(shape: Shape) -> str | None:
    """The value field that a sequence classifier predicts: the only one with classes."""
    names = [name for name, _ in shape.classes if name in shape.values]
    return names[0] if len(names) == 1 else None


def _number(batch: Mapping[str, Any], name: str) -> Any:
    noted = batch.noted(name) if isinstance(batch, Batch) else None
    return torch.as_tensor(batch[name]).item() if noted is None and name in batch else noted


@dataclass(frozen=True)
class FieldColumns:
    """One sequence field's part of a batch."""

    batch: Mapping[str, Any]
    name: str
    prefix: str
    field: Field | None  # unknown for a plain dict
    classified: bool = False  # it is causal, but goes to a sequence classifier

    def requirements_of(self, model: Any) -> ModelRequirements:
        return requirements_of(model, self.arrangement, self.field.pad_id if self.field else None)

    def has(self, column: str) -> bool:
        return self.prefix + column in self.batch

    def __getitem__(self, column: str) -> Tensor:
        # Ray gives int32, and a bucketed batch as [1, rows, width].
        return torch.as_tensor(self.batch[self.prefix + column]).long().flatten(end_dim=-2)

    @property
    def is_encoder(self) -> bool:
        return not self.has("labels") or self.has("label_counts")

    @property
    def own_labels(self) -> Tensor | None:
        """An encoder's: those of its objective, or each row's class."""
        shape = getattr(self.batch, "shape", None)
        if self.classified:
            name = shape and class_field(shape)
            return self.batch[name].masked_fill(self.batch["example_ids"][:, 0] < 0, IGNORE) if name else None
        label = getattr(shape, "label", None)
        return self["labels"] if self.has("labels") else self.batch[label] if label else None

    @property
    def fed_ids(self) -> Tensor:
        return self["noised_input_ids" if self.has("noised_input_ids") else "input_ids"]

    @property
    def is_noised(self) -> bool:
        return self.has("noised_input_ids") and (self.field is None or self.field.dropout > 0)

    @property
    def mask(self) -> Tensor:
        self.require_padding()
        return self["attention_mask"]

    def require_padding(self) -> None:
        if not self.has("attention_mask"):
            raise ConfigError(
                f"Field {self.name or 'input_ids'} is packed, and transformers' classifiers and encoder-decoder "
                "models cannot keep a row's examples apart. Set layout.mode: pad with a bucket section, or give "
                f"{self.prefix}segment_ids to a model that masks by them."
            )

    @property
    def cells(self) -> Tensor:
        """Each cell's segment, and 0 for padding."""
        return self["attention_mask" if self.has("attention_mask") else "segment_ids"]

    @property
    def examples(self) -> Tensor:
        """Each cell's example, counted from 1 in its row, and 0 for padding."""
        segments = self["decoder_segment_ids" if self.has("decoder_segment_ids") else "segment_ids"]
        if not self.has("attention_mask") or self["seq_lengths"].shape[1] == 1:
            return segments
        # The row is one sequence, so only the lengths tell its examples apart.
        numbers = torch.searchsorted(self["seq_lengths"].cumsum(1), self["position_ids"].contiguous(), right=True)
        return (numbers + 1) * segments

    @property
    def safe_mask(self) -> Tensor:
        """A row with nothing to attend to is NaN in some kernels, so filler attends to its own padding."""
        mask = self.mask
        return mask | ~mask.any(dim=1, keepdim=True)

    @property
    def run_lengths(self) -> Int64Array | None:
        """Of the positions, if the host knows them."""
        return self.batch.noted(self.prefix + "position_ids") if isinstance(self.batch, Batch) else None

    @property
    def arrangement(self) -> Arrangement:
        if not self.has("attention_mask"):
            return "packed"
        if self.field:
            return self.batch.shape.pad_side  # type: ignore[attr-defined]
        return "left" if (self.mask.diff(dim=1) > 0).any() else "right"

    def example_divisor(self, own: Tensor, scale: int) -> Tensor | float:
        """As `divisor`, for a mean over examples. `own` is this batch's number of them."""
        count = getattr(self.batch, "rows_in_step", None) if self.classified else _number(self.batch, "num_examples")
        return own.clamp(min=1) if count is None else max(count, 1) / (_number(self.batch, "dp_size") or 1) / scale

    def divisor(self, labels: Tensor, scale: int) -> Tensor | float:
        """DDP divides the ranks' summed gradients by their number, so each divides by its share of the tokens.

        It is never a float tensor, which FSDP would cast: float16 ends at 65,504.
        """
        name = self.prefix * self.has("labels") + "num_trained_tokens"
        count = _number(self.batch, name if name in self.batch else "num_trained_tokens")
        if self.classified:
            count = getattr(self.batch, "rows_in_step", None)
        if count is None:  # its own mean, which a framework is right to divide
            return (labels != IGNORE).sum().clamp(min=1)
        return max(count, 1) / (_number(self.batch, "dp_size") or 1) / scale


def _fields(batch: Mapping[str, Any]) -> list[FieldColumns]:
    shape = getattr(batch, "shape", None)
    if isinstance(shape, Shape):
        return [FieldColumns(batch, field.name, field.prefix, field) for field in shape.fields]
    prefixes = [name.removesuffix("position_ids") for name in batch if name.endswith("position_ids")]
    fields = [FieldColumns(batch, prefix[:-1], prefix, None) for prefix in prefixes if prefix + "input_ids" in batch]
    if not fields:
        raise ConfigError(
            f"model_inputs needs input_ids and position_ids, and the batch has {', '.join(batch) or 'no columns'}. "
            "Take batches from raypack.Loader, or from raypack.dataset in its tensors form."
        )
    return fields


def _choose(fields: list[FieldColumns], wanted: str | Sequence[str] | None) -> list[FieldColumns]:
    """One field, or an encoder and a field with labels."""
    by_name = {columns.name: columns for columns in fields}
    names = list(by_name) if wanted is None or "" in by_name else [wanted] if isinstance(wanted, str) else wanted
    if unknown := [name for name in names if name not in by_name]:
        raise ConfigError(f"The batch has no field {unknown[0]}. It has {', '.join(by_name)}.")
    chosen = [by_name[name] for name in names]
    if len(chosen) > 1 and (drawn := next((own for own in chosen if own.has("label_counts")), None)):
        raise ConfigError(f"Field {drawn.name} has labels of its own. Call model_inputs(batch, {drawn.name!r}).")
    if len(chosen) == 1 and chosen[0].field and chosen[0].field.role == "tags":
        chosen += [columns for columns in fields if columns.is_encoder]
        if len(chosen) != 2:
            raise ConfigError(f"Field {chosen[0].name} holds tags, which need one encoder field to go with them.")
    if len(chosen) != 1 and not any(columns.is_encoder for columns in fields):
        reader = next((own for own in chosen if not own.field or own.field.role == "causal"), chosen[0]).name
        raise ConfigError(
            f"The batch has the fields {', '.join(by_name)}, and all have labels. For an encoder-decoder model or a "
            f"tagger, set fields.{reader}.role: encoder in the job. Otherwise name one, as in "
            f"model_inputs(batch, {fields[0].name!r})."
        )
    if len(chosen) != 1 and sorted(columns.is_encoder for columns in chosen) != [False, True]:
        raise ConfigError(
            f"The batch has the fields {', '.join(by_name)}. Name one, as in model_inputs(batch, {fields[0].name!r}), "
            "or a pair of an encoder and a field with labels."
        )
    return chosen


def _causal(columns: FieldColumns, form: InputFormat) -> dict[str, Any]:
    mask = columns.safe_mask if columns.has("attention_mask") else None
    inputs = causal_arguments(
        form, columns.fed_ids, columns["position_ids"], columns["labels"], mask, columns.run_lengths
    )
    if columns.has("shift_labels") and not form.shifted_labels and not form.virtual_tokens:
        inputs["shift_labels"] = columns["shift_labels"].contiguous().view_as(inputs["labels"])
    return inputs


def _classifier(columns: FieldColumns, form: InputFormat) -> dict[str, Any]:
    inputs = {name: value for name, value in _causal(columns, form).items() if not name.endswith("labels")}
    return inputs if (labels := columns.own_labels) is None else inputs | {"labels": labels}


def _encoder(columns: FieldColumns, model: Any, form: EncoderForm | None) -> dict[str, Any]:
    if columns.has("attention_mask"):
        return _padded_encoder(columns) | _token_types(columns, model)
    if model is None and form is None:
        raise ConfigError(
            f"Field {columns.name or 'input_ids'} is packed, and some encoders cannot keep a row's examples apart. "
            "Give the model to model_inputs or Rows, which try it, or set layout.mode: pad with a bucket section."
        )
    inputs = (form or encoder_form_of(model)).arguments(columns.fed_ids, columns["position_ids"], columns.run_lengths)
    return inputs | _token_types(columns, model)


def _token_types(columns: FieldColumns, model: Any) -> dict[str, Any]:
    """Left out where they are all 0, as RoBERTa's, or the model takes none, as DistilBERT."""
    if not columns.has("pair_offsets") or (columns.field and columns.field.pair and not any(columns.field.pair.types)):
        return {}
    inner = getattr(unwrapped(model), "base_model", None) if model is not None else None
    takes = inspect.signature(inner.forward).parameters if inner is not None else {}
    return (
        {} if "input_ids" in takes and "token_type_ids" not in takes else {"token_type_ids": columns["token_type_ids"]}
    )


def _padded_encoder(columns: FieldColumns) -> dict[str, Any]:
    # No position_ids: T5 takes none, and RoBERTa counts from 2.
    return {"input_ids": columns.fed_ids, "attention_mask": columns.safe_mask}


def _tags(source: FieldColumns, tags: FieldColumns) -> dict[str, Any]:
    own, theirs = source.run_lengths, tags.run_lengths
    if not (torch.equal(source.cells, tags.cells) if own is None or theirs is None else np.array_equal(own, theirs)):
        raise ConfigError(
            f"Field {tags.name} needs one tag for each token of {source.name}, markers included. "
            "Give both the same length, bos and eos."
        )
    return {"labels": tags["labels"]}


def _role_beside(source: FieldColumns, target: FieldColumns) -> str:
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


def _decoder(target: FieldColumns, start_id: int | None, own_start: int | None) -> dict[str, Any]:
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
    explicit = hidden or target.is_noised or start_id is not None
    start_id = own_start if start_id is None else start_id
    explicit |= has_bos and start_id is not None

    if has_bos and (start_id is None or start_id == (field.start_marker[0] if field else int(ids[0, 0]))):
        labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE)
    elif explicit:
        if start_id is None and field is None:
            raise ConfigError(
                f"Field {target.name} has dropout and no BOS, so its decoder needs a start token. "
                "Call model_inputs(batch, model=model), or give decoder_start_id."
            )
        start_id = field.pad_id if field and start_id is None else start_id
        ids = torch.nn.functional.pad(ids[:, :-1], (1, 0), value=start_id)
    return {"labels": labels, "use_cache": False} | ({"decoder_input_ids": ids} if explicit else {})
