"""Every place where raypack looks at the call stack, to see which framework is calling.

Each stands in for something that its framework does not pass. Add no more: a wrapper in between can defeat them.
"""

import sys
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        yield frame


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def owner_of_callback(state: Any) -> Any:
    """The Trainer that has called a callback with this state, if any. It passes callbacks its parts, but not itself."""
    callers = (frame.f_locals.get("self") for frame in _callers())
    trainers: Iterator[Any] = (caller for caller in callers if hasattr(caller, "callback_handler"))
    return next((trainer for trainer in trainers if trainer.state is state), None)


def calling_lightning_trainer() -> Any:
    """The Trainer of the LightningModule whose `training_step` is running, if it steps the optimizer itself."""
    if "lightning.pytorch" in sys.modules or "pytorch_lightning" in sys.modules:
        for frame in _callers():
            module = frame.f_locals.get("self") if frame.f_code.co_name == "training_step" else None
            if getattr(module, "automatic_optimization", False) and (trainer := getattr(module, "_trainer", None)):
                return trainer
    return None


def called_by_trl(asking_module: str) -> bool:
    """Whether the code that called into that module is TRL's."""
    frame = next(frame for frame in _callers() if _module_of(frame) not in (__name__, asking_module))
    return _module_of(frame).startswith("trl.")


def called_by_stock_collator() -> bool:
    return any(
        _module_of(frame) == "transformers.data.data_collator"
        or (_module_of(frame).startswith("trl.") and "torch_call" in frame.f_code.co_qualname)
        for frame in islice(_callers(), 10)
    )
