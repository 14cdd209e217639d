"""The table of input file formats. To add a format, write its `FileFormat` class and give it an entry here.

The config is checked before any reader is imported, so an entry names its class and `raypack.read` imports it.
"""

from typing import NamedTuple


class FormatEntry(NamedTuple):
    """What the config and the listing know of a format."""

    reader: str  # its FileFormat, as module:class
    extensions: tuple[str, ...] = ()  # in lower case
    keys: tuple[str, ...] = ()  # of the `input` section, which only the formats that list them accept
    public: bool = True  # whether `input.format` may name it
    expansion: int = 1  # the usual size of its records in memory, over the size of the file


# A dataset stores these names with its list of input files, and they enter its fingerprint. Never rename one.
FORMATS = {
    "jsonl": FormatEntry("raypack.read.formats.json_records:JsonLinesFormat", ("jsonl", "ndjson", "jsonlines")),
    "json": FormatEntry("raypack.read.formats.json_records:JsonFormat", ("json",)),
    "parquet": FormatEntry("raypack.read.formats.tables:ParquetFormat", ("parquet", "pq"), expansion=2),
    "arrow": FormatEntry("raypack.read.formats.tables:ArrowFormat", ("arrow", "feather", "ipc")),
    "csv": FormatEntry("raypack.read.formats.csv_records:CsvFormat", ("csv",), ("columns", "delimiter")),
    "tsv": FormatEntry("raypack.read.formats.csv_records:TsvFormat", ("tsv", "tab"), ("columns", "delimiter")),
    "lines": FormatEntry(
        "raypack.read.formats.plain_text:LinesFormat", ("txt", "text", "smi", "smiles"), ("separator",)
    ),
    "documents": FormatEntry("raypack.read.formats.plain_text:DocumentsFormat"),
    "megatron": FormatEntry("raypack.read.formats.megatron:MegatronFormat"),
    "ids": FormatEntry("raypack.read.formats.id_arrays:IdsFormat", keys=("separator", "dtype", "header_bytes")),
    "separated": FormatEntry("raypack.read.formats.plain_text:SeparatedFormat", public=False),
    "aligned": FormatEntry("raypack.read.formats.aligned:AlignedFormat", public=False),
    "shard": FormatEntry("raypack.read.formats.tables:ShardFormat", public=False, expansion=2),
}
ALIGNED = "aligned"  # reads the files of `input.aligned` side by side
ALIGNED_MEMBER = "lines"  # what each of those files is listed as
TOKEN_FORMATS = ("megatron", "ids")  # their files hold token ids, which they give as this column
TOKEN_COLUMN = "input_ids"
SHARD = "shard"  # the files of `input.dataset`


def public_formats() -> list[str]:
    return [name for name, entry in FORMATS.items() if entry.public]


def format_of_extension(extension: str) -> str | None:
    return next((name for name, entry in FORMATS.items() if extension in entry.extensions), None)


def formats_by_key() -> dict[str, list[str]]:
    """The formats that accept each key of `input` that is not for all of them."""
    keys = dict.fromkeys(key for entry in FORMATS.values() for key in entry.keys)
    return {key: [name for name, entry in FORMATS.items() if key in entry.keys] for key in keys}
