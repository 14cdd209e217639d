"""`raypack verify`: the checks of a dataset's rows, and of the files that its job left beside them."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raypack.core.checksums import table_checksum
from raypack.core.field import Field
from raypack.core.lists import RowArrays
from raypack.core.ragged import Ragged, offsets_of
from raypack.core.units import TOKENS, measure_units
from raypack.core.wording import amount
from raypack.errors import DatasetError
from raypack.job.stored import read_inputs, tokenizers_of
from raypack.shards.shard import NAME, find_faults
from raypack.store.manifest import INPUTS, StoredDataset
from raypack.store.source import Source


def problems(dataset: StoredDataset) -> Iterator[str]:
    """All that is wrong, in words."""
    damaged = dataset.damaged_files()
    yield from (f"{name} {fault}" for name, fault in damaged.items())
    if INPUTS not in damaged and read_inputs(dataset) is None:
        yield f"{INPUTS} cannot be read"
    if not damaged:
        for key, tokenizer in tokenizers_of(dataset).items():
            if tokenizer.fingerprint != dataset.header["tokenizers"][key]["fingerprint"]:
                yield f"the files in _{key}/ are not those that were saved"
    yield from row_problems(dataset)


def row_problems(dataset: StoredDataset) -> Iterator[str]:
    """All that is wrong with the account and the shards, in words."""
    folder, counts = dataset.folder, dataset.counts
    yield from (f"the account does not balance: {problem}" for problem in counts.imbalances())
    stray = set(filter(NAME.fullmatch, folder.sizes())) - {shard.path for shard in dataset.shards}
    yield from (f"{name} is not in the manifest, and other readers would take its rows" for name in sorted(stray))

    found: Counter[str] = Counter()
    whole = True
    source = Source(dataset) if dataset.shards else None
    for number, (shard, fault) in enumerate(zip(dataset.shards, find_faults(folder, dataset.shards), strict=True)):
        assert source is not None
        shard_problems = [fault] if fault else _check_rows(source, number, found)
        for problem in shard_problems:
            whole = False
            yield f"{shard.path} {problem}"
    if not whole:
        return
    expected = {"rows": counts.rows, "records": counts.records_written}
    expected |= {f"tokens of field {name}": tokens.tokens_written for name, tokens in counts.fields.items()}
    totals = dataset.header["counts"]
    for key, value in counts.to_json().items():
        if key.startswith("tokens_") and totals.get(key, value) != value:
            yield f"the manifest's {key} is {totals[key]:,}, but its fields add up to {value:,}"
    for what, count in expected.items():
        if found[what] != count:
            yield f"the manifest counts {count:,} {what}, but the shards hold {found[what]:,}"


def _check_rows(source: Source, number: int, found: Counter[str]) -> Iterator[str]:
    dataset, shape, shard = source.dataset, source.shape, source.shards[number]
    try:
        table = dataset.compact_rows(shard).combine_chunks()
    except DatasetError as error:
        yield f"cannot be read: {error}"
        return
    found["rows"] += len(table)
    if len(table) != shard.rows:
        yield f"has {amount(len(table), 'row')} where the manifest says {shard.rows:,}"
    ids = Ragged.from_arrow(table["example_ids"])
    found["records"] += len(np.unique(ids.values))
    wrong = [problem for field in shape.fields for problem in _check_field(table, field, ids, found)]
    for field in (field for field in shape.fields if field.tokenizer and field.role != "tags"):
        size = dataset.header["tokenizers"][field.tokenizer]["vocab_size"]
        largest = Ragged.from_arrow(table[field.column("input_ids")]).values.max(initial=0)
        if largest >= size and largest not in field.special_ids:
            wrong.append(f"has the id {largest} in field {field.name}, whose tokenizer has ids up to {size - 1}")
    yield from wrong or _check_index(table, source, number)


def _check_field(table: pa.Table, field: Field, ids: Ragged, found: Counter[str]) -> Iterator[str]:
    lengths = Ragged.from_arrow(table[field.column("seq_lengths")])
    tokens = Ragged.from_arrow(table[field.column("input_ids")])
    found[f"tokens of field {field.name}"] += len(tokens.values)
    if not np.array_equal(lengths.offsets, ids.offsets):
        yield f"has a row whose {field.column('seq_lengths')} and example_ids differ in length"
        return
    if not np.array_equal(lengths.sums(), tokens.lengths):
        yield f"has a row whose {field.column('seq_lengths')} do not add up to its tokens"
        return
    if (widest := RowArrays(table).room(field).max(initial=0)) > field.length:
        yield f"has a row of {amount(widest, 'token')} in field {field.name}, whose length is {field.length:,}"
    for column, entries in field.objective.entries(field, Ragged(tokens.values, offsets_of(lengths.values))).items():
        stored = Ragged.from_arrow(table[field.column(column)]).values
        if not np.array_equal(stored, entries.astype(stored.dtype)):
            yield f"has {field.column(column)} that do not follow from its tokens"
    name = field.column("example_offsets")
    starts = Ragged.from_arrow(table[name]).values if name in table.column_names else np.zeros_like(ids.values)
    order = np.lexsort((starts, ids.values))
    before = offsets_of(lengths.values[order])[:-1]
    _, first, example = np.unique(ids.values[order], return_index=True, return_inverse=True)
    if not np.array_equal(starts[order], before - before[first][example]):
        yield f"repeats an example, or lacks a piece of one, in field {field.name}"


def _check_index(table: pa.Table, source: Source, number: int) -> Iterator[str]:
    """What the Loader would get, against what other readers do."""
    units, expected = np.arange(*source.unit_offsets[number : number + 2]), measure_units(table, source.shape)
    if len(expected) != len(units) or not np.array_equal(source.measure(units, range(expected.shape[1])), expected):
        yield "has an index whose counts of tokens differ from its rows"
    elif source.shards[number].tokens not in (None, expected[:, TOKENS].sum()):
        yield "has another number of tokens than the manifest says"
    elif table_checksum(source.take(units).select(table.column_names)) != table_checksum(table):
        yield "has an index that does not lead to its rows"
