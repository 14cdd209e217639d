"""Megatron's indexed datasets: token ids in a `.bin`, and in its `.idx` where each sequence and document starts."""

import struct
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from typing import NoReturn

import numpy as np

from raypack import files
from raypack.core.ragged import Int64Array, Ragged
from raypack.errors import InputError
from raypack.read.find.search import MatchedFile, Search
from raypack.read.find.walk import look_up
from raypack.read.formats.base import Fragment, ReadRequest
from raypack.read.formats.token_base import StoredArray, TokenFormat
from raypack.read.inputs import InputFile
from raypack.read.limits import MAX_RECORD_BYTES, MIB
from raypack.read.reader import FileReader, lfs_fault

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<QBQQ")  # the version, the code of the ids' type, the sequences, and the documents plus one
DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
DOCUMENTS_AT_ONCE = 1 << 16


class MegatronFormat(TokenFormat):
    """A record is a document, with its sequences joined. The file set is the data, and then its index."""

    wording = "document {place}"

    def find(self, path: str, search: Search) -> Iterator[tuple[MatchedFile, str]]:
        """A path names either file of a pair, their common prefix as Megatron does, or a folder of pairs."""
        entries = {found.entry.path: found.entry for found in search.expand(path) or search.expand(f"{path}.idx")}
        for entry in entries.values():
            if not entry.name.endswith((".idx", ".bin")):
                search.pass_over(entry)
        for prefix in sorted({name[:-4] for name in entries if name.endswith((".idx", ".bin"))}):
            for part in ("bin", "idx"):
                name = f"{prefix}.{part}"
                if not (member := entries.get(name) or look_up(name, search.options)):
                    raise InputError(f"{files.shown(name)} is missing. A Megatron dataset is a .bin with its .idx.")
                yield MatchedFile(member, True), part

    def fragments(self, reader: FileReader, request: ReadRequest) -> Iterator[Fragment[Ragged]]:
        part = request.part or range(reader.file.size)
        with FileReader(request.file_set[1]) as index_reader:
            index = MegatronIndex(index_reader, reader.file)
            tokens = StoredArray(reader, 0, index.dtype, reader.file.size // index.dtype.itemsize)
            first, stop = index.first_document_from(part.start), index.first_document_from(part.stop, is_end=True)
            for start in range(first, stop, DOCUMENTS_AT_ONCE):
                offsets = index.token_offsets(start, min(start + DOCUMENTS_AT_ONCE, stop))
                reader.wanted_end = int(offsets[-1]) * index.dtype.itemsize
                steps = np.flatnonzero(np.diff(offsets[:-1] * index.dtype.itemsize // request.step)) + 1
                for low, high in pairwise([0, *steps.tolist(), len(offsets) - 1]):
                    bounds = offsets[low : high + 1]
                    documents = Ragged(tokens.read(int(bounds[0]), int(bounds[-1])), bounds - bounds[0])
                    yield self.fragment(np.arange(start + low, start + high), documents)


class MegatronIndex:
    """An `.idx` file. Only the part that a worker needs is read, and that is checked against the data's size."""

    def __init__(self, reader: FileReader, data: InputFile) -> None:
        self._name, self._data, start = reader.file.name, data, len(MAGIC) + HEADER.size
        reader.wanted_end = 0
        head = reader.at(0, start)
        if not head.startswith(MAGIC) or len(head) < start:
            raise InputError(
                f"{self._name}: {lfs_fault(reader) or 'this is not a Megatron index, or it is cut short'}."
            )
        version, code, sequences, documents = HEADER.unpack_from(head, len(MAGIC))
        if version != 1 or code not in DTYPES:
            raise InputError(
                f"{self._name} has version {version} and type {code}. Only version 1 with integers is read."
            )
        self.dtype = np.dtype(DTYPES[code])
        self._lengths = StoredArray(reader, start, "<i4", sequences)
        self._pointers = StoredArray(reader, self._lengths.end, "<i8", sequences)  # in bytes
        self._documents = StoredArray(reader, self._pointers.end, "<i8", documents)  # each one's first sequence
        # A multimodal index has one more byte for each sequence.
        if reader.file.size not in (self._documents.end, self._documents.end + sequences):
            raise InputError(
                f"{self._name} has {reader.file.size:,} bytes, and its header calls for {self._documents.end:,}. "
                "It is cut short or damaged, so copy it again."
            )
        if not documents or (self._documents[0], self._documents[documents - 1]) != (0, sequences):
            self._mismatch("its documents do not cover its sequences. Was end_document called after each")
        last = sequences - 1
        if (size := sequences and self._pointers[last] + self._lengths[last] * self.dtype.itemsize) != data.size:
            self._mismatch(f"it calls for {size:,} bytes, and the data has {data.size:,}. Is one of them cut short")

    def first_document_from(self, byte: int, is_end: bool = False) -> int:
        """The first that starts at or after that byte of the data. Empty ones at the very end go to the last range."""
        count = len(self._documents) - 1
        if is_end and byte == self._data.size:
            return count
        sequence = byte and bisect_left(self._pointers, byte)
        return sequence and bisect_left(self._documents, sequence, hi=count)

    def token_offsets(self, first: int, stop: int) -> Int64Array:
        """The token at which each of these documents starts, and the one after the last."""
        documents, size = self._documents.read(first, stop + 1), self.dtype.itemsize
        low, high = int(documents[0]), int(documents[-1])
        if (np.diff(documents) < 0).any() or not 0 <= low <= high <= len(self._pointers):
            self._mismatch(f"the documents from {first:,} on are out of order. Is it damaged")
        pointers = np.append(self._pointers.read(low, high + 1), self._data.size)[: high - low + 1]
        lengths = self._lengths.read(low, high).astype(np.int64)
        in_range = 0 <= pointers[0] <= pointers[-1] <= self._data.size and (low or not pointers[0])
        if not in_range or (lengths < 0).any() or not np.array_equal(np.diff(pointers), lengths * size):
            self._mismatch(f"the sequences from {low:,} on do not follow each other. Is it damaged")
        offsets = pointers[documents - low]
        if len(huge := np.flatnonzero(np.diff(offsets) > MAX_RECORD_BYTES)):
            raise InputError(
                f"{self._name}, document {first + huge[0]}: it is over the limit of {MAX_RECORD_BYTES // MIB} MiB. To "
                f"read the .bin as one stream, set input.format: ids and input.dtype: {self.dtype.name}."
            )
        return offsets // size

    def _mismatch(self, words: str) -> NoReturn:
        raise InputError(f"{self._name} does not match {self._data.name}: {words}?")
