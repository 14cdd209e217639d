"""The excerpts on which a fast engine is compared with the reference, in every chunk."""

import numpy as np
import pyarrow as pa

from raypack.tokenize.strings import bytes_of, strings

TEXTS, TEXT_BYTES = 4, 512
RARE_CHARACTERS, CONTEXT_BYTES = 16, 32


def excerpts(texts: pa.Array) -> pa.Array:
    """The starts of a few texts, and the text around a few letters past U+FFFF, where Unicode's releases differ."""
    data = bytes_of(texts)
    spans = [
        (start, min(stop, start + TEXT_BYTES))
        for start, stop in _spread(np.c_[data.offsets[:-1], data.offsets[1:]], TEXTS)
    ]
    if data.values.max(initial=0) >= 0xF0:
        rare = np.flatnonzero(data.values >= 0xF0)
        rare = _spread(rare[data.values[rare + 1] != 0x9F], RARE_CHARACTERS)  # without emoji
        for place, text in zip(rare, np.searchsorted(data.offsets, rare, side="right"), strict=True):
            spans.append(
                (max(place - CONTEXT_BYTES, data.offsets[text - 1]), min(place + CONTEXT_BYTES, data.offsets[text]))
            )
    return strings([data.values[start:stop].tobytes().decode(errors="ignore") for start, stop in spans])


def _spread(items: np.ndarray, most: int) -> np.ndarray:
    return items[:: len(items) // (most + 1) + 1][:most]
