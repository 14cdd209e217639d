"""Checks that a step's micro-batches add up to its mean loss, whoever accumulates them."""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from raypack.errors import ConfigError
from raypack.integrations.call_stack import calling_lightning_trainer
from raypack.integrations.transformers.trial import ModelRequirements
from raypack.transform.batch import info_of


def accumulates(batch: Mapping[str, Any]) -> bool:
    """Whether the step has other micro-batches. Without its info, a batch shows that unless it is the last."""
    count = info_of(batch).micro_batches
    return count > 1 if count else not batch.get("last_in_step", True)


def framework_accumulation(model: Any) -> tuple[str, int] | None:
    """The setting by which a framework divides each batch's loss, and its value."""
    if trainer := calling_lightning_trainer():
        return "Lightning's accumulate_grad_batches", trainer.accumulate_grad_batches
    if "accelerate.state" in sys.modules:  # it divides the loss of any model, prepared or not
        state = sys.modules["accelerate.state"].GradientState
        if state._shared_state and (steps := state().num_steps) > 1:
            return "Accelerate's gradient_accumulation_steps", steps
    if callable(steps := getattr(model, "gradient_accumulation_steps", None)) and steps() > 1:
        return "DeepSpeed's gradient_accumulation_steps", steps()
    return None


def checked_accumulation(batch: Mapping[str, Any], model: Any, accumulation: int | None) -> int:
    """What the loss is multiplied by, since a framework will divide it by as much."""
    count = info_of(batch).micro_batches
    if accumulation is not None and (not isinstance(accumulation, int) or accumulation < 1):
        raise ConfigError(f"accumulation must be a whole number above 0; got {accumulation!r}.")
    if count and accumulation not in (None, 1, count):
        raise ConfigError(
            f"accumulation is {accumulation}, and this step has {count} micro-batches. Set the Loader's "
            "micro_batch_size, and give its micro_batches_per_step to both the framework and accumulation."
        )
    if not torch.is_grad_enabled() or not accumulates(batch) or not (found := framework_accumulation(model)):
        return accumulation or 1
    setting, steps = found
    if count and steps != count:
        raise ConfigError(
            f"{setting} is {steps}, and a step has {count} micro-batches. Set it to loader.micro_batches_per_step."
        )
    if accumulation is None:
        raise ConfigError(
            f"The loss is already the micro-batch's share of its step, and {setting} would divide it by {steps} "
            f"again. Call raypack.step_loss(model, batch, accumulation={steps})."
        )
    return accumulation


def check_own_loss(
    needs: ModelRequirements, name: str, batch: Mapping[str, Any], ranks: int, accumulation: int
) -> None:
    """Refuses a model whose own loss cannot be weighted for the step through its arguments."""
    remedy = "Call raypack.step_loss(model, batch) in place of model(**inputs).loss."
    if not needs.takes_count and (accumulates(batch) or ranks > 1):
        raise ConfigError(f"{name} ignores num_items_in_batch, so it would weigh a step's batches wrongly. {remedy}")
    if needs.extra_loss and accumulates(batch) and accumulation == 1:
        raise ConfigError(f"{name} adds its router's loss in full for each micro-batch of a step. {remedy}")
