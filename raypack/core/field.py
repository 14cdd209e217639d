"""A job's fields and row shape with every `auto` decided. The manifest stores them for the Loader."""

from bisect import bisect_right
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

from raypack.core.by_name import by_name
from raypack.core.objective import Infill, Objective, Pair

IGNORE = -100  # the label of a token that carries no loss

Kind = Literal["text", "chat", "tokens", "words"]
Role = Literal["causal", "encoder", "decoder", "tags"]
TooLong = Literal["split", "truncate", "drop", "fail"]

SEQUENCE_COLUMNS = (
    "input_ids",
    "seq_lengths",
    "example_offsets",
    "labels",
    "segment_ids",
    "position_ids",
    "attention_mask",
    "shift_labels",
    "noised_input_ids",
)
# What a field has besides, if its config has that key.
OPTIONAL_COLUMNS = {
    "objective": ("label_counts", "original_ids", "original_lengths"),
    "pair": ("pair_offsets", "token_type_ids"),
}
SHARED_COLUMNS = ("example_ids", "batch_id", "num_trained_tokens", "dp_size", "last_in_step")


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
    tokenizer: str | None = None  # its key among the job's tokenizers
    objective: Objective | None = None
    infill: Infill | None = None
    pair: Pair | None = None

    def column(self, name: str) -> str:
        return self.prefix + name

    @property
    def markers(self) -> int:
        return len(self.start_marker + self.language_marker + self.end_marker)

    @property
    def labelled(self) -> bool:
        return self.role != "encoder" or self.objective is not None

    @property
    def spans(self) -> Objective | None:
        return self.objective if self.objective and self.objective.name == "spans" else None

    @property
    def segment_columns(self) -> list[str]:
        """Without the prefix."""
        optional = {"label_counts": self.objective, "pair_offsets": self.pair}
        return ["seq_lengths", "example_offsets", *(name for name, needed in optional.items() if needed)]

    def cells(self, lengths: Any) -> Any:
        """The cells that stored segments take. Under span corruption, the role tells the input from the target."""
        if not self.spans:
            return lengths
        noise, spans = self.spans.chosen(lengths - self.markers), self.spans.spans(lengths - self.markers)
        return noise + spans + len(self.end_marker) if self.role == "decoder" else lengths - noise + spans

    def longest(self, cells: int) -> int:
        """The longest stored segment that takes no more cells, in any of its sequences."""
        if not self.spans:
            return cells
        sides = replace(self, role="encoder"), replace(self, role="decoder")
        lengths = range(self.markers, 2 * cells + 1)
        return self.markers - 1 + bisect_right(lengths, cells, key=lambda size: max(s.cells(size) for s in sides))

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        parts: dict[str, Any] = {"objective": Objective, "infill": Infill, "pair": Pair}
        return by_name(cls, data, **{key: by_name(kind, data[key]) for key, kind in parts.items() if data.get(key)})

    def untrained_head(self, example_offsets: Any = 0) -> Any:
        """How many of a segment's first tokens are never a target, given where it starts in its example.

        Nothing predicts the first token of a causal segment. In other roles, only an example's start marker is no
        target. Takes and gives a number or an array.
        """
        return 1 if self.role == "causal" else len(self.start_marker) * (example_offsets == 0)


@dataclass(frozen=True)
class Shape:
    """All that is needed to turn compact rows into tensors."""

    fields: tuple[Field, ...]
    values: tuple[str, ...] = ()  # the value fields' names
    mode: Literal["pack", "pad"] = "pack"
    bucketed: bool = False
    bucket_widths: tuple[int, ...] = ()  # ascending and inclusive, up to the longest field's length; or none fixed
    pad_to: Literal["length", "longest"] = "length"
    pad_side: Literal["right", "left"] = "right"
    pad_multiple: int = 1
    dropout_unit: Literal["token", "step"] = "token"
    classes: tuple[tuple[str, tuple[str, ...]], ...] = ()  # the fields whose names became ids, each with the names

    @cached_property
    def sequences(self) -> tuple[Field, ...]:
        """What is padded to a width of its own: each field, and the target of span corruption."""
        field = self.fields[0]
        if not field.spans:
            return self.fields
        target = replace(field, role="decoder")
        width = -(-int(target.cells(field.longest(field.length))) // self.pad_multiple) * self.pad_multiple
        return field, replace(target, length=min(max(width, 1), field.length))

    @property
    def label(self) -> str | None:
        """The value field whose class is what a lone encoder predicts for each row."""
        names = [name for name, _ in self.classes if name in self.values]
        return names[0] if len(names) == 1 and not any(field.labelled for field in self.fields) else None

    @property
    def segment_columns(self) -> list[str]:
        """The columns that, where present, have an entry for each segment."""
        own = [field.column(name) for field in self.fields for name in field.segment_columns]
        return ["example_ids", *own, *(self.values if self.mode == "pack" else ())]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"classes": {name: list(names) for name, names in self.classes}}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        classes = tuple((name, tuple(names)) for name, names in data.get("classes", {}).items())
        return by_name(cls, data, fields=tuple(map(Field.from_json, data["fields"])), classes=classes)
