"""Arrays of token ids: `.npy` files, and the bare ones that OLMo, nanoGPT and llm.c write."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.lib import format as npy

from raypack.core.ragged import Ragged
from raypack.errors import InputError
from raypack.read.find.doubts import may_be_data
from raypack.read.find.search import MatchedFile, Search
from raypack.read.formats.base import Fragment, ReadRequest
from raypack.read.formats.token_base import StoredArray, TokenFormat
from raypack.read.inputs import InputSource, kind_of
from raypack.read.limits import MAX_RECORD_BYTES
from raypack.read.reader import FileReader, lfs_fault

LLM_C_DTYPES = {20240520: "uint16", 20240801: "uint32"}  # by the number that starts the header
LLM_C_HEADER_BYTES = 1024
SAMPLE_TOKENS = 4096
LARGEST_VOCABULARY = 1 << 24
LONGEST_LONE_DOCUMENT = 1 << 16  # tokens; a longer file without its separator has been given the wrong one


class IdsFormat(TokenFormat):
    """A record is a document with its separator, or else a piece of the stream. Its place is its first token."""

    wording = "token {place}"

    def find(self, path: str, search: Search) -> Iterator[tuple[MatchedFile, None]]:
        """Any bytes would pass for ids, so the metadata that lies beside the arrays is told by its name."""
        for found in sorted(search.expand(path)):
            name = found.entry.name
            if found.named or not (kind_of(name)[0] or name.endswith((".pkl", ".md")) or not may_be_data(found.entry)):
                yield found, None
            else:
                search.pass_over(found.entry, is_clutter=True)

    def fragments(self, reader: FileReader, request: ReadRequest) -> Iterator[Fragment[Ragged]]:
        reader.wanted_end, source = 0, request.source
        tokens, row_length = _open(reader, source)
        size, part = tokens.dtype.itemsize, request.part or range(reader.file.size)
        first, stop = (max(0, -(-(byte - tokens.start) // size)) for byte in (part.start, part.stop))
        reader.wanted_end, step = min(part.stop + (1 << 16), reader.file.size), max(request.step // size, 1)
        if source.separator_id is None:
            found = _pieces(tokens, first, stop, step, row_length or source.piece_tokens)
        else:
            if not first and source.separator_at is None and tokens.read(0, 1).tolist() == [source.separator_id]:
                raise InputError(
                    f"{reader.file.name} begins with its separator {source.separator_id}. If that begins each "
                    "document, as in llm.c's files, set input.separator_at: start. Otherwise set it to end."
                )
            at_start = source.separator_at == "start"
            found = _documents(tokens, first, stop, step, source.separator_id, at_start, reader.file.name)
        for start, documents in found:
            yield self.fragment(documents.offsets[:-1] + start, documents)


def _pieces(tokens: StoredArray, first: int, stop: int, step: int, length: int) -> Iterator[tuple[int, Ragged]]:
    """The pieces that start from `first` up to `stop`, in runs, each with its first token's place."""
    first, stop, step = (-(-number // length) * length for number in (first, stop, step))
    for start in range(first, stop, step):
        ids = tokens.read(start, min(start + step, stop))
        yield start, Ragged(ids, np.append(np.arange(0, len(ids), length), len(ids)))


def _documents(
    tokens: StoredArray, first: int, stop: int, step: int, separator: int, at_start: bool, name: str
) -> Iterator[tuple[int, Ragged]]:
    """Yields the documents that start in a range of ids. The last of a file needs no separator."""
    start, after = first, 0 if at_start else 1  # a document starts so many places after a separator
    if first:
        for position in range(first - after, stop, step):  # past the end of the document before
            if len(ends := np.flatnonzero(tokens.read(position, position + step) == separator)):
                start = position + int(ends[0]) + after
                break
            start = stop
    size = step
    while start < stop:
        ids = tokens.read(start, start + size)
        ends = np.flatnonzero(ids == separator) + after
        is_lone = not len(ends) and len(tokens) == len(ids) > LONGEST_LONE_DOCUMENT
        ends = ends[ends > 0]
        at_end = start + len(ids) == len(tokens)
        if not len(ends) and (ids.nbytes >= MAX_RECORD_BYTES or is_lone):
            raise InputError(
                f"{name}, token {start}: the separator {separator} is not among the next {len(ids):,} ids. Check "
                "input.separator and input.dtype, or leave the separator out to read the file as one stream."
            )
        offsets = np.unique(np.concatenate([[0], ends, [len(ids) * at_end]]))
        offsets = offsets[: np.searchsorted(offsets, stop - start) + 1]
        if len(offsets) > 1:
            yield start, Ragged(ids[: offsets[-1]], offsets)
        start, size = (
            start + int(offsets[-1]),
            step if len(offsets) > 1 else min(2 * size, MAX_RECORD_BYTES // ids.itemsize),
        )


def _open(reader: FileReader, source: InputSource) -> tuple[StoredArray, int | None]:
    """The file's ids, and the length of its rows if it has two dimensions."""
    name, head = reader.file.name, reader.at(0, 12)
    if fault := lfs_fault(reader):
        raise InputError(f"{name}: {fault}.")
    if head.startswith(npy.MAGIC_PREFIX):
        return _open_npy(reader, source)
    if head.startswith((b"PK\3\4", b"MMIDIDX")):
        raise InputError(f"{name} is a zip archive or a Megatron index, and not an array of ids. Check input.format.")
    start, count = source.header_bytes or 0, None
    if len(head) == 12 and (header_dtype := LLM_C_DTYPES.get(int.from_bytes(head[:4], "little"))):
        if (start, source.dtype) != (LLM_C_HEADER_BYTES, header_dtype):
            raise InputError(
                f"{name} is from llm.c. Set input.header_bytes: {LLM_C_HEADER_BYTES} and input.dtype: {header_dtype}."
            )
        count = int.from_bytes(head[8:], "little")
    if source.dtype is None:
        raise InputError(f"{name} has no .npy header, so set input.dtype to the type of its ids, such as uint16.")
    dtype = np.dtype(source.dtype).newbyteorder("<")
    count = max(reader.file.size - start, 0) // dtype.itemsize if count is None else count
    tokens = _whole(reader, StoredArray(reader, start, dtype, count))
    if sign := _sign_of_another_type(tokens.read(0, SAMPLE_TOKENS)):
        raise InputError(
            f"{name} does not seem to hold {source.dtype}: {sign}. Check input.dtype and input.header_bytes."
        )
    return tokens, None


def _open_npy(reader: FileReader, source: InputSource) -> tuple[StoredArray, int | None]:
    name = reader.file.name
    try:
        reader.seek(0)
        read_header = npy.read_array_header_1_0 if npy.read_magic(reader) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read_header(reader)
    except ValueError as error:
        raise InputError(f"{name} has a damaged .npy header: {error}") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (by_column and len(shape) > 1):
        raise InputError(
            f"{name} holds {dtype.name} in the shape {shape}. Save integers, as one list or as rows in C order."
        )
    if source.dtype not in (None, dtype.name) or source.header_bytes not in (None, reader.tell()):
        raise InputError(f"{name} has a header, which says {dtype.name}. Leave out input.dtype and input.header_bytes.")
    return _whole(reader, StoredArray(reader, reader.tell(), dtype, math.prod(shape))), (*shape, None)[1]


def _whole(reader: FileReader, tokens: StoredArray) -> StoredArray:
    if tokens.end != reader.file.size:
        raise InputError(
            f"{reader.file.name} has {reader.file.size:,} bytes, and {len(tokens):,} ids of {tokens.dtype.name} would "
            f"end at byte {tokens.end:,}. It is cut short, or input.dtype or input.header_bytes is wrong."
        )
    return tokens


def _sign_of_another_type(sample: np.ndarray) -> str | None:
    """Too wide a type joins two ids into a huge one, and too narrow a type puts an id's high bytes between them.

    >>> _sign_of_another_type(np.arange(300, 340, dtype="<u4").view("<u2"))
    'every second id is 0 or nearly so'
    """
    if len(wrong := sample[(sample < 0) | (sample >= LARGEST_VOCABULARY)]):
        return f"it would have the id {wrong[0]:,}"
    if len(sample) >= 32 and sample.itemsize < 8:
        low, high = int(sample[::2].max()), int(sample[1::2].max())
        if (high < 16 and low >= 256) or (low and not high):
            return "every second id is 0 or nearly so"
    return None
