"""Checks that a model, and the tokenizer beside it, mean by an id what the data means, and get the right rows."""

import math
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch

from raypack.core.field import Shape
from raypack.errors import ConfigError
from raypack.integrations.transformers.trial import unwrapped

if TYPE_CHECKING:
    from raypack.tokenize import Tokenizer

# The names of a device mesh's dimensions along which weights are sharded and yet each process has its own rows.
_DATA_DIMENSIONS = ("dp", "fsdp", "data", "ep", "efsdp", "expert")

_tensor_parallel_sizes: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def check_classes(model: Any, shape: Shape | None, predicted: Iterable[str | None]) -> None:
    """Raises if a classifier's head has other classes than one of the `predicted` fields."""
    if shape is None or not shape.classes:
        return
    model, classes = unwrapped(model), dict(shape.classes)
    id2label = getattr(getattr(model, "config", None), "id2label", None)
    if not id2label or not (hasattr(model, "num_labels") or "Classification" in type(model).__name__):
        return
    of_model = [str(id2label[number]) for number in sorted(id2label)]
    for name in predicted:
        if name in classes and _disagree(list(classes[name]), of_model):
            raise ConfigError(
                f"Field {name} has the classes {list(classes[name])}, and the model's id2label has {of_model}, so they "
                "mean different things by an id. List the model's classes, in its order, under the field's `classes`; "
                f"or build the model with id2label=dict(enumerate(data.classes[{name!r}])), where data is the Rows or "
                "the Loader."
            )


def _disagree(of_data: list[str], of_model: list[str]) -> bool:
    """Classes that are only numbered, on either side, agree with any names.

    >>> _disagree(["neg", "pos"], ["POS", "NEG"]), _disagree(["neg", "pos"], ["LABEL_0", "LABEL_1"])
    (True, False)
    >>> _disagree(["0", "1"], ["neg", "pos"]), _disagree(["0", "1"], ["1", "0"])
    (False, True)
    """
    numbers = [str(number) for number in range(len(of_model))]
    if of_data == numbers[: len(of_data)] and set(of_model) != set(numbers):
        return False
    if of_model == [f"LABEL_{number}" for number in numbers]:
        return len(of_data) != len(of_model)
    return [name.casefold() for name in of_data] != [name.casefold() for name in of_model[: len(of_data)]]


def check_vocabulary(processing_class: Any, tokenizers: Mapping[str, "Tokenizer"]) -> None:
    """Raises unless a trainer's tokenizer has all the ids of one of the data's. It may have more."""
    of_trainer = getattr(processing_class, "tokenizer", processing_class)
    if not tokenizers or not hasattr(of_trainer, "get_vocab"):
        return
    tokens = {number: token for token, number in of_trainer.get_vocab().items()}

    def difference(tokenizer: "Tokenizer") -> str | None:
        for token, number in tokenizer.codec().vocabulary().items():
            # Other engines may spell a token otherwise, and still give the same text for it.
            if tokens.get(number) != token and (
                number not in tokens or of_trainer.decode([number]).strip() != tokenizer.decode([number]).strip()
            ):
                stored_token = repr(tokens[number]) if number in tokens else "missing"
                return f"id {number:,} is {token!r} in {tokenizer.name}, and {stored_token} in the trainer's"
        return None

    if all(differences := [difference(tokenizer) for tokenizer in tokenizers.values()]):
        raise ConfigError(
            f"The trainer's tokenizer has another vocabulary than the one that wrote the rows: {differences[-1]}. "
            "Write the dataset with the model's tokenizer, or give the trainer the dataset's as processing_class, "
            "with any tokens that the job added."
        )


def check_data_ranks(model: Any, dp_size: int) -> None:
    """Raises if rows are dealt to more ranks than there are copies of a tensor-parallel model."""
    if dp_size == 1 or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    model = unwrapped(model)
    if model not in _tensor_parallel_sizes:
        _tensor_parallel_sizes[model] = _tensor_parallel_size(model)
    peers, processes = _tensor_parallel_sizes[model], torch.distributed.get_world_size()
    if peers > 1 and dp_size * peers > processes:
        raise ConfigError(
            f"{type(model).__name__} is tensor-parallel over {peers} processes, which must all get the same rows, and "
            f"the rows are dealt to {dp_size} of the {processes} processes. Give the Loader, or pack, the "
            f"data-parallel dp_rank and dp_size={processes // peers}."
        )


def _tensor_parallel_size(model: Any) -> int:
    size = getattr(model, "_tp_size", None) or 1  # transformers' own
    sharded_type = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    fsdp_type = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    has_fsdp = any(isinstance(module, fsdp_type) for module in model.modules())
    for weight in model.parameters():
        if not isinstance(weight, sharded_type):
            continue
        mesh = weight.device_mesh
        names = mesh.mesh_dim_names or [""] * mesh.ndim
        dimensions = [number for number, placement in enumerate(weight.placements) if not placement.is_replicate()]
        if has_fsdp:
            dimensions = dimensions[1:]  # the first is FSDP's
        peers = math.prod(mesh.size(number) for number in dimensions if not names[number].startswith(_DATA_DIMENSIONS))
        size = max(size, peers)
    return size
