"""This process's place among the trainers: under Ray Train, under torchrun, or alone."""

import contextlib
import os
import sys
from typing import NamedTuple

import torch


class World(NamedTuple):
    rank: int
    size: int


def ray_train_world() -> World | None:
    if "ray.train" not in sys.modules:  # a Train worker has imported it, and nobody else should have to
        return None
    try:
        context = sys.modules["ray.train"].get_context()
        return World(context.get_world_rank(), context.get_world_size())
    except RuntimeError:
        return None


def current_world() -> World:
    if world := ray_train_world():
        return world
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return World(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return World(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))


def in_job_directory() -> contextlib.AbstractContextManager[None]:
    """Ray Train moves its workers to a scratch folder, but a relative path means what it meant to the driver."""
    if ray_train_world():
        from raypack.cluster.internals import driver_directory

        if (directory := driver_directory()) and os.path.isdir(directory):
            return contextlib.chdir(directory)
    return contextlib.nullcontext()


def default_device() -> torch.device:
    if ray_train_world():
        from ray.train.torch import get_device

        return get_device()
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())
