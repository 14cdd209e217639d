"""The interface of a training objective. `raypack/objectives/` has those that a job can name."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import numpy.typing as npt

from raypack.core.columns import IGNORE, Column
from raypack.core.lists import RowArrays
from raypack.core.ragged import BoolArray, Int64Array, Ragged, positions

if TYPE_CHECKING:
    from torch import Tensor

    from raypack.config.schema import ObjectiveConfig
    from raypack.core.field import Field
    from raypack.objectives.setup import ObjectiveSetup
    from raypack.transform.draws import Draw


@dataclass(frozen=True)
class Objective:
    """What a model is given, and is to predict, in one field. This class is next-token prediction.

    Another objective is a frozen dataclass that overrides what differs. Its attributes are stored in the manifest.
    Its module must not import torch as it loads, since a job that writes compact rows runs without.
    """

    name: ClassVar[str] = "next_token"
    roles: ClassVar[tuple[str, ...]] = ("causal", "encoder", "decoder", "tags")  # the first is its field's default
    own_keys: ClassVar[tuple[str, ...]] = ()  # of `objective` in the YAML, beside name, rate and tokens
    excluded_keys: ClassVar[tuple[str, ...]] = ()  # those that its field must not set
    # What it draws anew in each epoch, in a word such as "masks". The inputs and labels then both come from the draw,
    # and each piece of a split example has start and end markers of its own.
    drawn: ClassVar[str | None] = None
    rewrites_text: ClassVar[bool] = False  # its work is done before tokenizing, and the rows are next-token rows

    fixed_seed: int | None = field(default=None, kw_only=True)  # every epoch has the first draw of this seed

    # Setting up a job

    @classmethod
    def check(cls, asked: "ObjectiveConfig") -> None:
        """Raises ValueError for settings that cannot work."""

    @classmethod
    def resolve(cls, setup: "ObjectiveSetup") -> "Field":
        """The field with this objective, once its tokens have been found in the tokenizer."""
        return replace(setup.field, objective=cls())

    @property
    def reserved_ids(self) -> tuple[int, ...]:
        """The ids that a model could not tell from the objective's own, if a text gave them."""
        return ()

    def warnings(self, field: "Field", examples: Ragged) -> list[tuple[str, BoolArray, str]]:
        """What may not be meant in a chunk's examples: the kind of warning, which examples, and what to say."""
        return []

    # Laying out rows

    def columns(self, field: "Field") -> tuple[Column, ...]:
        """What compact rows store for it, named without the field's prefix."""
        return ()

    def entries(self, field: "Field", segments: Ragged) -> dict[str, npt.NDArray[Any]]:
        """The entries of each of those columns, given the ids of a chunk's segments."""
        return {}

    def targets(self, field: "Field", pad_multiple: int) -> tuple["Field", ...]:
        """Any further sequences that it makes of each segment. Each is padded on the right, to a width of its own."""
        return ()

    def cells(self, field: "Field", lengths: Any) -> Any:
        """The room that the layout must leave for stored segments of these lengths. Takes a number or an array."""
        return lengths

    def longest(self, field: "Field", cells: int) -> int:
        """The longest stored segment that takes no more cells, in any of its sequences."""
        return cells

    def usable_tokens(self, field: "Field", examples: Ragged) -> Int64Array:
        """How many tokens of each example it can work with. An example that has none is dropped."""
        return np.ones(len(examples), np.int64)

    def label_counts(self, field: "Field", rows: RowArrays) -> Int64Array:
        """How many labels each segment has. They must be as many in every draw, since a step's loss is weighed so."""
        lengths = rows.entries(field, "seq_lengths").astype(np.int64)
        untrained = rows.untrained_heads(field)
        if field.masked or field.role == "tags":
            labels = rows.tokens(field, "labels" if field.masked else "input_ids")
            return Ragged(labels.values != IGNORE, labels.offsets).count_after(untrained)
        return np.maximum(lengths - untrained, 0)

    # Making tensors

    def tensors(self, field: "Field", usual: list[Column]) -> list[Column]:
        """The columns that have an entry for each cell of the field, or of a target, given those that it would have."""
        return usual

    def originals(self, field: "Field") -> tuple[Column, ...]:
        """The compact columns that stored tensors keep as they are under other names, since the draw changes them."""
        return ()

    def draw(self, field: "Field", draw: "Draw") -> dict[str, "Tensor"]:
        """The inputs, the labels and any tensors of its own, flat. The transform makes the rest of `tensors`."""
        rows, runs = draw.rows, draw.runs
        cells = {"input_ids": runs.spread(rows.tokens(field).values, field.pad_id)}
        if field.labelled:
            labels = rows.tokens(field, "labels" if field.masked else "input_ids")
            heads = np.minimum(runs.seq_lengths.values, rows.untrained_heads(field))
            untrained = draw.upload(np.repeat(runs.starts, heads) + positions(heads))
            cells["labels"] = runs.spread(labels.values, IGNORE).index_fill_(0, untrained, IGNORE)
        return cells

    def stand_ins(self, field: "Field", draw: "Draw") -> Int64Array:
        """For showing a drawn row: the id that the input has in place of each predicted token, and -100 for others."""
        cells = self.draw(field, draw)
        return cells["input_ids"].masked_fill_(cells["labels"] == IGNORE, IGNORE).numpy()
