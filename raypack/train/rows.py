"""`raypack.Rows`: written data as a map-style dataset, for trainers that draw rows themselves."""

import logging
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from raypack.core.ragged import Int64Array, offsets_of
from raypack.core.units import ROWS, take_rows
from raypack.integrations.causal import FORMS, arrangement_of
from raypack.integrations.collate import Collation, Row
from raypack.integrations.frameworks import calling_trainer
from raypack.integrations.model_inputs import decoder_start_of
from raypack.integrations.trial import Needs, needs_of
from raypack.integrations.trl import PreparedForTrl
from raypack.order.dealing import Dealing
from raypack.order.steps import Schedule
from raypack.train.feed import Settings
from raypack.train.mixture_feed import MixtureFeed
from raypack.train.overrides import checked_overrides
from raypack.train.ranks import in_job_directory
from raypack.train.sources import Sources, Written

log = logging.getLogger(__name__)

_EPOCH, _FORM, _START = range(3)


class Rows(PreparedForTrl, torch.utils.data.Dataset[Row]):
    """A written dataset's rows in their stored order, or an epoch of a mixture's. Batch them with `raypack.collate`.

    Under Trainer, it takes the model and the epoch from the trainer. Elsewhere give `model`, and call `set_epoch` for
    fresh dropout. The other arguments are the Loader's.
    """

    def __init__(
        self,
        source: Written,
        *,
        model: Any = None,
        seed: int | None = None,
        evaluate: bool = False,
        transform: Mapping[str, Any] | None = None,
    ) -> None:
        with in_job_directory():
            self._sources = sources = Sources(source, checked_overrides(transform), evaluate)
        sources.require_shards()
        self._shape, self._seed = sources.shape, sources.seed if seed is None else int(seed)
        self._feed = MixtureFeed(sources, Settings(Schedule((0,), (1,)), "rows", self._seed, evaluate))
        self._plans: dict[int, tuple[Int64Array, ...]] = {}
        # Shared with a DataLoader's workers, which may have started before these are known.
        self._shared = torch.tensor([0, -1, -1]).share_memory_()
        self._warned = False
        if model is not None:
            self._serve(model)
        if sources.mixture and sources.mixture.stages and not evaluate:
            log.warning("A mixture's stages hold only if its rows are drawn in order. A shuffle blends them.")
        # The batches of buckets differ in size, so another epoch of a mixture would have another len().
        self._moves_on = sources.mixture is not None and not self._shape.bucketed

    def set_epoch(self, epoch: int) -> None:
        """Dropout is drawn anew, and a mixture's sources go on from where the epoch before left them."""
        self._shared[_EPOCH] = operator.index(epoch)

    def __len__(self) -> int:
        if trainer := calling_trainer():  # its sampler asks at the start of every epoch
            self._follow(trainer)
        return int(self._plan(int(self._shared[_EPOCH]))[-1][-1])

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Row:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Row]:
        epoch, form, start = self._shared.tolist()
        *places, offsets = self._plan(epoch)
        wanted = np.array([range(offsets[-1])[operator.index(index)] for index in indices], np.int64)
        positions = np.searchsorted(offsets, wanted, side="right") - 1
        sources, units, passes = (column[positions] for column in places)
        table, measures = self._sources.deal(
            Dealing(), len(units), sources, units, passes, self._sources.measure(sources, units, [])
        )
        table = take_rows(table, offsets_of(measures[:, ROWS])[:-1] + wanted - offsets[positions])
        forms = FORMS[arrangement_of(self._shape)]
        chosen = None if form < 0 else replace(forms[form // 2], shifted_labels=bool(form % 2))
        collation = Collation(self._shape, self._seed, epoch, chosen, None if start < 0 else start)
        return [Row(table.slice(number, 1), collation) for number in range(len(table))]

    def _plan(self, epoch: int) -> tuple[Int64Array, ...]:
        """For each position of an epoch: its source, unit and pass; and the offsets of their rows."""
        epoch = epoch if self._moves_on else 0
        if epoch not in self._plans:
            cursor = self._feed.start(epoch, None)
            count = self._feed.steps(cursor)[-1].stop
            if self._sources.mixture:
                sources, units, passes = self._feed.units(cursor, count)
            else:
                sources, units, passes = np.zeros(count, np.int64), np.arange(count), np.zeros(count, np.int64)
            sizes = self._sources.measure(sources, units, [])[:, ROWS] if self._shape.bucketed else np.ones(count, int)
            self._plans = {epoch: (sources, units, passes, offsets_of(sizes))}
        return self._plans[epoch]

    def _follow(self, trainer: Any) -> None:
        if (epoch := getattr(getattr(trainer, "state", None), "epoch", None)) is not None:
            self.set_epoch(int(epoch))
        sharded = getattr(trainer, "is_deepspeed_enabled", False) or getattr(trainer, "is_fsdp_enabled", False)
        if not hasattr(trainer, "model") or (sharded and not trainer.accelerator._models):
            return  # the model cannot run yet
        needs = self._serve(trainer.model_wrapped if sharded else trainer.model)
        steps = trainer.args.gradient_accumulation_steps
        if needs and needs.extra_loss and steps > 1 and not hasattr(trainer, "aux_loss_enabled") and not self._warned:
            self._warned = True
            log.warning("Trainer adds the router's loss in full for each batch: divide its coefficient by %s.", steps)

    def _serve(self, model: Any) -> Needs | None:
        if any(field.role == "encoder" for field in self._shape.fields):
            start = decoder_start_of(model)
            self._shared[_START] = -1 if start is None else start
            return None
        arrangement = arrangement_of(self._shape)
        needs = needs_of(model, arrangement)
        number = FORMS[arrangement].index(replace(needs.form, shifted_labels=False))
        self._shared[_FORM] = 2 * number + needs.form.shifted_labels
        return needs
