"""Runs a transformers model on a batch, for its share of a step's loss or for its results on each token."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import cross_entropy, pad

from raypack.core.field import IGNORE
from raypack.errors import ConfigError
from raypack.integrations.transformers.accumulation import checked_accumulation
from raypack.integrations.transformers.causal import for_trained_places
from raypack.integrations.transformers.model_fit import check_classes, check_data_ranks
from raypack.integrations.transformers.model_inputs import ModelTask, Names, RoleBeside
from raypack.integrations.transformers.step_labels import is_unlabelled
from raypack.integrations.transformers.tree_trial import tree_form_of
from raypack.integrations.transformers.trial import text_config_of, unwrapped
from raypack.transform.batch import info_of
from raypack.transform.columns import TREE_CELLS, TREE_ENDS, TREE_NODES


def step_loss(
    model: Any,
    batch: Mapping[str, Any],
    field: Names = None,
    *,
    weights: str | Tensor | None = None,
    average: Literal["token", "example"] = "token",
    accumulation: int | None = None,
    role: RoleBeside = None,
    target: str | None = None,
) -> Tensor:
    """Runs the model, and gives this batch's share of the mean loss of its step, over all micro-batches and ranks.

    `weights` multiplies each token's loss. It is a tensor or the name of a value field, with a number for each token
    or for each example. The sum is divided by the step's trained tokens. With `average="example"`, each example's mean
    is taken first, and the sum is divided by the step's examples. The other arguments are those of `model_inputs`.

    For a sequence classifier, `target` names the value field to predict: classes, a number or a vector. The model's
    `num_labels` and `problem_type` choose the loss, as in transformers. A missing number adds nothing to it, and nor
    does a class or label of -1 or -100.
    """
    if average not in ("token", "example"):
        raise ConfigError(f'average must be "token" or "example"; got {average!r}.')
    task = ModelTask(batch, field, role)
    inputs = _arguments(model, task)
    scale = checked_accumulation(batch, model, accumulation)
    if (labelled := task.labelled) is None or target is not None:
        if task.source is None or task.target is not None or task.source.has("labels"):
            raise ConfigError("target is for a sequence classifier, and this batch has labels for its tokens.")
        target, real = target_of(batch, target), torch.as_tensor(batch["example_ids"]).flatten(end_dim=-2)[:, :1] >= 0
        task.source.require_padding()
        check_classes(model, task.source.shape, [target])
        inputs.pop("labels", None)
        losses = row_losses(model, model(**inputs).logits, batch[target], real[:, 0])
        if weights is not None:
            losses = losses * _weights_by_cell(batch, weights, real.long())[:, 0].to(losses)
        return losses.sum() / task.source.example_divisor(real.sum().to(losses.device), scale)
    task.check_classes(model)
    divisor, trained_count = labelled.divisor(inputs["labels"], scale), (inputs["labels"] != IGNORE).sum()
    # The model's own mean suits every model, and every fused kernel.
    if weights is None and average == "token" and TREE_NODES not in batch:
        loss = model(**(for_trained_places(inputs) if _skips_logits(model, task) else inputs)).loss.float()
        trained_count = trained_count.to(loss.device)
        return torch.where(trained_count > 0, loss, 0) * (trained_count / divisor)  # the mean over no tokens is NaN

    losses, trained, segments, output = _token_losses(model, task, inputs)
    if weights is not None:
        losses = losses * _weights_by_cell(batch, weights, segments).to(losses).masked_fill(~trained, 0)
    if average == "token":
        loss = losses.sum() / divisor
    else:
        counts = _by_segment(trained.float(), segments, segments.shape[1])
        means = _by_segment(losses, segments, segments.shape[1]) / counts.clamp(min=1)
        loss = means.sum() / labelled.example_divisor((counts > 0).sum(), scale)
    if isinstance(router_loss := getattr(output, "aux_loss", None), Tensor):
        coefficient = getattr(text_config_of(unwrapped(model)), "router_aux_loss_coef", 0.0)
        share = coefficient * (trained_count / divisor).to(loss.device)
        loss = loss + router_loss.to(loss.device) * share
    return loss


def log_probabilities(
    model: Any, batch: Mapping[str, Any], field: str | None = None, *, per_token: bool = False, temperature: float = 1.0
) -> Tensor:
    """Runs a language model on one causal field, and gives the log-probabilities of its trained tokens.

    The result has each example's sum, in the order of `example_ids` and without filler. With `per_token` it is
    `[rows, width]`: entry `i` is that of token `i`, given those before it, and 0 if that token is not trained on.
    The logits are divided by `temperature`, which in RL must be the sampler's.
    """
    if not isinstance(temperature, Real) or isinstance(temperature, bool) or not 0 < temperature < math.inf:
        raise ConfigError(f"temperature must be a number above 0; got {temperature!r}.")
    task = ModelTask(batch, field)
    if task.source or not task.target:
        raise ConfigError("log_probabilities needs one causal field. Name it.")
    inputs = _arguments(model, task)
    if task.source:
        raise ConfigError("log_probabilities needs a language model, and this one is a classifier.")
    losses, _, segments, _ = _token_losses(model, task, inputs, temperature)
    if per_token:
        return 0 - losses
    real = torch.as_tensor(batch["example_ids"]).flatten(end_dim=-2).to(losses.device) >= 0
    return -_by_segment(losses, segments, real.shape[1])[real]


def token_logits(model: Any, batch: Mapping[str, Any], field: str | None = None) -> Tensor:
    """Runs a language model or a token classifier on one field, and gives its logits as `[rows, width, outputs]`.

    They line up with the batch's `input_ids`, also where the model needs other rows than the batch's. Those of padding
    mean nothing.
    """
    task = ModelTask(batch, field)
    if task.has_decoder:
        raise ConfigError("token_logits is for models without a separate decoder. Use model_inputs.")
    if TREE_NODES in batch:
        logits = model(**_tree_arguments(model, batch)).logits
        return logits[:, batch[TREE_NODES][0].to(logits.device)]
    logits, _ = _run(model, task, task.unchecked_arguments(model))
    if logits.ndim == 2:
        raise ConfigError("token_logits needs a result for each token, and this model gives one for a row.")
    return task.to_batch(logits)


def _arguments(model: Any, task: ModelTask) -> dict[str, Any]:
    if TREE_NODES not in task.batch:
        return task.arguments(model)
    # With examples side by side, a model that cannot share prefixes would first be said to need padded rows.
    return _tree_arguments(model, task.batch) | {"labels": task.batch["labels"]}


def _tree_arguments(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    check_data_ranks(model, int(batch["dp_size"]))
    cells = batch[TREE_CELLS]
    form = tree_form_of(model, info_of(batch).most_nodes or cells.numel())
    input_ids, position_ids = (batch[name].gather(1, cells) for name in ("input_ids", "position_ids"))
    dtype = unwrapped(model).get_input_embeddings().weight.dtype
    return form.arguments(input_ids, position_ids, batch[TREE_ENDS][0], dtype)


def _skips_logits(model: Any, task: ModelTask) -> bool:
    """Whether the logits of untrained tokens are left out. Finding those waits for the device, so it needs a mask."""
    columns = task.target
    if task.source or columns is None or (columns.field and not columns.field.masked):
        return False
    return columns.requirements_of(model).keeps_logits


def _run(model: Any, task: ModelTask, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
    """The logits for the cells that the model was given, and its whole output."""
    if task.has_decoder:  # it makes its input from its labels; any other model would compute its loss for nothing
        output = model(**inputs)
        return output.logits, output
    output = model(**{name: value for name, value in inputs.items() if not name.endswith("labels")})
    if output.logits.ndim == 2:
        return output.logits, output
    return output.logits[:, -inputs["input_ids"].shape[1] :], output  # prompt tuning puts its own tokens first


def _token_losses(
    model: Any, task: ModelTask, inputs: dict[str, Any], temperature: float = 1.0
) -> tuple[Tensor, Tensor, Tensor, Any]:
    """Computes each cell's loss, whether it is trained on, and its segment, in the shape of the batch's labels.

    The last result is the model's output.
    """
    columns, labels = task.labelled, inputs["labels"]
    assert columns is not None
    if task.source is None:
        return _next_token_losses(model, task, inputs, temperature)
    logits, output = _run(model, task, inputs)
    if labels.is_floating_point() or logits.ndim == 2:
        raise ConfigError(
            "weights and average need a loss for each token, and this model gives one result for a row. "
            "Weigh the rows of model(**raypack.model_inputs(batch)).logits yourself."
        )
    cells, segments, labels = (tensor.to(logits.device) for tensor in (columns["labels"], columns.examples, labels))
    scores = logits.flatten(0, 1).float()
    # The labels of a decoder, or of unpacked rows, have been moved, but their order is the same.
    losses = cross_entropy(scores, labels.flatten(), reduction="none")[labels.flatten() != IGNORE]
    return losses.new_zeros(cells.shape).masked_scatter(cells != IGNORE, losses), cells != IGNORE, segments, output


def _next_token_losses(
    model: Any, task: ModelTask, inputs: dict[str, Any], temperature: float
) -> tuple[Tensor, Tensor, Tensor, Any]:
    """Computes `_token_losses` for a causal field. Each trained token is scored by the logits of the cell before it."""
    assert task.target is not None
    labels = task.target["labels"].masked_fill(task.target["position_ids"] == 0, IGNORE)
    trained, (rows, width) = labels != IGNORE, inputs["input_ids"].shape
    if TREE_NODES in task.batch:
        cells = task.batch[TREE_NODES]
    else:
        cells = task.to_batch(torch.arange(rows * width, device=labels.device).view(rows, width))
    scoring = cells.roll(1, 1)[trained]
    if _skips_logits(model, task):
        places, numbers = (scoring % width).unique(return_inverse=True)
        places = places if len(places) else scoring.new_zeros(1)  # a batch of filler still needs a gradient
        scoring = scoring // width * len(places) + numbers
        output = model(
            **{name: value for name, value in inputs.items() if not name.endswith("labels")}, logits_to_keep=places
        )
        logits = output.logits
    else:
        logits, output = _run(model, task, inputs)
    scores, device = logits.flatten(0, 1).float(), logits.device
    scores = (scores if temperature == 1 else scores / temperature).log_softmax(dim=-1)
    losses = -scores[scoring.to(device), labels[trained].to(device)]
    trained = trained.to(device)
    return (
        losses.new_zeros(labels.shape).masked_scatter(trained, losses),
        trained,
        task.target.examples.to(device),
        output,
    )


def _by_segment(cells: Tensor, segments: Tensor, most: int) -> Tensor:
    """`[rows, most]`: the sum over each segment's cells."""
    return cells.new_zeros(len(cells), most + 1).scatter_add_(1, segments, cells)[:, 1:]


def _weights_by_cell(batch: Mapping[str, Any], weights: str | Tensor, segments: Tensor) -> Tensor:
    given = batch.get(weights) if isinstance(weights, str) else weights
    if not isinstance(given, Tensor):
        found = (
            f"the batch has no tensor {weights!r}. It has {', '.join(batch)}"
            if isinstance(weights, str)
            else "got none"
        )
        raise ConfigError(f"weights must be a tensor or the name of a value field of numbers, and {found}.")
    given, examples = given.to(segments.device), torch.as_tensor(batch["example_ids"]).flatten(end_dim=-2).shape
    by_example = isinstance(weights, str) and weights in _value_fields(batch)
    if given.shape[-2:] == segments.shape and given.numel() == segments.numel() and not by_example:
        return given.reshape(segments.shape)
    if given.shape in (examples, examples[:1] if examples[1] == 1 else None):
        return pad(given.reshape(examples), (1, 0)).gather(1, segments)
    per_token = f" To cut and pack a list with its tokens, set fields.{weights}.per_token." if by_example else ""
    raise ConfigError(
        f"weights has the shape {list(given.shape)}. It needs {list(segments.shape)}, with a number for each token, "
        f"or {list(examples)}, with one for each example.{per_token}"
    )


def _value_fields(batch: Mapping[str, Any]) -> tuple[str, ...]:
    shape = info_of(batch).rows_shape
    return shape.values if shape else ()


def target_of(batch: Mapping[str, Any], name: str | None) -> str:
    """The name of the value field to predict. By default it is the one called `label`, or else the only one."""
    values = _value_fields(batch)
    name = name or ("label" if "label" in batch else values[0] if len(values) == 1 else None)
    if name is None or name not in batch:
        known = f"Give target= one of the value fields, {', '.join(values)}" if values else "Add a value field"
        raise ConfigError(f"step_loss needs labels, and an encoder's field has none. {known}, or an objective.")
    if not isinstance(batch[name], Tensor):
        raise ConfigError(
            f"The value field {name} holds text or missing values. Give it `classes` if it holds names, or else "
            "dtype: float32."
        )
    return name


def row_losses(model: Any, logits: Tensor, target: Tensor, real: Tensor) -> Tensor:
    """Each row's mean loss over the model's outputs. Filler, NaN, and a class of -1 or -100 add nothing."""
    config, name = unwrapped(model).config, type(unwrapped(model)).__name__
    if logits.ndim != 2:
        raise ConfigError(f"{name} gives a result for each token. A value field's target needs a sequence classifier.")
    logits, target, real = logits.float(), target.to(logits.device), real.to(logits.device)
    problem = getattr(config, "problem_type", None) or ("regression" if logits.shape[1] == 1 else None)
    if problem in (None, "single_label_classification") and target.ndim == 1 and not target.is_floating_point():
        return (
            functional.cross_entropy(logits, target.long().masked_fill(target == -1, IGNORE), reduction="none") * real
        )
    target = target.float().reshape(len(target), -1)
    if target.shape != logits.shape:
        raise ConfigError(
            f"{name} has {logits.shape[1]} outputs, and the target has {target.shape[1]}. Set num_labels."
        )
    if problem not in ("regression", "multi_label_classification"):
        raise ConfigError(
            f'A vector may be several labels or several numbers. Give {name} problem_type="multi_label_classification" '
            'or "regression".'
        )
    loss = functional.mse_loss if problem == "regression" else functional.binary_cross_entropy_with_logits
    known = ~(target.isnan() if problem == "regression" else is_unlabelled(target)) & real[:, None]
    return torch.where(known, loss(logits, target.masked_fill(~known, 0), reduction="none"), 0).mean(dim=1)
