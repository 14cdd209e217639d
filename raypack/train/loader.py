"""The Loader: the same global batches on any number of ranks, and a cursor to resume from."""

import os
from collections.abc import Generator, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch

from raypack.config import Config, Mixture
from raypack.errors import ConfigError
from raypack.order.dealing import Dealing
from raypack.order.steps import step_count
from raypack.train.batches import Batcher, StepInfo
from raypack.train.feed import Cursor, Feed, Settings, restored, schedule_of
from raypack.train.overrides import checked_overrides
from raypack.train.prefetch import prefetched
from raypack.train.ranks import current_world, default_device, in_job_directory
from raypack.train.sources import Sources
from raypack.train.written import written_feed
from raypack.transform.batch import Batch
from raypack.transform.tensors import Transform

PREFETCH = 2  # batches, or groups of small ones


class Loader:
    """This rank's batches from a written dataset (a folder or URI), a Mixture or its YAML file, or a Config's raw text.

    A step is `global_batch_size` rows or, for bucketed data, `batches_per_step` batches (default: one a rank). Either
    may be a dict, of a size from each step of the run on. A `for` loop gives the rest of `epoch` and then moves on to
    the next. docs/training.md has the details.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Mixture | Config,
        *,
        global_batch_size: int | Mapping[int, int] | None = None,
        batches_per_step: int | Mapping[int, int] | None = None,
        micro_batch_size: int | None = None,
        seed: int | None = None,
        dp_rank: int | None = None,
        dp_size: int | None = None,
        evaluate: bool = False,
        drop_last: bool = False,
        balance: bool = False,
        device: str | torch.device | None = None,
        transform: Mapping[str, Any] | None = None,
    ) -> None:
        if (dp_rank is None) != (dp_size is None):
            raise ConfigError("Give both dp_rank and dp_size, or neither.")
        self.dp_rank, self.dp_size = current_world() if dp_rank is None or dp_size is None else (dp_rank, dp_size)
        if not 0 <= self.dp_rank < self.dp_size:
            raise ConfigError(f"dp_rank must be from 0 to dp_size - 1; got {self.dp_rank} of {self.dp_size}.")
        overrides = checked_overrides(transform)
        with in_job_directory():
            data = source if isinstance(source, Config) else Sources(source, overrides, evaluate)
        bucketed = data.bucket is not None if isinstance(data, Config) else data.shape.bucketed
        size_key, size = _step_size(bucketed, global_batch_size, batches_per_step, micro_batch_size, self.dp_size)
        dealing = Dealing(self.dp_rank, self.dp_size, 1 if bucketed else micro_batch_size, bool(balance))
        seed = data.seed if seed is None else int(seed)
        self._settings = Settings(schedule_of(size_key, size), size_key, seed, bool(evaluate), drop_last, dealing)

        self._feed: Feed
        if isinstance(data, Config):
            from raypack.train.stream.feed import StreamFeed  # brings in Ray

            self._feed = StreamFeed(data, self._settings, overrides, alone=dp_size == 1)
        else:
            self._feed = written_feed(data, self._settings)
            data.require_shards()
        self.device = default_device() if device is None else torch.device(device)
        if self.device.type == "cuda" and self.device.index is None and torch.cuda.is_available():
            self.device = torch.device("cuda", torch.cuda.current_device())  # the prefetch thread has its own default
        self._batcher = Batcher(Transform(self._feed.shape, seed, self.device), dealing)

        self.rows_dropped = 0  # by drop_last, on all ranks and in all epochs so far
        self._cursor = self._feed.start(0, None)
        self._generation = 0
        if drop_last and (steps := self._feed.steps(self._cursor)) and steps[0].stop < steps[0].size:
            raise ConfigError(f"drop_last would drop everything: a step takes {steps[0].size} of {steps[0].stop}.")

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    @property
    def step(self) -> int:
        """The steps finished in this epoch. Setting it seeks."""
        return self._cursor.step

    @step.setter
    def step(self, step: int) -> None:
        self.seek(step)

    @property
    def micro_batches_per_step(self) -> int:
        """Of the step that comes next, or is under way."""
        return self._settings.dealing.micro_batches(self._settings.schedule.size_at(self._cursor.run_step))

    @property
    def sources(self) -> list[str]:
        """What `source_ids` index: a mixture's sources, or else the job's input sources."""
        return list(self._feed.names)

    @property
    def seen(self) -> dict[str, dict[str, Any]]:
        """Each source's rows, tokens and passes in the run's finished steps, on all ranks."""
        return self._feed.seen(self._cursor)

    @property
    def counts(self) -> dict[str, Any]:
        """The account, as in a manifest. From raw text, of the chunks that this epoch has reached."""
        return self._feed.counts.to_json()

    @property
    def vocab_size(self) -> int | None:
        """Of the data's tokenizer, or of the largest if it has several. None for ids that came without one."""
        return self._feed.vocab_size

    def __len__(self) -> int:
        """The batches that the whole of this epoch gives each rank."""
        steps = self._feed.steps(self._cursor)
        if steps is None:
            raise TypeError("A Loader over raw text has no len(): its rows are not known before they are made.")
        drop_last, dealing = self._settings.drop_last, self._settings.dealing
        return sum((part.full_steps if drop_last else part.steps) * dealing.micro_batches(part.size) for part in steps)

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Naming the current one changes nothing, so a resumed loop keeps its place."""
        if _whole_number("epoch", epoch) != self.epoch:
            self._move(self._feed.start(int(epoch), self._cursor))

    def seek(self, step: int) -> None:
        """Go to a step of this epoch, counted from 0, without reading the rows before it."""
        self._move(self._feed.seek(self._cursor, _whole_number("step", step)))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        steps = self._feed.steps(self._cursor)
        if self._settings.evaluate and steps and self.step >= step_count(steps):
            self._finish_epoch()  # an evaluation that took exactly len() batches
        self._generation += 1
        generation = self._generation
        batches = prefetched(self._batches(self._cursor), PREFETCH)
        try:
            for batch, info in chain.from_iterable(batches):
                if self._settings.drop_last and not info.full:
                    self.rows_dropped += info.rows
                    break
                self._cursor = info.cursor or self._cursor
                yield batch
                if generation != self._generation:
                    raise RuntimeError("The loader was moved, or looped over again, in the middle of this loop.")
        finally:
            batches.close()
        self._finish_epoch()

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values, the same on every rank. Within a step's micro-batches, it is that step's start."""
        return self._feed.state(self._cursor) | {"rows_dropped": self.rows_dropped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._move(restored(self._feed, state))
        self.rows_dropped = state.get("rows_dropped", 0)

    def _finish_epoch(self) -> None:
        self._move(self._feed.start(self.epoch + 1, self._cursor, finished=True))

    def _move(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._generation += 1

    def _batches(self, cursor: Cursor) -> Generator[list[tuple[Batch, StepInfo]]]:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # or pinning memory opens a context on GPU 0
        for block in self._feed.blocks(cursor):
            yield from self._batcher.batches(block)


def _whole_number(name: str, value: Any) -> int:
    try:
        if int(value) == value and value >= 0:
            return int(value)
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"{name} must be a whole number from 0 on; got {value!r}.")


def _step_size(bucketed: bool, rows: Any, batches: Any, micro: Any, ranks: int) -> tuple[str, Any]:
    """The argument that gives a step's size, and its value."""
    if micro is not None and (not isinstance(micro, int | np.integer) or micro < 1):
        raise ConfigError(f"micro_batch_size must be a whole number above 0; got {micro!r}.")
    if bucketed:
        if rows is not None or micro:
            raise ConfigError(
                "This data is bucketed, so its batches are already made, each for one device. Give batches_per_step "
                "in place of global_batch_size and micro_batch_size."
            )
        return "batches_per_step", ranks if batches is None else batches
    if batches is not None or rows is None:
        raise ConfigError("Give global_batch_size: the rows in a step, on all ranks. This data is not bucketed.")
    return "global_batch_size", rows
