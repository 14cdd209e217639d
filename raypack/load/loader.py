"""The Loader: the same global batches on any number of ranks, and a cursor to resume from."""

import os
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from functools import cached_property
from time import perf_counter
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch

from raypack.config import Config, Mixture
from raypack.core.field import IGNORE
from raypack.errors import ConfigError
from raypack.load.batches import Batcher, StepInfo
from raypack.load.cuda_sync import CudaStreamSync
from raypack.load.exclusion import Excluded, ExclusionLog
from raypack.load.feed import Cursor, Feed, Settings, restored, schedule_of
from raypack.load.lane_feed import LaneFeed
from raypack.load.mixture_feed import MixtureFeed
from raypack.load.overrides import checked_overrides
from raypack.load.prefetch import prefetched
from raypack.load.ranks import Placement, default_device, in_job_directory
from raypack.load.sources import Sources
from raypack.load.state import expanded_form
from raypack.load.stats import LoaderStats
from raypack.order.dealing import Dealing
from raypack.order.steps import steps_given
from raypack.tokenize import Tokenizer
from raypack.transform.batch import Batch
from raypack.transform.tensors import Transform
from raypack.upgrade.readers import has_lanes

PREFETCH = 2  # batches, or groups of small ones


class Loader:
    """An iterable of one rank's training batches, each a dict of tensors. A `for` loop gives the rest of an epoch.

    - `source` is a dataset's folder or URI, a `Mixture` or its YAML file, or a `Config` to stream from raw text.
    - `global_batch_size` is the rows in a step, on all ranks together. `{0: 64, 1000: 256}` gives a size from each step
      of the run on. Bucketed data takes `batches_per_step` instead, which defaults to one for each rank.
    - `micro_batch_size` cuts a rank's share of a step into batches of at most that many rows. With `same_shape`, the
      last of them is filled up to that size too.
    - `seed` decides the order and the dropout. It defaults to the job's.
    - `dp_rank` and `dp_size` default to the rank and world size of Ray Train or torchrun. Under tensor, pipeline or
      context parallelism you must pass the data-parallel ones, so that peers get the same rows.
    - `evaluate` gives the stored order and no dropout. With `restart`, each loop then starts at the first row.
    - `drop_last` leaves out a last step that is not full, and counts its rows in `rows_dropped`.
    - `balance` deals a step's rows so that the ranks have about the same attention cost.
    - `device` is where the tensors are made. It defaults to this process's GPU, if it has one.
    - `transform` is a dict that overrides the job's `shift`, `isolate`, `dropout`, `dropout_unit` or `dropout_token`.
    - `exclude` is a file from `raypack find`, or lists example ids by source, as in `{"web": [17]}`. Those examples
      become padding, and the state remembers them.
    - `commit` names the commit of a dataset that has been appended to. It defaults to the latest.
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
        restart: bool = False,
        drop_last: bool = False,
        balance: bool = False,
        device: str | torch.device | None = None,
        transform: Mapping[str, Any] | None = None,
        exclude: Excluded | None = None,
        same_shape: bool = False,
        commit: int | None = None,
    ) -> None:
        self._placement = Placement(dp_rank, dp_size)
        self.dp_rank, self.dp_size = self._placement.world
        if restart and not evaluate:
            raise ConfigError("restart is for evaluate=True. To train on an epoch again, call seek(0).")
        overrides = checked_overrides(transform)
        if isinstance(source, Config) and (exclude is not None or commit is not None):
            raise ConfigError("exclude needs a written dataset, as does commit. Raw text cannot show what ids exist.")
        with in_job_directory():
            data = source if isinstance(source, Config) else Sources(source, overrides, evaluate, commit)
            self._sources = sources = None if isinstance(data, Config) else data
            self._given_exclusions = sources.excluded.checked(exclude) if sources and exclude is not None else {}
        self._datasets = {source.dataset.identity: source.dataset for source in (sources.all if sources else ())}
        self._placement.require_same_commits(self._datasets)
        bucketed = data.bucket is not None if isinstance(data, Config) else data.shape.bucketed
        size_key, size = _step_size(bucketed, global_batch_size, batches_per_step, micro_batch_size, self.dp_size)
        dealing = Dealing(
            self.dp_rank, self.dp_size, 1 if bucketed else micro_batch_size, bool(balance), bool(same_shape)
        )
        seed = data.seed if seed is None else int(seed)
        self._settings = Settings(schedule_of(size_key, size), size_key, seed, bool(evaluate), drop_last, dealing)

        self._feed: Feed
        if isinstance(data, Config):
            from raypack.load.stream.feed import StreamFeed  # brings in Ray

            self._feed = StreamFeed(data, self._settings, overrides, alone=dp_size == 1)
        else:
            self._feed = _written_feed(data, self._settings)
            data.require_shards()
        if same_shape and (bucketed or self._feed.shape.pad_to != "length"):
            raise ConfigError("same_shape needs rows of one width, so neither a bucket section nor pad_to: longest.")
        self.device = default_device() if device is None else torch.device(device)
        if self.device.type == "cuda" and self.device.index is None and torch.cuda.is_available():
            self.device = torch.device("cuda", torch.cuda.current_device())  # the prefetch thread has its own default
        # Only CUDA lets a second thread use the device safely. For any other, the loop's own thread moves each batch.
        self._made_on = self.device if self.device.type == "cuda" else torch.device("cpu")
        self._batcher = Batcher(Transform(self._feed.shape, seed, self._made_on), dealing)
        self._stats = LoaderStats([dataset.folder for dataset in self._datasets.values()], self.dp_rank)

        # The most examples, or pieces of them, that a model must keep apart in a row. None where a job sets no limit.
        self.max_segments = _max_segments(data) if self._feed.shape.isolates else 1
        self.rows_dropped = 0  # by drop_last, on all ranks and in all epochs so far
        self._cursor = self._feed.start(0, None)
        self._exclude(ExclusionLog())
        self._is_replanned = False  # the running loop must drop what it has prefetched
        self._is_in_step = False  # the latest batch did not end its step
        self._generation = 0
        self._restart = restart
        self._cuda_sync = CudaStreamSync(self.device)
        self._rest: int | None = None  # once this Loader has given an epoch's last batch: the rows that it leaves out
        self._ended: tuple[Cursor, int] | None = None  # the cursor and rows_dropped where a loop was left after that
        self._before: Cursor | None = None  # as it was before the running loop's latest batch
        self._read_ahead = False  # whoever loops holds a batch that it has not trained on
        if drop_last and (steps := self._feed.steps(self._cursor)) and steps[0].stop < steps[0].size:
            raise ConfigError(f"drop_last would drop everything: a step takes {steps[0].size} of {steps[0].stop}.")

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0."""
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
        """The number of batches that each rank gets in the current step."""
        return self._settings.dealing.micro_batches(self._settings.schedule.size_at(self._cursor.run_step))

    @property
    def sources(self) -> list[str]:
        """The names that `source_ids` index: a mixture's sources, or else the job's input sources."""
        return list(self._feed.names)

    @property
    def classes(self) -> dict[str, list[str]]:
        """The names that the ids index, for each field with `classes`."""
        return {name: list(names) for name, names in self._feed.shape.classes}

    @property
    def seen(self) -> dict[str, dict[str, Any]]:
        """Each source's rows, tokens and passes in the run's finished steps, on all ranks."""
        return self._feed.seen(self._cursor)

    @property
    def stats(self) -> dict[str, float]:
        """This rank's `batches` and `tokens` so far, its `wait_seconds`, and the `bytes` and `requests` it has read."""
        return self._stats.totals()

    @property
    def counts(self) -> dict[str, Any]:
        """The account of records and tokens. Over raw text, it covers the chunks that this epoch has reached."""
        return self._feed.counts.to_json()

    @property
    def vocab_size(self) -> int | None:
        """The number of ids in the data's largest tokenizer, or None for ids that came without one."""
        return self._feed.vocab_size

    @cached_property
    def token_bytes(self) -> torch.Tensor:
        """The bytes of text that each id stands for, and 0 for special tokens. It is on the Loader's device."""
        return torch.from_numpy(self._tokenizer(None).token_bytes()).to(self.device)

    def decode(self, ids: Any, field: str | None = None, *, skip_special_tokens: bool = False) -> Any:
        """Gives the text of a list or tensor of ids, or a list of texts for rows of them. It leaves out -100.

        The tokenizer is the one that the data was made with. Where fields have different ones, it is that of `field`,
        or by default that of the last field with labels.
        """
        ids, tokenizer = ids.tolist() if hasattr(ids, "tolist") else ids, self._tokenizer(field)
        ids = [ids] if isinstance(ids, int) else list(ids)
        if ids and np.ndim(ids[0]):
            return [self.decode(row, field, skip_special_tokens=skip_special_tokens) for row in ids]
        skipped = {IGNORE, *(tokenizer.special_tokens.values() if skip_special_tokens else ())}
        return tokenizer.decode([example_id for example_id in map(int, ids) if example_id not in skipped])

    @cached_property
    def _tokenizers(self) -> dict[str, Tokenizer]:
        return self._feed.tokenizers()

    def _tokenizer(self, field: str | None) -> Tokenizer:
        fields = sorted(self._feed.shape.fields, key=lambda field: field.labelled)
        names = [field.name for field in fields if field.name in self._tokenizers]
        if not names:
            raise ConfigError("The ids came without a tokenizer. Name one in the job that writes them.")
        if field is not None and field not in names:
            raise ConfigError(f"There is no field {field!r} with a tokenizer. There is {', '.join(names)}.")
        return self._tokenizers[field or names[-1]]

    def __repr__(self) -> str:
        settings = self._settings
        return (
            f"<raypack.Loader over {', '.join(self.sources)}: {self._feed.shape.describe()}; "
            f"{settings.size_key}={settings.schedule.to_json()}, rank {self.dp_rank} of {self.dp_size}, "
            f"epoch {self.epoch}, step {self.step}>"
        )

    def __len__(self) -> int:
        """The batches that the whole of this epoch gives each rank."""
        steps = self._feed.steps(self._cursor)
        if steps is None:
            raise TypeError("A Loader over raw text has no len(): its rows are not known before they are made.")
        drop_last, dealing = self._settings.drop_last, self._settings.dealing
        return sum((part.full_steps if drop_last else part.steps) * dealing.micro_batches(part.size) for part in steps)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> NoReturn:
        raise ConfigError(
            "A Loader gives whole batches, so loop over it as it is. For Trainer or a DataLoader, pass "
            "raypack.Rows(path) with raypack.collate."
        )

    batch_sampler = None  # Lightning reads it wherever there is a sampler

    @property
    def sampler(self) -> Any:
        """Lightning calls `sampler.set_epoch` before each of its loops."""
        return SimpleNamespace(set_epoch=self._start_lightning_loop)

    def _start_lightning_loop(self, epoch: int) -> None:
        if self._settings.evaluate:
            self._start_afresh()
        else:
            self._read_ahead = self._feed.steps(self._cursor) is None  # Lightning prefetches where there is no len()
            self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of an epoch. Naming the current one changes nothing, so a resume keeps its place."""
        epoch = _whole_number("epoch", epoch)
        if self._ended and epoch == self._ended[0].epoch:
            cursor, self.rows_dropped = self._ended
            self._move(cursor)
        elif self._rest is not None and epoch == self.epoch + 1:
            self._finish_epoch()
        elif epoch != self.epoch:
            self._move(self._feed.start(epoch, self._cursor))
        self._ended = None

    def seek(self, step: int) -> None:
        """Goes to a step of this epoch, counted from 0, without reading the rows before it."""
        step = _whole_number("step", step)
        if self._ended:
            self.set_epoch(self._ended[0].epoch)
        self._move(self._feed.seek(self._cursor, step))

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Changes a mixture's weights until its next stage. Call it between steps, with the same on every rank."""
        if not isinstance(self._feed, MixtureFeed) or not isinstance(weights, Mapping):
            raise ConfigError('set_weights takes a dict such as {"web": 9}, and needs a Loader over a Mixture.')
        self._require_step_end("set_weights")
        self._cursor = self._feed.with_weights(self._cursor, weights)
        self._replan()

    def lift_exclusions(self, examples: Excluded | None = None) -> None:
        """Trains on excluded examples again: on those given, in any form that `exclude` takes, or on all of them."""
        self._require_step_end("lift_exclusions")
        if self._sources:
            lifted = self._exclusions.at() if examples is None else self._sources.excluded.checked(examples)
            self._exclusions.change(self._cursor.run_step, lift=lifted)
            self._given_exclusions = {
                identity: np.setdiff1d(ids, lifted.get(identity, ids[:0]))
                for identity, ids in self._given_exclusions.items()
            }
            self._exclude(self._exclusions)
            self._replan()

    def _require_step_end(self, method: str) -> None:
        if self._is_in_step:
            raise ConfigError(f'Call {method} between steps, after a batch whose "last_in_step" is true.')

    def _replan(self) -> None:
        """After an epoch's last batch, new weights may give it further steps."""
        self._is_replanned, self._ended = True, None
        if self._cursor.step != self._last_step():
            self._rest = None

    def _exclude(self, log: ExclusionLog) -> None:
        """Applies the exclusions in the log, and those that the Loader was given."""
        self._exclusions = log
        if self._sources:
            log.change(self._cursor.run_step, add=self._given_exclusions)
            self._sources.excluded.apply(log.at())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._placement.check()
        self._placement.require_same_commits(self._datasets)
        self._placement.mention_commits(self._datasets)
        self._ended = None
        # A state loaded at an epoch's last step is not moved on here: its empty loop ends that epoch.
        if self._rest is not None:
            self._finish_epoch()
        elif self._restart:
            self._start_afresh()
        self._generation += 1
        generation = self._generation
        try:
            yield from self._rest_of_plan(generation)
            while self._is_replanned:
                yield from self._rest_of_plan(generation)
        except GeneratorExit:
            if self._rest is not None and generation == self._generation:  # the loop took exactly the epoch's batches
                ended = self._cursor, self.rows_dropped
                self._finish_epoch()
                self._ended = ended
            raise
        finally:
            self._is_in_step = False
        self._stats.export()
        self._finish_epoch()

    def _rest_of_plan(self, generation: int) -> Iterator[dict[str, Any]]:
        """The batches up to the epoch's end, or until the plan changes."""
        last, stats, moves = self._last_step(), self._stats, self._made_on != self.device
        self._is_replanned, asked = False, perf_counter()
        with closing(prefetched(self._batches(self._cursor), PREFETCH)) as groups:
            batches = ((batch, info, made) for group, made in groups for batch, info in group)
            for batch, info, made in batches:
                if self._settings.drop_last and not info.full:
                    self._rest = info.rows
                    break
                self._cuda_sync.receive(batch, made)
                batch.rows_in_step, self._is_in_step = info.rows, not info.cursor
                self._before, self._cursor = self._cursor, info.cursor or self._cursor
                if self._cursor.step == last:
                    self._rest = sum(left.rows for _, left, _ in batches if left.cursor)
                batch = batch.to(self.device) if moves else batch
                stats.add_batch(info.tokens, asked, perf_counter())
                yield batch
                asked = perf_counter()
                if generation != self._generation:
                    raise RuntimeError("The loader was moved, or looped over again, in the middle of this loop.")
                if self._is_replanned:
                    return

    def state_dict(self) -> dict[str, Any]:
        """Gives the Loader's place as a few plain values, the same on every rank. Save it between steps."""
        cursor = self._before if self._read_ahead and self._before else self._cursor
        cursor, dropped = self._ended or (cursor, self.rows_dropped)
        entries: dict[str, Any] = {"rows_dropped": dropped, "drop_last": bool(self._settings.drop_last)}
        return self._feed.state(cursor, entries | ({"excluded": saved} if (saved := self._exclusions.saved) else {}))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes to where a state of any release was saved. What `exclude` gave is added to the state's exclusions."""
        state = expanded_form(state)
        self._move(restored(self._feed, state))
        self._exclude(ExclusionLog(state.get("excluded")))
        self.rows_dropped = state.get("rows_dropped", 0)

    def _last_step(self) -> int | None:
        """The step at which this epoch's batches end, if that is known."""
        steps = self._feed.steps(self._cursor)
        return steps_given(steps, self._settings.drop_last) if steps else None

    def _start_afresh(self) -> None:
        if self._before or self.step:
            self._move(self._feed.start(self.epoch + 1, self._cursor))

    def _finish_epoch(self) -> None:
        self.rows_dropped += self._rest or 0
        self._move(self._feed.start(self.epoch + 1, self._cursor, finished=True))

    def _move(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._rest = self._ended = self._before = None
        self._is_in_step = False
        self._generation += 1

    def _batches(self, cursor: Cursor) -> Generator[tuple[Iterator[tuple[Batch, StepInfo]], Any]]:
        self._cuda_sync.enter_thread()
        for block in self._feed.blocks(cursor):
            for group in self._batcher.batches(block):
                yield group, self._cuda_sync.made()


def _max_segments(data: Config | Sources) -> int | None:
    if isinstance(data, Config):
        return data.layout.max_segments
    limits = [source.dataset.header["config"]["layout"].get("max_segments") for source in data.all]
    return None if None in limits else max(limits)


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


def _written_feed(sources: Sources, settings: Settings) -> Feed:
    in_lanes = sources.mixture is None and has_lanes(sources.all[0].shards[0])
    return LaneFeed(sources, settings) if in_lanes else MixtureFeed(sources, settings)
