"""The transform stage on Ray: actors that each have torch on their own device."""

from collections.abc import Iterator

import pyarrow as pa
import ray

from raypack.cluster.resources import Actors, gpus_beside_trainers, no_gpu
from raypack.errors import ClusterError
from raypack.job.stages import Stage, ToTensors
from raypack.pipeline.envelope import apply_stage


class TransformActor:
    """A Ray actor that runs the transform stage on its own device."""

    def __init__(self, transform: ToTensors) -> None:
        import torch

        on_gpu = bool(ray.get_gpu_ids()) and torch.cuda.is_available()
        self._stage = Stage("transform", transform.on("cuda") if on_gpu else transform)
        self._lacks_cuda = transform.settings.device == "cuda" and not on_gpu

    def __call__(self, batch: pa.Table) -> Iterator[pa.Table]:
        yield from self.apply(batch)

    def apply(self, batch: pa.Table) -> list[pa.Table]:
        if self._lacks_cuda:  # raised here, where Ray passes it on as it is
            raise ClusterError(
                "transform.device is cuda, and Ray gave the actor a GPU, but torch finds no CUDA device on that node. "
                "Install a CUDA build of torch there, or set transform.device to auto or cpu."
            )
        return list(apply_stage(self._stage, batch))


class LateGpuActor:
    """A transform actor for a lazy Dataset.

    Asks for its share of a GPU when the dataset starts to run.

    A dataset is built before its trainers take their GPUs. An actor that Ray Data itself places would wait for ever
    where they take them all.
    """

    def __init__(self, transform: ToTensors, pool: Actors) -> None:
        self._pool, self._remote, self._local = pool, None, None
        if gpus_beside_trainers() >= pool.count * pool.gpus:
            options = {"num_gpus": pool.gpus, "max_restarts": -1, "max_task_retries": -1}  # it counts its own tries
            placed = ray.remote(TransformActor).options(num_cpus=0, scheduling_strategy="DEFAULT", **options)
            self._remote = placed.remote(transform)
        elif transform.settings.device == "auto":
            self._local = TransformActor(transform)

    def __call__(self, batch: pa.Table) -> Iterator[pa.Table]:
        if self._local:
            yield from self._local(batch)
        elif self._remote:
            yield from ray.get(self._remote.apply.remote(batch))  # type: ignore[attr-defined]
        else:
            raise no_gpu(f"{self._pool.count} x {self._pool.gpus:g} GPU beside the trainers")
