"""Labels that correct the loss which a transformers model computes from them, where it has no argument for that.

T5, BART and the token classifiers take a plain mean over the labels that they are given. That weights ranks and
micro-batches wrongly, and is NaN on filler. Sequence classifiers cannot leave out a label that is not known.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from raypack.core.columns import IGNORE

# What models do to their labels before the loss. Every other operation gives a plain tensor.
_KEEP_CLASS = ("to", "view", "reshape", "flatten", "contiguous")


class StepLabels(Tensor):
    """A tensor of labels, against which a mean cross-entropy is the sum over `divisor`.

    >>> labels = StepLabels.of(torch.tensor([-100, -100]), divisor=8.0)
    >>> cross_entropy(torch.zeros(2, 5), labels).item()
    0.0
    """

    divisor: Tensor | float

    @classmethod
    def of(cls, labels: Tensor, divisor: Tensor | float) -> "StepLabels":
        # If torch.compile traces this class it loses the divisor, so it is told to leave the loss outside its graph.
        compiler: Any = sys.modules.get("torch._dynamo.config")
        if hasattr(compiler, "nontraceable_tensor_subclasses"):
            compiler.nontraceable_tensor_subclasses.add(cls)
        marked = labels.as_subclass(cls)
        marked.divisor = divisor
        return marked

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is cross_entropy and isinstance(args[1], cls) and kwargs.get("reduction", "mean") == "mean":
                total = func(*args, **kwargs | {"reduction": "sum"})
                divisor = args[1].divisor
                return total / (divisor.to(total.device) if isinstance(divisor, Tensor) else divisor)
            result = func(*args, **kwargs)
            if getattr(func, "__name__", None) in _KEEP_CLASS and isinstance(args[0], cls):
                return cls.of(result, args[0].divisor)
            return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "StepLabels":
        return self.of(self.clone(), copy.deepcopy(self.divisor, memo))


def is_unlabelled(classes: Tensor) -> Tensor:
    """Marks the classes or labels that are not known. Data sets write those as -1, -100 or an empty cell."""
    return (classes == -1) | (classes == IGNORE) | classes.isnan()


class PartlyLabelled(Tensor):
    """A sequence classifier's targets, of which the unlabelled add nothing to a cross-entropy. Regression keeps them.

    >>> targets = torch.tensor([-1.0, -100.0]).as_subclass(PartlyLabelled)
    >>> binary_cross_entropy_with_logits(torch.ones(2), targets).item()
    0.0
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in (cross_entropy, binary_cross_entropy_with_logits) and kwargs.get("reduction", "mean") == "mean":
                logits, targets = args
                unknown = is_unlabelled(targets)
                losses = func(logits, targets.masked_fill(unknown, 0), **kwargs | {"reduction": "none"})
                return losses.masked_fill(unknown, 0).sum() / (targets != IGNORE).sum().clamp(min=1)  # Trainer's count
            result = func(*args, **kwargs)
            keeps = getattr(func, "__name__", None) in (*_KEEP_CLASS, "pin_memory", "float")
            return result.as_subclass(cls) if keeps and isinstance(args[0], cls) else result
