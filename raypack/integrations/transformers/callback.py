"""`raypack.TrainerCallback`: tells every `Rows` of a transformers Trainer its model and its epoch."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any
from weakref import WeakSet

import torch

from raypack.errors import ConfigError
from raypack.integrations.transformers.causal import InputFormat
from raypack.integrations.transformers.model_inputs import class_field
from raypack.integrations.transformers.trainer_link import TrainerLink, Warnings
from raypack.integrations.transformers.trial import unwrapped

try:
    from transformers import TrainerCallback as _Callback
except ModuleNotFoundError:  # it is an extra, which `from raypack import *` must not need
    _Callback = object  # type: ignore[assignment, misc]

MOST_PARTS = 4096  # of a list or dict in a wrapper, to look through; a longer one is data, such as a Subset's indices


class TrainerCallback(_Callback):
    """Checks the model against each `raypack.Rows` as the trainer will run it, and sets their epoch.

    It finds them inside `Subset`, `ConcatDataset` and any other wrapper that keeps them as an attribute.
    """

    def __init__(self) -> None:
        self._training: list[TrainerLink] = []
        self._evaluations: WeakSet[Any] = WeakSet()  # the DataLoaders that have been checked
        self._epoch = -1
        self._warnings = Warnings()

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        found = dict(_links_in(parts["train_dataloader"].dataset, set()))
        self._training, self._epoch = list(found), -1
        if not found:
            self._warnings.once(
                "no rows",
                "raypack.TrainerCallback finds no raypack.Rows in the training set, so it checks no model and sets no "
                "epoch. Pass the Rows, rows.select(indices), or a wrapper that keeps them as an attribute.",
            )
        for link, in_subset in found.items():
            link.has_callback = True
            _check(link, parts["model"], args)
            if in_subset and link.rows_change:
                link.warnings.once(
                    "split",
                    "A mixture gives other rows at the same indices in each epoch, so a Subset or random_split of it "
                    "holds nothing out. For a validation set, write the datasets with output.validation.",
                )

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # The state has the epoch of a resumed run, but stays behind if another callback ends an epoch early.
        self._epoch = max(int(state.epoch or 0), self._epoch + 1)
        for link in self._training:
            link.set_epoch(self._epoch)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        for link in self._training:
            link.has_callback = False

    def on_prediction_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Trainer shows its callbacks an evaluation set only after the first batch has run."""
        if (loader := parts["eval_dataloader"]) in self._evaluations:
            return
        for link, _ in _links_in(loader.dataset, set()):
            made_for = link.forms
            _check(link, parts["model"], args)
            if not link.suits(made_for):
                raise ConfigError(
                    "This evaluation set is wrapped, so its first batch was made before the model could be checked, "
                    "and the model needs another form. Use rows.select(indices), or give Rows the model: "
                    "raypack.Rows(path, model=model)."
                )
        self._evaluations.add(loader)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **parts: Any) -> None:
        for link, _ in _links_in(parts["eval_dataloader"].dataset, set()):
            if not link.in_input_order:
                link.warnings.once(
                    "order",
                    "The predictions are in the rows' stored order, which is not that of the input. To line them up "
                    'with its records, use raypack.Rows(path, evaluate=True, order="input") on padded rows.',
                )


def _links_in(dataset: Any, seen: set[int], in_subset: bool = False) -> Iterator[tuple[TrainerLink, bool]]:
    """Those of all the Rows in a dataset, each with whether a Subset picks from it."""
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


def _check(link: TrainerLink, model: Any, args: Any) -> None:
    """Checks the model, and that it has the classes which the rows' labels index."""
    form, shape = link.check_model(model, args).form, link.shape
    id2label = getattr(getattr(unwrapped(model), "config", None), "id2label", None) or {}
    theirs = [str(id2label[number]) for number in sorted(id2label)]
    label = class_field(shape) if isinstance(form, InputFormat) and form.classifier else shape.label
    predicted = {label, *(field.name for field in shape.fields if field.role == "tags")}
    for name, classes in shape.classes:
        if name in predicted and _disagree(list(classes), theirs):
            link.warnings.once(
                "classes",
                f"Field {name} has the classes {list(classes)}, and the model's id2label has {theirs}, so they mean "
                "different things by an id. List the model's classes, in its order, under the field's `classes`; or "
                f"build the model with id2label=dict(enumerate(rows.classes[{name!r}])).",
            )


def _disagree(ours: list[str], theirs: list[str]) -> bool:
    """Classes that are only numbered, on either side, agree with any names.

    >>> _disagree(["neg", "pos"], ["POS", "NEG"]), _disagree(["neg", "pos"], ["LABEL_0", "LABEL_1"])
    (True, False)
    """
    numbers = [str(number) for number in range(len(theirs))]
    if ours == numbers[: len(ours)]:
        return False
    if theirs == [f"LABEL_{number}" for number in numbers]:
        return len(ours) != len(theirs)
    return [name.casefold() for name in ours] != [name.casefold() for name in theirs[: len(ours)]]
