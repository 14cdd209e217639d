"""What the training scripts share: their command line, their data, and a trainer that fits the cluster."""

import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import ray
import ray.cloudpickle
import ray.train
import yaml
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError
from ray.train.torch import TorchTrainer

import raypack
from raypack import RaypackError


class Training(BaseModel):
    """The keys under `train` that every script takes."""

    model_config = ConfigDict(extra="forbid")

    workers: PositiveInt = 1
    use_gpu: bool = False
    stream: bool = False  # straight from raw text, with no dataset written
    epochs: PositiveInt = 1
    learning_rate: PositiveFloat = 3e-3
    storage_path: str | None = None  # of checkpoints; by default output.path with "-runs" added
    name: str = "run"  # a run of the same name goes on from its last checkpoint
    max_failures: int = 0


T = TypeVar("T", bound=Training)
Job = raypack.Config | raypack.Mixture
Data = str | Job  # what a Loader takes


def launch(loop: Callable[[Data, T], None], settings_type: type[T]) -> None:
    """Run `loop(data, settings)` on each trainer, for the config or mixture named on the command line."""
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(f"Usage: python {sys.argv[0]} CONFIG_OR_MIXTURE [KEY=VALUE]...")
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # other nodes cannot import this folder
    try:
        result = _trainer(_load(sys.argv[1], sys.argv[2:]), loop, settings_type).fit()
    except RaypackError as error:
        sys.exit(f"Error: {error}")
    except ray.train.WorkerGroupError as error:
        for failure in error.worker_failures.values():
            if isinstance(failure, RaypackError):
                sys.exit(f"Error: {failure}" + " To start afresh, change train.name." * ("resume" in str(failure)))
        raise
    print(f"Finished: {result.metrics}; the checkpoint is in {result.checkpoint and result.checkpoint.path}")


def vocab_size(loader: raypack.Loader) -> int:
    if loader.vocab_size is None:
        raise RaypackError("tokenizer: the model takes its vocabulary's size from one.")
    return loader.vocab_size


def _load(path: str, overrides: list[str]) -> Job:
    try:
        is_mixture = "sources" in yaml.safe_load(Path(path).read_bytes())
    except (OSError, TypeError, yaml.YAMLError):
        is_mixture = False  # load_config says what is wrong
    return (raypack.load_mixture if is_mixture else raypack.load_config)(path, overrides)


def _trainer(config: Job, loop: Callable[[Data, T], None], settings_type: type[T]) -> TorchTrainer:
    try:
        settings = settings_type(**config.train)
    except ValidationError as error:
        problems = (f"train.{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        raise RaypackError("\n".join(problems)) from None
    storage = _storage_path(config, settings)
    raypack.connect()
    _check_gpus(settings)
    data = config if settings.stream or isinstance(config, raypack.Mixture) else _written(config)
    scaling = ray.train.ScalingConfig(
        num_workers=settings.workers, use_gpu=settings.use_gpu, resources_per_worker=_resources(settings)
    )
    run_config = ray.train.RunConfig(
        name=settings.name,
        storage_path=storage,
        checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        failure_config=ray.train.FailureConfig(max_failures=settings.max_failures),
    )
    return TorchTrainer(lambda: loop(data, settings), scaling_config=scaling, run_config=run_config)


def _storage_path(config: Job, settings: Training) -> str:
    if settings.storage_path:
        return raypack.shared_path(settings.storage_path, "train.storage_path")
    if isinstance(config, raypack.Mixture) or config.output.path is None:
        raise RaypackError("train.storage_path: give the folder or URI for checkpoints.")
    path, mark, options = raypack.shared_path(config.output.path, "output.path").partition("?")
    return f"{path.rstrip('/')}-runs{mark}{options}"


def _written(config: raypack.Config) -> str:
    """Writes the dataset before the trainers take the CPUs. A finished one is only checked, and needs no input."""
    if config.input or config.output.path is None:
        raypack.run(config)
    return raypack.shared_path(str(config.output.path), "output.path")


def _check_gpus(settings: Training) -> None:
    """Ray waits in silence for trainers that do not fit. A cluster may still grow, but a private Ray cannot."""
    if settings.use_gpu and (gpus := ray.cluster_resources().get("GPU", 0)) < settings.workers:
        words = f"train.workers is {settings.workers} with use_gpu, and the cluster has {gpus:g} GPUs."
        if os.environ.get("RAY_ADDRESS", "") in ("", "local"):
            raise RaypackError(words)
        print(f"{words} Waiting for more to start.", file=sys.stderr, flush=True)


def _resources(settings: Training) -> dict[str, Any]:
    if settings.use_gpu:
        return {"GPU": 1}
    return {"CPU": 1 / math.ceil(settings.workers / max(ray.cluster_resources().get("CPU", 0), 1))}
