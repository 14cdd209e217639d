"""T5's span corruption. The host knows every count, and the device draws where the spans lie."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from raypack.core.draw import RowDraw
from raypack.core.field import IGNORE, Column, Field
from raypack.core.ragged import Int64Array, Ragged, offsets_of, positions
from raypack.core.randomness import DRAW_BITS
from raypack.errors import ConfigError
from raypack.objectives.denoising import USUAL_RATE, Denoising
from raypack.objectives.setup import ObjectiveSettings, ObjectiveSetup

if TYPE_CHECKING:
    from torch import Tensor


SENTINEL = "<extra_id_{}>"
_OF_BOTH_SIDES = ("segment_ids", "position_ids", "attention_mask")


@dataclass(frozen=True)
class Spans(Denoising):
    """The input has a sentinel in place of each span, and the target has the spans, each after its sentinel.

    The target is a sequence of its own: the same field with the role `decoder`.
    """

    name = "spans"
    drawn = "spans"
    own_keys = ("mean_span", "anywhere")
    excluded_keys = ("prompt", "labels", "loss_mask", "dropout", "pair")

    mean_span: float = 3.0
    anywhere: bool = False  # by T5's rule a text starts with kept tokens and ends with a span
    single_anywhere: bool = False  # the same for just the texts with one span, which would always lose their end

    @classmethod
    def check(cls, asked: ObjectiveSettings) -> None:
        if asked.rate == 1:
            raise ValueError("rate must be below 1, since a kept token stands before each span")

    @classmethod
    def resolve(cls, setup: ObjectiveSetup) -> Field:
        setup.require_room()
        setup.require_only_field()
        usual = tuple(takewhile(setup.vocabulary.__contains__, map(SENTINEL.format, count())))
        sentinels = setup.find_tokens("sentinels", None, [usual or (SENTINEL.format(0),)])
        asked = setup.asked
        objective = cls(
            asked.rate or USUAL_RATE, sentinels, asked.mean_span, asked.anywhere is True, asked.anywhere == "auto"
        )
        field = setup.field_with(objective)
        if (needed := int(objective.spans(field.longest(setup.cells) - field.markers))) > len(sentinels):
            raise ConfigError(
                f"{setup.key}: a row of {setup.cells:,} needs {needed:,} sentinels, and {setup.tokenizer_name} has "
                f"{len(sentinels):,}. Lower layout.length or the rate, or raise mean_span."
            )
        return field

    @property
    def reserved_ids(self) -> tuple[int, ...]:
        return self.tokens

    def noise(self, sizes: Any) -> Int64Array:
        """How many of so many tokens lie in spans. A text of one token has none.

        >>> Spans(0.25, ()).noise(np.array([0, 1, 2, 10, 14])).tolist()
        [0, 0, 1, 2, 4]
        """
        return self.hidden(sizes, most=np.maximum(sizes - 1, 0))

    def spans(self, sizes: Any) -> Int64Array:
        """How many spans the noise makes. A kept token stands before each."""
        noise = self.noise(sizes)
        return np.clip(np.rint(noise / self.mean_span).astype(np.int64), 1, np.minimum(noise, sizes - noise))

    def targets(self, field: Field, pad_multiple: int) -> tuple[Field, ...]:
        target = replace(field, role="decoder")
        width = -(-int(target.cells(field.longest(field.length))) // pad_multiple) * pad_multiple
        return (replace(target, length=min(max(width, 1), field.length)),)

    def cells(self, field: Field, lengths: Any) -> Any:
        noise, spans = self.noise(lengths - field.markers), self.spans(lengths - field.markers)
        return noise + spans + len(field.end_marker) if field.role == "decoder" else lengths - noise + spans

    def longest(self, field: Field, cells: int) -> int:
        sides = replace(field, role="encoder"), replace(field, role="decoder")
        lengths = range(field.markers, 2 * cells + 1)
        return field.markers - 1 + bisect_right(lengths, cells, key=lambda size: max(s.cells(size) for s in sides))

    def usable_tokens(self, field: Field, examples: Ragged) -> Int64Array:
        return examples.lengths - field.markers

    def count_labels(self, field: Field, segments: Ragged) -> Int64Array:
        return replace(field, role="decoder").cells(segments.lengths)

    def tensors(self, field: Field, usual: list[Column]) -> list[Column]:
        both = [column for column in usual if column.name in _OF_BOTH_SIDES]
        if field.role != "decoder":
            return [usual[0], *both]
        labels = Column("labels", "token", fill=IGNORE, derived=True)
        return [labels, *(replace(column, name=f"decoder_{column.name}") for column in both)]

    def originals(self, field: Field) -> tuple[Column, ...]:
        return (
            Column("original_ids", "token", original_of="input_ids"),
            Column("original_lengths", "segment", original_of="seq_lengths"),
        )

    def draw(self, field: Field, draw: RowDraw) -> dict[str, "Tensor"]:
        spans = _DrawnSpans(self, field, draw)
        if field.role != "decoder":
            return {"input_ids": draw.runs.spread(spans.inputs(), field.pad_id)}
        decoder = {f"decoder_{name}": cells for name, cells in draw.boundaries.items()}
        return {"labels": draw.runs.spread(spans.targets(), IGNORE)} | decoder

    def stand_ins(self, field: Field, draw: RowDraw) -> Int64Array:
        spans, ids = _DrawnSpans(self, field, draw), np.full(len(draw.rows.entries(field, "input_ids")), IGNORE)
        starts, lengths, sentinels = (array.numpy() for array in (spans.starts, spans.lengths, spans.sentinels))
        ids[starts.repeat(lengths) + positions(lengths)] = sentinels.repeat(lengths)
        return ids


class _DrawnSpans:
    """The places of the spans that were drawn in some segments. Results are joined, without padding."""

    def __init__(self, objective: Spans, field: Field, draw: RowDraw) -> None:
        import torch

        segments, firsts = draw.rows.tokens(field), draw.first_counters()
        self._field, self._up, self._ids = field, draw.upload, draw.upload(segments.values).long()
        texts = segments.lengths - field.markers
        self._noise, self._counts = noise, counts = objective.noise(texts), objective.spans(texts)
        numbers, owners = positions(counts), np.arange(len(counts)).repeat(counts)
        self._owners = owners
        self.sentinels = self._up(np.array(objective.tokens, np.int64)[numbers])

        # Each segment's kept tokens, and then its noise, are cut into parts after cells drawn at random.
        # Under `anywhere` there is one more kept part, and a spare cell at each end lets the outer two be empty.
        spare = (counts > 0 if objective.anywhere else (counts == 1) & objective.single_anywhere).astype(np.int64)
        sizes = np.c_[texts - noise + 2 * spare, noise] * (counts > 0)[:, None]
        edges, parts = offsets_of(sizes.ravel()), np.c_[counts + spare, counts].ravel()
        runs = draw.runs_of(sizes.ravel())
        lasts = self._up(edges[1:][parts > 0] - 1)
        counters = runs.count_from(np.c_[firsts, firsts + sizes[:, 0]].ravel())
        ranks = draw.random(counters).index_fill_(0, lasts, 2**DRAW_BITS)
        ends = torch.cat([lasts.new_full((1,), -1), runs.smallest(ranks, np.maximum(parts - 1, 0)), lasts])
        lengths, kept_at = ends.sort().values.diff(), offsets_of(parts)[2 * owners] + numbers
        kept, self.lengths = lengths[self._up(kept_at)], lengths[self._up(kept_at + parts[2 * owners])]
        reach = (kept + self.lengths).cumsum(0)
        before = (reach - kept - self.lengths)[self._up(offsets_of(counts)[owners])]  # in the earlier segments
        firsts = segments.offsets[:-1] + len(field.start_marker) - spare
        self.starts = reach - before - self.lengths + self._up(firsts[owners])

    def inputs(self) -> "Tensor":
        removed = (self.lengths - 1).cumsum(0)
        size = len(self._ids) - int((self._noise - self._counts).sum())
        return self._copied(size, self.starts - removed + self.lengths - 1, removed)

    def targets(self) -> "Tensor":
        marker = np.array(self._field.end_marker, np.int64)
        ends = np.cumsum(self._noise + self._counts + len(marker))
        places = (self.lengths + 1).cumsum(0) - self.lengths - 1 + self._up(self._owners * len(marker))
        cells = self._copied(int(ends.max(initial=0)), places, self.starts - places - 1)
        last = (ends[:, None] - len(marker) + np.arange(len(marker))).ravel()
        return cells.index_copy_(0, self._up(last), self._up(np.tile(marker, len(ends))))

    def _copied(self, size: int, places: "Tensor", shifts: "Tensor") -> "Tensor":
        """A sentinel at each place. The cells after it copy the ids that lie its shift further on."""
        steps = self._ids.new_ones(size).index_add_(0, places, shifts.diff(prepend=shifts.new_zeros(1)))
        return self._ids[(steps.cumsum(0) - 1).clamp_(0, len(self._ids) - 1)].index_copy_(0, places, self.sentinels)
