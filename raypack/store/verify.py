"""Checksums and invariants of a stored dataset."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raypack.core.field import Field, Shape
from raypack.core.ragged import Ragged, offsets_of
from raypack.errors import DatasetError
from raypack.store.manifest import INPUTS, StoredDataset
from raypack.store.output.ownership import tokenizer_files
from raypack.store.output.writer import find_faults
from raypack.store.reader import ShardReader
from raypack.store.shard import NAME, Shard, unit_counts


def problems(dataset: StoredDataset) -> Iterator[str]:
    """All that is wrong, in words."""
    folder, counts = dataset.folder, dataset.counts
    yield from (f"the account does not balance: {problem}" for problem in counts.imbalances())
    names = set(folder.sizes())
    yield from (f"{name} is missing" for name in sorted({INPUTS, *tokenizer_files(dataset.manifest)} - names))
    if INPUTS in names and folder.read_json(INPUTS) is None:
        yield f"{INPUTS} cannot be read"
    if tokenizer_files(dataset.manifest) <= names:
        for key, tokenizer in dataset.tokenizers.items():
            if tokenizer.fingerprint != dataset.manifest["tokenizers"][key]["fingerprint"]:
                yield f"the files in _{key}/ are not those that were saved"
    stray = set(filter(NAME.fullmatch, names)) - {shard.path for shard in dataset.shards}
    yield from (f"{name} is not in the manifest, and other readers would take its rows" for name in sorted(stray))

    found: Counter[str] = Counter()
    whole = True
    for shard, fault in zip(dataset.shards, find_faults(folder, dataset.shards), strict=True):
        for problem in [fault] if fault else _check_rows(dataset, shard, found):
            whole = False
            yield f"{shard.path} {problem}"
    if not whole:
        return
    expected = {"rows": counts.rows, "records": counts.records_written}
    expected |= {f"tokens of field {name}": tokens.tokens_written for name, tokens in counts.fields.items()}
    totals = dataset.manifest["counts"]
    for key, value in counts.to_json().items():
        if key.startswith("tokens_") and totals.get(key, value) != value:
            yield f"the manifest's {key} is {totals[key]:,}, but its fields add up to {value:,}"
    for what, count in expected.items():
        if found[what] != count:
            yield f"the manifest counts {count:,} {what}, but the shards hold {found[what]:,}"


def _check_rows(dataset: StoredDataset, shard: Shard, found: Counter[str]) -> Iterator[str]:
    shape = dataset.shape
    try:
        table = pa.concat_tables(dataset.groups(shard)).combine_chunks()
    except DatasetError as error:
        yield f"cannot be read: {error}"
        return
    found["rows"] += len(table)
    if len(table) != shard.rows:
        yield f"has {len(table):,} rows where the manifest says {shard.rows:,}"
    ids = Ragged.from_arrow(table["example_ids"])
    found["records"] += len(np.unique(ids.values))
    wrong = [problem for field in shape.fields for problem in _check_field(table, field, ids, found)]
    yield from wrong or _check_footer(table, shape, ShardReader(dataset.folder, shard))


def _check_field(table: pa.Table, field: Field, ids: Ragged, found: Counter[str]) -> Iterator[str]:
    lengths = Ragged.from_arrow(table[field.column("seq_lengths")])
    tokens = Ragged.from_arrow(table[field.column("input_ids")])
    found[f"tokens of field {field.name}"] += len(tokens.values)
    if not np.array_equal(lengths.offsets, ids.offsets):
        yield f"has a row whose {field.column('seq_lengths')} and example_ids differ in length"
        return
    if not np.array_equal(lengths.sums(), tokens.lengths):
        yield f"has a row whose {field.column('seq_lengths')} do not add up to its tokens"
    if tokens.lengths.max(initial=0) > field.length:
        yield f"has a row of {tokens.lengths.max():,} tokens in field {field.name}, whose length is {field.length:,}"
    name = field.column("example_offsets")
    starts = Ragged.from_arrow(table[name]).values if name in table.column_names else np.zeros_like(ids.values)
    order = np.lexsort((starts, ids.values))
    before = offsets_of(lengths.values[order])[:-1]
    _, first, example = np.unique(ids.values[order], return_index=True, return_inverse=True)
    if not np.array_equal(starts[order], before - before[first][example]):
        yield f"repeats an example, or lacks a piece of one, in field {field.name}"


def _check_footer(table: pa.Table, shape: Shape, reader: ShardReader) -> Iterator[str]:
    if not np.array_equal(reader.counts, unit_counts(table, shape)):
        yield "has a footer whose counts of trained tokens differ from its rows"
