"""Refuses a small table that would decode to a huge one, before it is decoded."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raypack.errors import InputError
from raypack.read.limits import MAX_COMPRESSION, MAX_EXPANDED_BYTES, MIB
from raypack.read.reader import FileReader


def check_row_group(reader: FileReader, file: Any, index: int, names: Sequence[str] | None, rows: int) -> None:
    """Raises if these columns of a Parquet row group, read so many rows at a time, would expand past the limit."""
    import pyarrow.parquet as pq

    group, where = file.metadata.row_group(index), f"{reader.file.name}, row group {index}"
    for number, column in enumerate(map(group.column, range(group.num_columns))):
        path, size = column.path_in_schema, column.total_uncompressed_size
        if names is not None and not any(f"{path}.".startswith(f"{name}.") for name in names):
            continue
        if size > max(MAX_EXPANDED_BYTES, MAX_COMPRESSION * column.total_compressed_size):
            raise InputError(
                f"{where}: {path!r} unpacks from {column.total_compressed_size:,} bytes to {size / MIB:,.0f} MiB. Over "
                f"{MAX_EXPANDED_BYTES // MIB} MiB, the limit is {MAX_COMPRESSION:,} times. Remove its huge values."
            )
        values = column.num_values if file.schema.column(number).max_repetition_level else min(rows, group.num_rows)
        if (
            column.physical_type != "BYTE_ARRAY"
            or not column.has_dictionary_page
            or size * (values - 1) <= MAX_EXPANDED_BYTES
        ):
            continue
        coded = pq.ParquetFile(
            reader, metadata=file.metadata, read_dictionary=[path], buffer_size=MIB, pre_buffer=False
        )
        for batch in coded.reader.iter_batches(rows, [index], [number], use_threads=False):
            check_batch(batch, where)
            # The first batch brings the whole dictionary, which is seldom such that the others need a look.
            longest = [
                int(_lengths(dictionary.dictionary).max(initial=0)) for dictionary in _dictionaries(batch.column(0))
            ]
            if any(longest) and max(longest) * values <= MAX_EXPANDED_BYTES:
                break


def check_batch(data: pa.RecordBatch, where: str) -> None:
    for name, column in zip(data.schema.names, data.columns, strict=True):
        for dictionary in _dictionaries(column):
            lengths = _lengths(dictionary.dictionary)
            if lengths.max(initial=0) * len(dictionary) <= MAX_EXPANDED_BYTES:
                continue
            uses = np.bincount(dictionary.indices.drop_null().to_numpy().astype(np.int64), minlength=len(lengths))
            if (added := int(np.maximum(uses - 1, 0) @ lengths)) > MAX_EXPANDED_BYTES:
                raise InputError(
                    f"{where}: in {len(data):,} rows, {name!r} repeats its dictionary's values for {added / MIB:,.0f} "
                    f"MiB. The limit is {MAX_EXPANDED_BYTES // MIB} MiB. Save the file without dictionary encoding."
                )


def _dictionaries(column: pa.Array) -> Iterator[pa.DictionaryArray]:
    if isinstance(column, pa.DictionaryArray):
        yield column
    elif isinstance(column, pa.StructArray):
        for inner in column.flatten():
            yield from _dictionaries(inner)
    elif isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        yield from _dictionaries(column.values if isinstance(column, pa.MapArray) else column.flatten())


def _lengths(values: pa.Array) -> np.ndarray:
    """The values' lengths in bytes, or 0 for values that are not strings."""
    large = values.type in (pa.large_string(), pa.large_binary())
    if not len(values) or not (large or values.type in (pa.string(), pa.binary())):
        return np.zeros(len(values), np.int64)
    offsets = np.frombuffer(values.buffers()[1], np.int64 if large else np.int32, values.offset + len(values) + 1)
    return np.diff(offsets[values.offset :]).astype(np.int64)
