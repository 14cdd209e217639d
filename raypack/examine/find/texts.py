"""The texts that a search looks for: those of `--text`, and those in the file of `--texts`."""

from collections.abc import Sequence
from typing import Any

from raypack import files
from raypack.config import Config, FieldConfig, SourceConfig
from raypack.errors import ConfigError, InputError
from raypack.examine.find.folding import fold
from raypack.job.prepare import plan_input
from raypack.read import Selection, cut, read
from raypack.read.formats.json_records import pick
from raypack.read.inputs import kind_of
from raypack.read.selection import RECORD

TEXT = "text"  # the column of a file of lines, and the default of any other


def sought_texts(given: Sequence[str], location: str | None, column: str | None) -> list[str]:
    """Each text once. A file's blank lines and empty values are passed over."""
    if not given and location is None:
        raise ConfigError('Give what to look for: --text "a sentence", or --texts FILE.')
    if not all(map(fold, given)):
        raise ConfigError("--text: a text is empty, and would match every example.")
    if column and location is None:
        raise ConfigError("--column chooses a column of --texts FILE. To search one field of the data, give --field.")
    from_file = list(filter(fold, _texts_in(location, column))) if location is not None else []
    if location is not None and not from_file:
        raise InputError(f"--texts: {files.shown(location)} holds no text.")
    return list(dict.fromkeys([*given, *from_file]))


def _texts_in(location: str, column: str | None) -> list[str]:
    """The file is read as a job's input is, so it may have any of those formats."""
    is_plain = kind_of(files.split_options(location)[0].rpartition("/")[2])[0] == "lines"
    source = SourceConfig(paths=location, format="lines" if is_plain else "auto", map=dict)
    selection = Selection({RECORD: "record"})
    job = Config(input=source, fields={"texts": FieldConfig(kind="tokens", column=column or TEXT)})
    chunks = (chunk for work in plan_input(job).work for chunk in cut(work))
    records: list[dict[str, Any]] = [record for chunk in chunks for record in read(chunk, selection).columns[RECORD]]
    with_text = list(
        dict.fromkeys(key for record in records for key, value in record.items() if isinstance(value, str))
    )
    if column is None and TEXT not in with_text and len(with_text) != 1 and records:
        raise ConfigError(
            f"--texts: choose a column of {files.shown(location)} with --column. "
            f"Those with text are: {', '.join(with_text) or 'none'}."
        )
    column = column or (with_text[0] if len(with_text) == 1 else TEXT)
    texts = []
    for number, record in enumerate(records, 1):
        if not isinstance(text := pick(record, column), str | None):
            raise InputError(f"--texts: record {number:,} of {files.shown(location)} has no text in {column!r}.")
        texts.append(text or "")
    return texts
