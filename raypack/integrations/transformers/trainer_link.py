"""What a `Rows` learns from its trainer, the model and the epoch, and hands on to `collate`."""

import copy
import logging
import operator
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from raypack.core.field import IGNORE, Shape
from raypack.integrations.transformers.causal import InputFormat, arrangement_of
from raypack.integrations.transformers.encoders import EncoderForm
from raypack.integrations.transformers.model_fit import check_classes
from raypack.integrations.transformers.model_inputs import class_field
from raypack.integrations.transformers.trial import encoder_form_of, requirements_of, unwrapped

log = logging.getLogger(__name__)

FORM_BYTES = 4096
SPLIT_MIXTURE = (
    "A mixture gives other rows at the same indices in each epoch, so picking indices holds nothing out. For a "
    "validation set, write the datasets with output.validation. For a shorter epoch, set the mixture's tokens."
)


@dataclass(frozen=True)
class DecoderForm:
    """The model's rule as plain values, since a DataLoader's workers cannot ask the model.

    >>> DecoderForm(start_id=2, pad_id=1, first="last token").input_ids(torch.tensor([[5, 6, 9, -100]])).tolist()
    [[9, 5, 6, 9]]
    """

    start_id: int | None = None
    pad_id: int | None = None
    first: Literal["start token", "last token"] | None = None  # mBART's is the last; None if the rule is not known

    @classmethod
    def of(cls, model: Any) -> Self:
        """The rule that gives what the model's own `prepare_decoder_input_ids_from_labels` does."""
        config = getattr(model, "config", None)
        start_id, pad_id = (getattr(config, name, None) for name in ("decoder_start_token_id", "pad_token_id"))
        if isinstance(pad_id, int) and hasattr(model, "prepare_decoder_input_ids_from_labels"):
            labels = pad_id + torch.tensor([[5, 6, 7, 8], [9, 4, 0, 0]])
            labels[1, 2:] = IGNORE
            try:
                expected = model.prepare_decoder_input_ids_from_labels(labels=labels.clone())
            except (AttributeError, TypeError, ValueError):  # it has no start token, and says so when it is run
                return cls(start_id)
            for form in (cls(start_id, pad_id, "last token"), cls(start_id, pad_id, "start token")):
                if (start_id is not None or form.first == "last token") and form.input_ids(labels).equal(expected):
                    return form
        return cls(start_id)

    def input_ids(self, labels: Tensor) -> Tensor:
        assert self.pad_id is not None
        ids = labels.masked_fill(labels == IGNORE, self.pad_id)
        if self.first == "last token":
            first = ids.gather(1, ((ids != self.pad_id).sum(1, keepdim=True) - 1).clamp(min=0))
            return torch.cat([first, ids[:, :-1]], dim=1)
        return torch.nn.functional.pad(ids[:, :-1], (1, 0), value=self.start_id)


@dataclass(frozen=True)
class ModelForms:
    """How a model that has been checked takes a dataset's rows."""

    form: InputFormat | EncoderForm | None = None
    decoder: DecoderForm = DecoderForm()
    labels_tokens: bool = False  # its loss is a mean over tokens, and not over rows
    takes_count: bool = False  # this and the next are as in ModelRequirements
    extra_loss: bool = False


class SharedValue:
    """A small value in shared memory. A DataLoader's workers see it change, even if they started before."""

    def __init__(self, value: Any = None) -> None:
        self._bytes = torch.zeros(FORM_BYTES, dtype=torch.uint8).share_memory_()
        self.set(value)

    def get(self) -> Any:
        return pickle.loads(self._bytes.numpy().tobytes())

    def set(self, value: Any) -> None:
        data = pickle.dumps(value)
        self._bytes[: len(data)] = torch.tensor(list(data))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._bytes = state["_bytes"].share_memory_()  # a plain pickle, as Ray makes, gives private memory


class Warnings:
    """Logs each warning once, however many workers and epochs there are."""

    def __init__(self) -> None:
        self._given = SharedValue(frozenset())

    def once(self, topic: str, message: str) -> None:
        worker = torch.utils.data.get_worker_info()
        if not (worker and worker.id) and topic not in (given := self._given.get()):
            self._given.set(given | {topic})
            log.warning("%s", message)


class TrainerLink:
    """The part of a `Rows` that `TrainerCallback` looks for and talks to."""

    def __init__(self, shape: Shape, tokenizers: Callable[[], Mapping[str, Any]], mixed: bool, staged: bool) -> None:
        self.shape, self.tokenizers = shape, tokenizers
        self.mixed = mixed  # the rows are a mixture's for training, so an index gives another row in each epoch
        self.staged = staged  # that mixture has stages
        self.order_warning: str | None = None  # why predictions would not line up with the input's records
        self.warnings = Warnings()
        self._epoch, self._forms = SharedValue(), SharedValue()

    @property
    def epoch(self) -> int | None:
        """None until something has given one."""
        return self._epoch.get()

    @property
    def forms(self) -> ModelForms | None:
        """None until a model has been checked."""
        return self._forms.get()

    def copy(self) -> "TrainerLink":
        link = copy.copy(self)
        link._epoch, link._forms, link.warnings = SharedValue(self.epoch), SharedValue(self.forms), Warnings()
        return link

    def set_epoch(self, epoch: int) -> None:
        self._epoch.set(operator.index(epoch))

    def check_model(self, model: Any, args: Any = None) -> ModelForms:
        """Runs the trial, which raises for a model that cannot take these rows. `args` are a Trainer's.

        A model of None is one whose examples the user keeps apart.
        """
        forms = ModelForms() if model is None else self._forms_of(model, args)
        if forms != self.forms:  # workers may be reading it
            self._forms.set(forms)
        return forms

    def _forms_of(self, model: Any, args: Any) -> ModelForms:
        quantized = getattr(model, "is_loaded_in_8bit", False) or getattr(model, "is_loaded_in_4bit", False)
        data_parallel = args is not None and args.n_gpu > 1 and not quantized  # Trainer's rule for nn.DataParallel
        shape, roles = self.shape, {field.role for field in self.shape.sequences}
        predicted = [shape.label, *(field.name for field in shape.fields if field.role == "tags")]
        labels_tokens = any(field.labelled for field in shape.fields)
        if "encoder" not in roles:
            needs = requirements_of(model, arrangement_of(shape), shape.fields[0].pad_id, data_parallel)
            predicted = [class_field(shape)] if needs.form.classifier else []
            forms = ModelForms(
                needs.form, DecoderForm(), not needs.form.classifier, needs.takes_count, needs.extra_loss
            )
        elif shape.mode == "pack" and roles <= {"encoder", "tags"}:
            forms = ModelForms(encoder_form_of(model, data_parallel), labels_tokens=labels_tokens)
        else:
            forms = ModelForms(decoder=DecoderForm.of(unwrapped(model)), labels_tokens=labels_tokens)
        check_classes(model, shape, predicted)
        return forms
