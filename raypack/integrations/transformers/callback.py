"""`raypack.TrainerCallback`: tells every `Rows` of a transformers Trainer its model and its epoch."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import torch

from raypack.errors import ConfigError
from raypack.integrations.call_stack import owner_of_callback
from raypack.integrations.transformers.causal import InputFormat
from raypack.integrations.transformers.model_fit import check_vocabulary
from raypack.integrations.transformers.trainer_link import SPLIT_MIXTURE, ModelForms, TrainerLink, Warnings
from raypack.integrations.transformers.trainer_losses import TrainerLosses
from raypack.integrations.transformers.trial import unwrapped

try:
    from transformers import TrainerCallback as _Callback
except ModuleNotFoundError:  # it is an extra, which `from raypack import *` must not need
    _Callback = object  # type: ignore[assignment, misc]

MOST_PARTS = 4096  # of a list or dict in a wrapper, to look through; a longer one is data, such as a Subset's indices


class TrainerCallback(_Callback):
    """Checks the model against each `raypack.Rows` as the trainer will run it, and sets their epoch.

    It finds them inside `Subset`, `ConcatDataset` and any other wrapper that keeps them as an attribute. It also makes
    a step's loss, and `eval_loss`, the mean over the trained tokens for any model.
    """

    def __init__(self) -> None:
        self._trainer: Any = None
        self._losses: TrainerLosses
        self._training: list[TrainerLink] = []
        self._epoch = -1
        self._warnings = Warnings()
        self._same_vocabulary: set[tuple[TrainerLink, int]] = set()  # each with the id of a trainer's tokenizer

    def on_init_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._attach(state)

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._attach(state)  # it may have been added since
        loader = parts["train_dataloader"]
        loader = getattr(loader, "dl", loader)  # DeepSpeed's Ulysses wraps it
        found = list(_links_in(loader.dataset, set()))
        self._training, self._epoch = [link for link, _ in found], -1
        if not found:
            self._warnings.once(
                "no rows",
                "raypack.TrainerCallback finds no raypack.Rows in the training set, so it checks no model and sets no "
                "epoch. Pass the Rows, rows.select(indices), or a wrapper that keeps them as an attribute.",
            )
        for link, in_subset in found:
            if link.mixed and in_subset:
                raise ConfigError(SPLIT_MIXTURE)
            if link.staged and _shuffles(loader):
                raise ConfigError(
                    "The trainer's shuffle would blend the mixture's stages. Its rows are already shuffled within "
                    'each stage, so give TrainingArguments train_sampling_strategy="sequential".'
                )
        forms = self._check(self._training, parts["model"], args, parts.get("processing_class"))
        if self._trainer:
            self._losses.follow(forms)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # The state has the epoch of a resumed run, but stays behind if another callback ends an epoch early.
        self._epoch = max(int(state.epoch or 0), self._epoch + 1)
        for link in self._training:
            link.set_epoch(self._epoch)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **parts: Any) -> None:
        for link, _ in _links_in(parts["eval_dataloader"].dataset, set()):
            if link.order_warning:
                self._warnings.once("order", link.order_warning)

    def _attach(self, state: Any) -> None:
        """Trainer shows its callbacks an evaluation set only after its first batch, so its loop is wrapped."""
        if (trainer := owner_of_callback(state)) not in (None, self._trainer):
            self._trainer, self._losses = trainer, TrainerLosses(trainer)
            trainer.evaluation_loop = partial(self._evaluate, trainer.evaluation_loop)

    def _evaluate(self, loop: Any, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        links = [link for link, _ in _links_in(getattr(dataloader, "dataset", None), set())]
        epochs = [link.epoch or 0 for link in links]
        for link, epoch in zip(links, epochs, strict=True):
            link.set_epoch(epoch)
        trainer, key = self._trainer, f"{options.get('metric_key_prefix', 'eval')}_loss"

        def check() -> ModelForms | None:
            with trainer.accelerator.autocast():  # which the trainer may not have put around the model yet
                return self._check(links, trainer.model, trainer.args, trainer.processing_class)

        try:
            return self._losses.evaluate(lambda loader: loop(loader, *arguments, **options), dataloader, check, key)
        finally:
            for link, epoch in zip(links, epochs, strict=True):
                link.set_epoch(epoch)  # Accelerate's DataLoader sets its own, and training may share these Rows

    def _check(self, links: list[TrainerLink], model: Any, args: Any, tokenizer: Any) -> ModelForms | None:
        """Checks the model and the tokenizer against the Rows, and gives the forms of the last."""
        forms = None
        for link in links:
            link.warnings = self._warnings
            forms = link.check_model(model, args)
            if self._trainer:
                _check_smoothing(self._trainer, forms)
            if tokenizer is not None and (link, id(tokenizer)) not in self._same_vocabulary:
                check_vocabulary(tokenizer, link.tokenizers())
                self._same_vocabulary.add((link, id(tokenizer)))
        return forms


def _check_smoothing(trainer: Any, forms: ModelForms) -> None:
    """Trainer smooths a causal model's labels against the right logits only if it knows the model's class."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    stock = str(type(trainer).compute_loss.__module__).startswith("transformers.") and trainer.compute_loss_func is None
    if trainer.label_smoother and stock and isinstance(forms.form, InputFormat) and forms.labels_tokens:
        model = unwrapped(trainer.model)
        name = type(model.get_base_model() if hasattr(model, "get_base_model") else model).__name__
        if (name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()) == forms.form.shifted_labels:
            raise ConfigError(
                f"Trainer's label smoothing would score {name}'s logits against the wrong tokens. "
                "Set label_smoothing_factor=0."
            )


def _shuffles(sampler: Any) -> bool:
    """Whether a DataLoader, or a sampler around another, draws at random."""
    if isinstance(sampler, torch.utils.data.RandomSampler):
        return True
    inner = getattr(sampler, "batch_sampler", None)
    inner = getattr(sampler, "sampler", None) if inner is None else inner
    return inner is not None and _shuffles(inner)


def _links_in(dataset: Any, seen: set[int], in_subset: bool = False) -> Iterator[tuple[TrainerLink, bool]]:
    """The epoch links of all the Rows in a dataset, each with whether a Subset picks from those Rows."""
    if id(dataset) in seen:
        return
    seen.add(id(dataset))
    kind, inner = type(dataset), []
    if kind is TrainerLink:
        yield dataset, in_subset
    elif issubclass(kind, list | tuple | dict):
        inner = list(islice(dataset.values() if isinstance(dataset, Mapping) else dataset, MOST_PARTS))
    elif hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"):
        inner = list(getattr(dataset, "__dict__", {}).values())
    for part in inner:
        yield from _links_in(part, seen, in_subset or issubclass(kind, torch.utils.data.Subset))
