"""What a model needs, found by running it on a few made-up examples, once.

The trial is on the model itself, since its kernels and attention implementation decide whether examples leak.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from raypack.core.field import IGNORE
from raypack.errors import ConfigError
from raypack.integrations.causal import FORMS, Arrangement, Form, causal_arguments
from raypack.integrations.encoders import EncoderForm, encoder_forms

NEIGHBOUR, WATCHED = 11, 9  # tokens in an example; odd, so that no block of a kernel ends with one
LEAK = 1e-5  # of the logits' spread, beside the model's own noise
# How far a typical token's logits may be from those of its example alone. Other shapes round otherwise.
DRIFT, HALF_PRECISION_DRIFT = 1e-3, 0.1


@dataclass(frozen=True)
class Needs:
    form: Form
    takes_count: bool  # it divides its cross-entropy by num_items_in_batch
    extra_loss: bool  # it adds a loss that it does not divide, such as a router's


_known: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


def unwrapped(model: Any) -> Any:
    """Without DDP and torch.compile. Sharded wrappers stay, since their weights are whole only inside them."""
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"model: expected a transformers model; got {type(model).__name__}.")
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def needs_of(model: Any, arrangement: Arrangement) -> Needs:
    """Of a causal model. Raises if no form keeps the examples of such rows apart."""
    return _tried(model, _Trial, arrangement)


def encoder_form_of(model: Any) -> EncoderForm:
    """For packed rows. Raises if no form keeps their examples apart."""
    return _tried(model, _EncoderTrial, "packed")


def _tried(model: Any, kind: type["_Trial"], arrangement: Arrangement) -> Any:
    model = unwrapped(model)
    if not hasattr(model, "get_input_embeddings"):
        raise ConfigError(f"model: expected a transformers model; got {type(model).__name__}.")
    config = getattr(model, "config", None)
    if getattr(config, "is_encoder_decoder", False):
        raise ConfigError(
            f"{type(model).__name__} is an encoder-decoder model, and the rows have nothing for a decoder. Give the "
            "job a field with role: encoder and one with role: decoder, under layout.mode: pad."
        )
    settings = [getattr(config, name, None) for name in ("_attn_implementation", "output_router_logits")]
    key = kind, arrangement, *settings, getattr(model, "dtype", None) if kind is _EncoderTrial else None
    known = _known.setdefault(model, {})
    if key not in known:
        trial = kind(model, arrangement)
        with _undisturbed(model, trial.device):
            known[key] = trial.run()
    return known[key]


class _Trial:
    def __init__(self, model: Any, arrangement: Arrangement) -> None:
        self._model, self._arrangement = model, arrangement
        embeddings = model.get_input_embeddings()
        self.device = embeddings.weight.device
        size = getattr(embeddings, "num_embeddings", len(embeddings.weight))
        # Special tokens, which some models treat in their own way, lie at a vocabulary's ends.
        ids = torch.randint(size // 4, size // 2 + 1, (4, NEIGHBOUR), generator=torch.Generator().manual_seed(0))
        *self._neighbours, first, second = ids.to(self.device)
        self._watched = first[:WATCHED], second[:WATCHED]

    def run(self) -> Any:
        name = type(self._model).__name__
        alone = torch.cat([self._alone(ids[None])[0] for ids in self._watched])
        if not alone.isfinite().all():
            raise ConfigError(f"{name} gives logits that are not finite, so it cannot be tried on these rows.")
        failure = None
        for form in self._forms():
            try:
                if self._is_exact(form, alone.float()):
                    return self._needs(form)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # each model refuses an argument in its own way
                failure = failure or error
        if self._arrangement == "packed":
            raise ConfigError(
                f"{name} would let a row's examples see each other, or give them wrong positions. Write the dataset "
                "with layout.mode: pad, and a bucket section to keep the padding small."
            ) from failure
        if self._arrangement == "left":
            raise ConfigError(
                f"{name} would see the padding before an example. Use layout.mode: pad with layout.pad_side: right."
            ) from failure
        raise ConfigError(
            f"{name} would see the padding after an example, so it is not causal. Give it batches of one row, under "
            "layout.mode: pad and layout.pad_to: longest, and leave out model=."
        ) from failure

    def _forms(self) -> Sequence[Any]:
        return FORMS[self._arrangement]

    def _alone(self, ids: Tensor) -> Tensor:
        return self._output({"input_ids": ids, "use_cache": False})

    def _output(self, inputs: dict[str, Any]) -> Tensor:
        return self._model(**inputs).logits

    def _arguments(self, form: Any, ids: Tensor, positions: Tensor, watched: Tensor) -> dict[str, Any]:
        mask = None if self._arrangement == "packed" else watched.long()
        return causal_arguments(form, ids, positions, ids.masked_fill(~watched, IGNORE), mask)

    def _is_exact(self, form: Form, alone: Tensor) -> bool:
        logits = self._logits(form, self._neighbours, self._watched)
        spread = alone.std(dim=-1 if alone.shape[-1] > 1 else 0).mean()
        drift = (logits - alone).square().mean(dim=-1).sqrt().median()
        if not drift <= spread * (HALF_PRECISION_DRIFT if self._rounds_coarsely(alone) else DRIFT):
            return False
        # A faint leak hides in that allowance. But when the watched examples trade neighbours, every kernel sees the
        # same numbers in another order, experts included, so nothing changes. Trading whole rows shows the noise;
        # in one flat row they are neighbours too, so there a second run has to.
        leak = self._logits(form, self._neighbours[::-1], self._watched) - logits
        turn = 1 if form.flat else -1
        again = self._logits(form, self._neighbours[::turn], self._watched[::turn])
        noise = again.roll(0 if form.flat else WATCHED, 0) - logits
        return bool(leak.abs().max() <= LEAK * spread + 4 * noise.abs().max())

    def _rounds_coarsely(self, logits: Tensor) -> bool:
        """Autocast may hide inside `forward`, and then shows only in the logits' last bits."""
        halves = torch.bfloat16, torch.float16
        return (
            self.device.type != "cpu"
            or any(weight.dtype != torch.float32 for weight in self._model.parameters())
            or any(torch.equal(logits, logits.to(half).float()) for half in halves)
        )

    def _inputs(
        self, form: Form, neighbours: Sequence[Tensor], examples: Sequence[Tensor]
    ) -> tuple[dict[str, Any], Tensor]:
        """Two rows, each with a watched example between neighbours or padding, and which cells are the watched."""
        parts: list[tuple[Tensor, ...]] = list(zip(neighbours, examples, neighbours[::-1], strict=True))
        if self._arrangement != "packed":
            parts = [row[:2] if self._arrangement == "left" else row[1:] for row in parts]
        ids = torch.stack([torch.cat(row) for row in parts])
        positions = torch.cat([torch.arange(len(part)) for part in parts[0]]).to(self.device).repeat(2, 1)
        watched = torch.cat([torch.full((len(part),), len(part) == WATCHED) for part in parts[0]])
        watched = watched.to(self.device).repeat(2, 1)
        return self._arguments(form, ids, positions, watched), watched

    def _logits(self, form: Form, neighbours: Sequence[Tensor], examples: Sequence[Tensor]) -> Tensor:
        inputs, watched = self._inputs(form, neighbours, examples)
        inputs.pop("labels", None)
        logits = self._output(inputs)
        return logits.flatten(0, 1)[watched.flatten().to(logits.device)].float()

    def _needs(self, form: Any) -> Any:
        inputs, _ = self._inputs(form, self._neighbours, self._watched)
        first = torch.full_like(inputs["labels"], IGNORE)
        first[:, 0] = inputs["input_ids"][:, 0]
        # A model that shifts its labels has no target among these.
        shifts = not self._model(**inputs | {"labels": first}).loss > 0
        try:
            whole, rest = (float(self._model(**inputs, num_items_in_batch=count).loss) for count in (1, 1e12))
        except TypeError:
            whole = rest = 0.0
        takes_count = whole > 2 * rest
        return Needs(replace(form, shifted_labels=not shifts), takes_count, takes_count and rest > 1e-8)


class _EncoderTrial(_Trial):
    def _forms(self) -> Sequence[Any]:
        return encoder_forms(getattr(self._model, "config", None), self._model.get_input_embeddings().weight.dtype)

    def _alone(self, ids: Tensor) -> Tensor:
        return self._output({"input_ids": ids})

    def _output(self, inputs: dict[str, Any]) -> Tensor:
        first = self._model(**inputs)[0]  # the logits, or a bare encoder's hidden states
        if first.ndim != 3:
            raise ConfigError(
                f"{type(self._model).__name__} gives one result for a row, and a packed row has several examples. "
                "Write the dataset with layout.mode: pad and a bucket section."
            )
        return first

    def _arguments(self, form: Any, ids: Tensor, positions: Tensor, watched: Tensor) -> dict[str, Any]:
        return form.arguments(ids, positions)

    def _needs(self, form: Any) -> Any:
        return form


@contextlib.contextmanager
def _undisturbed(model: Any, device: torch.device) -> Iterator[None]:
    """Evaluation mode, with weights, modes and random state as they were afterwards.

    Weights that are all 0, as a new model's gates can be, would hide a leak until training opens them.
    """
    modes = [(module, module.training) for module in model.modules()]
    plain = [weight.data for weight in model.parameters() if type(weight) is torch.nn.Parameter]
    zeros = [weight for weight in plain if weight.is_floating_point() and not weight.any()]
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            model.eval()
            generator = torch.Generator().manual_seed(0)
            for weight in zeros:
                weight.copy_(0.02 * torch.randn(weight.shape, generator=generator))
            yield
        finally:
            for weight in zeros:
                weight.zero_()
            for module, training in modes:
                module.training = training
