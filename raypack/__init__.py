"""Raw text to training batches on Ray. Importing this package loads neither Ray nor torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raypack.errors import RaypackError, refuse_windows

if TYPE_CHECKING:
    from raypack.config import Config, Mixture, load_config, load_mixture
    from raypack.examine.input_order import in_input_order
    from raypack.examine.locate import locate
    from raypack.integrations.megatron.inputs import megatron_inputs
    from raypack.integrations.transformers.audit.checks import audit
    from raypack.integrations.transformers.callback import TrainerCallback
    from raypack.integrations.transformers.collate import collate
    from raypack.integrations.transformers.losses import log_probabilities, step_loss, token_logits
    from raypack.integrations.transformers.model_inputs import model_inputs
    from raypack.load.checkpoints import read_state
    from raypack.load.loader import Loader
    from raypack.load.rows import Rows
    from raypack.packing import plan_packing
    from raypack.rollouts.pack import pack, unpack
    from raypack.runners.environment import shared_path
    from raypack.runners.ray.connect import connect
    from raypack.runners.ray.dataset import dataset
    from raypack.write.run import run

__all__ = [
    "Config",
    "Loader",
    "Mixture",
    "RaypackError",
    "Rows",
    "TrainerCallback",
    "audit",
    "collate",
    "connect",
    "dataset",
    "in_input_order",
    "load_config",
    "load_mixture",
    "locate",
    "log_probabilities",
    "megatron_inputs",
    "model_inputs",
    "pack",
    "plan_packing",
    "read_state",
    "run",
    "shared_path",
    "step_loss",
    "token_logits",
    "unpack",
]

_HOMES = {
    "Config": "config",
    "Loader": "load.loader",
    "Mixture": "config",
    "Rows": "load.rows",
    "TrainerCallback": "integrations.transformers.callback",
    "audit": "integrations.transformers.audit.checks",
    "collate": "integrations.transformers.collate",
    "connect": "runners.ray.connect",
    "dataset": "runners.ray.dataset",
    "in_input_order": "examine.input_order",
    "load_config": "config",
    "load_mixture": "config",
    "locate": "examine.locate",
    "log_probabilities": "integrations.transformers.losses",
    "megatron_inputs": "integrations.megatron.inputs",
    "model_inputs": "integrations.transformers.model_inputs",
    "pack": "rollouts.pack",
    "plan_packing": "packing",
    "read_state": "load.checkpoints",
    "run": "write.run",
    "shared_path": "runners.environment",
    "step_loss": "integrations.transformers.losses",
    "token_logits": "integrations.transformers.losses",
    "unpack": "rollouts.pack",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raypack' has no attribute {name!r}")
    refuse_windows()
    return getattr(import_module(f"raypack.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
