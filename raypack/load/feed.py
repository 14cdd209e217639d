"""The interface between the Loader and its data, whether written or raw."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from raypack.core.account import Counts
from raypack.core.field import Shape
from raypack.core.ragged import BoolArray, Int64Array
from raypack.core.wording import amount
from raypack.errors import ConfigError, DatasetError
from raypack.load.state import damaged
from raypack.order.dealing import Dealing
from raypack.order.steps import EqualSteps, Schedule, step_count
from raypack.tokenize import Tokenizer

WRITTEN, RAW = "a written dataset", "raw text"


@dataclass(frozen=True)
class Settings:
    """The Loader's arguments that decide which units each step and rank gets."""

    schedule: Schedule
    size_key: str  # the argument that gave the schedule
    seed: int
    evaluate: bool = False
    drop_last: bool = False
    dealing: Dealing = Dealing()  # noqa: RUF009 (it is frozen)

    def to_json(self) -> dict[str, Any]:
        return {self.size_key: self.schedule.to_json(), "seed": self.seed, "evaluate": self.evaluate}


class Cursor(NamedTuple):
    """The position at which a step starts."""

    epoch: int
    step: int  # in its epoch
    run_step: int  # in the whole run, which is what a schedule counts
    place: Any  # the feed's own
    seen: Int64Array | None = None  # [sources, 2]: rows and tokens so far, where the feed keeps count


class Block(NamedTuple):
    """Consecutive steps of one size. Only the last may have fewer units than slots."""

    slots: int
    table: pa.Table  # this rank's compact rows, in the order dealt
    measures: Int64Array  # of each unit on all ranks, in the order dealt
    cursors: list[Cursor]  # for each step, where the next starts
    losses: Int64Array | None = None  # what `exclude` takes from each unit's measures, in any order within a step
    kept: BoolArray | None = None  # which of this rank's rows are in the table, and not filler because of it


class Feed(Protocol):
    """The interface of the Loader's data: a source of steps, with a cursor that can be saved."""

    shape: Shape
    names: list[str]  # what `source_ids` index
    vocab_size: int | None

    @property
    def counts(self) -> Counts: ...

    def tokenizers(self) -> dict[str, Tokenizer]:
        """The tokenizer of each field that has one, by the field's name."""

    def start(self, epoch: int, cursor: Cursor | None, finished: bool = False) -> Cursor:
        """An epoch's first step, for a run that is at `cursor`. If `finished`, that is as far as its epoch got."""

    def seek(self, cursor: Cursor, step: int) -> Cursor: ...

    def steps(self, cursor: Cursor) -> list[EqualSteps] | None:
        """All those of the cursor's epoch, if they are known ahead."""

    def blocks(self, cursor: Cursor) -> Iterator[Block]:
        """The rest of the epoch."""

    def seen(self, cursor: Cursor) -> dict[str, dict[str, Any]]: ...

    def state(self, cursor: Cursor, of_loader: Mapping[str, Any]) -> dict[str, Any]:
        """The cursor and the Loader's own entries, in the saved form."""

    def restore(self, state: Mapping[str, Any]) -> Cursor:
        """Returns the cursor of a state in its expanded form."""


def schedule_of(key: str, size: Any) -> Schedule:
    """Makes a schedule from a number, or from a dict of sizes by step. Its keys may be strings, as in JSON and YAML."""
    pairs = list(size.items()) if isinstance(size, Mapping) else [(0, size)]
    if wrong := [value for _, value in pairs if not isinstance(value, int | np.integer) or value < 1]:
        raise ConfigError(f"{key} must be a whole number above 0; got {wrong[0]!r}.")
    by_step = {int(step): int(value) for step, value in pairs if str(step).isdecimal()}
    if len(by_step) < len(pairs) or 0 not in by_step:
        raise ConfigError(
            f"{key}: a schedule's keys are steps, and the first is 0, as in {{0: 64, 1000: 256}}; got {size!r}."
        )
    starts, sizes = zip(*sorted(by_step.items()), strict=True)
    return Schedule(starts, sizes)


def restored(feed: Feed, state: Mapping[str, Any]) -> Cursor:
    try:
        return feed.restore(state)
    except (KeyError, IndexError, TypeError) as error:
        raise damaged(error) from None


def seen_entries(names: Sequence[str], seen: Int64Array, passes: Sequence[float]) -> dict[str, dict[str, Any]]:
    entries = zip(names, seen.tolist(), passes, strict=True)
    return {name: {"rows": rows, "tokens": tokens, "passes": float(done)} for name, (rows, tokens), done in entries}


def require_same(state: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for key, value in now.items():
        if state.get(key) != value:
            raise DatasetError(f"Cannot resume: {_mismatch(key, state.get(key), value)}")


def _mismatch(key: str, saved: Any, now: Any) -> str:
    if key == "source":
        return f"the state is over {saved}, and this loader reads {now}. Their orders differ."
    if key == "plan_version":
        return f"the state has plan version {saved}, and this raypack makes other rows from raw text ({now})."
    if key == "data":
        return "the state is from other data: the dataset, or the input, tokenizer or settings, differ."
    return f"the state has {key}={saved}, and this loader has {key}={now}. Use the same."


def position_of(steps: Sequence[EqualSteps], step: int) -> int:
    """The position at which a step starts. The step after the last starts at the epoch's end."""
    last = step_count(steps)
    if not 0 <= step <= last:
        raise DatasetError(f"Cannot seek to step {step:,}: this epoch has {amount(last, 'step')}.")
    part = next(part for part in reversed(steps) if part.step <= step)
    return min(part.start + (step - part.step) * part.size, part.stop)
