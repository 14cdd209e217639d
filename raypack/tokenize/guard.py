"""The excerpts on which a fast engine is compared with the reference, in every chunk.

Single characters are all compared, in engines/checked.py. This is a net for what only a sequence of them would show.
"""

import pyarrow as pa

from raypack.tokenize.strings import bytes_of, strings

TEXTS, TEXT_BYTES = 4, 512


def excerpts(texts: pa.Array) -> pa.Array:
    """The starts of a few texts."""
    data = bytes_of(texts)
    chosen = range(0, len(data), len(data) // (TEXTS + 1) + 1)[:TEXTS]
    return strings([data[index][:TEXT_BYTES].tobytes().decode(errors="ignore") for index in chosen])
