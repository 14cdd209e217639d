"""A field's objective and pair, with every `auto` decided, and the counts that follow from a length."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from raypack.core.ragged import Int64Array


@dataclass(frozen=True)
class Objective:
    """One that the transform draws."""

    name: Literal["masked", "spans"]
    rate: float
    tokens: tuple[int, ...]  # the mask token, or the sentinels
    mean_span: float = 3.0
    vocab_size: int = 0
    fixed_seed: int | None = None  # every epoch has the first draw of this seed

    def chosen(self, sizes: Any) -> Int64Array:
        """How many of so many tokens are masked, or are noise. A text of one token has no noise.

        >>> [Objective(name, 0.25, ()).chosen(np.array([0, 1, 2, 10, 14])).tolist() for name in ("masked", "spans")]
        [[0, 1, 1, 2, 4], [0, 0, 1, 2, 4]]
        """
        most = sizes if self.name == "masked" else np.maximum(sizes - 1, 0)
        return np.clip(np.rint(sizes * self.rate).astype(np.int64), 1, most)

    def spans(self, sizes: Any) -> Int64Array:
        """How many spans the noise makes. A kept token stands before each."""
        noise = self.chosen(sizes)
        return np.clip(np.rint(noise / self.mean_span).astype(np.int64), 1, np.minimum(noise, sizes - noise))


@dataclass(frozen=True)
class Infill:
    rate: float
    spm_rate: float
    tokens: tuple[int, ...]  # before the prefix, the suffix and the middle
    seed: int
    limit: int | None = None  # longer documents are divided first


@dataclass(frozen=True)
class Pair:
    middle: tuple[int, ...]  # the ids between its two texts
    types: tuple[int, ...]  # a token type for each id of the markers and the middle, and one for each text
