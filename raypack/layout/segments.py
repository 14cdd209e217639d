"""Segments: examples, or pieces of them, that each fit a row."""

from dataclasses import dataclass, replace

import numpy as np

from raypack.core.chunk import Examples
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array, Ragged


@dataclass
class Segments:
    """A chunk's examples, or pieces of them, each short enough for a row."""

    pieces: Examples  # in input order; an example's id and values repeat for each of its pieces
    offsets: Int64Array  # where each piece starts in its example

    def __len__(self) -> int:
        return len(self.offsets)

    def lengths(self, shape: Shape) -> Int64Array:
        """`[segments, sequences]`: the cells that each takes, with its own padding."""
        return np.stack([field.room(self.pieces.tokens[field.name].lengths) for field in shape.sequences], axis=1)

    def cut(self, parents: Int64Array, starts: Int64Array) -> "Segments":
        """Finer pieces of the only field, each given by its segment and its start there. No token is copied."""
        (tokens,) = self.pieces.tokens.values()
        offsets = np.append(tokens.offsets[parents] + starts, len(tokens.values))
        pieces = replace(
            self.pieces.recut(lambda sequences: Ragged(sequences.values, offsets)),
            ids=self.pieces.ids[parents],
            values={name: values.take(parents) for name, values in self.pieces.values.items()},
            cuts=None,
        )
        return Segments(pieces, self.offsets[parents] + starts)
