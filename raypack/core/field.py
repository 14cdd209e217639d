"""A job's fields and row shape with every `auto` decided. The manifest stores them for the Loader."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from raypack.core.by_name import by_name

IGNORE = -100  # the label of a token that carries no loss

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
SHARED_COLUMNS = ("example_ids", "batch_id", "num_trained_tokens", "dp_size", "last_in_step")


@dataclass(frozen=True)
class Field:
    """A sequence field: text, chat or tokens."""

    name: str
    length: int
    prefix: str = ""  # of its columns: "" when it is the only sequence field, else "<name>_"
    kind: Literal["text", "chat", "tokens"] = "text"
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

    def column(self, name: str) -> str:
        return self.prefix + name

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

    @property
    def segment_columns(self) -> list[str]:
        """The columns that, where present, have an entry for each segment."""
        own = [field.column(name) for field in self.fields for name in ("seq_lengths", "example_offsets")]
        return ["example_ids", *own, *(self.values if self.mode == "pack" else ())]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return by_name(cls, data, fields=tuple(by_name(Field, field) for field in data["fields"]))
