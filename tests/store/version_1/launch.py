"""What the training scripts share: their command line, their data, and a trainer that fits the cluster."""

import math
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import ray
import ray.cloudpickle
import ray.train
from pydantic import PositiveFloat, PositiveInt, ValidationError
from ray.train.torch import TorchTrainer

from raypack import files
from raypack.cluster.connect import connect
from raypack.cluster.resources import total_cpus
from raypack.cluster.visibility import refuse_relative
from raypack.config import Config, load_config
from raypack.config.messages import explain
from raypack.config.schema import Section
from raypack.errors import ClusterError, ConfigError, RaypackError
from raypack.job.prepare import prepare
from raypack.pipeline import run
from raypack.pipeline.session import own_error
from raypack.store.folder import Folder


class Training(Section):
    """The keys under `train` that every script takes."""

    workers: PositiveInt = 1
    use_gpu: bool = False
    stream: bool = False  # straight from raw text, with no dataset written
    epochs: PositiveInt = 1
    learning_rate: PositiveFloat = 3e-3
    storage_path: str | None = None  # of checkpoints; by default output.path with "-runs" added
    name: str = "run"  # a run of the same name goes on from its last checkpoint
    max_failures: int = 0


T = TypeVar("T", bound=Training)


def launch(loop: Callable[[str | Config, T, int], None], settings_type: type[T]) -> None:
    """Run `loop(source, settings, vocabulary size)` on each trainer, for the config named on the command line."""
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(f"Usage: python {sys.argv[0]} CONFIG [KEY=VALUE]...")
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # other nodes cannot import this folder
    try:
        result = _trainer(load_config(sys.argv[1], sys.argv[2:]), loop, settings_type).fit()
    except RaypackError as error:
        sys.exit(f"Error: {error}")
    except ray.train.WorkerGroupError as error:
        if own := next(filter(None, map(own_error, error.worker_failures.values())), None):
            sys.exit(f"Error: {own}" + (" To start afresh, change train.name." if "resume" in str(own) else ""))
        raise
    print(f"Finished: {result.metrics}; the checkpoint is in {result.checkpoint and result.checkpoint.path}")


def _trainer(config: Config, loop: Callable[[str | Config, T, int], None], settings_type: type[T]) -> TorchTrainer:
    try:
        settings = settings_type(**config.train)
    except ValidationError as error:
        raise ConfigError(f"under train, {explain(error, settings_type)}") from None
    if settings.storage_path is None and config.output.path is None:
        raise ConfigError("train.storage_path: give the folder or URI for checkpoints.")
    refuse_relative("train.storage_path", settings.storage_path or "/")
    if not (settings.stream and settings.storage_path):
        refuse_relative("output.path", config.output.path or "/")
    storage = settings.storage_path or Folder(str(config.output.path)).sibling("-runs").location
    tokenizers = prepare(config)[0].tokenizing.tokenizers.values()
    if not tokenizers:
        raise ConfigError("tokenizer: the model takes its vocabulary's size from one.")
    vocabulary = max(tokenizer.vocab_size for tokenizer in tokenizers)

    connect(hidden=False)
    scaling = ray.train.ScalingConfig(
        num_workers=settings.workers, use_gpu=settings.use_gpu, resources_per_worker=_resources(settings)
    )
    if not settings.stream:
        run(config)  # before the trainers take the CPUs; a finished dataset is only checked
    source = config if settings.stream else files.absolute(str(config.output.path))
    run_config = ray.train.RunConfig(
        name=settings.name,
        storage_path=files.absolute(storage),
        checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        failure_config=ray.train.FailureConfig(max_failures=settings.max_failures),
    )
    return TorchTrainer(lambda: loop(source, settings, vocabulary), scaling_config=scaling, run_config=run_config)


def _resources(settings: Training) -> dict[str, Any]:
    """Ray waits for ever for trainers that do not fit."""
    if settings.use_gpu:
        if (gpus := ray.cluster_resources().get("GPU", 0)) < settings.workers:
            raise ClusterError(f"train.workers is {settings.workers} with use_gpu, and the cluster has {gpus:g} GPUs.")
        return {"GPU": 1}
    return {"CPU": 1 / math.ceil(settings.workers / max(total_cpus(), 1))}
