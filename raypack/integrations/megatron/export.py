"""Export to Megatron's `.bin` and `.idx`: whole documents, in input order."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import quote

import numpy as np

from raypack import files
from raypack.core.field import Field
from raypack.core.ragged import offsets_of
from raypack.errors import DatasetError
from raypack.job.stored import read_inputs
from raypack.read.formats.megatron import DTYPES, HEADER, MAGIC
from raypack.read.inputs import InputSource
from raypack.shards.shard import Shard
from raypack.store.examples import StoredExamples
from raypack.store.manifest import StoredDataset
from raypack.store.source import Source

_DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
_MOST_FOR_UINT16 = 65_500
_BLOCK = 2**20  # index entries at a time


class Exported(NamedTuple):
    """The counts of what an export has written."""

    documents: int
    tokens: int
    dtype: str


def export_megatron(
    dataset: StoredDataset, prefix: str, overwrite: bool = False, by_source: bool = False
) -> dict[str, Exported]:
    """What was written under each prefix."""
    field = _only_field(dataset)
    if files.is_uri(prefix):
        raise DatasetError("Megatron maps its files into memory, so PREFIX must be a local path.")
    parts = {prefix: dataset.shards}
    if by_source:
        names = [name for name, counts in dataset.source_counts.items() if counts.rows]
        parts = {f"{prefix}-{quote(name, safe='')}": Source(dataset, name).shards for name in names}
    paths = [Path(part + suffix) for part in parts for suffix in (".bin", ".idx")]
    if not overwrite and (existing := [path for path in paths if path.exists()]):
        raise DatasetError(f"{existing[0]} exists. Choose another PREFIX, or pass --overwrite.")
    dataset.require_shards()
    _refuse_copies(dataset)
    return {part_prefix: _export(dataset, field, shards, part_prefix) for part_prefix, shards in parts.items()}


def _refuse_copies(dataset: StoredDataset) -> None:
    def repeats(source: InputSource) -> bool:
        return source.passes > 1 or bool(source.inherited and any(map(repeats, source.inherited.sources)))

    inputs, accounts = read_inputs(dataset), dataset.source_counts
    earlier = {source.name for source in inputs.sources if repeats(source)} if inputs else set()
    if names := [name for name, counts in accounts.items() if counts.records_repeated or name in earlier]:
        tokens = {name: counts.to_json()["tokens_written"] for name, counts in accounts.items()}
        total = max(sum(tokens.values()), 1)
        weights = ", ".join(f"{count / total:.4g} for {name}" for name, count in tokens.items())
        raise DatasetError(
            f"With repeat, {' and '.join(names)} holds copies of its documents, and Megatron's own --split would put "
            "copies in both training and validation. For the same mix without them, write the dataset with no repeat "
            f"above 1, export it with --by-source, and use these blend weights: {weights}."
        )


def _export(dataset: StoredDataset, field: Field, shards: Sequence[Shard], prefix: str) -> Exported:
    binary, index = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    # Ids that came as they are need not be within any vocabulary.
    known = field.kind == "text" and field.tokenizer is not None
    small = known and dataset.header["tokenizers"][field.tokenizer]["vocab_size"] < _MOST_FOR_UINT16
    dtype = np.dtype("<u2" if small else "<i4")

    documents = tokens = 0
    try:
        binary.parent.mkdir(parents=True, exist_ok=True)
        with _whole(index) as idx, _whole(binary) as out, tempfile.TemporaryFile(dir=binary.parent) as lengths:
            for shard in shards:
                ids = StoredExamples(dataset.compact_rows(shard), dataset.shape).cells(field)
                values, sizes = ids.values, ids.lengths
                if values.min(initial=0) < 0 or values.max(initial=0) > np.iinfo(dtype).max:
                    raise DatasetError(f"{shard.path} holds an id that does not fit {dtype.name}.")
                out.write(values.astype(dtype).data)
                lengths.write(sizes.astype("<i4").data)
                documents, tokens = documents + len(sizes), tokens + len(values)
            _write_index(idx, lengths, documents, dtype)
    except OSError as error:
        raise DatasetError(f"Cannot write {binary}: {error.strerror}.") from None
    return Exported(documents, tokens, dtype.name)


def _only_field(dataset: StoredDataset) -> Field:
    fields = dataset.shape.fields
    if masked := [field.name for field in fields if field.masked]:
        raise DatasetError(
            f"Field {masked[0]} has a loss mask (a prompt or a chat), which Megatron's format cannot hold: every token "
            "would be trained on. Read this dataset with raypack.Loader."
        )
    if len(fields) > 1:
        raise DatasetError(f"Megatron's format holds one sequence field, and {dataset.folder} has {len(fields)}.")
    return fields[0]


def _write_index(idx: IO[bytes], lengths: IO[bytes], documents: int, dtype: np.dtype) -> None:
    def blocks() -> Iterator[np.ndarray]:
        lengths.seek(0)
        while block := lengths.read(4 * _BLOCK):
            yield np.frombuffer(block, "<i4")

    idx.write(MAGIC + HEADER.pack(1, _DTYPE_CODES[dtype.str], documents, documents + 1))
    for block in blocks():
        idx.write(block.data)
    position = 0
    for block in blocks():
        offsets = position + offsets_of(block) * dtype.itemsize
        idx.write(offsets[:-1].astype("<i8").data)
        position = offsets[-1]
    for start in range(0, documents + 1, _BLOCK):
        idx.write(np.arange(start, min(start + _BLOCK, documents + 1), dtype="<i8").data)


@contextlib.contextmanager
def _whole(path: Path) -> Iterator[IO[bytes]]:
    """A file that gets its name only once it is complete."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
