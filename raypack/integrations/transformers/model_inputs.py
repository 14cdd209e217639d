"""A batch as the arguments of a transformers model."""

import enum
import inspect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from raypack.core.field import IGNORE, Field, Shape
from raypack.core.ragged import Int64Array
from raypack.errors import ConfigError
from raypack.integrations.transformers.accumulation import check_own_loss, checked_accumulation
from raypack.integrations.transformers.causal import Arrangement, InputFormat, causal_arguments
from raypack.integrations.transformers.encoders import EncoderForm
from raypack.integrations.transformers.model_fit import check_classes, check_data_ranks
from raypack.integrations.transformers.step_labels import StepLabels
from raypack.integrations.transformers.trial import ModelRequirements, encoder_form_of, requirements_of, unwrapped
from raypack.integrations.transformers.unpacking import PaddedRows, Unpacking
from raypack.transform.batch import info_of, noted

log = logging.getLogger(__name__)

Names = str | Sequence[str] | None
RoleBeside = Literal["decoder", "tags"] | None


class NotGiven(enum.Enum):
    """The default of `model`, since an explicit None says that the caller keeps packed examples apart."""

    MODEL = enum.auto()

    def __repr__(self) -> str:
        return "<not given>"


_told_of_padding: WeakSet[Any] = WeakSet()  # the models whose unpacking has been logged


def model_inputs(
    batch: Mapping[str, Any],
    field: Names = None,
    *,
    model: Any = NotGiven.MODEL,
    accumulation: int | None = None,
    role: RoleBeside = None,
    decoder_start_id: int | None = None,
) -> dict[str, Any]:
    """Turns a batch into the arguments for `model(**inputs)`. Of several fields, `field` names the one or two to use.

    Given the `model`, they are in the form that it needs: a padded row for each example, if it cannot keep packed ones
    apart. Packed rows need `model`, or `model=None` to say that you keep their examples apart yourself.
    The loss, summed over micro-batches and averaged over ranks, is the mean over the step's trained tokens. Where a
    framework divides each loss by its accumulation steps, give that number as `accumulation`.
    `role` says what stands beside an encoder where a plain dict's columns cannot. `decoder_start_id` is the token
    that the model's decoder starts from, for the cases in docs/transform.md.
    """
    task = ModelTask(batch, field, role)
    given = model is not NotGiven.MODEL
    model = model if given else None
    inputs = task.arguments(model, decoder_start_id)
    if task.is_packed and not given:
        raise ConfigError(
            "These rows are packed, and some models would let their examples see each other. Give the model, as in "
            "model_inputs(batch, model=model), or pass model=None if you keep the examples apart yourself."
        )
    if task.labelled is None:
        return inputs
    if model is not None:
        task.check_classes(model)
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
    """The fields that one call of a model takes: an encoder's, one with labels, or both.

    The model's rows need not be the batch's. Once `arguments` has chosen them, `to_model` and `to_batch` move values
    for each token between the two.
    """

    def __init__(self, batch: Mapping[str, Any], field: Names = None, role: RoleBeside = None) -> None:
        chosen = _choose(_fields(batch), field)
        self.source = next((columns for columns in chosen if columns.is_encoder), None)
        self.target = next((columns for columns in chosen if not columns.is_encoder), None)
        self.batch, self._role = batch, role
        self._fed = self.source or chosen[0]
        self._unpacked: tuple[PaddedRows, Unpacking] | None = None

    @property
    def is_packed(self) -> bool:
        return not self._fed.has("attention_mask")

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
        """The model's arguments, with plain labels and nothing that weighs the loss.

        `form` and `own_start` stand for an absent model.
        """
        inputs = self.unchecked_arguments(model, start_id, form, own_start)
        if self.source is None and (form or self._causal_form(model)).few_outputs:
            raise ConfigError(
                "The model has fewer outputs than ids, and a causal field's labels are token ids. For a token "
                "classifier, give that field role: encoder, beside one with role: tags; or call raypack.token_logits."
            )
        return inputs

    def unchecked_arguments(
        self, model: Any = None, start_id: int | None = None, form: Any = None, own_start: int | None = None
    ) -> dict[str, Any]:
        """The model's arguments, without the check that the labels suit its head."""
        if model is not None:
            check_data_ranks(model, _number(self.batch, "dp_size") or 1)
        source, target = self.source, self.target
        if source is None:
            assert target is not None
            form = form or self._causal_form(model)
            if not form.classifier:
                columns = self._laid_out(target, form, model)
                return _causal(columns, form.for_padded_rows() if self._unpacked else form)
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
        elif self.has_decoder:
            own_start = own_start if model is None else _decoder_start_of(model)
            return _padded_encoder(source) | _decoder(target, start_id, own_start)
        else:
            labels = _tags(source, target)
        if self.is_packed:
            form = form or (EncoderForm() if model is None else encoder_form_of(model))
            source = self._laid_out(source, form, model)
        inputs = _encoder(source, model, form)
        return inputs if labels is None else inputs | {"labels": self.to_model(labels, IGNORE)}

    def to_model(self, cells: Tensor, fill: int) -> Tensor:
        """The batch's `[rows, width]`, in the order of the model's cells. `fill` stands in any padding that it adds."""
        return self._unpacked[0].to_model(cells, fill) if self._unpacked else cells

    def to_batch(self, values: Tensor) -> Tensor:
        """The model's `[rows, width, ...]`, as the batch's."""
        if self._unpacked:
            return self._unpacked[0].to_batch(values)
        return values.reshape(self._fed["input_ids"].shape + values.shape[2:])

    def describe_padding(self) -> str | None:
        """Why each segment got a padded row, and at what cost. None if it did not."""
        return self._unpacked[0].describe(self._unpacked[1]) if self._unpacked else None

    def check_classes(self, model: Any) -> None:
        """Raises if the labels index other classes than the model's."""
        if (labelled := self.labelled) and (shape := labelled.shape):
            check_classes(model, shape, [class_field(shape) if labelled.classified else shape.label, labelled.name])

    def _causal_form(self, model: Any) -> InputFormat:
        return InputFormat() if model is None else self._fed.requirements_of(model).form

    def _laid_out(self, columns: "FieldColumns", form: InputFormat | EncoderForm, model: Any) -> "FieldColumns":
        """The columns as they are, or with a padded row for each segment if the form asks for that."""
        if not (unpacking := form.unpacking):
            return columns
        segments = columns["segment_ids"]
        if (segments.numel() if form.flat else segments.shape[1]) < unpacking.from_width:
            return columns
        self._unpacked = PaddedRows(segments), unpacking
        if model is not None and unwrapped(model) not in _told_of_padding and (message := self.describe_padding()):
            _told_of_padding.add(unwrapped(model))
            log.warning("%s", message)
        return replace(columns, padded_rows=self._unpacked[0])


def _decoder_start_of(model: Any) -> int | None:
    return getattr(getattr(unwrapped(model), "config", None), "decoder_start_token_id", None)


def class_field(shape: Shape) -> str | None:
    """The value field that a sequence classifier predicts: the only one with classes."""
    names = [name for name, _ in shape.classes if name in shape.values]
    return names[0] if len(names) == 1 else None


def _number(batch: Mapping[str, Any], name: str) -> Any:
    on_host = noted(batch, name)
    return torch.as_tensor(batch[name]).item() if on_host is None and name in batch else on_host


@dataclass(frozen=True)
class FieldColumns:
    """One sequence field's part of a batch."""

    batch: Mapping[str, Any]
    name: str
    prefix: str
    field: Field | None  # unknown for a plain dict
    classified: bool = False  # it is causal, but goes to a sequence classifier
    padded_rows: PaddedRows | None = None  # if given, the columns come with a padded row for each segment

    @property
    def shape(self) -> Shape | None:
        return info_of(self.batch).rows_shape

    def requirements_of(self, model: Any) -> ModelRequirements:
        return requirements_of(model, self.arrangement, self.field.pad_id if self.field else None)

    def has(self, column: str) -> bool:
        return self.prefix + column in self.batch or (column == "attention_mask" and self.padded_rows is not None)

    def __getitem__(self, column: str) -> Tensor:
        if self.padded_rows and column == "attention_mask":
            return self.padded_rows.mask.long()
        # Ray gives int32, and a bucketed batch as [1, rows, width].
        cells = torch.as_tensor(self.batch[self.prefix + column]).long().flatten(end_dim=-2)
        if not self.padded_rows:
            return cells
        pad_id = self.field.pad_id if self.field and column.endswith("input_ids") else 0
        return self.padded_rows.to_model(cells, IGNORE if column.endswith("labels") else pad_id)

    @property
    def is_encoder(self) -> bool:
        return not self.has("labels") or self.has("label_counts")

    @property
    def own_labels(self) -> Tensor | None:
        """An encoder's: those of its objective, or each row's class."""
        shape = self.shape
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
        """The lengths of the runs of positions, if the host knows them."""
        return noted(self.batch, self.prefix + "position_ids")

    @property
    def arrangement(self) -> Arrangement:
        if not self.has("attention_mask"):
            return "packed"
        if shape := self.shape:
            return shape.pad_side
        return "left" if (self.mask.diff(dim=1) > 0).any() else "right"

    def example_divisor(self, in_batch: Tensor, scale: int) -> Tensor | float:
        """The `divisor` for a mean over examples. `in_batch` is this batch's number of them."""
        count = info_of(self.batch).rows_in_step if self.classified else _number(self.batch, "num_examples")
        return in_batch.clamp(min=1) if count is None else max(count, 1) / (_number(self.batch, "dp_size") or 1) / scale

    def divisor(self, labels: Tensor, scale: int) -> Tensor | float:
        """DDP divides the ranks' summed gradients by their number, so each divides by its share of the tokens.

        It is never a float tensor, which FSDP would cast: float16 ends at 65,504.
        """
        name = self.prefix * self.has("labels") + "num_trained_tokens"
        count = _number(self.batch, name if name in self.batch else "num_trained_tokens")
        if self.classified:
            count = info_of(self.batch).rows_in_step
        if count is None:  # its own mean, which a framework is right to divide
            return (labels != IGNORE).sum().clamp(min=1)
        return max(count, 1) / (_number(self.batch, "dp_size") or 1) / scale


def _fields(batch: Mapping[str, Any]) -> list[FieldColumns]:
    shape = info_of(batch).rows_shape
    if shape and all(field.column("input_ids") in batch for field in shape.fields):  # the user may have renamed them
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
    if len(chosen) > 1 and (drawn := next((column for column in chosen if column.has("label_counts")), None)):
        raise ConfigError(f"Field {drawn.name} has labels of its own. Call model_inputs(batch, {drawn.name!r}).")
    if len(chosen) == 1 and chosen[0].field and chosen[0].field.role == "tags":
        chosen += [columns for columns in fields if columns.is_encoder]
        if len(chosen) != 2:
            raise ConfigError(f"Field {chosen[0].name} holds tags, which need one encoder field to go with them.")
    if len(chosen) != 1 and not any(columns.is_encoder for columns in fields):
        reader = next(
            (column for column in chosen if not column.field or column.field.role == "causal"), chosen[0]
        ).name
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
    assert form is not None
    inputs = form.arguments(columns.fed_ids, columns["position_ids"], columns.run_lengths)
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


def _tags(source: FieldColumns, tags: FieldColumns) -> Tensor:
    source_runs, tag_runs = source.run_lengths, tags.run_lengths
    if not (
        torch.equal(source.cells, tags.cells)
        if source_runs is None or tag_runs is None
        else np.array_equal(source_runs, tag_runs)
    ):
        raise ConfigError(
            f"Field {tags.name} needs one tag for each token of {source.name}, markers included. "
            "Give both the same length, bos and eos."
        )
    return tags["labels"]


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
