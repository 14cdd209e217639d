"""Makes a Trainer's losses means over trained tokens: those of a whole step, and those of a whole evaluation.

Trainer's own result is that only for a training step of some models. Otherwise it is a mean of the batches' means.
It has no callback for either, so methods of the one Trainer object are wrapped.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from raypack.core.columns import IGNORE
from raypack.integrations.transformers.trainer_link import ModelForms
from raypack.transform.batch import INFO


class TrainerLosses:
    """Wraps a Trainer's `compute_loss` and `prediction_step`, and adds up an evaluation's loss."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._forms: ModelForms | None = None  # None while the batches are not raypack's
        # Trainer's own guesses, from the model's class.
        self._trusts_model = trainer.model_accepts_loss_kwargs
        self._shifts_labels = getattr(trainer, "_loss_shifts_labels", False)
        self._compute_loss, self._prediction_step = trainer.compute_loss, trainer.prediction_step
        trainer.compute_loss, trainer.prediction_step = self.compute_loss, self.prediction_step
        self._count: Any = None  # the latest `num_items_in_batch`
        self._evaluation: _Evaluation | None = None

    def follow(self, forms: ModelForms | None) -> None:
        """Has the trainer count a step's labels, whatever the model's class says. `compute_loss` applies the count."""
        trainer = self._trainer
        parallelism = getattr(trainer.accelerator, "parallelism_config", None)
        ulysses = getattr(parallelism, "sp_enabled", False)  # DeepSpeed's, which weighs the loss itself
        self._forms = None if ulysses else forms
        trainer.model_accepts_loss_kwargs = self._trusts_model or self._forms is not None
        # In raypack's rows, every label that is not -100 is a target.
        trainer._loss_shifts_labels = self._shifts_labels and self._forms is None

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None, **options: Any
    ) -> Any:
        """The batch's share of the mean over `num_items_in_batch` labels, as Trainer expects it."""
        self._count = count = num_items_in_batch
        if count is None or "labels" not in inputs or INFO in inputs or self._divides_by_count():
            return self._compute_loss(model, inputs, return_outputs=return_outputs, num_items_in_batch=count, **options)
        labels = inputs["labels"]  # Trainer may take them out
        result = self._compute_loss(model, inputs, return_outputs=return_outputs, num_items_in_batch=None, **options)
        means = result[0] if return_outputs else result
        parts = labels.chunk(self._trainer.args.n_gpu) if means.ndim else [labels]  # nn.DataParallel gives several
        counts = torch.stack([(part != IGNORE).sum() for part in parts]).to(means.device).view_as(means)
        loss = torch.where(counts > 0, means.float(), 0) * counts / self._divisor(count).to(means.device)
        return (loss, *result[1:]) if return_outputs else loss

    def _divides_by_count(self) -> bool:
        """Whether the whole loss is divided by the count if it is handed on, as a router's loss is not."""
        trainer, forms = self._trainer, self._forms
        if forms is None or trainer.compute_loss_func is not None:
            return True
        is_stock = type(trainer).compute_loss.__module__.startswith(("transformers.", "trl."))
        has_router = forms.extra_loss and not hasattr(trainer.args, "router_aux_loss_coef")  # TRL divides it
        return forms.takes_count and not has_router and (is_stock or self._trusts_model)

    def _divisor(self, count: Any) -> Tensor:
        """What Trainer divides a batch's summed loss by. Its count is of all ranks, whose results it averages."""
        trainer, args = self._trainer, self._trainer.args
        copies = args.n_gpu if args.n_gpu > 1 else trainer.accelerator.num_processes // trainer.get_tp_size()
        count = torch.as_tensor(count).flatten()[0].float()
        return count.where(count > 0, 1) / (copies if args.average_tokens_across_devices else 1)

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        if self._evaluation is None:
            return self._prediction_step(model, inputs, *arguments, **options)
        self._count, items = None, _items(inputs)
        loss, *rest = self._prediction_step(model, inputs, *arguments, **options)
        if loss is not None and items is not None:
            count = items.sum().to(loss.device)
            divisor = count if self._count is None else self._divisor(self._count).to(loss.device)
            self._evaluation.sums.append(torch.stack([torch.where(count > 0, loss.float() * divisor, 0), count]))
        return loss, *rest

    def evaluate(
        self, loop: Callable[[Any], Any], loader: Any, check: Callable[[], ModelForms | None], key: str
    ) -> Any:
        """Runs Trainer's evaluation `loop` over the DataLoader, and corrects the metric `key`.

        `check` tries the model. It is called before the first batch, by when Trainer has sharded the model.
        """
        trainer, of_training = self._trainer, self._forms

        def begin() -> bool:
            self.follow(forms := check())
            if forms and forms.form and forms.form.unpacking:
                # The results have a row for each segment, and Trainer would cut them off at the number of rows.
                trainer.gather_function = self._gather_all
            if not (forms and forms.labels_tokens):  # Trainer's mean over the rows is right
                self._evaluation = None
            return self._evaluation is not None

        self._evaluation = evaluation = _Evaluation(loader, begin)
        try:
            output = loop(evaluation)
        finally:
            self._evaluation = None
            self.follow(of_training)
        if evaluation.sums:
            sums = trainer.accelerator.gather(torch.stack(evaluation.sums))
            loss, count = sums.cpu().double().sum(0).tolist()
            output.metrics[key] = loss / count if count else float("nan")
        return output

    def _gather_all(self, results: Any) -> Any:
        accelerator = self._trainer.accelerator
        return accelerator.gather(accelerator.pad_across_processes(results, dim=0, pad_index=IGNORE))


def _items(inputs: Mapping[str, Any]) -> Tensor | None:
    """What a batch's loss is the mean over: its labels or, in a whole batch of several fields, its examples."""
    if "labels" in inputs:
        return inputs["labels"] != IGNORE
    return inputs["example_ids"] >= 0 if "example_ids" in inputs else None


class _Evaluation:
    """An evaluation's DataLoader, with each batch's summed loss and count. `begin` says whether those are kept."""

    def __init__(self, loader: Any, begin: Callable[[], bool]) -> None:
        self._loader, self._begin = loader, begin
        self.sums: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        last = len(self) if self._begin() and hasattr(self._loader.dataset, "__len__") else None
        for number, inputs in enumerate(self._loader, 1):
            yield self._without_repeats(inputs) if number == last else inputs

    def _without_repeats(self, inputs: Any) -> Any:
        """Accelerate fills the ranks' last batches up with the dataset's first rows, which must not count again."""
        sampler: Any = getattr(self._loader, "batch_sampler", None)
        dataset = self._loader.dataset
        if getattr(sampler, "num_processes", 1) == 1 or (items := _items(inputs)) is None:
            return inputs
        *before, last = sampler
        start = (len(before) * sampler.num_processes + sampler.process_index) * len(last)
        if start + len(last) <= len(dataset):
            return inputs
        # The rows keep their order in every layout, so the real ones have the first items.
        real = [dataset[index] for index in range(start, len(dataset))]
        real_items = _items(self._loader.collate_fn(real)) if real else None
        kept = 0 if real_items is None else int(real_items.sum())
        repeated = items & (items.flatten().cumsum(0).view_as(items) > kept)
        name, fill = ("labels", IGNORE) if "labels" in inputs else ("example_ids", -1)
        return inputs | {name: inputs[name].masked_fill(repeated, fill)}
