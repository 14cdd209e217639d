"""`raypack.collate`: single rows, as a DataLoader draws them, to a model's arguments."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from raypack.core.field import Field, Shape
from raypack.errors import ConfigError, DatasetError
from raypack.integrations.call_stack import called_by_stock_collator
from raypack.integrations.transformers.model_inputs import ModelTask, Names, NotGiven, class_field
from raypack.integrations.transformers.step_labels import PartlyLabelled, is_unlabelled
from raypack.integrations.transformers.trainer_link import ModelForms, Warnings
from raypack.transform.tensors import Transform

LABEL = "label"  # Trainer's name for a column of classes or scores
_REMEDY = "Pass raypack.Rows(path) as the dataset."
_OTHER_ROWS = Warnings()  # those about rows that another library read
NO_EPOCH = (
    "These Rows draw dropout, masks or a mixture's rows for each epoch, and nothing has given them one, so every epoch "
    "would repeat the first. Give the Trainer callbacks=[raypack.TrainerCallback()], or call rows.set_epoch(epoch) "
    "before each epoch. For an evaluation, use raypack.Rows(path, evaluate=True)."
)


@dataclass(frozen=True)
class Collation:
    """What a row's dataset knows, and its collator needs."""

    shape: Shape
    warnings: Warnings
    seed: int = 0
    epoch: int | None = 0  # None if the rows draw, and nothing has given them an epoch
    forms: ModelForms | None = None  # None if no model has been checked


class Row(Mapping[str, Any]):
    """A compact row's columns. It is no dict, since Trainer strips those of the keys that a model does not take."""

    def __init__(self, table: pa.Table, collation: Collation) -> None:
        self.table, self.collation = table, collation

    def __iter__(self) -> Iterator[str]:
        _refuse_stock_collators()
        return (name for name in self.table.column_names if not name.startswith("raypack:"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        _refuse_stock_collators()
        if name not in self.table.column_names:
            raise KeyError(name)
        return self.table[name][0].as_py()

    def __repr__(self) -> str:
        return f"Row({dict(self)})"


def _refuse_stock_collators() -> None:
    if called_by_stock_collator():
        raise ConfigError(
            "A stock collator would let a row's examples see each other, or lose its loss mask or dropout. "
            "Pass data_collator=raypack.collate."
        )


def collate(
    rows: Sequence[Mapping[str, Any]], field: Names = None, *, whole_batch: bool = False, model: Any = NotGiven.MODEL
) -> dict[str, Any]:
    """Turns rows of `raypack.Rows`, or of `datasets.load_dataset`, into the arguments for `model(**inputs)`.

    The loss is the batch's own mean, unless the trainer adds `num_items_in_batch`. `field` is as in `model_inputs`.
    With `whole_batch`, the result is instead every column of every field, to be given to `model_inputs`.
    Packed rows need a checked model. `Rows` bring theirs. For other rows give `model`, as in `model_inputs`.
    """
    if not rows:
        raise ConfigError("collate needs at least one row.")
    made_here = [row for row in rows if isinstance(row, Row)]
    if whole_batch and len(made_here) < len(rows):
        raise ConfigError(f"whole_batch needs to know the rows' fields. {_REMEDY}")
    table, collation = _joined(made_here) if len(made_here) == len(rows) else _from_columns(rows, field)
    if collation.epoch is None:
        raise ConfigError(NO_EPOCH)
    batch = _transform(collation.shape, collation.seed).batch(table, collation.epoch)
    return batch if whole_batch else _arguments(batch, field, collation, model)


def _arguments(batch: dict[str, Any], field: Names, collation: Collation, model: Any) -> dict[str, Any]:
    shape, forms, task = collation.shape, collation.forms or ModelForms(), ModelTask(batch, field)
    if model is None or model is NotGiven.MODEL:
        inputs = task.arguments(form=forms.form, own_start=forms.decoder.start_id)
        if message := task.describe_padding():
            collation.warnings.once("padding", message)
    else:
        inputs = task.arguments(model)
        task.check_classes(model)
    if task.is_packed and collation.forms is None and model is NotGiven.MODEL:
        raise ConfigError(
            "These rows are packed and no model has been checked, so their examples may see each other. Use "
            "raypack.Rows, and build the Trainer with callbacks=[raypack.TrainerCallback()]. In your own DataLoader, "
            "use raypack.Rows(path, model=model), or functools.partial(raypack.collate, model=model) for other rows."
        )
    used = class_field(shape) if task.source and task.source.classified else shape.label
    if task.labelled is None and LABEL in shape.values:
        if shape.mode == "pack":
            raise ConfigError("A packed row has several labels. Write the dataset with layout.mode: pad.")
        inputs["labels"], used = batch[LABEL], LABEL
        if isinstance(labels := inputs["labels"], Tensor) and is_unlabelled(labels).any():
            inputs["labels"] = labels.as_subclass(PartlyLabelled)
    if task.has_decoder:
        # As from DataCollatorForSeq2Seq: Seq2SeqTrainer hands all of these to generate, and under label smoothing it
        # takes away the labels, from which the model would have made its decoder's input.
        del inputs["use_cache"]
        if forms.decoder.first and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = forms.decoder.input_ids(inputs["labels"])
    if left_out := [name for name in shape.values if name != used]:
        collation.warnings.once(
            "values",
            f"collate leaves out {', '.join(left_out)}, which the model does not take. For a loss that needs value "
            "fields, use functools.partial(raypack.collate, whole_batch=True).",
        )
    return inputs


@lru_cache(maxsize=8)
def _transform(shape: Shape, seed: int) -> Transform:
    """The rows were drawn one by one, so those of buckets are padded to the longest."""
    return Transform(replace(shape, bucketed=False, pad_to="longest") if shape.bucketed else shape, seed)


def _joined(rows: Sequence[Row]) -> tuple[pa.Table, Collation]:
    first = rows[0]
    shapes = {row.collation.shape for row in rows}
    shape = first.collation.shape if len(shapes) == 1 else replace(first.collation.shape, list_values=None)
    if len(shapes) > 1 and any(replace(other_shape, list_values=None) != shape for other_shape in shapes):
        raise DatasetError("The rows are from datasets that differ. Give raypack.Rows a Mixture of them.")
    if any(row.table.schema != first.table.schema for row in rows):
        raise DatasetError("The rows are from datasets with other columns. Give raypack.Rows a Mixture of them.")
    unready = (row.collation for row in rows if row.collation.forms is None or row.collation.epoch is None)
    collation = replace(next(unready, first.collation), shape=shape)
    return pa.concat_tables(row.table for row in rows).combine_chunks(), collation


def _from_columns(rows: Sequence[Mapping[str, Any]], field: Names) -> tuple[pa.Table, Collation]:
    """Rows that another library read. Their columns tell neither markers nor dropout."""
    prefixes = [
        name.removesuffix("input_ids") for name in rows[0] if name.endswith("input_ids") and "noised_" not in name
    ]
    roles: dict[str, Any]
    if prefixes == [""] or isinstance(field, str):
        roles = {"" if prefixes == [""] else f"{field}_": "causal"}
    else:
        source, target = field or ("source", "target")
        roles = {f"{source}_": "encoder", f"{target}_": "decoder"}
    if not roles.keys() <= set(prefixes):
        raise ConfigError(
            f"collate needs input_ids, or source_input_ids and target_input_ids, and the rows have "
            f"{', '.join(rows[0])}. {_REMEDY} Or set remove_unused_columns=False, and name the fields in `field`."
        )
    columns: dict[str, Any] = {}
    for prefix in roles:
        parts = [_unpadded(row, prefix) for row in rows]
        columns |= {prefix + name: pa.array([part[name] for part in parts], pa.list_(pa.int32())) for name in parts[0]}
    segments = [len(part["seq_lengths"]) for part in parts]
    columns["example_ids"] = pa.array([[0] * count for count in segments], pa.list_(pa.int64()))
    fields = tuple(
        Field(prefix[:-1], 2**24, prefix, role=role, masked=role != "encoder" and prefix + "labels" in columns)
        for prefix, role in roles.items()
    )
    shape = Shape(fields, mode="pack" if max(segments) > 1 else "pad", pad_to="longest")
    return pa.table(columns), Collation(shape, _OTHER_ROWS)


def _unpadded(row: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    if row.get(prefix + "seq_lengths") is None:
        raise DatasetError(
            f"The rows have no {prefix}seq_lengths, which marks where their examples end. Trainer removes it unless "
            f"remove_unused_columns=False. {_REMEDY}"
        )
    if prefix + "label_counts" in row or prefix + "pair_offsets" in row:
        raise DatasetError(
            f"The rows have an objective or a pair, whose settings are only in their manifest. {_REMEDY}"
        )
    cells = {name: np.asarray(row[prefix + name]) for name in ("input_ids", "labels") if prefix + name in row}
    lengths, size = np.asarray(row[prefix + "seq_lengths"]), len(cells["input_ids"])
    real = np.asarray(row.get(prefix + "segment_ids", np.ones(size))) > 0
    if real.sum() != lengths.sum() or any(len(column) != len(real) for column in cells.values()):
        raise DatasetError(
            f"A row has {size:,} tokens, and its {prefix}seq_lengths say {lengths.sum():,}. It was cut, as by "
            f"SFTTrainer's max_length, or is padded and has lost its segment_ids. {_REMEDY}"
        )
    if prefix + "noised_input_ids" in row:
        cells.setdefault("labels", cells["input_ids"])
        cells["input_ids"] = np.asarray(row[prefix + "noised_input_ids"])
    return {name: column[real] for name, column in cells.items()} | {"seq_lengths": lengths}
