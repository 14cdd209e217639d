"""What a `Rows` learns from its trainer, the model and the epoch, and hands on to `collate`."""

import logging
import operator
import pickle
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from raypack.core.field import IGNORE, Shape
from raypack.integrations.transformers.causal import InputFormat, arrangement_of
from raypack.integrations.transformers.encoders import EncoderForm
from raypack.integrations.transformers.trial import encoder_form_of, requirements_of, unwrapped

log = logging.getLogger(__name__)

FORM_BYTES = 1024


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
    extra_loss: bool = False  # as in ModelRequirements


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

    def __init__(self, shape: Shape, in_input_order: bool, rows_change: bool) -> None:
        self.shape, self.in_input_order = shape, in_input_order
        self.rows_change = rows_change  # an index gives another row in each epoch
        self.has_callback = False  # which then sets the epoch
        self.warnings = Warnings()
        self._epoch, self._forms = SharedValue(0), SharedValue()

    @property
    def epoch(self) -> int:
        return self._epoch.get()

    @property
    def forms(self) -> ModelForms | None:
        """None until a model has been checked."""
        return self._forms.get()

    def copy(self) -> "TrainerLink":
        link = TrainerLink(self.shape, self.in_input_order, self.rows_change)
        link._epoch.set(self.epoch)
        link._forms.set(self.forms)
        return link

    def set_epoch(self, epoch: int) -> None:
        self._epoch.set(operator.index(epoch))

    def check_model(self, model: Any, args: Any = None) -> ModelForms:
        """Runs the trial, which raises for a model that cannot take these rows. `args` are a Trainer's."""
        quantized = getattr(model, "is_loaded_in_8bit", False) or getattr(model, "is_loaded_in_4bit", False)
        data_parallel = args is not None and args.n_gpu > 1 and not quantized  # Trainer's rule for nn.DataParallel
        roles = {field.role for field in self.shape.sequences}
        if "encoder" not in roles:
            needs = requirements_of(model, arrangement_of(self.shape), self.shape.fields[0].pad_id, data_parallel)
            forms = ModelForms(needs.form, extra_loss=needs.extra_loss)
        elif self.shape.mode == "pack" and roles <= {"encoder", "tags"}:
            forms = ModelForms(encoder_form_of(model, data_parallel))
        else:
            forms = ModelForms(decoder=DecoderForm.of(unwrapped(model)))
        if forms != self.forms:  # workers may be reading it
            self._forms.set(forms)
        steps = args.gradient_accumulation_steps if args is not None else 1
        if forms.extra_loss and steps > 1 and not hasattr(args, "router_aux_loss_coef"):  # TRL divides it
            self.warnings.once(
                "router", f"Trainer adds the router's loss in full for each batch: divide its coefficient by {steps}."
            )
        return forms

    def suits(self, made_for: ModelForms | None) -> bool:
        """Whether batches that were made for those forms, or for no model, are right for the one checked last."""
        forms = self.forms or ModelForms()
        if made_for is not None:
            return (made_for.form, made_for.decoder.start_id) == (forms.form, forms.decoder.start_id)
        if isinstance(forms.form, InputFormat):
            return InputFormat() == (
                replace(forms.form, position_ids=True) if arrangement_of(self.shape) == "right" else forms.form
            )
        decoders = [field for field in self.shape.fields if field.role == "decoder"]
        return not any(field.start_marker or field.masked or field.dropout for field in decoders)

    def follow(self, trainer: Any) -> None:
        """Takes the model and the epoch from a Trainer that was found on the call stack."""
        if not self.has_callback and (epoch := getattr(getattr(trainer, "state", None), "epoch", None)) is not None:
            self.set_epoch(int(epoch))
        sharded = getattr(trainer, "is_deepspeed_enabled", False) or getattr(trainer, "is_fsdp_enabled", False)
        if not hasattr(trainer, "model") or (sharded and not trainer.accelerator._models):
            return  # the model cannot run yet
        with trainer.accelerator.autocast():  # which the trainer may not have put around the model yet
            self.check_model(trainer.model_wrapped if sharded else trainer.model, trainer.args)
