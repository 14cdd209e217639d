"""Raw text to training batches on Ray. Importing this package loads neither Ray nor torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raypack.cluster.connect import connect
    from raypack.cluster.environment import shared_path
    from raypack.config import Config, Mixture, load_config, load_mixture
    from raypack.errors import RaypackError
    from raypack.integrations.megatron.inputs import megatron_inputs
    from raypack.integrations.transformers.callback import TrainerCallback
    from raypack.integrations.transformers.collate import collate
    from raypack.integrations.transformers.losses import log_probabilities, step_loss
    from raypack.integrations.transformers.model_inputs import model_inputs
    from raypack.packing import plan_packing
    from raypack.pipeline.lazy import dataset
    from raypack.pipeline.write import run
    from raypack.train.checkpoints import read_state
    from raypack.train.in_memory import pack, unpack
    from raypack.train.input_order import in_input_order
    from raypack.train.loader import Loader
    from raypack.train.lookup import locate
    from raypack.train.rows import Rows

__all__ = [
    "Config",
    "Loader",
    "Mixture",
    "RaypackError",
    "Rows",
    "TrainerCallback",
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
    "unpack",
]

_HOMES = {
    "Config": "config",
    "Loader": "train.loader",
    "Mixture": "config",
    "RaypackError": "errors",
    "Rows": "train.rows",
    "TrainerCallback": "integrations.transformers.callback",
    "collate": "integrations.transformers.collate",
    "connect": "cluster.connect",
    "dataset": "pipeline.lazy",
    "in_input_order": "train.input_order",
    "load_config": "config",
    "load_mixture": "config",
    "locate": "train.lookup",
    "log_probabilities": "integrations.transformers.losses",
    "megatron_inputs": "integrations.megatron.inputs",
    "model_inputs": "integrations.transformers.model_inputs",
    "pack": "train.in_memory",
    "plan_packing": "packing",
    "read_state": "train.checkpoints",
    "run": "pipeline",
    "shared_path": "cluster.environment",
    "step_loss": "integrations.transformers.losses",
    "unpack": "train.in_memory",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raypack' has no attribute {name!r}")
    return getattr(import_module(f"raypack.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
