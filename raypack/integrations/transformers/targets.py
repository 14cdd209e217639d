"""The loss of a sequence classifier whose target is a value field of numbers: regression, or several labels at once."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raypack.errors import ConfigError
from raypack.integrations.transformers.trial import unwrapped


def target_of(batch: Mapping[str, Any], name: str | None) -> Tensor:
    """The named value field. By default it is the one called `label`, or else the only one."""
    values: tuple[str, ...] = getattr(getattr(batch, "shape", None), "values", ())
    name = name or ("label" if "label" in batch else values[0] if len(values) == 1 else None)
    if name is None or name not in batch:
        known = f"Give target= one of the value fields, {', '.join(values)}" if values else "Add a value field"
        raise ConfigError(f"step_loss needs labels, and an encoder's field has none. {known}, or an objective.")
    if not isinstance(batch[name], Tensor):
        raise ConfigError(
            f"The value field {name} holds text or missing values. Give it `classes` if it holds names, or else "
            "dtype: float32."
        )
    return batch[name]


def row_losses(model: Any, logits: Tensor, target: Tensor, real: Tensor) -> Tensor:
    """Each row's mean loss over the model's outputs. Filler and missing numbers, which are NaN, add nothing."""
    config, name = unwrapped(model).config, type(unwrapped(model)).__name__
    if logits.ndim != 2:
        raise ConfigError(f"{name} gives a result for each token. A value field's target needs a sequence classifier.")
    logits, target, real = logits.float(), target.to(logits.device), real.to(logits.device)
    problem = getattr(config, "problem_type", None) or ("regression" if logits.shape[1] == 1 else None)
    if problem in (None, "single_label_classification") and target.ndim == 1 and not target.is_floating_point():
        return functional.cross_entropy(logits, target.long(), reduction="none") * real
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
    known = ~target.isnan() & real[:, None]
    return torch.where(known, loss(logits, target.masked_fill(~known, 0), reduction="none"), 0).mean(dim=1)
