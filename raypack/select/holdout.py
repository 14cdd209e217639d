"""Validation records, chosen by their content alone: copies of a record all fall on the same side."""

import json
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import xxhash

from raypack.core.account import Counts
from raypack.core.chunk import Examples, RecordColumn
from raypack.core.ragged import BoolArray, Int64Array


def is_held_out(columns: Iterable[RecordColumn], share: float) -> BoolArray:
    hashes = (xxhash.xxh3_64_intdigest(b"\0".join(parts)) for parts in zip(*map(_contents, columns), strict=True))
    return np.fromiter(hashes, np.uint64) < np.uint64(share * 2**64)


def _contents(column: RecordColumn) -> list[bytes]:
    values = column.to_pylist() if isinstance(column, pa.Array) else column
    texts = (value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str) for value in values)
    return [text.encode(errors="surrogatepass") for text in texts]


def hold_out(examples: Examples, ids: Int64Array) -> list[Examples]:
    """The examples to train on, then those for validation. Each part has an account of its own that balances."""
    chosen = np.isin(examples.ids, ids)
    kept, held = examples.take(np.flatnonzero(~chosen)), examples.take(np.flatnonzero(chosen))
    origin = examples.origin
    if origin.repeat:  # held out in the first pass, and never repeated
        origin.counts.records_repeated -= len(held)
        for name, tokens in held.tokens.items():
            origin.counts.of(name).tokens_in -= len(tokens.values)
        held = held.take(np.zeros(0, np.int64))
    origin.counts.records_held_out += len(held)
    held_counts = Counts(records_read=len(held))
    for name, tokens in held.tokens.items():
        held_counts.of(name).tokens_in = len(tokens.values)
        origin.counts.of(name).tokens_held_out += len(tokens.values)
    apart = replace(origin, held_out=True, counts=held_counts, bad=[], notices={}, seconds={}, stored_bytes=0)
    return [kept, replace(held, origin=apart)]
