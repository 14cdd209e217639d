"""Runs micro-batches through a borrowed Trainer, or examples through its model, and measures the gradients."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raypack.core.field import IGNORE
from raypack.integrations.transformers.audit.batches import BatchExample

_KEPT_COLUMNS = 32
_FLOAT16_SCALE = 1024.0  # in place of the trainer's GradScaler, so that small gradients do not round to 0


@dataclass
class Measurement:
    """The losses and gradients of some forward and backward passes. Gradients are kept as random projections."""

    losses: list[float] = field(default_factory=list)  # for each pass
    at_tokens: list[Tensor | None] = field(default_factory=list)  # for each pass, the gradient of the input embeddings
    at_weights: dict[int, Tensor] = field(default_factory=dict)  # summed over the passes, by the weight's number


class GradientMeter:
    """Measures passes. Each weight's gradient is projected and freed as soon as it is complete, so none is stored."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._model = trainer, trainer.model
        self._weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._directions: dict[tuple[int, torch.device], Tensor] = {}
        accelerator, backward = trainer.accelerator, trainer.accelerator.backward
        self._scale = _FLOAT16_SCALE if accelerator.scaler else 1.0
        accelerator.scaler = None
        accelerator.backward = lambda loss, **_: backward(loss * self._scale) if torch.is_grad_enabled() else None

    def step(self, batches: list[Mapping[str, Any]]) -> Measurement:
        """Runs micro-batches as one accumulated step, with the trainer's own code."""
        trainer = self._trainer
        batches, items = trainer.get_batch_samples(iter(batches), len(batches), trainer.args.device)
        trainer.current_gradient_accumulation_steps = len(batches)
        measured = Measurement()
        for batch in batches:
            # A trainer may change its inputs in place.
            inputs = {name: value.clone() if torch.is_tensor(value) else value for name, value in batch.items()}
            with self._recording(measured, batch["input_ids"].shape):
                measured.losses.append(float(trainer.training_step(self._model, inputs, items)))
        return measured

    def alone(self, examples: list[BatchExample]) -> Measurement:
        """Runs each example without padding or neighbours. The losses add up to the mean over the trained tokens."""
        args, tokens = self._trainer.args, sum(example.trained for example in examples)
        measured = Measurement()
        for example in examples:
            names = [name for name in example.columns if name == "input_ids" or name.endswith("token_type_ids")]
            inputs = {name: example.columns[name].to(args.device) for name in names}
            with self._recording(measured, inputs["input_ids"].shape):
                logits = self._model(**inputs, use_cache=False)["logits"][0, :-1]
                targets = example.targets.to(logits.device)
                logits, targets = logits[targets != IGNORE].float(), targets[targets != IGNORE]
                smoothing = args.label_smoothing_factor
                loss = (
                    torch.nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing)
                    * len(targets)
                    / tokens
                )
                (loss * self._scale).backward()
                measured.losses.append(loss.item())
        return measured

    @contextlib.contextmanager
    def _recording(self, measured: Measurement, shape: torch.Size) -> Iterator[None]:
        def at_weight(number: int, weight: Tensor) -> None:
            assert weight.grad is not None
            projected, weight.grad = self._projected(weight.grad), None
            measured.at_weights[number] = measured.at_weights.get(number, 0) + projected

        def at_tokens(gradient: Tensor) -> None:
            earlier = measured.at_tokens[-1]
            measured.at_tokens[-1] = self._projected(gradient) + (0 if earlier is None else earlier)

        def watch(module: Any, arguments: Any, embeddings: Tensor) -> Tensor:
            if torch.is_grad_enabled() and embeddings.shape[:-1] == shape:
                embeddings = embeddings.requires_grad_().clone()  # under LoRA they have no gradient of their own
                embeddings.register_hook(at_tokens)
            return embeddings

        measured.at_tokens.append(None)
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self._model.get_input_embeddings().register_forward_hook(watch))
            for number, weight in enumerate(self._weights):
                hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(at_weight, number)))
            yield

    def _projected(self, gradient: Tensor) -> Tensor:
        """Shortens the last dimension by a fixed random projection, which keeps norms and angles approximately."""
        gradient = gradient.detach().to_dense()
        if gradient.ndim > 1 and gradient.shape[-1] > _KEPT_COLUMNS:
            key = gradient.shape[-1], gradient.device
            if key not in self._directions:
                directions = torch.randn(key[0], _KEPT_COLUMNS, generator=torch.Generator().manual_seed(0))
                self._directions[key] = directions.to(gradient.device) / _KEPT_COLUMNS**0.5
            gradient = gradient.float() @ self._directions[key]
        return gradient.float().cpu() / self._scale


def weight_gradients(first: Measurement, second: Measurement) -> tuple[Tensor, Tensor]:
    """Both gradients as flat vectors. A weight that only one reached, such as an expert's, is 0 in the other."""
    weights = first.at_weights | second.at_weights

    def flat(measured: Measurement) -> Tensor:
        parts = [measured.at_weights.get(number, torch.zeros_like(like)).flatten() for number, like in weights.items()]
        return torch.cat(parts).double()

    return flat(first), flat(second)
