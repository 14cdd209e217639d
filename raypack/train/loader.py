"""The Loader: the same global batches on any number of ranks, and a cursor to resume from."""

import os
from collections.abc import Generator, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from raypack.config import Config
from raypack.errors import ConfigError, DatasetError
from raypack.train.batches import Batcher, StepInfo
from raypack.train.overrides import checked_overrides, reshape
from raypack.train.prefetch import prefetched
from raypack.train.ranks import current_world, default_device
from raypack.train.step import Dealing
from raypack.train.stored import StoredSource
from raypack.transform.batch import Batch
from raypack.transform.tensors import Transform

if TYPE_CHECKING:
    from raypack.train.stream import StreamSource

STATE_VERSION = 1
PREFETCH = 2  # batches, or groups of small ones


class Loader:
    """This rank's batches from a written dataset (a folder or URI), or from a Config's raw text.

    A step is `global_batch_size` rows or, for bucketed data, `batches_per_step` batches (default: one a rank).
    A `for` loop gives the rest of `epoch` and then moves on to the next. docs/training.md has the details.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Config,
        *,
        global_batch_size: int | None = None,
        batches_per_step: int | None = None,
        micro_batch_size: int | None = None,
        seed: int | None = None,
        dp_rank: int | None = None,
        dp_size: int | None = None,
        evaluate: bool = False,
        drop_last: bool = False,
        device: str | torch.device | None = None,
        transform: Mapping[str, Any] | None = None,
    ) -> None:
        if (dp_rank is None) != (dp_size is None):
            raise ConfigError("Give both dp_rank and dp_size, or neither.")
        self.dp_rank, self.dp_size = current_world() if dp_rank is None or dp_size is None else (dp_rank, dp_size)
        if not 0 <= self.dp_rank < self.dp_size:
            raise ConfigError(f"dp_rank must be from 0 to dp_size - 1; got {self.dp_rank} of {self.dp_size}.")
        opened = source if isinstance(source, Config) else StoredSource(source)
        settings = opened.model_dump() if isinstance(opened, Config) else opened.settings
        self._bucketed = settings["bucket"] is not None
        slots = _slots(self._bucketed, global_batch_size, batches_per_step, micro_batch_size, self.dp_size)
        first, stop = (rank * slots // self.dp_size for rank in (self.dp_rank, self.dp_rank + 1))
        self._dealing = Dealing(
            slots, first, stop, settings["seed"] if seed is None else int(seed), shuffle=not evaluate
        )
        # Every rank gets as many units as the fullest, in the same micro-batches.
        most = -(-slots // self.dp_size)
        self._edges = [*range(0, most, 1 if self._bucketed else micro_batch_size or most), most]

        overrides = checked_overrides(transform)
        shaping = partial(reshape, overrides=overrides, evaluate=evaluate)
        self._source: StoredSource | StreamSource
        if isinstance(opened, Config):
            from raypack.train import stream  # brings in Ray

            self._source = stream.StreamSource(opened, self._dealing, shaping, alone=dp_size == 1)
            shape = self._source.shape
        else:
            self._source = opened
            shape = shaping(opened.shape, settings, lambda: opened.tokenizers)
        self.device = default_device() if device is None else torch.device(device)
        if self.device.type == "cuda" and self.device.index is None and torch.cuda.is_available():
            self.device = torch.device("cuda", torch.cuda.current_device())  # the prefetch thread has its own default
        on_device = Transform(shape, self._dealing.seed, self.device)
        self._batcher = Batcher(on_device, self._dealing, self._edges, self.dp_size)
        self._redraw = any(key.startswith("dropout") for key in overrides) and isinstance(opened, StoredSource)
        self._drop_last = drop_last
        if drop_last and self._source.units is not None and self._source.units < slots:
            raise ConfigError(f"drop_last would drop everything: a step takes {slots} of {self._source.units}.")

        self.epoch = 0
        self.step = 0  # finished in this epoch
        self.rows_dropped = 0  # by drop_last, on all ranks and in all epochs so far
        self._cursor = self._source.start
        self._generation = 0

    @property
    def micro_batches_per_step(self) -> int:
        return len(self._edges) - 1

    @property
    def counts(self) -> dict[str, Any]:
        """The account, as in a manifest. From raw text, of the chunks that this epoch has reached."""
        return self._source.counts.to_json()

    @property
    def vocab_size(self) -> int | None:
        """Of the data's tokenizer, or of the largest if it has several. None for ids that came without one."""
        return self._source.vocab_size

    def __len__(self) -> int:
        """The batches that a whole epoch gives each rank."""
        if self._source.units is None:
            raise TypeError("A Loader over raw text has no len(): its rows are not known before they are made.")
        steps, rest = divmod(self._source.units, self._dealing.slots)
        return (steps + bool(rest and not self._drop_last)) * self.micro_batches_per_step

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Naming the current one changes nothing, so a resumed loop keeps its place."""
        if epoch != self.epoch:
            self._move(int(epoch), 0, self._source.start)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        units = self._source.units
        if not self._dealing.shuffle and units is not None and self.step * self._dealing.slots >= units:
            self._move(self.epoch + 1, 0, self._source.start)  # an evaluation that took exactly len() batches
        self._generation += 1
        generation = self._generation
        batches = prefetched(self._batches(self.epoch, self.step, self._cursor), PREFETCH)
        try:
            for batch, info in chain.from_iterable(batches):
                if self._drop_last and info.units < self._dealing.slots:
                    self.rows_dropped += info.rows
                    break
                if info.cursor is not None:
                    self.step, self._cursor = self.step + 1, info.cursor
                yield batch
                if generation != self._generation:
                    raise RuntimeError("The loader was moved, or looped over again, in the middle of this loop.")
        finally:
            batches.close()
        self._move(self.epoch + 1, 0, self._source.start)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values, the same on every rank. Within a step's micro-batches, it is that step's start."""
        place = {"epoch": self.epoch, "step": self.step, "cursor": dict(self._cursor)}
        return {"format_version": STATE_VERSION, **self._settings(), **place, "rows_dropped": self.rows_dropped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        version = state.get("format_version") if isinstance(state, Mapping) else None
        if not isinstance(version, int) or not {"epoch", "step", "cursor"} <= state.keys():
            raise DatasetError("This is not a Loader's state: pass what state_dict() gave.")
        if version > STATE_VERSION:
            raise DatasetError(f"The state has format_version {version}, newer than {STATE_VERSION}. Upgrade raypack.")
        for key, value in self._settings().items():
            if state.get(key) != value:
                raise DatasetError(f"Cannot resume: {_mismatch(key, state.get(key), value)}")
        self._move(state["epoch"], state["step"], dict(state["cursor"]))
        self.rows_dropped = state.get("rows_dropped", 0)

    def _settings(self) -> dict[str, Any]:
        """All that the sequence of steps depends on, beside the epoch."""
        return {
            "source": self._source.kind,
            "plan_version": self._source.plan_version,
            "data": self._source.identity,
            "batches_per_step" if self._bucketed else "global_batch_size": self._dealing.slots,
            "seed": self._dealing.seed,
            "evaluate": not self._dealing.shuffle,
        }

    def _move(self, epoch: int, step: int, cursor: dict[str, int]) -> None:
        self.epoch, self.step, self._cursor = epoch, step, cursor
        self._generation += 1

    def _batches(self, epoch: int, step: int, cursor: dict[str, int]) -> Generator[list[tuple[Batch, StepInfo]]]:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # or pinning memory opens a context on GPU 0
        for block in self._source.blocks(epoch, cursor, self._dealing):
            if self._redraw:
                noised = [name for name in block.table.column_names if name.endswith("noised_input_ids")]
                block = block._replace(table=block.table.drop_columns(noised))
            yield from self._batcher.batches(block, epoch, step)
            step += len(block.cursors)


def _slots(bucketed: bool, rows: int | None, batches: int | None, micro: int | None, ranks: int) -> int:
    for name, value in {"global_batch_size": rows, "batches_per_step": batches, "micro_batch_size": micro}.items():
        if value is not None and (not isinstance(value, int | np.integer) or value < 1):
            raise ConfigError(f"{name} must be a whole number above 0; got {value!r}.")
    if bucketed:
        if rows or micro:
            raise ConfigError(
                "This data is bucketed, so its batches are already made, each for one device. Give batches_per_step "
                "in place of global_batch_size and micro_batch_size."
            )
        return int(batches or ranks)
    if batches or not rows:
        raise ConfigError("Give global_batch_size: the rows in a step, on all ranks. This data is not bucketed.")
    return int(rows)


def _mismatch(key: str, saved: Any, now: Any) -> str:
    if key == "source":
        return f"the state is over {saved}, and this loader reads {now}. Their orders differ."
    if key == "plan_version":
        return f"the state has plan version {saved}, and this raypack makes other rows from raw text ({now})."
    if key == "data":
        return "the state is from other data: the dataset, or the input, tokenizer or settings, differ."
    return f"the state has {key}={saved}, and this loader has {key}={now}. Use the same."
