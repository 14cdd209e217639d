"""Finds out what a model requires, by running it once on a few made-up examples.

The trial is on the model itself, since its kernels and attention implementation decide whether examples leak.
"""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from raypack.core.field import IGNORE
from raypack.errors import ConfigError
from raypack.integrations.transformers.causal import (
    FORMS,
    Arrangement,
    InputFormat,
    causal_arguments,
    for_trained_places,
)
from raypack.integrations.transformers.encoders import EncoderForm, encoder_forms
from raypack.integrations.transformers.undisturbed import undisturbed
from raypack.integrations.transformers.unpacking import Unpacking

NEIGHBOUR, WATCHED = 11, 9  # tokens in an example; odd, so that no block of a kernel ends with one
CLASSIFIED = 8  # examples for a sequence classifier, which may give only one number for each
LEAK = 1e-5  # of the logits' spread, beside the model's own noise
# How far a typical token's logits may be from those of its example alone. Other shapes round otherwise.
DRIFT, HALF_PRECISION_DRIFT = 1e-3, 0.1
# Where half precision's rounding can be measured, the limit is a multiple of it. In bf16 it is 0.01 of the spread for a
# tiny model, and 0.16 for GPT-2.
ROUNDINGS, MOST_DRIFT = 3, 0.5

_MISSING_KERNEL = re.compile(r"apart without `([\w.-]+)`")  # in the errors of transformers' fallbacks


@dataclass(frozen=True)
class ModelRequirements:
    """The requirements that the trial has found in a model for causal rows."""

    form: InputFormat
    takes_count: bool  # it divides its cross-entropy by num_items_in_batch
    extra_loss: bool  # it adds a loss that it does not divide, such as a router's
    keeps_logits: bool = False  # given `logits_to_keep`, it computes the same logits and loss for only those places


_known: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


def unwrapped(model: Any) -> Any:
    """The model without DDP and torch.compile.

    Sharded wrappers stay, since their weights are whole only inside them.
    """
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"model: expected a transformers model; got {type(model).__name__}.")
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def requirements_of(
    model: Any, arrangement: Arrangement, pad_id: int | None = None, data_parallel: bool = False
) -> ModelRequirements:
    """Finds what a model needs for causal rows. Raises if no form keeps examples apart, not even a padded row for each.

    `data_parallel` says that the model will be wrapped in `nn.DataParallel`, if it is not yet.
    """
    return tried(model, CausalTrial, arrangement, pad_id, data_parallel)


def encoder_form_of(model: Any, data_parallel: bool = False) -> EncoderForm:
    """Finds the form in which an encoder takes packed rows.

    Raises if none keeps examples apart, not even a padded row for each.
    """
    return tried(model, _EncoderTrial, "packed", None, data_parallel)


def tried(model: Any, kind: type["_Trial"], arrangement: Arrangement, pad_id: int | None, data_parallel: bool) -> Any:
    split = arrangement == "packed" and (data_parallel or _is_data_parallel(model))
    model = unwrapped(model)
    if not hasattr(model, "get_input_embeddings"):
        raise ConfigError(f"model: expected a transformers model; got {type(model).__name__}.")
    config = getattr(model, "config", None)
    if getattr(config, "is_encoder_decoder", False):
        raise ConfigError(
            f"{type(model).__name__} is an encoder-decoder model, and the rows have nothing for a decoder. Give the "
            "job a field with role: encoder and one with role: decoder, under layout.mode: pad."
        )
    text_config = text_config_of(model)
    settings = [getattr(text_config, name, None) for name in ("_attn_implementation", "output_router_logits")]
    settings += [getattr(config, "_attn_implementation", None), _width_limit(model)]
    key = kind, arrangement, split, *settings, getattr(model, "dtype", None) if kind is _EncoderTrial else None
    if arrangement != "packed":
        key += pad_id, getattr(config, "pad_token_id", None)
    known = _known.setdefault(model, {})
    if key not in known:
        # The caller itself may be compiled, and the trial must not be.
        known[key] = torch.compiler.disable(lambda: kind(model, arrangement, pad_id, split).run())()
    return known[key]


def text_config_of(model: Any) -> Any:
    """The config of the language model, also where a class for images and text wraps it."""
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def _width_limit(model: Any) -> tuple[str, int] | None:
    """The setting from whose width on a token's place in its row matters, whatever its position id; and that width.

    The trial's rows are too short to show it. benchmarks/architectures.py shrinks such settings to find them.
    """
    config = text_config_of(model)
    if getattr(config, "attn_temperature_tuning", False) and getattr(config, "floor_scale", None):
        return "floor_scale", config.floor_scale
    return None


def _is_data_parallel(model: Any) -> bool:
    return isinstance(getattr(model, "_orig_mod", model), torch.nn.DataParallel)


def _drift(logits: Tensor, alone: Tensor) -> Tensor:
    """How far the typical token's logits lie from those of its example alone."""
    return (logits - alone).square().mean(dim=-1).sqrt().median()


class _Trial(ABC):
    """Compares two watched examples, each run alone, with the same between neighbours or padding."""

    _other_remedy = ""  # for a model that cannot keep packed examples apart
    _padded_form: Any  # the form for rows that are padded on the right

    def __init__(self, model: Any, arrangement: Arrangement, pad_id: int | None, split: bool) -> None:
        self._model, self._arrangement, self._pad_id = model, arrangement, pad_id
        self._split = split  # nn.DataParallel cuts every argument along its first dimension
        self._name = type(model).__name__
        embeddings = model.get_input_embeddings()
        self._device = embeddings.weight.device
        if embeddings.weight.is_meta:
            if not any(hasattr(module, "_hf_hook") for module in model.modules()):
                raise ConfigError(f"{self._name} is on the meta device. Give it to raypack once it has its weights.")
            self._device = torch.device("cpu")  # they are offloaded, and Accelerate's hooks move the inputs
        size = embeddings.num_embeddings if hasattr(embeddings, "num_embeddings") else len(embeddings.weight)
        # Special tokens, which some models treat in their own way, lie at a vocabulary's ends.
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(size // 4, size // 2 + 1, (CLASSIFIED, NEIGHBOUR), generator=generator, device="cpu")
        self._ids = ids.to(self._device)
        self._neighbours, self._watched = list(self._ids[:2]), list(self._ids[2:4, :WATCHED])

    @abstractmethod
    def _judge(self, alone: Tensor) -> Any:
        """The trial's result, given the watched examples' outputs alone."""

    @abstractmethod
    def _output(self, inputs: dict[str, Any]) -> Tensor: ...

    @abstractmethod
    def _arguments(self, form: Any, ids: Tensor, positions: Tensor, watched: Tensor) -> dict[str, Any]: ...

    def run(self) -> Any:
        with undisturbed(self._model), contextlib.ExitStack() as precision:
            try:
                alone = self._alone()
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, AssertionError, TypeError, ValueError) as error:
                # Flash attention takes only half precision, so float32 weights will be run under autocast.
                precision.enter_context(torch.autocast(self._device.type, torch.bfloat16))
                try:
                    alone = self._alone()
                except Exception:
                    raise error from None
            if not alone.isfinite().all():
                raise ConfigError(
                    f"{self._name} gives logits that are not finite, so it cannot be tried on these rows."
                )
            return self._judge(alone.float())

    def _alone(self) -> Tensor:
        return torch.cat([self._output({"input_ids": ids[None]}) for ids in self._watched])

    def _form(self, groups: Sequence[Sequence[Any]], alone: Tensor) -> Any:
        """The first exact form. If packed rows have none, the trial goes on with rows that are padded on the right."""
        alone = alone.flatten(0, 1)
        spread = alone.std(dim=-1 if alone.shape[-1] > 1 else 0).mean()
        allowed, errors = self._allowed_drift(alone, spread), list[Exception]()
        if self._split:
            flash = "flash" in str(getattr(self._model.config, "_attn_implementation", None))
            groups = [[form for form in group if not (flash or form.cu_seq_lens or form.flat)] for group in groups]
        if form := self._first_exact(groups, alone, spread, allowed, errors):
            return form
        if self._arrangement != "packed":
            raise self._refusal(errors[0] if len(errors) == sum(map(len, groups)) else None)
        self._arrangement = "right"
        if form := self._first_exact([[self._padded_form]], alone, spread, allowed, errors):
            return replace(form, unpacking=self._unpacking(errors))
        raise ConfigError(
            f"{self._name} would let a row's examples see each other, or give them wrong positions. With a padded row "
            "for each, it would see the padding. " + self._other_remedy
        ) from (errors[-1] if errors else None)

    def _first_exact(
        self, groups: Sequence[Sequence[Any]], alone: Tensor, spread: Tensor, allowed: Tensor, errors: list[Exception]
    ) -> Any:
        """Returns the first exact form, or None. In half precision, wrong positions may pass as rounding, so a group's
        form with the least drift is taken.

        It gives None if no form is exact, and adds to `errors` what the model raised.
        """
        for group in groups:
            exact = {}
            for form in group:
                try:
                    logits = self._logits(form, self._neighbours, self._watched)
                    drift = _drift(logits, alone)
                    if drift <= allowed and not self._leaks(form, logits, spread):
                        exact[form] = float(drift)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # each model refuses an argument in its own way
                    errors.append(error)
            if exact:
                return min(exact, key=exact.__getitem__)
        return None

    def _unpacking(self, errors: list[Exception]) -> Unpacking:
        unpacking = Unpacking(f"{self._name} cannot keep the examples of a packed row apart")
        if kernels := sorted({name for error in errors for name in _MISSING_KERNEL.findall(str(error))}):
            faster = f"With {' and '.join(kernels)} installed, and on a GPU, transformers may keep them apart."
        elif self._split:
            faster = (
                "nn.DataParallel, which Trainer uses for several GPUs in one process, would cut cu_seq_lens into "
                "parts. A process for each GPU, as from torchrun or accelerate launch, may keep them apart."
            )
        else:
            return unpacking
        return replace(unpacking, remedy=f"{faster} {unpacking.remedy.replace('Write', 'Or write')}")

    def _refusal(self, error: Exception | None) -> ConfigError:
        """The error for a model that fails the trial on padded rows. `error` is the model's, if it ran in no form."""
        if error is not None:
            return ConfigError(f"{self._name} cannot be run on padded rows: {error}")
        if self._arrangement == "left":
            return ConfigError(
                f"{self._name} would see the padding before an example. Use layout.mode: pad with "
                "layout.pad_side: right."
            )
        return ConfigError(
            f"{self._name} would see the padding after an example, so it is not causal. If it is an encoder, give the "
            "field role: encoder or an objective. Otherwise take batches of one row from a Loader, under "
            "layout.pad_to: longest, and leave out model=."
        )

    def _leaks(self, form: InputFormat, logits: Tensor, spread: Tensor) -> bool:
        # A faint leak hides in the allowance for drift. But when the watched examples trade neighbours, every kernel
        # sees the same numbers in another order, experts included, so nothing changes. Trading whole rows shows the
        # noise; in one flat row they are neighbours too, so there a second run has to.
        leak = self._logits(form, self._neighbours[::-1], self._watched) - logits
        turn = 1 if form.flat else -1
        again = self._logits(form, self._neighbours[::turn], self._watched[::turn])
        noise = again.roll(0 if form.flat else WATCHED, 0) - logits
        return not leak.abs().max() <= LEAK * spread + 4 * noise.abs().max()

    def _rounds_coarsely(self, logits: Tensor) -> bool:
        """Autocast may hide inside `forward`, and then shows only in the logits' last bits."""
        return (
            logits.device.type != "cpu"
            or torch.is_autocast_enabled("cpu")
            or any(weight.dtype != torch.float32 for weight in self._model.parameters())
            or any(torch.equal(logits, logits.to(half).float()) for half in (torch.bfloat16, torch.float16))
        )

    def _allowed_drift(self, alone: Tensor, spread: Tensor) -> Tensor:
        """The drift that counts as exact. In half precision it is measured, since wrong positions can move one model
        less than rounding moves another.

        A change in the embeddings' last bit makes every later operation round otherwise, which is the most that
        other shapes and kernels can do.
        """
        if not self._rounds_coarsely(alone):
            return DRIFT * spread
        generator = torch.Generator().manual_seed(0)

        def nudge(module: Any, arguments: Any, cells: Tensor) -> Tensor:
            noise = torch.randn(cells.shape, generator=generator, device="cpu").to(cells.device)
            return (cells * (1 + torch.finfo(torch.bfloat16).eps * noise)).to(cells.dtype)

        with self._model.get_input_embeddings().register_forward_hook(nudge):
            rounding = _drift(self._alone().flatten(0, 1).float(), alone)
        if not rounding > 0:  # the model does not call its embeddings
            return HALF_PRECISION_DRIFT * spread
        return (ROUNDINGS * rounding).clamp(DRIFT * spread, MOST_DRIFT * spread)

    def _inputs(
        self, form: InputFormat, neighbours: Sequence[Tensor], examples: Sequence[Tensor]
    ) -> tuple[dict[str, Any], Tensor]:
        """Two rows, each with a watched example between neighbours or padding, and which cells are the watched."""
        parts: list[tuple[Tensor, ...]] = list(zip(neighbours, examples, neighbours[::-1], strict=True))
        if self._arrangement != "packed":
            parts = [row[:2] if self._arrangement == "left" else row[1:] for row in parts]
        ids = torch.stack([torch.cat(row) for row in parts])
        positions = torch.cat([torch.arange(len(part)) for part in parts[0]]).to(self._device).repeat(len(ids), 1)
        watched = torch.cat([torch.full((len(part),), len(part) == WATCHED) for part in parts[0]])
        watched = watched.to(self._device).repeat(len(ids), 1)
        return self._arguments(form, ids, positions, watched), watched

    def _logits(self, form: InputFormat, neighbours: Sequence[Tensor], examples: Sequence[Tensor]) -> Tensor:
        inputs, watched = self._inputs(form, neighbours, examples)
        inputs.pop("labels", None)
        logits = self._output(inputs)
        return logits.flatten(0, 1)[watched.flatten().to(logits.device)].float()

    def _one_result_a_row(self) -> ConfigError:
        return ConfigError(
            f"{self._name} gives one result for a row, and a packed row has several examples. "
            "Write the dataset with layout.mode: pad and a bucket section. For an encoder such as BERT, also give the "
            "text's field role: encoder."
        )


class CausalTrial(_Trial):
    """The trial of a language model, or of a sequence classifier, on causal rows."""

    _virtual_tokens = False
    _other_remedy = (
        "If it is an encoder, give the field role: encoder or an objective. Otherwise write the dataset with "
        "layout.mode: pad and layout.pad_to: longest, take batches of one row from a Loader, and leave out model=."
    )
    _padded_form = FORMS["right"][0][0]

    def _judge(self, alone: Tensor) -> ModelRequirements:
        if alone.ndim == 2:
            return ModelRequirements(
                replace(self._classifier_form(), classifier=True), takes_count=False, extra_loss=False
            )
        form = self._form(FORMS[self._arrangement], alone)
        if self._arrangement != "right" and (limit := _width_limit(self._model)):
            setting, width = limit
            reason = f"In rows of {width:,} tokens or more ({setting}), {self._name} treats a token by its place"
            remedy = (
                f"Write the dataset with layout.length below {width:,}, or with layout.mode: pad and a bucket section."
            )
            form = replace(form, unpacking=Unpacking(reason, remedy, width))
        if alone.shape[-1] <= self._ids.max():
            form = replace(form, few_outputs=True, virtual_tokens=self._virtual_tokens)
            return ModelRequirements(form, takes_count=False, extra_loss=False)
        inputs, watched = self._inputs(form, self._neighbours, self._watched)
        shifts = self._shifts_labels(inputs, int(watched[0].nonzero()[-1]))
        try:
            whole, rest = (float(self._model(**inputs, num_items_in_batch=count).loss) for count in (1, 1e12))
        except TypeError:
            whole = rest = 0.0
        takes_count = whole > 2 * rest
        form = replace(form, shifted_labels=not shifts, virtual_tokens=self._virtual_tokens)
        return ModelRequirements(form, takes_count, takes_count and rest > 1e-8, self._keeps_logits(form))

    def _keeps_logits(self, form: InputFormat) -> bool:
        inputs, _ = self._inputs(form, self._neighbours, self._watched)
        try:
            kept = for_trained_places(inputs)
            whole, part = self._model(**inputs), self._model(**kept)
            expected = whole.logits[:, kept["logits_to_keep"]].float()
        except torch.OutOfMemoryError:
            raise
        except Exception:  # each model refuses an argument in its own way
            return False
        if form.shifted_labels or form.virtual_tokens or part.logits.shape != expected.shape:
            return False
        limit = HALF_PRECISION_DRIFT / 10 if self._rounds_coarsely(expected) else LEAK
        is_same = (part.logits - expected).norm() <= limit * expected.norm()
        return bool(is_same and (part.loss - whole.loss).abs() <= limit * whole.loss)

    def _output(self, inputs: dict[str, Any]) -> Tensor:
        logits, width = self._model(**inputs | {"use_cache": False}).logits, inputs["input_ids"].shape[1]
        if logits.ndim == 2:
            return logits
        self._virtual_tokens |= logits.shape[1] > width
        return logits[:, -width:]

    def _arguments(self, form: Any, ids: Tensor, positions: Tensor, watched: Tensor) -> dict[str, Any]:
        mask = None if self._arrangement == "packed" else watched.long()
        return causal_arguments(form, ids, positions, ids.masked_fill(~watched, IGNORE), mask)

    def _shifts_labels(self, inputs: dict[str, Any], place: int) -> bool:
        """Whether a label is scored by the logits of the token before it, rather than by its own token's.

        Between two labels in one place, the loss differs by their logits' difference, whatever else the model adds.
        """
        unlabelled = {name: value for name, value in inputs.items() if name != "labels"}
        before, at_place = self._output(unlabelled)[0, place - 1 : place + 1].float()
        telling = (before - at_place).nan_to_num(0, 0, 0)
        first, second, losses = int(telling.argmax()), int(telling.argmin()), []
        for label in (first, second):
            labels = torch.full_like(inputs["labels"], IGNORE)
            labels[0, place] = label
            losses.append(float(self._model(**unlabelled, labels=labels).loss))
        errors = [abs(losses[1] - losses[0] - float(logits[first] - logits[second])) for logits in (before, at_place)]
        return errors[0] <= errors[1]

    def _classifier_form(self) -> InputFormat:
        """A causal classifier reads the last token that is not its pad token, so the rows get their real padding."""
        if self._arrangement == "packed":
            raise self._one_result_a_row()
        own_pad_id = getattr(self._model.config, "pad_token_id", None)
        pad_id = own_pad_id if self._pad_id is None else self._pad_id
        remedy = f"Set model.config.pad_token_id to the rows' pad id{'' if pad_id is None else f', {pad_id}'}."
        if own_pad_id is None or pad_id is None:
            raise ConfigError(f"{self._name} needs a pad token to find each example's end. {remedy}")
        examples, drifts = list(self._ids[:, :WATCHED]), {}
        alone = self._output({"input_ids": torch.stack(examples)}).float()
        for form in FORMS[self._arrangement][0]:
            inputs, _ = self._inputs(form, list(torch.full_like(self._ids, pad_id)), examples)
            del inputs["labels"]
            drifts[form] = float((self._output(inputs) - alone).norm() / alone.norm())
        best = min(drifts, key=drifts.__getitem__)
        if drifts[best] <= (HALF_PRECISION_DRIFT if self._rounds_coarsely(alone) else DRIFT):
            return best
        if own_pad_id != pad_id:
            raise ConfigError(f"{self._name} would classify the padding, since its pad token is {own_pad_id}. {remedy}")
        raise self._refusal(None)


class _EncoderTrial(_Trial):
    """The trial of an encoder on packed rows."""

    _other_remedy = "To accept that, write the dataset with layout.mode: pad and a bucket section."
    _padded_form = EncoderForm()

    def _judge(self, alone: Tensor) -> EncoderForm:
        if alone.ndim != 3:
            raise self._one_result_a_row()
        dtype = self._model.get_input_embeddings().weight.dtype
        dtype = dtype if dtype.itemsize > 1 else torch.bfloat16  # float8 is only for storage
        return self._form(encoder_forms(getattr(self._model, "config", None), dtype, NEIGHBOUR), alone)

    def _output(self, inputs: dict[str, Any]) -> Tensor:
        return self._model(**inputs)[0]  # the logits, or a bare encoder's hidden states

    def _arguments(self, form: Any, ids: Tensor, positions: Tensor, watched: Tensor) -> dict[str, Any]:
        if self._arrangement == "packed":
            return form.arguments(ids, positions)
        return {"input_ids": ids, "attention_mask": watched.long()}
