"""`raypack.audit`, and the checks that it makes on a Trainer's first step."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from raypack.core.wording import amount
from raypack.errors import ConfigError
from raypack.integrations.transformers.audit.batches import CollatedBatch
from raypack.integrations.transformers.audit.borrowing import borrowed
from raypack.integrations.transformers.audit.measuring import GradientMeter, weight_gradients
from raypack.integrations.transformers.audit.report import AuditReport, CannotAuditError

# How far rounding may move a gradient, as a share of its norm.
_FLOAT32_TOLERANCE, _LOW_PRECISION_TOLERANCE = 2e-3, 0.15
# These two hold in any precision: the first compares equal forward passes, and the second is 0 without a leak.
_WEIGHT_TOLERANCE, _LEAK_TOLERANCE = 0.01, 1e-5
_LEAK_REMEDY = (
    "Turn packing off (in TRL, packing=False and padding_free=False), or pack with raypack, which checks each model."
)


def audit(trainer: Any) -> AuditReport:
    """Checks the first step of a transformers or TRL Trainer against each of its examples run alone.

    It finds examples that see each other, a loss that is weighted wrongly, trained padding, and micro-batches with
    nothing to train on. Print the report, or read its `ok`, `problems` and `unchecked`. The weights, gradients,
    optimizer and random state stay as they were. The trainer needs nothing of raypack.
    """
    if not all(hasattr(trainer, name) for name in ("get_batch_samples", "training_step", "accelerator")):
        raise ConfigError(f"audit needs a transformers or TRL Trainer; got {type(trainer).__name__}.")
    report = AuditReport()
    try:
        _require_supported(trainer)
        with borrowed(trainer) as notes:
            _FirstStep(trainer, report).check()
        report.notes += [
            *notes,
            "Only the first step was checked, with dropout off and without the trainer's callbacks.",
        ]
    except Exception as error:  # the trainer's and the model's own code runs here, and may raise anything
        reason = str(error) if isinstance(error, CannotAuditError) else f"The step raised {error!r}."
        report.unchecked = {kind: reason for kind in ("leak", "weighting") if kind not in report.problems}
    return report


def _require_supported(trainer: Any) -> None:
    model, args = trainer.model, trainer.args
    if args.world_size > 1 or args.n_gpu > 1 or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise CannotAuditError(
            "The audit runs in one process, without DataParallel, FSDP or DeepSpeed. Start the script with plain "
            "python, and with one visible GPU or a device_map."
        )
    if not hasattr(model, "can_generate") or not model.can_generate() or model.config.is_encoder_decoder:
        raise CannotAuditError(f"The audit knows causal language models, and {type(model).__name__} is not one.")
    if any(type(callback).__module__.startswith("raypack.") for callback in trainer.callback_handler.callbacks):
        raise CannotAuditError(
            "The audit runs no callbacks, and raypack's checks the model itself when training starts."
        )
    if isinstance(trainer.train_dataset, Iterator):
        raise CannotAuditError("The dataset is an iterator, so training would miss the examples that the audit read.")
    if any(weight._post_accumulate_grad_hooks for weight in model.parameters()):
        raise CannotAuditError("The weights have hooks that may update them during a backward pass.")


class _FirstStep:
    """A trainer's first accumulated step, and the checks that write what they find in it into a report."""

    def __init__(self, trainer: Any, report: AuditReport) -> None:
        self._trainer, self._report, args = trainer, report, trainer.args
        processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._eos = getattr(self._tokenizer, "eos_token_id", None)
        # TRL's `wrapped` packing joins examples, and leaves no other sign of where they end.
        wrapped = getattr(args, "packing", False) and getattr(args, "packing_strategy", None) == "wrapped"
        loader = trainer.get_train_dataloader()
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(0)
        inputs = islice(loader, args.gradient_accumulation_steps)
        self._batches = [CollatedBatch(batch, self._eos if wrapped else None) for batch in inputs]
        if not self._batches:
            raise CannotAuditError("The trainer's data loader gives no batch.")
        self._examples = [example for batch in self._batches for example in batch.examples if example.trained]
        self._tokens = sum(batch.trained for batch in self._batches)
        self._exact = _is_float32(trainer)
        self._tolerance = _FLOAT32_TOLERANCE if self._exact else _LOW_PRECISION_TOLERANCE
        self._meter = GradientMeter(trainer)

    def check(self) -> None:
        report = self._report
        self._describe()
        self._check_labels()
        if not self._examples:
            raise CannotAuditError("The step has no trained token.")
        self._check_leaks()
        if reason := self._why_not_comparable():
            report.unchecked["weighting"] = reason
            return
        step, alone = self._meter.step([batch.inputs for batch in self._batches]), self._meter.alone(self._examples)
        gradient, expected = weight_gradients(step, alone)
        # The loss of a micro-batch with nothing trained may be NaN, which Trainer's log hides too.
        losses = [loss if batch.trained else 0.0 for batch, loss in zip(self._batches, step.losses, strict=True)]
        report.loss, report.expected_loss = sum(losses), sum(alone.losses)
        report.gradient_error = error = float((gradient - expected).norm() / expected.norm())
        if not math.isfinite(error + report.loss):
            raise CannotAuditError("The step's loss or gradient is not finite, or the expected gradient is 0.")

        weights = self._micro_batch_weights(losses)
        if any(abs(weight - 1) > _WEIGHT_TOLERANCE for weight in weights):
            self._report_weighting(weights)
        elif max(error, abs(report.loss / report.expected_loss - 1)) > self._tolerance:
            if report.problems.keys() & {"leak", "padding"}:
                report.notes.append("The problems above move the gradient. Audit again once they are mended.")
            else:
                self._explain_difference(step.at_tokens, alone.at_tokens)
        if not self._exact:
            report.notes.append(
                f"Below float32, a difference of up to {self._tolerance:.0%} in the gradient counts as rounding. The "
                "checks for leaks and for the micro-batches' weights do not depend on that."
            )

    def _describe(self) -> None:
        report, examples = self._report, [example for batch in self._batches for example in batch.examples]
        batches = amount(len(self._batches), "micro-batch")
        report.step = f"{amount(len(examples), 'example')} in {batches}, with {amount(self._tokens, 'trained token')}"
        if examples:
            report.example = (self._examples or examples)[0].marked(self._tokenizer)
        if untrained := len(examples) - len(self._examples):
            report.notes.append(
                f"No token is trained in {untrained:,} of the step's {amount(len(examples), 'example')}."
            )
        # A chat's turns end with that token too, but it is followed by a line break or by an untrained turn.
        if self._eos is not None and any((example.targets[:-2] == self._eos).any() for example in self._examples):
            report.notes.append(
                "Some examples go on after an end-of-text token, as chats do. If they are documents that were joined, "
                "these see each other: the batch does not mark them as separate, so the audit took them as one."
            )

    def _check_labels(self) -> None:
        problems = self._report.problems
        if empty := sum(not batch.trained for batch in self._batches):
            problems["nothing_trained"] = (
                f"No token is trained in {empty} of the step's {len(self._batches)} micro-batches. Usually max_length "
                "has cut the answers off, or the mask does not match the chat template. Raise the length, mend the "
                "mask, or drop such examples."
            )
        if padding := sum(batch.labels_at_padding for batch in self._batches):
            problems["padding"] = (
                f"Padding is predicted, or predicts a token, at {padding:,} of the {self._tokens:,} trained tokens. "
                "Set the labels to -100 on padding, and pad on the right."
            )
        if across := sum(batch.labels_across_examples for batch in self._batches):
            problems["leak"] = (
                f"The first token of {amount(across, 'example')} is predicted from the example before it. Set the "
                "label of each example's first token to -100."
            )

    def _check_leaks(self) -> None:
        """Trains on only the last example of each row. Any gradient at another token then shows that it was seen."""
        at_examples = at_padding = total = 0.0
        for batch in self._batches:
            last = list({example.row: example for example in batch.examples if example.trained}.values())
            others = torch.ones_like(batch.real)
            for example in last:
                others[example.row, example.cells] = False
            if not last or not others.any():
                continue
            (gradient,) = self._meter.step([batch.training_only(last)]).at_tokens
            if gradient is None or not gradient.isfinite().all() or not gradient.any():
                self._report.unchecked["leak"] = "The model's input embeddings got no finite gradient to follow."
                return
            squares = gradient.double().square().sum(-1)
            at_examples += float(squares[others & batch.real].sum())
            at_padding += float(squares[others & ~batch.real].sum())
            total += float(squares.sum())
        if total and (share := math.sqrt(at_examples / total)) > _LEAK_TOLERANCE:
            self._report.problems["leak"] = (
                f"Examples see the others in their row: {share:.1%} of the gradient that an example's loss gives the "
                f"input tokens, by norm, reaches other examples. {_LEAK_REMEDY}"
            )
        if total and (share := math.sqrt(at_padding / total)) > _LEAK_TOLERANCE:
            self._report.problems.setdefault(
                "padding",
                f"Examples see their padding: {share:.1%} of the gradient at the input tokens, by norm, reaches it. "
                "Pad on the right.",
            )

    def _why_not_comparable(self) -> str | None:
        """Makes sure, on one example, that the model is repeatable and that the loss is a multiple of cross-entropy."""
        example = max(self._examples, key=lambda example: example.trained)
        first, second = self._meter.alone([example]), self._meter.alone([example])
        if not math.isclose(first.losses[0], second.losses[0], rel_tol=1e-5 if self._exact else 1e-3):
            return "The model gives one example different losses, even with dropout off."
        trainers = self._meter.step([example.as_batch()])
        factor, rest = _as_multiple(*weight_gradients(trainers, first))
        same_factor = math.isclose(trainers.losses[0], factor * first.losses[0], rel_tol=self._tolerance)
        if rest <= self._tolerance and same_factor and getattr(self._trainer.args, "loss_type", None) != "dft":
            return None
        return (
            f"The trainer's loss is not the next token's cross-entropy, so the audit does not know what it should be. "
            f"For one example it is {trainers.losses[0]:.5g}, and the cross-entropy is {first.losses[0]:.5g}."
        )

    def _micro_batch_weights(self, losses: list[float]) -> list[float]:
        """What a token of each micro-batch counts in the step, where 1 is right. A leak does not change this."""
        with torch.no_grad():
            return [
                loss / (mean * batch.trained / self._tokens)
                for batch, loss in zip(self._batches, losses, strict=True)
                if batch.trained and (mean := self._meter.step([batch.inputs]).losses[0])
            ]

    def _explain_difference(self, in_step: list[Tensor | None], alone: list[Tensor | None]) -> None:
        """If each example's gradient at its tokens is a multiple of what it is alone, only the weights are wrong."""
        parts = [
            gradient[example.row, example.cells]
            for batch, gradient in zip(self._batches, in_step, strict=True)
            for example in batch.examples
            if example.trained and gradient is not None
        ]
        fits = [_as_multiple(part, lone) for part, lone in zip(parts, alone, strict=False) if lone is not None]
        if len(fits) == len(self._examples) and all(rest <= self._tolerance for _, rest in fits):
            return self._report_weighting([factor for factor, _ in fits])
        rounding = "" if self._exact else " Audit in float32 to rule out rounding, which can change a router's choices."
        self._report.problems["mismatch"] = (
            f"Examples give other results in their batch than alone, and the gradient is off by "
            f"{self._report.gradient_error:.1%}. Usually their positions do not start at 0: pad on the right, or give "
            f"position_ids.{rounding}"
        )

    def _report_weighting(self, weights: list[float]) -> None:
        if self._trainer.model_accepts_loss_kwargs or self._trainer.compute_loss_func:
            remedy = "Make the loss a sum over tokens, divided by the num_items_in_batch that Trainer passes to it."
        else:
            remedy = (
                "Trainer does not give this model the step's number of tokens, and averages the micro-batches' means. "
                "Set `trainer.model_accepts_loss_kwargs = True` and audit again, or train without accumulation."
            )
        self._report.problems["weighting"] = (
            f"Tokens count from {min(weights):.3g} to {max(weights):.3g} times as much as in the mean over the step's "
            f"tokens, and the gradient is off by {self._report.gradient_error:.1%}. {remedy}"
        )


def _as_multiple(vector: Tensor, base: Tensor) -> tuple[float, float]:
    """The multiple of `base` that is nearest to `vector`, and the share of the vector's norm that it leaves.

    >>> _as_multiple(torch.tensor([4.0, 3.0]), torch.tensor([2.0, 0.0]))
    (2.0, 0.6)
    """
    vector, base = vector.flatten().double(), base.flatten().double()
    factor = vector @ base / (base @ base)
    return float(factor), float((vector - factor * base).norm() / vector.norm())


def _is_float32(trainer: Any) -> bool:
    """Whether the step computes in full precision: without autocast, TF32, or narrow or quantized weights."""
    tf32 = trainer.args.device.type == "cuda" and _tf32_is_on()
    narrow = any(weight.itemsize < 4 for weight in trainer.model.parameters())
    return not (trainer.accelerator.native_amp or tf32 or narrow)


def _tf32_is_on() -> bool:
    matmul = torch.backends.cuda.matmul  # from 2.9 on, torch refuses the older setting once the newer one is used
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
