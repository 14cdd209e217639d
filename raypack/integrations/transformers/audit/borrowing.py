"""Sets a Trainer up as its training would, without its random parts, and puts everything back afterwards."""

import contextlib
import copy
import random
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

# The names of rates and coefficients under which one example alone cannot give what it gives in a batch.
_RANDOM = re.compile(r"drop(out|_path)|(p|layer)drop|jitter")
_ROUTER_LOSS = re.compile(r"aux_loss_(coef|alpha)|router_z_loss_coef")


@contextlib.contextmanager
def borrowed(trainer: Any) -> Iterator[list[str]]:
    """Gives notes for the report. Inside, attributes of the trainer, its accelerator and its model may be set."""
    model, accelerator = trainer.model, trainer.accelerator
    modules = list(model.modules())
    configs = list({id(module.config): module.config for module in modules if hasattr(module, "config")}.values())
    with contextlib.ExitStack() as stack:
        stack.enter_context(_random_state_kept(trainer.args.device))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # or each example's shape would be compiled
        for owner in (trainer, accelerator, accelerator.gradient_state, *modules, *configs):
            stack.enter_context(_attributes_kept(owner))
        for weight in model.parameters():
            stack.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        trainer.optimizer = None  # a step puts a schedule-free optimizer in training mode, which moves the weights
        for name in {"state", "_metrics"} & vars(trainer).keys():  # TRL collects what it will log in `_metrics`
            setattr(trainer, name, copy.deepcopy(getattr(trainer, name)))
        _prepare_as_for_training(trainer)
        # Only the modules that decide on checkpointing are in training mode, so dropout layers are off.
        for module in modules:
            module.training = module is model or hasattr(module, "gradient_checkpointing")
        model.train = lambda mode=True: model
        _set_to_zero(_RANDOM, [*modules, *configs])
        notes = []
        asks_routers = any(getattr(config, "output_router_logits", False) for config in configs)
        _set_to_zero(_ROUTER_LOSS, [trainer, *modules, *configs])
        if asks_routers or getattr(trainer, "aux_loss_enabled", False):
            notes.append("The routers' auxiliary loss was left out, since it depends on the whole micro-batch.")
        if getattr(trainer.args, "use_liger_kernel", False):
            notes.append(
                "Trainer installs Liger's kernels when training starts, so the audit may have run without them."
            )
        yield notes


def _prepare_as_for_training(trainer: Any) -> None:
    """Turns on mixed precision and gradient checkpointing, which Trainer leaves until training starts."""
    from accelerate.utils import convert_outputs_to_fp32

    model, args = trainer.model, trainer.args
    if trainer.accelerator.native_amp and not hasattr(model, "_original_forward"):
        model.forward = convert_outputs_to_fp32(trainer.accelerator.autocast()(model.forward))
    for name in ("activation_checkpointing", "gradient_checkpointing"):  # transformers 5.23 renamed it
        if getattr(args, name, False) and hasattr(model, f"{name}_enable"):
            getattr(model, f"{name}_enable")({"use_reentrant": False})
            break


def _set_to_zero(names: re.Pattern[str], owners: list[Any]) -> None:
    for owner in owners:
        attributes = vars(owner)
        attributes |= {
            name: 0.0 for name, value in attributes.items() if isinstance(value, float) and names.search(name)
        }


@contextlib.contextmanager
def _attributes_kept(owner: Any) -> Iterator[None]:
    """Restores an object's attributes, and the contents of the dicts and lists among them, such as a module's hooks."""
    attributes = vars(owner)
    containers = [attributes, *(value for value in attributes.values() if isinstance(value, dict | list))]
    contents = [list(value.items() if isinstance(value, dict) else value) for value in containers]
    try:
        yield
    finally:
        for container, content in zip(containers, contents, strict=True):
            if isinstance(container, list):
                container[:] = content
                continue
            for key in container.keys() - dict(content).keys():
                del container[key]
            for key, value in content:
                if key not in container or container[key] is not value:
                    container[key] = value


@contextlib.contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    kind = "cuda" if device.type == "cpu" else device.type
    devices = range(0 if device.type == "cpu" else torch.get_device_module(kind).device_count())
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
