"""Lets TRL's SFTTrainer, which accepts only a `datasets.Dataset`, take rows that are already prepared."""

import logging
import sys
from collections.abc import Callable
from typing import Any, NoReturn, Self

from raypack.core.field import Shape
from raypack.errors import ConfigError
from raypack.integrations.call_stack import called_by_trl

log = logging.getLogger(__name__)


class PreparedForTrl:
    """Passes TRL's `isinstance` check, and makes its `map` and `filter` do nothing."""

    _shape: Shape
    format = {"type": None}  # noqa: RUF012
    column_names = ("input_ids", "labels")
    cache_files = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return sys.modules["datasets"].Dataset if called_by_trl(__name__) else type(self)

    def map(self, function: Callable[..., Any], fn_kwargs: Any = None, **options: Any) -> Self:
        if not called_by_trl(__name__) or function.__name__ != "truncate":
            self._refuse()
        kept, length = fn_kwargs["sl"], max(field.length for field in self._shape.fields)
        if len(range(length)[kept]) < length:
            log.warning("SFTTrainer's max_length is not applied: the rows keep their layout.length of %s.", length)
        return self

    def filter(self, *arguments: Any, **options: Any) -> Self:
        """trl drops rows without a trained token, which a job never writes."""
        return self if called_by_trl(__name__) else self._refuse()

    def shuffle(self, *arguments: Any, **options: Any) -> Self:
        """Trainer's sampler shuffles."""
        return self if called_by_trl(__name__) else self._refuse()

    def select_columns(self, *arguments: Any, **options: Any) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        if sum(field.labelled for field in self._shape.fields) > 1:
            raise ConfigError(
                "These preference pairs are already tokenized and laid out, and TRL's DPOTrainer and RewardTrainer "
                "take only pairs that they prepare themselves. Use the short Trainer subclass for DPO, or the loop for "
                "a reward model, in raypack's docs/post-training.md."
            )
        raise ConfigError(
            "These rows are already tokenized and laid out, and cannot be changed. Under SFTTrainer, leave "
            "packing=False and pass data_collator=raypack.collate. To change the rows, change their job."
        )
