"""A job's fields and row shape with every `auto` decided. The manifest stores them for the Loader.

A field has an objective, which declares columns, which belong to a field. So the three are defined together.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from dataclasses import field as attribute
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from raypack.core.by_name import by_name
from raypack.core.draw import RowDraw
from raypack.core.lists import RowArrays
from raypack.core.ragged import Int64Array, Ragged, numpy_dtype, positions
from raypack.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor

IGNORE = -100  # the label of a token that carries no loss
INT32 = pa.int32()

Kind = Literal["text", "chat", "tokens", "words"]
Role = Literal["causal", "encoder", "decoder", "tags"]
TooLong = Literal["split", "truncate", "drop", "drop_turns", "fail"]


@dataclass(frozen=True)
class Pair:
    """The tokens and token types with which a field joins two texts."""

    middle: tuple[int, ...]  # the ids between its two texts
    types: tuple[int, ...]  # a token type for each id of the markers and the middle, and one for each text


@dataclass(frozen=True)
class PerToken:
    """A value field that has a number, or a vector of numbers, for each token of a sequence field."""

    name: str
    dtype: Literal["int32", "int64", "float32", "float64"]
    size: int | None = None  # of a vector


@dataclass(frozen=True)
class Column:
    """A column of rows. One with an entry for each token or segment is stored as a list in each row."""

    name: str
    per: Literal["token", "segment", "row"]
    dtype: pa.DataType | None = INT32  # of an entry; None for a value field, whose data decides it
    fill: int | float = 0  # what pads it
    field: "Field | None" = None  # the sequence that it belongs to, whose prefix its name has
    derived: bool = False  # the transform makes it from the others, so it is never read back
    original_of: str | None = None  # stored tensors keep that compact column here, since a draw has taken its name
    size: int | None = None  # of the vector that each entry is. A row stores its vectors joined in one flat list.
    prefixed: bool = True  # false for a user's per-token values, which keep the name that they were given

    @property
    def own_name(self) -> str:
        """The column's name without its field's prefix."""
        return self.name.removeprefix(self.field.prefix if self.field and self.prefixed else "")

    @property
    def numpy_dtype(self) -> np.dtype:
        return numpy_dtype(self.dtype)

    def of(self, field: "Field") -> "Column":
        """A copy of this column that belongs to the given field."""
        original_of = self.original_of and field.column(self.original_of)
        return replace(
            self, name=field.column(self.name) if self.prefixed else self.name, field=field, original_of=original_of
        )


@dataclass(frozen=True)
class Objective:
    """What a model is given, and is to predict, in one field. This class is next-token prediction.

    Another objective, as in `raypack/objectives/`, is a frozen dataclass that overrides what differs.
    Its attributes are stored in the manifest. Its module must not import torch as it loads, since a job that writes
    compact rows runs without.
    """

    name: ClassVar[str] = "next_token"
    # What it draws anew in each epoch, in a word such as "masks". The inputs and labels then both come from the draw,
    # and each piece of a split example has start and end markers of its own.
    drawn: ClassVar[str | None] = None
    rewrites_text: ClassVar[bool] = False  # its work is done before tokenizing, and the rows are next-token rows

    fixed_seed: int | None = attribute(default=None, kw_only=True)  # every epoch has the first draw of this seed

    @property
    def reserved_ids(self) -> tuple[int, ...]:
        """The ids that a model could not tell from the objective's own, if a text gave them."""
        return ()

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

    def draw(self, field: "Field", draw: RowDraw) -> dict[str, "Tensor"]:
        """The inputs, the labels and any tensors of its own, flat. The transform makes the rest of `tensors`."""
        rows, runs = draw.rows, draw.runs
        cells = {"input_ids": runs.spread(rows.tokens(field).values, field.pad_id)}
        if field.labelled:
            labels = rows.tokens(field, "labels" if field.masked else "input_ids")
            heads = np.minimum(runs.seq_lengths.values, rows.untrained_heads(field))
            untrained = draw.upload(np.repeat(runs.starts, heads) + positions(heads))
            cells["labels"] = runs.spread(labels.values, IGNORE).index_fill_(0, untrained, IGNORE)
        return cells

    def stand_ins(self, field: "Field", draw: RowDraw) -> Int64Array:
        """The id that a drawn row's input has in place of each predicted token, and -100 for other tokens.

        It is for display.
        """
        cells = self.draw(field, draw)
        return cells["input_ids"].masked_fill_(cells["labels"] == IGNORE, IGNORE).numpy()


@dataclass(frozen=True)
class Field:
    """A sequence field: any but a value."""

    name: str
    length: int
    prefix: str = ""  # of its columns: "" when it is the only sequence field, else "<name>_"
    kind: Kind = "text"
    role: Role = "causal"
    too_long: TooLong = "fail"
    masked: bool = False  # it has a prompt or is a chat, so compact rows store `labels`
    pad_id: int = 0
    start_marker: tuple[int, ...] = ()  # ids put before every example
    language_marker: tuple[int, ...] = ()  # ids after those that, unlike them, are trained on
    end_marker: tuple[int, ...] = ()  # ids that end every example; truncation keeps them
    truncation_side: Literal["right", "left"] = "right"  # which end of an example is cut
    special_ids: tuple[int, ...] = ()  # dropout never replaces these
    unk_id: int | None = None
    eos_id: int | None = None
    shift: bool = False
    dropout: float = 0.0
    dropout_id: int | None = None
    evaluated: bool = False  # its dropout is off for an evaluation, so `noised_input_ids` is a copy of the ids
    tokenizer: str | None = None  # its key among the job's tokenizers
    objective: Objective = attribute(default_factory=Objective)
    pair: Pair | None = None
    per_token: tuple[PerToken, ...] = ()
    segment_multiple: int = 1  # each packed segment is followed by padding up to a multiple of this
    isolate: bool = True  # false where a packed row is one sequence to the model

    def column(self, name: str) -> str:
        return self.prefix + name

    @property
    def markers(self) -> int:
        return len(self.start_marker + self.language_marker + self.end_marker)

    @property
    def labelled(self) -> bool:
        return self.role != "encoder" or self.objective.drawn is not None

    def cells(self, lengths: Any) -> Any:
        """The cells that stored segments of these lengths take."""
        return self.objective.cells(self, lengths)

    def room(self, lengths: Any) -> Any:
        """The cells that segments of these lengths take, with the padding that `segment_multiple` puts after each."""
        cells, multiple = self.cells(lengths), self.segment_multiple
        return cells if multiple == 1 else -(-cells // multiple) * multiple

    def longest(self, cells: int) -> int:
        """The longest stored segment that takes no more cells, in any of its sequences."""
        return self.objective.longest(self, cells)

    def to_json(self) -> dict[str, Any]:
        plain = asdict(self)
        named = self.objective.name != Objective.name
        return plain | {"objective": {"name": self.objective.name} | plain["objective"] if named else None}

    @classmethod
    def from_json(cls, data: dict[str, Any], objective_of: Callable[[Any], Objective]) -> Self:
        pair = data.get("pair") and by_name(Pair, data["pair"])
        per_token = tuple(by_name(PerToken, per_token) for per_token in data.get("per_token", ()))
        return by_name(cls, data, objective=objective_of(data.get("objective")), pair=pair, per_token=per_token)

    def untrained_head(self, example_offsets: Any = 0) -> Any:
        """How many of a segment's first tokens are never a target, given where it starts in its example.

        Nothing predicts the first token of a causal segment. In other roles, only an example's start marker is no
        target. Takes and gives a number or an array.
        """
        return 1 if self.role == "causal" else len(self.start_marker) * (example_offsets == 0)


@dataclass(frozen=True)
class Shape:
    """The description of a dataset's rows: all that is needed to turn compact rows into tensors."""

    fields: tuple[Field, ...]
    values: tuple[str, ...] = ()  # the names of the value fields, but for those that a field has per token
    mode: Literal["pack", "pad"] = "pack"
    bucketed: bool = False
    bucket_widths: tuple[int, ...] = ()  # ascending and inclusive, up to the longest field's length; or none fixed
    pad_to: Literal["length", "longest"] = "length"
    pad_side: Literal["right", "left"] = "right"
    pad_multiple: int = 1
    dropout_unit: Literal["token", "step"] = "token"
    classes: tuple[tuple[str, tuple[str, ...]], ...] = ()  # the fields whose names became ids, each with the names
    # The value fields that no tensor can hold in every batch, and so come as lists in all. None if that is not known.
    list_values: tuple[str, ...] | None = None

    @cached_property
    def sequences(self) -> tuple[Field, ...]:
        """What is padded to a width of its own: each field, and any target that its objective makes."""
        targets = (target for field in self.fields for target in field.objective.targets(field, self.pad_multiple))
        return *self.fields, *targets

    @property
    def isolates(self) -> bool:
        """Whether the rows are packed, with examples that a model must keep apart."""
        return self.mode == "pack" and self.fields[0].isolate

    def describe(self) -> str:
        """The rows in a few words.

        >>> Shape((Field("text", 512),), ("score",)).describe()
        'packed rows of text (causal, 512 tokens), score'
        """
        fields = [f"{field.name} ({field.role}, {field.length:,} tokens)" for field in self.fields]
        values = [*(per_token.name for field in self.fields for per_token in field.per_token), *self.values]
        kind = "bucketed " * self.bucketed + ("packed" if self.mode == "pack" else "padded")
        return f"{kind} rows of {', '.join(fields + values)}"

    def with_isolation(self, isolate: bool) -> Self:
        """The shape under `transform.isolate`, which changes nothing where a row has one example."""
        if self.mode == "pad" or isolate == self.isolates:
            return self
        if other := next((field for field in self.fields if field.role != "causal"), None):
            raise ConfigError(
                f"transform.isolate: false is for causal fields, and {other.name} has the role {other.role}."
            )
        return replace(self, fields=tuple(replace(field, isolate=isolate, segment_multiple=1) for field in self.fields))

    @property
    def label(self) -> str | None:
        """The value field whose class is what a lone encoder predicts for each row."""
        names = [name for name, _ in self.classes if name in self.values]
        return names[0] if len(names) == 1 and not any(field.labelled for field in self.fields) else None

    def to_json(self) -> dict[str, Any]:
        classes = {name: list(names) for name, names in self.classes}
        return asdict(self) | {"fields": [field.to_json() for field in self.fields], "classes": classes}

    @classmethod
    def from_json(cls, data: dict[str, Any], objective_of: Callable[[Any], Objective]) -> Self:
        classes = tuple((name, tuple(names)) for name, names in data.get("classes", {}).items())
        fields = tuple(Field.from_json(field, objective_of) for field in data["fields"])
        return by_name(cls, data, fields=fields, classes=classes)
