"""Parquet's footer, by the field numbers of its specification, parquet.thrift."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from raypack.shards import thrift
from raypack.shards.thrift import I32, Struct

MAGIC = b"PAR1"
_ROWS, _ROW_GROUPS, _CREATED_BY = 3, 4, 6  # of FileMetaData


class ColumnChunk(NamedTuple):
    """What the footer says of one column's pages in a row group."""

    path: list[bytes]
    physical_type: int
    encodings: list[int]
    codec: int
    values: int  # nulls and empty lists included
    start: int
    size: int
    uncompressed_size: int
    dictionary_size: int = 0  # of the dictionary page that it starts with, if any

    def to_thrift(self) -> Struct:
        kinds = {1: I32(self.physical_type), 2: list(map(I32, self.encodings)), 3: self.path, 4: I32(self.codec)}
        sizes = {5: self.values, 6: self.uncompressed_size, 7: self.size, 9: self.start + self.dictionary_size}
        return {2: 0, 3: kinds | sizes | ({11: self.start} if self.dictionary_size else {})}

    @classmethod
    def from_thrift(cls, chunk: Struct) -> "ColumnChunk":
        """Reads the metadata of a column chunk without a dictionary."""
        meta = chunk[3]
        return cls(meta[3], meta[1], meta[2], meta[4], meta[5], meta[9], meta[7], meta[6])


def footer_size(parquet: Any) -> int:
    """The size of the footer in a whole file's bytes, with the length and the magic number that end it."""
    return int.from_bytes(parquet[-8:-4], "little") + 8


def parse_footer(parquet: bytes) -> Struct:
    return thrift.decode(parquet[-footer_size(parquet) :])


def chunks_of(footer: Struct) -> list[list[ColumnChunk]]:
    """The column chunks of each row group."""
    return [list(map(ColumnChunk.from_thrift, group[1])) for group in footer[_ROW_GROUPS]]


@lru_cache(maxsize=16)
def empty_footer(schema: pa.Schema) -> Struct:
    """The footer of a file without rows. pyarrow writes it, so that every type is stored as pyarrow would store it."""
    sink = pa.BufferOutputStream()
    pq.write_metadata(schema, sink)
    return parse_footer(sink.getvalue().to_pybytes())


def encode_footer(like: Struct, chunks: Sequence[ColumnChunk], rows: int) -> bytes:
    """The end of a file that has the schema of another footer, and these chunks as its one row group."""
    group = {1: [chunk.to_thrift() for chunk in chunks], 2: sum(chunk.uncompressed_size for chunk in chunks), 3: rows}
    data = thrift.encode(like | {_ROWS: rows, _ROW_GROUPS: [group], _CREATED_BY: b"raypack version 3"})
    return data + len(data).to_bytes(4, "little") + MAGIC
