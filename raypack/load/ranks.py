"""This process's place among the trainers: under Ray Train, under torchrun, or alone."""

import contextlib
import logging
import os
import sys
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch

from raypack.errors import ConfigError, DatasetError
from raypack.store.manifest import StoredDataset

log = logging.getLogger(__name__)

_TOO_EARLY = (
    "Build the Loader once the process group is up, which under Lightning is in train_dataloader(), "
    "or give dp_rank and dp_size."
)
_NO_WORKERS = "The Loader prefetches by itself, so set num_workers=0; or use raypack.Rows with raypack.collate."
_opened: Counter[str] = Counter()  # how many Loaders of this process have opened each dataset


class World(NamedTuple):
    """A rank and the number of ranks."""

    rank: int
    size: int


def ray_train_world() -> World | None:
    if "ray.train" not in sys.modules:  # a Train worker has imported it, and nobody else should have to
        return None
    try:
        context = sys.modules["ray.train"].get_context()
        # Outside a worker, Ray Train V2 raises. V1 warns and answers rank 0 of 1, but it has no experiment to name.
        with warnings.catch_warnings(action="ignore"):
            if context.get_experiment_name() is None:
                return None
        return World(context.get_world_rank(), context.get_world_size())
    except RuntimeError:
        return None


def current_world() -> World:
    if world := ray_train_world():
        return world
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return World(torch.distributed.get_rank(), torch.distributed.get_world_size())
    size = int(os.environ.get("WORLD_SIZE") or 1)
    if size > 1 and not os.environ.get("RANK"):
        raise ConfigError(f"WORLD_SIZE is {size} and RANK is not set, so every process would be rank 0. {_TOO_EARLY}")
    return World(int(os.environ.get("RANK") or 0), size)


class Placement:
    """A Loader's rank, and the checks that no other process gives the same rows."""

    def __init__(self, rank: int | None, size: int | None) -> None:
        if (rank is None) != (size is None):
            raise ConfigError("Give both dp_rank and dp_size, or neither.")
        self._found = rank is None
        self._pid, self._compared = os.getpid(), False
        self.world = current_world() if rank is None or size is None else World(rank, size)
        if not 0 <= self.world.rank < self.world.size:
            raise ConfigError(f"dp_rank must be from 0 to dp_size - 1; got {self.world.rank} of {self.world.size}.")

    def check(self) -> None:
        """Raises at the start of a loop if this process is not the one that the Loader was placed for."""
        if self._found and self.world.size == 1 and (size := current_world().size) > 1:
            raise ConfigError(
                f"The Loader was built before the {size} ranks started, so each gets all rows. {_TOO_EARLY}"
            )
        worker, copied = torch.utils.data.get_worker_info(), self._pid != os.getpid()
        if worker and worker.num_workers > 1 and (copied or self._found):
            raise ConfigError(
                f"Each of the DataLoader's {worker.num_workers} workers would give every row. {_NO_WORKERS}"
            )
        if worker and copied:
            raise ConfigError(
                f"A DataLoader's worker loops over a copy, so every epoch would repeat the first. {_NO_WORKERS}"
            )

    def require_same_commits(self, datasets: Mapping[str, StoredDataset]) -> None:
        """Raises if another rank has opened another commit of a dataset. No rank waits for any other.

        Each rank offers its commit to the process group's store, which keeps the first offer.
        """
        if self.world.size == 1 or self._compared:
            return
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return
        self._compared, store = True, torch.distributed.distributed_c10d._get_default_store()
        for identity, dataset in datasets.items():
            _opened[identity] += 1
            key = f"raypack/{identity}/{_opened[identity]}"
            if (first := int(store.compare_set(key, "", str(dataset.commit)))) != dataset.commit:
                raise DatasetError(
                    f"This rank has opened commit {dataset.commit} of {dataset.folder}, and another rank commit "
                    f"{first}, since an append came in between. Start the run again, or give every rank commit={first}."
                )

    def mention_commits(self, datasets: Mapping[str, StoredDataset]) -> None:
        """Logs the commit that this rank opened, since without a process group nothing can compare them."""
        if self.world.size > 1 and not self._compared:
            for dataset in datasets.values():
                if dataset.commit > 1 and not dataset.is_pinned:
                    log.warning(
                        "%s is at commit %s. Without a process group nothing shows that all ranks have opened the "
                        "same, so name it with commit=.",
                        dataset.folder,
                        dataset.commit,
                    )
        self._compared = True


def in_job_directory() -> contextlib.AbstractContextManager[None]:
    """Ray Train moves its workers to a scratch folder, but a relative path means what it meant to the driver."""
    if ray_train_world():
        from raypack.runners.ray.internals import driver_directory

        if (directory := driver_directory()) and os.path.isdir(directory):
            return contextlib.chdir(directory)
    return contextlib.nullcontext()


def default_device() -> torch.device:
    if ray_train_world():
        from ray.train.torch import get_device

        return get_device()
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Any current GPU but the first was chosen by the program or its framework, as by Lightning's devices=[2, 3].
    chosen = torch.cuda.current_device()
    return torch.device("cuda", chosen or int(os.environ.get("LOCAL_RANK") or 0) % torch.cuda.device_count())
