"""`raypack.Rows`: written data as a map-style dataset, for trainers that draw rows themselves."""

import logging
import operator
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from raypack.core.ragged import Int64Array, offsets_of
from raypack.core.units import ROWS, take_rows
from raypack.integrations.causal import Form, arrangement_of
from raypack.integrations.collate import Collation, Row
from raypack.integrations.encoders import EncoderForm
from raypack.integrations.frameworks import calling_trainer
from raypack.integrations.model_inputs import decoder_start_of
from raypack.integrations.trial import Needs, encoder_form_of, needs_of
from raypack.integrations.trl import PreparedForTrl
from raypack.order.dealing import Dealing
from raypack.order.steps import Schedule
from raypack.train.feed import Settings
from raypack.train.mixture_feed import MixtureFeed
from raypack.train.overrides import checked_overrides
from raypack.train.ranks import in_job_directory
from raypack.train.sources import Sources, Written

log = logging.getLogger(__name__)

SERVED_BYTES = 1024


class Rows(PreparedForTrl, torch.utils.data.Dataset[Row]):
    """A written dataset's rows in their stored order, or an epoch of a mixture's. Batch them with `raypack.collate`.

    Under Trainer, it takes the model and the epoch from the trainer. Elsewhere give `model`, and call `set_epoch` for
    fresh noise. The other arguments are the Loader's.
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
        self._epoch = torch.tensor(0).share_memory_()
        self._served = torch.zeros(SERVED_BYTES, dtype=torch.uint8).share_memory_()
        self._share(None, None)
        self._warned = False
        if model is not None:
            self._serve(model)
        if sources.mixture and sources.mixture.stages and not evaluate:
            log.warning("A mixture's stages hold only if its rows are drawn in order. A shuffle blends them.")
        # The batches of buckets differ in size, so another epoch of a mixture would have another len().
        self._moves_on = sources.mixture is not None and not self._shape.bucketed

    @property
    def classes(self) -> dict[str, list[str]]:
        """For each field with `classes`, the names that its ids index."""
        return {name: list(names) for name, names in self._shape.classes}

    def set_epoch(self, epoch: int) -> None:
        """Noise is drawn anew, and a mixture's sources go on from where the epoch before left them."""
        self._epoch.fill_(operator.index(epoch))

    def __len__(self) -> int:
        if trainer := calling_trainer():  # its sampler asks at the start of every epoch
            self._follow(trainer)
        return int(self._plan(int(self._epoch))[-1][-1])

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Row:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Row]:
        epoch, served = int(self._epoch), pickle.loads(self._served.numpy().tobytes())
        *places, offsets = self._plan(epoch)
        wanted = np.array([range(offsets[-1])[operator.index(index)] for index in indices], np.int64)
        positions = np.searchsorted(offsets, wanted, side="right") - 1
        sources, units, passes = (column[positions] for column in places)
        table, measures = self._sources.deal(
            Dealing(), len(units), sources, units, passes, self._sources.measure(sources, units, [])
        )
        table = take_rows(table, offsets_of(measures[:, ROWS])[:-1] + wanted - offsets[positions])
        collation = Collation(self._shape, self._seed, epoch, *served)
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
        sequences = self._shape.sequences
        if any(field.role == "encoder" for field in sequences):
            packed = self._shape.mode == "pack" and all(field.role in ("encoder", "tags") for field in sequences)
            self._share(encoder_form_of(model) if packed else None, decoder_start_of(model))
            return None
        needs = needs_of(model, arrangement_of(self._shape))
        self._share(needs.form, None)
        return needs

    def _share(self, form: Form | EncoderForm | None, decoder_start_id: int | None) -> None:
        data = pickle.dumps((form, decoder_start_id))
        self._served[: len(data)] = torch.tensor(list(data))
