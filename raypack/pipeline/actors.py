"""The transform stage: a pool of actors, each with torch on its own device."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset

from raypack.cluster.resources import RETRIES, Actors, gpus_beside_trainers, no_gpu, on_working_nodes
from raypack.core.chunk import RowTable
from raypack.core.field import Shape
from raypack.errors import ClusterError
from raypack.pipeline.chain import map_chunks, timed
from raypack.store.output.receipt import Permit


class TransformActor:
    def __init__(self, shape: Shape, seed: int, epoch: int, device: str, permit: Permit | None) -> None:
        import torch

        from raypack.transform.tensors import Transform

        on_gpu = bool(ray.get_gpu_ids()) and torch.cuda.is_available()
        self._transform = Transform(shape, seed, "cuda" if on_gpu else "cpu")
        self._epoch, self._permit, self._lacks_cuda = epoch, permit, device == "cuda" and not on_gpu

    def __call__(self, batch: pa.Table) -> Iterator[pa.Table]:
        yield from self.apply(batch)

    def apply(self, batch: pa.Table) -> list[pa.Table]:
        if self._lacks_cuda:  # raised here, where Ray passes it on as it is
            raise ClusterError(
                "transform.device is cuda, and Ray gave the actor a GPU, but torch finds no CUDA device on that node. "
                "Install a CUDA build of torch there, or set transform.device to auto or cpu."
            )
        return list(timed("transform", self._tensors, batch))

    def _tensors(self, rows: RowTable) -> list[RowTable]:
        if self._permit and not rows.origin.held_out:
            self._permit.begin("transform", rows.origin.key, rows.origin.label)
        return [RowTable(rows.origin, self._transform.table(rows.table, self._epoch))]


class LateGpuActor:
    """Asks for its share of a GPU when the dataset starts to run.

    A dataset is built before its trainers take their GPUs. An actor that Ray Data itself places would wait for ever
    where they take them all.
    """

    def __init__(self, pool: Actors, device: str, **settings: Any) -> None:
        self._pool, self._remote, self._local = pool, None, None
        if gpus_beside_trainers() >= pool.count * pool.gpus:
            options = {"num_gpus": pool.gpus, "max_restarts": RETRIES, "max_task_retries": RETRIES}
            placed = ray.remote(TransformActor).options(num_cpus=0, scheduling_strategy="DEFAULT", **options)
            self._remote = placed.remote(device=device, **settings)
        elif device == "auto":
            self._local = TransformActor(device="cpu", **settings)

    def __call__(self, batch: pa.Table) -> Iterator[pa.Table]:
        if self._local:
            yield from self._local(batch)
        elif self._remote:
            yield from ray.get(self._remote.apply.remote(batch))  # type: ignore[attr-defined]
        else:
            raise no_gpu(f"{self._pool.count} x {self._pool.gpus:g} GPU beside the trainers")


def tensors(rows: Dataset, actors: Actors, settings: dict[str, Any], late: bool = False) -> Dataset:
    """`settings` are TransformActor's arguments. With `late`, trainers may yet take the GPUs that are free now."""
    late = late and actors.gpus > 0
    return map_chunks(
        rows,
        LateGpuActor if late else TransformActor,
        fn_constructor_kwargs=settings | ({"pool": actors} if late else {}),
        compute=ActorPoolStrategy(size=actors.count),
        num_cpus=0,
        num_gpus=0 if late else actors.gpus,
        max_restarts=-1 if settings["permit"] else RETRIES,  # a permit counts the tries of each chunk
        max_task_retries=RETRIES,
        **({} if actors.gpus else on_working_nodes()),
    )
