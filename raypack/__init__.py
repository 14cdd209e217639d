"""Raw text to training batches on Ray. Importing this package loads neither Ray nor torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raypack.config import Config, load_config
    from raypack.errors import RaypackError
    from raypack.integrations.model_inputs import model_inputs
    from raypack.packing import plan_packing
    from raypack.pipeline import dataset, run
    from raypack.train import Loader

__all__ = ["Config", "Loader", "RaypackError", "dataset", "load_config", "model_inputs", "plan_packing", "run"]

_HOMES = {
    "Config": "config",
    "Loader": "train",
    "RaypackError": "errors",
    "dataset": "pipeline",
    "load_config": "config",
    "model_inputs": "integrations.model_inputs",
    "plan_packing": "packing",
    "run": "pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raypack' has no attribute {name!r}")
    return getattr(import_module(f"raypack.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
