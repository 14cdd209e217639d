"""Typed records: Parquet, Arrow, and the batches of a user's own Dataset."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raypack.config.columns import TOKENIZER_COLUMNS
from raypack.core.checksums import hash_array
from raypack.core.chunk import OTHERS, RecordColumn, Wanted
from raypack.errors import InputError
from raypack.read.formats.base import FileFormat, Fragment, ReadRequest, RowGroupSize
from raypack.read.formats.columns import LIST_HINT, Parsed, missing_column, splits, strings
from raypack.read.formats.expansion import check_batch, check_row_group
from raypack.read.formats.text_records import invalid_utf8
from raypack.read.inputs import InputSource
from raypack.read.limits import MAX_RECORD_BYTES, MIB
from raypack.read.reader import FileReader, lfs_fault

_MOST_BATCH_ROWS = 1024  # a dictionary's values may be far longer than the stored size tells
_DAMAGE = (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError)  # but never a lack of memory


class TableSlice(NamedTuple):
    """Rows of a file. With a fault it has no columns, and stands for rows that cannot be read."""

    first: int
    rows: int
    data: pa.RecordBatch | None = None
    fault: str | None = None
    present: tuple[str, ...] = ()  # the file's columns, where `data` has only some
    done: float = 0.0  # the share of the file, or of the chosen row groups, that is read after these rows


class TableFormat(FileFormat[TableSlice]):
    """A format of typed columns."""

    self_contained, compressible = True, False
    wording = "row {number}"

    def batches(self, reader: FileReader, request: ReadRequest) -> Iterator[TableSlice]:
        raise NotImplementedError

    def fragments(self, reader: FileReader, request: ReadRequest) -> Iterator[Fragment[TableSlice]]:
        if not reader.file.size:
            return
        for table in self.batches(reader, request):
            places = np.arange(table.first, table.first + table.rows)
            size = 0 if table.data is None else table.data.nbytes
            yield Fragment(places, table, size, self.wording, has_fault=bool(table.fault), done=table.done)

    def parse(self, fragment: Fragment[TableSlice], wanted: Wanted) -> Parsed:
        table = fragment.content
        if table.data is not None:
            return parse_table(table.data, wanted, fragment.file_set[0].name, table.present)
        nothing = [None] * table.rows
        columns = {name: strings(nothing) if how == "text" else nothing for name, how in wanted.items()}
        return Parsed(columns, dict.fromkeys(range(table.rows), table.fault or ""))

    def hash(self, hasher: Any, fragment: Fragment[TableSlice], columns: list[RecordColumn] | None) -> None:
        """Hashes the columns that are read, since the others are skipped."""
        hasher.update(b"None")  # stored checksums have this where a CSV file has its header
        data = fragment.content.data
        for column in columns if columns is not None else data.columns if data else ():
            if isinstance(column, pa.Array):
                hash_array(hasher, column)


class ParquetFormat(TableFormat):
    """Parquet, of which workers read row groups side by side."""

    cuttable, part_unit = True, "row groups"

    def cut_points(self, reader: FileReader, source: InputSource) -> list[RowGroupSize]:
        return row_groups(reader)

    def batches(self, reader: FileReader, request: ReadRequest) -> Iterator[TableSlice]:
        return parquet_batches(reader, request.step, request.part, request.names)


class ArrowFormat(TableFormat):
    """Arrow's IPC streams and files."""

    def batches(self, reader: FileReader, request: ReadRequest) -> Iterator[TableSlice]:
        return arrow_batches(reader, request.step)


class ShardFormat(FileFormat[None]):
    """A written dataset's shards. They are planned here as files, and `job/repack.py` reads them whole."""

    divisible = False


def row_groups(reader: FileReader) -> list[RowGroupSize]:
    """Empty for a damaged file, whose reader will say what is wrong."""
    try:
        metadata = _parquet(reader).metadata
    except _DAMAGE:
        return []
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return [RowGroupSize(group.num_rows, group.total_byte_size) for group in groups]


def _parquet(reader: FileReader) -> Any:
    import pyarrow.parquet as pq

    reader.wanted_end = 0  # it jumps about, and buffers for itself
    return pq.ParquetFile(reader, buffer_size=4 * MIB, pre_buffer=False, page_checksum_verification=True)


def parquet_batches(
    reader: FileReader, step: int, groups: range | None = None, names: Sequence[str] | None = None
) -> Iterator[TableSlice]:
    """Batches of about `step` bytes, of the columns that could hold `names`."""
    try:
        file = _parquet(reader)
    except _DAMAGE as error:
        yield TableSlice(0, 1, fault=lfs_fault(reader) or _damage("the file is cut short or is not Parquet", error))
        return
    schema = file.schema_arrow
    roots = {root for name in names or () for root, _ in splits(name)}
    columns = None if names is None else [name for name in schema.names if name in roots]
    others = (
        [field.name for field in schema if field.name not in roots and _may_matter(field.name, field.type)]
        if OTHERS in roots
        else []
    )
    read = None if columns is None else columns + others
    present = tuple(_names(schema))
    groups = groups or range(file.num_row_groups)
    first = sum(file.metadata.row_group(index).num_rows for index in range(groups.start))
    start, total = first, sum(file.metadata.row_group(index).num_rows for index in groups)
    for index in groups:
        group = file.metadata.row_group(index)
        end = first + group.num_rows
        rows = min(max(step * group.num_rows // max(group.total_byte_size, 1), 1), _MOST_BATCH_ROWS)
        try:
            check_row_group(reader, file, index, read, rows)
            if group.num_rows:
                for data in file.iter_batches(rows, [index], read, use_threads=False):
                    row_parts = _parts_beside(data, others, step) if others else _even_parts(data, step)
                    for part in row_parts:
                        yield TableSlice(
                            first, len(part), part, present=present, done=(first + len(part) - start) / total
                        )
                        first += len(part)
        except _DAMAGE as error:
            yield TableSlice(first, end - first, fault=_damage(f"row group {index} is damaged", error))
        first = end


def arrow_batches(reader: FileReader, step: int) -> Iterator[TableSlice]:
    """Either of Arrow's two layouts: `datasets` saves streams, and Feather is the file layout."""
    first, done = 0, 0.0
    try:
        if reader.at(0, 6) == b"ARROW1":
            file = pa.ipc.open_file(reader, options=pa.ipc.IpcReadOptions(use_threads=False))
            count = file.num_record_batches
            batches = ((file.get_batch(number), (number + 1) / count) for number in range(count))
        else:
            stream = pa.ipc.open_stream(reader, options=pa.ipc.IpcReadOptions(use_threads=False))
            batches = ((data, reader.tell() / reader.file.size) for data in stream)
        for data, done_after in batches:
            _check_offsets(data)
            for start in range(0, len(data), _MOST_BATCH_ROWS):
                check_batch(data.slice(start, _MOST_BATCH_ROWS), reader.file.name)
            end = first + len(data)
            for part in _even_parts(data, step):
                done += (done_after - done) * len(part) / (end - first)
                yield TableSlice(first, len(part), part, done=done)
                first += len(part)
    except _DAMAGE as error:
        yield TableSlice(first, 1, fault=lfs_fault(reader) or _damage("the file is cut short or is not Arrow", error))


def _check_offsets(data: pa.RecordBatch) -> None:
    """Arrow trusts a file's offsets, and would read out of bounds. Bad text is left to spoil only its record."""
    try:
        data.validate(full=True)
    except pa.ArrowInvalid as error:
        if "UTF8" not in str(error):
            raise


def _damage(problem: str, error: Exception) -> str:
    return f"{problem} ({str(error).strip().splitlines()[0][:120]})"


def _even_parts(data: pa.RecordBatch, step: int) -> Iterator[pa.RecordBatch]:
    if any(pa.types.is_dictionary(column.type) or pa.types.is_string_view(column.type) for column in data.schema):
        for start in range(0, len(data), _MOST_BATCH_ROWS):
            columns = [_plain(column) for column in data.slice(start, _MOST_BATCH_ROWS).columns]
            yield from _even_parts(pa.RecordBatch.from_arrays(columns, data.schema.names), step)
    elif data.nbytes > 2 * step:
        rows = max(step * len(data) // data.nbytes, 1)
        for start in range(0, len(data), rows):
            yield pa.concat_batches([data.slice(start, rows)])  # a copy, since a pickled slice carries the whole
    elif len(data):
        yield data


def _parts_beside(data: pa.RecordBatch, others: list[str], step: int) -> Iterator[pa.RecordBatch]:
    """Parts that are even in all but the `others`. Stored checksums depend on the parts, and those must not."""
    start = 0
    for part in _even_parts(data.select([at for at, name in enumerate(data.schema.names) if name not in others]), step):
        yield data.slice(start, len(part))
        start += len(part)


def _may_matter(name: str, kind: pa.DataType, in_list: bool = False) -> bool:
    """Whether an unread column could hold text, media or a mask."""
    if kind.num_fields:
        children = map(kind.field, range(kind.num_fields))
        is_struct = pa.types.is_struct(kind)
        return any(_may_matter(child.name if is_struct else name, child.type, not is_struct) for child in children)
    may_be_mask = in_list and (pa.types.is_integer(kind) or pa.types.is_boolean(kind))
    return not pa.types.is_primitive(kind) or (may_be_mask and not name.endswith(TOKENIZER_COLUMNS))


def _other_columns(data: pa.Table | pa.RecordBatch, wanted: Wanted) -> list[Any]:
    """Each row's columns that are not wanted, as a dict. Those that cannot matter are left out."""
    columns = {}
    for name, column in zip(data.schema.names, data.columns, strict=True):
        if name not in wanted and _may_matter(name, column.type):
            with contextlib.suppress(ValueError, OverflowError):  # a bad value spoils no record here
                columns[name] = column.to_pylist()
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return rows or [None] * len(data)


def _plain(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def parse_table(data: pa.Table | pa.RecordBatch, wanted: Wanted, where: str, present: Sequence[str] = ()) -> Parsed:
    parsed = Parsed()
    for name, how in wanted.items():
        if name == OTHERS:
            parsed.columns[name] = _other_columns(data, wanted)
            continue
        if how == "record":
            for key, array in zip(data.schema.names, data.columns, strict=True):
                if array.type in (pa.string(), pa.large_string()):
                    data = data.set_column(
                        data.schema.names.index(key), key, _text(_pick([key], [array], key, where), key, parsed.faults)
                    )
            parsed.columns[name] = data.to_pylist(maps_as_pydicts="lossy")
            continue
        column = _pick(data.schema.names, data.columns, name, where)
        if column is None and how != "optional":
            raise missing_column(where, name, present or _names(data.schema))
        if column is None:
            parsed.columns[name] = [None] * len(data)
        elif how == "text":
            parsed.columns[name] = _text(column, name, parsed.faults)
        elif column.type in (pa.string(), pa.large_string()):
            parsed.columns[name] = _text(column, name, parsed.faults).cast(column.type)
        else:
            parsed.columns[name] = column
    return parsed


def _names(schema: pa.Schema) -> Iterator[str]:
    for column in schema:
        yield column.name
        if pa.types.is_struct(column.type):
            yield from (f"{column.name}.{inner.name}" for inner in column.type)


def _pick(names: list[str], columns: Sequence[Any], name: str, where: str) -> pa.Array | None:
    for key, rest in splits(name):
        if names.count(key) > 1:
            raise InputError(f"{where}: {names.count(key)} columns are called {key!r}. Rename one.")
        if key not in names:
            continue
        column = columns[names.index(key)]
        if isinstance(column, pa.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if not rest:
            return _plain(column)
        if pa.types.is_struct(column.type):
            inner = _pick([field.name for field in column.type], column.flatten(), rest, where)
            if inner is not None:
                return inner
    return None


def _text(column: pa.Array, name: str, faults: dict[int, str]) -> pa.Array:
    if column.type not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.binary_view()):
        hint = LIST_HINT if pa.types.is_list(column.type) or pa.types.is_large_list(column.type) else ""
        for index, is_valid in enumerate(column.is_valid().to_pylist()):
            if is_valid:
                faults.setdefault(index, f"{name!r} is of type {column.type}, not text{hint}")
        return pa.nulls(len(column), pa.large_string())
    raw = column.cast(pa.large_binary())
    try:
        text = raw.cast(pa.large_string())
    except pa.ArrowInvalid:
        values = raw.to_pylist()
        for index in invalid_utf8(values):
            faults.setdefault(index, f"{name!r} is invalid UTF-8")
            values[index] = None
        text = strings(values)
    if text.nbytes > MAX_RECORD_BYTES:
        offsets = np.frombuffer(text.buffers()[1], np.int64)[text.offset : text.offset + len(text) + 1]
        for index in np.flatnonzero(np.diff(offsets) > MAX_RECORD_BYTES).tolist():
            faults.setdefault(index, f"the record is over the limit of {MAX_RECORD_BYTES / MIB:g} MiB")
    return text
