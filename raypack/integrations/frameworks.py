"""Which training framework is calling. None of them tells a dataset or a loss, so the call stack has to."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        yield frame


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def calling_trainer() -> Any:
    """The transformers Trainer, or None."""
    frames = (frame for frame in callers() if module_of(frame) == "transformers.trainer")
    return next((frame.f_locals["self"] for frame in frames if "self" in frame.f_locals), None)


def framework_accumulation(model: Any) -> tuple[str, int] | None:
    """The setting by which a framework divides each batch's loss, and its value."""
    if "lightning.pytorch" in sys.modules or "pytorch_lightning" in sys.modules:
        for frame in callers():
            module = frame.f_locals.get("self") if frame.f_code.co_name == "training_step" else None
            if getattr(module, "automatic_optimization", False) and (trainer := getattr(module, "_trainer", None)):
                return "Lightning's accumulate_grad_batches", trainer.accumulate_grad_batches
    if "accelerate.state" in sys.modules and (model is None or getattr(model, "_is_accelerate_prepared", False)):
        state = sys.modules["accelerate.state"].GradientState
        if state._shared_state and (steps := state().num_steps) > 1:
            return "Accelerate's gradient_accumulation_steps", steps
    if callable(steps := getattr(model, "gradient_accumulation_steps", None)) and steps() > 1:
        return "DeepSpeed's gradient_accumulation_steps", steps()
    return None
