"""Runs a user's model for the trial, and leaves it as if it had never been called."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module


@contextlib.contextmanager
def undisturbed(model: Module) -> Iterator[None]:
    """Evaluation mode without gradients or compilation. Modes, random state and sharding are restored afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(sorted(gpus), device_type="cuda"))
        # A compiled layer would keep a graph for each of the trial's shapes, and make the last one dynamic.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Autocast would hand the first training step the casts that were made here, without gradients.
        stack.callback(torch.clear_autocast_cache)
        for unit in {model, *_sharded_units(model)}:
            stack.enter_context(_ZeroWeightStandIns(unit).installed())
        try:
            model.eval()
            for module, _ in modes:
                if hasattr(module, "layers_are_rescaled"):  # RWKV divides its weights in place when its mode changes
                    module.training = not module.layers_are_rescaled
            yield
        finally:
            for module, training in modes:
                module.training = training
                # FSDP2 keeps the root's weights gathered for a backward pass, and parameters() would give those copies.
                if _is_fsdp(module, "FSDPModule"):
                    module.reshard()  # type: ignore[operator]


def _is_fsdp(module: Module, kind: str) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), kind, ()))


def _sharded_units(model: Module) -> Iterator[Any]:
    """The modules whose weights are whole only during their own forward pass."""
    for module in model.modules():
        if _is_fsdp(module, "FullyShardedDataParallel"):
            yield module.module
        elif _is_fsdp(module, "FSDPModule"):
            yield module


class _ZeroWeightStandIns:
    """During a module's forward pass, random tensors take the place of its weights that are all 0.

    Such weights, as a new model's gates can be, would hide a leak until training opens them. The user's tensors are
    only set aside, and never written to.
    """

    def __init__(self, module: Module) -> None:
        self._module = module
        self._stand_ins: list[tuple[Any, str, Tensor]] | None = None
        self._set_aside: list[tuple[dict[str, Any], str, Any]] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        # Between FSDP's own hooks, so that it only ever finds its own tensors.
        with (
            self._module.register_forward_pre_hook(self._swap_in),
            self._module.register_forward_hook(self._swap_out, prepend=True, always_call=True),
        ):
            try:
                yield
            finally:
                self._swap_out()  # Ctrl-C skips the hook

    def _swap_in(self, *_: Any) -> None:
        if self._stand_ins is None:
            generator = torch.Generator().manual_seed(0)
            self._stand_ins = [
                (owner, name, (0.02 * torch.randn(weight.shape, generator=generator)).to(weight))
                for owner, name, weight in _own_weights(self._module)
                if _is_plain(weight) and not weight.any()
            ]
        for owner, name, stand_in in self._stand_ins:
            for table in (owner._parameters, vars(owner)):  # FSDP1 keeps a weight in both
                if name in table:
                    self._set_aside.append((table, name, table[name]))
                    table[name] = stand_in

    def _swap_out(self, *_: Any) -> None:
        while self._set_aside:
            table, name, weight = self._set_aside.pop()
            table[name] = weight


def _own_weights(module: Module) -> Iterator[tuple[Module, str, Tensor]]:
    """The weights of the module and of its children, down to where another sharded unit begins."""
    if not _is_fsdp(module, "FullyShardedDataParallel"):
        yield from ((module, name, weight) for name, weight in module._parameters.items() if weight is not None)
        for child in module.children():
            if not _is_fsdp(child, "FSDPModule"):
                yield from _own_weights(child)


def _is_plain(weight: Tensor) -> bool:
    """Whether it holds its own values: it is not offloaded, quantized, float8, or a part of FSDP's or DeepSpeed's."""
    managed = hasattr(weight, "_is_flat_param") or hasattr(weight, "ds_id")
    ordinary = type(weight) in (torch.nn.Parameter, Tensor) and not weight.is_meta and not managed
    return ordinary and weight.is_floating_point() and weight.itemsize > 1
