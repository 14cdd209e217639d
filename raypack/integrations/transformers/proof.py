"""Proof that a model's loss on laid-out rows is its loss on each example alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from raypack.core.field import IGNORE, Field, Shape
from raypack.core.ragged import Ragged
from raypack.core.widths import row_widths
from raypack.errors import ConfigError, DatasetError
from raypack.integrations.transformers.causal import arrangement_of
from raypack.integrations.transformers.model_inputs import model_inputs
from raypack.integrations.transformers.trial import requirements_of
from raypack.transform.tensors import Transform

CELLS_A_CALL = 2048  # a cell's logits take 4 bytes for each token of the vocabulary
MEAN_TOLERANCE = 1e-4
TOKEN_TOLERANCE = 1e-2  # far above float32's rounding, and far below what a leak between segments does


@dataclass(frozen=True)
class Losses:
    """A model's loss on rows, beside its loss on each of their examples alone."""

    packed: float  # the mean loss that the model reports for the rows
    alone: float  # the same for each segment run by itself, without padding
    worst_token: float  # the largest difference in one token's loss
    tokens: int
    segments: int

    @property
    def agree(self) -> bool:
        close = abs(self.packed - self.alone) <= MEAN_TOLERANCE * max(1.0, self.alone)
        return close and self.worst_token <= TOKEN_TOLERANCE


def load_model(name: str, shape: Shape) -> Any:
    """The transformers model of that hub id or folder, in float32, with the head that the fields' roles need."""
    try:
        import transformers
    except ImportError:
        raise ConfigError("--model needs transformers: pip install 'transformers>=5'") from None
    source, target = _tasks(shape)[0]
    loader: Any = transformers.AutoModelForCausalLM
    if target.objective.drawn:
        loader = transformers.AutoModelForSeq2SeqLM if _has_own_target(target) else transformers.AutoModelForMaskedLM
    elif source:
        tags = target.role == "tags"
        loader = transformers.AutoModelForTokenClassification if tags else transformers.AutoModelForSeq2SeqLM
    try:
        _check_role(transformers.AutoConfig.from_pretrained(name), source, target)
        return loader.from_pretrained(name, dtype=torch.float32).eval()
    except ConfigError:
        raise
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ConfigError(f"--model: cannot load {name} for field {target.name} ({target.role}): {reason}") from None


def compare_losses(model: Any, compact: pa.Table, shape: Shape) -> Losses:
    """Run the rows as a training loop would, then each segment with plain inputs. No dropout of either kind."""
    if shape.mode == "pack" and not shape.isolates:
        raise ConfigError(
            "--model: under transform.isolate: false, examples are meant to see each other. Leave it out."
        )
    shape = replace(shape, fields=tuple(replace(field, dropout=0.0) for field in shape.fields))
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            return _compare(model, compact, shape)
    finally:
        model.train(was_training)


def _compare(model: Any, compact: pa.Table, shape: Shape) -> Losses:
    transform = Transform(shape, 0, model.device)
    reported = 0.0
    packed: list[Tensor] = []
    alone: list[Tensor] = []
    for source, target in _tasks(shape):
        fields = [source, target] if source and source != target else [target]
        _check_role(model.config, source, target)
        count = max(1, CELLS_A_CALL // int(row_widths(shape, target, compact).max(initial=1)))
        for start in range(0, len(compact), count):
            rows = compact.slice(start, count)
            batch = transform.batch(rows)
            for field in fields:
                _check_fit(model, field, batch)
            inputs = model_inputs(
                batch, [field.name for field in fields], model=None if target.role == "decoder" and source else model
            )
            output = model(**inputs)
            shifts = source is None and not requirements_of(model, arrangement_of(shape)).form.shifted_labels
            packed.append(_token_losses(output.logits, inputs["labels"], shifted=shifts))
            reported += float(output.loss) * len(packed[-1])
            alone += (
                _drawn_alone(model, batch, target)
                if target.objective.drawn
                else _losses_alone(model, rows, source, target)
            )
    tokens = sum(map(len, alone))
    if not tokens:
        raise DatasetError("The sampled rows hold no trained token, so there is no loss to compare.")
    together, apart = torch.cat(packed), torch.cat(alone)
    worst = float((together - apart).abs().max()) if len(together) == tokens else float("inf")
    return Losses(reported / max(len(together), 1), float(apart.double().mean()), worst, tokens, len(alone))


def _losses_alone(model: Any, rows: pa.Table, source: Field | None, target: Field) -> Iterator[Tensor]:
    """Each segment's token losses. On purpose, this shares no code with the transform or model_inputs."""

    def segments(field: Field, column: str) -> list[Tensor]:
        values = Ragged.from_arrow(rows[field.column(column)]).values.astype(np.int64)
        lengths = Ragged.from_arrow(rows[field.column("seq_lengths")]).values.tolist()
        return list(torch.from_numpy(values).to(model.device)[None].split(lengths, dim=1))

    markers = len(target.start_marker)
    for fed, ids, labels in zip(
        segments(source or target, "input_ids"),
        segments(target, "input_ids"),
        segments(target, "labels" if target.masked else "input_ids"),
        strict=True,
    ):
        if not ids.numel():
            continue
        if source is None:
            yield _token_losses(model(input_ids=ids).logits, labels, shifted=True)
            continue
        labels[:, :markers] = IGNORE
        if target.role == "tags":
            logits = model(input_ids=fed).logits
        elif target.masked or markers > 1:
            if not markers:
                ids = torch.cat([ids.new_full((1, 1), target.pad_id), ids], dim=1)
            logits = model(input_ids=fed, decoder_input_ids=ids).logits[:, :-1]
            labels = labels[:, min(markers, 1) :]
        else:
            labels = labels[:, markers:]
            logits = model(input_ids=fed, labels=labels).logits
        yield _token_losses(logits, labels, shifted=False)


def _drawn_alone(model: Any, batch: dict[str, Any], field: Field) -> Iterator[Tensor]:
    """Runs the model on each example of an objective alone, with the draw that the batch has."""
    segments = batch[field.column("segment_ids")]
    targets = batch["decoder_segment_ids"] if _has_own_target(field) else segments
    for row, count in enumerate(segments.amax(dim=1).tolist()):
        for number in range(1, count + 1):
            names = ["input_ids", *(["token_type_ids"] if field.pair and any(field.pair.types) else [])]
            inputs = {name: batch[field.column(name)][row][segments[row] == number][None] for name in names}
            labels = batch[field.column("labels")][row][targets[row] == number][None]
            yield _token_losses(model(**inputs, labels=labels).logits, labels, shifted=False)


def _token_losses(logits: Tensor, labels: Tensor, shifted: bool) -> Tensor:
    if shifted:
        logits, labels = logits[:, :-1], labels[:, 1:]
    trained = labels != IGNORE
    return cross_entropy(logits[trained].float(), labels[trained], reduction="none")


def _has_own_target(field: Field) -> bool:
    """Whether its objective makes a sequence for a decoder, as span corruption does."""
    return bool(field.objective.targets(field, 1))


def _tasks(shape: Shape) -> list[tuple[Field | None, Field]]:
    """Each field with labels, beside the encoder field that it is predicted from, if any."""
    if drawn := [field for field in shape.fields if field.objective.drawn]:
        return [(field, field) for field in drawn]
    encoders = [field for field in shape.fields if field.role == "encoder"]
    targets = [field for field in shape.fields if field.role != "encoder"]
    if not targets or len(encoders) > 1 or (not encoders and any(field.role == "tags" for field in targets)):
        roles = ", ".join(f"{field.name} ({field.role})" for field in shape.fields)
        raise ConfigError(f"--model needs causal fields, or one encoder with a decoder or tags. The data has {roles}.")
    return [(encoders[0] if encoders else None, target) for target in targets]


def _check_role(config: Any, source: Field | None, target: Field) -> None:
    needs_both = source is not None and target.role != "tags"
    has_decoder = _has_own_target(target) or not target.objective.drawn
    if target.role != "tags" and has_decoder and config.is_encoder_decoder != needs_both:
        kind = "an encoder-decoder model, such as T5" if needs_both else "a causal language model, such as GPT-2"
        raise ConfigError(f"--model: field {target.name} ({target.role}) needs {kind}, not {config.model_type}.")


def _check_fit(model: Any, field: Field, batch: dict[str, Any]) -> None:
    if field.role == "tags":
        if (largest := int(batch[field.column("labels")].max())) >= model.config.num_labels:
            raise ConfigError(f"--model has {model.config.num_labels} labels, and {field.name} holds tag {largest}.")
        return
    size = model.get_input_embeddings().num_embeddings
    ids = batch[field.column("input_ids")]
    if len(outside := ids[(ids < 0) | (ids >= size)]):
        raise ConfigError(
            f"--model has a vocabulary of {size:,}, and field {field.name} holds id {int(outside[0]):,}. "
            "Name a model that uses the dataset's tokenizer."
        )
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit and (needed := int(batch[field.column("position_ids")].max()) + 1) > limit:
        raise ConfigError(
            f"--model takes {limit:,} positions, and field {field.name} needs {needed:,}. "
            f"Name another model, or write the dataset with layout.length={limit}."
        )
