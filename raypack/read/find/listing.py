"""From a config to the list of its input files. Runs on the driver and opens no data file."""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from functools import cache

from raypack import files
from raypack.config.columns import content_columns, grouping_columns, usual_columns
from raypack.config.formats import ALIGNED_MEMBER, formats_by_key, public_formats
from raypack.config.schema import Config, SourceConfig
from raypack.core.wording import one_of
from raypack.errors import ConfigError, InputError, MissingInputError, on_one_line
from raypack.read.find.doubts import refuse_shards, training_and_test
from raypack.read.find.search import Search
from raypack.read.find.walk import Entry, look_up, remote_entries
from raypack.read.formats.base import FileFormat, format_named
from raypack.read.formats.columns import their_name
from raypack.read.inputs import InputFile, Inputs, InputSource, kind_of
from raypack.read.limits import MAX_SLOTS, PLACE_MASK
from raypack.read.reader import cannot_read

_MOST_LOOKED_UP = 32
# A stream of ids is cut into records of one row. With markers each would overflow its row, so they are longer.
ROWS_IN_A_MARKED_PIECE = 64


def list_inputs(config: Config, written: Mapping[str, Inputs] | None = None, earlier: Inputs | None = None) -> Inputs:
    """`written` has the sources that are written datasets, each listed already.

    A path may give no file if it gave one of those that `earlier` commits read.
    """
    if not config.sources:
        raise ConfigError("input: the job needs one, such as input.paths: corpus/*.jsonl")
    output = files.canonical(config.output.path) if config.output.path else None
    outputs = () if not output else (output, f"{output}-validation") if config.output.validation else (output,)
    listed: list[InputFile] = []
    sources, passed_over, possible_data, findings = [], set(), set(), {}
    for name, source in config.sources.items():
        if written and name in written:
            listed += written[name].files
            sources += written[name].sources
            continue
        _check(name, source)
        read = {*content_columns(config), *grouping_columns(config), *(column for column, *_ in source.where)}
        usual = {column for field in config.fields for column in usual_columns(config, field)}
        if unknown := not source.map and source.defaults.keys() - read - usual:
            raise ConfigError(f"{name}.defaults: no field reads the column {min(unknown)!r}.")
        columns = tuple(sorted({their_name(column, source.rename) for column in read}))
        sources.append(_settings_of(name, source, columns, config))
        found: dict[tuple[str | None, str], InputFile] = {}
        paths_by_column = source.aligned.items() if source.aligned else [(None, source.paths or [])]
        for column, paths in paths_by_column:
            patterns = [paths] if isinstance(paths, str) else paths
            for path in patterns:
                try:
                    matches, search = _expand(files.absolute(path), name, source, column, outputs)
                except MissingInputError:
                    if earlier is None or not _gave_a_file(files.absolute(path), earlier):
                        raise
                    continue
                found |= {(file.column, file.location): file for file in matches}
                passed_over.update(search.passed_over)
                possible_data.update(search.possible_data)
                refuse_shards(matches, name)
                if splits := format_named(matches[0].format).divisible and training_and_test(matches):
                    findings["test_files"] = (
                        f"{name}: {files.shown(path)} gives both {splits[0]} and {splits[1]}, so the model would be "
                        f"trained on its test data. Name just the files to read in {name}.paths."
                    )
        if len(set((counts := Counter(column for column, _ in found)).values())) > 1:
            sizes = ", ".join(f"{column} has {count}" for column, count in counts.items())
            raise InputError(f"input.aligned: each column needs the same number of files, but {sizes}.")
        listed += found.values()
    if passed_over:
        passed_over -= {files.split_options(file.path)[0] for file in listed}
    if unread := sorted(possible_data & passed_over):
        some = ", ".join(map(on_one_line, unread[:5])) + (f" and {len(unread) - 5:,} more" if unread[5:] else "")
        findings["passed_over_files"] = (
            f"These files may be data, and would not be read: {some}. To read them, name them in input.paths, and set "
            "input.format if their names do not tell it. To leave them out, narrow input.paths to a glob."
        )
    inputs = Inputs(listed, sources, sorted(passed_over), findings)
    if (slots := sum(inputs.slots(source) * source.passes for source in sources)) > MAX_SLOTS:
        raise InputError(f"The input has {slots:,} files, repeats included; the limit is {MAX_SLOTS:,}. Join some.")
    return inputs


def _gave_a_file(location: str, earlier: Inputs) -> bool:
    path = files.split_options(files.redact(location))[0].rstrip("/")
    old = (files.split_options(file.path)[0] for commit in earlier.commits for file in commit.files)
    return any(name.startswith(f"{path}/") or name == path or fnmatchcase(name, path) for name in old)


def parquet_files(name: str, folder: str) -> dict[str, InputFile]:
    """The Parquet files of a folder, by their names."""
    listed = _expand(folder, name, SourceConfig(), None, ())[0]
    return {os.path.basename(files.split_options(file.location)[0]): file for file in listed}


def changed_since_listed(listed: Collection[InputFile]) -> list[InputFile]:
    """The files that are still there, with another size, time or version. For many, a remote folder is listed once."""

    @cache
    def remote_folder(folder: str, options: str) -> dict[str, Entry]:
        try:
            return {entry.path: entry for entry in remote_entries(folder, options)}
        except OSError as error:
            if files.is_passing(error):
                raise
            return {}  # permission to read a file need not include listing its folder

    def has_changed(file: InputFile) -> bool:
        path, options = files.split_options(file.location)
        many = len(listed) > _MOST_LOOKED_UP and not files.is_local(path)
        try:
            now = remote_folder(path.rpartition("/")[0], options).get(path) if many else None
            now = now or look_up(path, options)
        except OSError as error:
            raise cannot_read(file.location, error) from None
        if now is None or now.size < 0:
            return False
        return not file.looks_like(file._replace(size=now.size, mtime=now.mtime, ctime=now.ctime, version=now.version))

    return list(filter(has_changed, listed))


def _settings_of(name: str, source: SourceConfig, columns: tuple[str, ...], config: Config) -> InputSource:
    delimiter = source.delimiter and source.delimiter.replace("\\t", "\t")
    settings = InputSource(name, source.repeat, source.encoding, columns, tuple(source.columns or ()), delimiter)
    if isinstance(source.separator, str):
        return settings._replace(separator="" if source.separator == "blank_line" else source.separator.strip())
    if source.format != "ids":
        return settings
    field = next(field for field in config.fields.values() if field.kind != "value")
    rows = ROWS_IN_A_MARKED_PIECE if field.objective or True in (field.bos, field.eos) else 1
    return settings._replace(
        dtype=source.dtype,
        header_bytes=source.header_bytes,
        separator_id=source.separator,
        separator_at=source.separator_at,
        piece_tokens=rows * (field.length or config.layout.length),
    )


def _check(name: str, source: SourceConfig) -> None:
    if source.ray is not None:
        raise ConfigError(
            f"{name}.ray gives records that cannot be listed or read again, which this needs. Write the dataset with "
            "`raypack run`, and go on from that."
        )
    if source.paths is None and source.aligned is None:
        raise ConfigError(f"{name}: give either paths or aligned or dataset or ray.")
    if source.id_column is not None:
        raise ConfigError(f"{name}.id_column is for a Ray Dataset. Make the column a field with kind: value.")
    if source.encoding != "auto":
        try:
            "a".encode(source.encoding)
        except (LookupError, ValueError):
            raise ConfigError(
                f"{name}.encoding: {source.encoding!r} is unknown. Use a name such as utf-8, utf-16-le or cp1252."
            ) from None
    if source.aligned and source.format not in ("auto", ALIGNED_MEMBER):
        raise ConfigError(f"{name}.format: aligned files are read as lines, not as {source.format}.")
    if isinstance(source.separator, str) and "\n" in source.separator.strip():
        raise ConfigError(f"{name}.separator is one line, or blank_line.")
    if twice := [new_name for new_name, count in Counter(source.rename.values()).items() if count > 1]:
        raise ConfigError(f"{name}.rename: two columns are both renamed to {twice[0]}.")


def _expand(
    location: str, name: str, source: SourceConfig, column: str | None, outputs: tuple[str, ...]
) -> tuple[list[InputFile], Search]:
    """One path's files in order, and the search, which knows what was passed over."""
    given = ALIGNED_MEMBER if source.aligned else None if source.format == "auto" else source.format
    try:
        path, options = files.split_options(files.pinned(location))
        search = Search(options, outputs)
        matches = list((format_named(given) if given else FileFormat()).find(path, search))
    except OSError as error:
        raise cannot_read(location, error) from None
    format_advice = f"Set input.format to {one_of(public_formats())}."
    special_keys = {key: formats for key, formats in formats_by_key().items() if getattr(source, key) is not None}
    listed, unknown = [], False
    for (entry, named), part in matches:
        claimed, compression = kind_of(entry.name)
        format = given or claimed
        if format is None and not named:
            search.pass_over(entry)
            unknown = True
            continue
        if format is None:
            raise InputError(f"{files.shown(entry.path)}: its name does not tell its format. {format_advice}")
        for key, formats in special_keys.items():
            if format not in formats or column:
                kind = "aligned lines" if column else format
                raise ConfigError(
                    f"{name}.{key} is for {' and '.join(formats)}, and {files.shown(entry.path)} is read as "
                    f"{kind}. See {name}.format."
                )
        format = format_named(format).variant(source) or format
        if problem := _unreadable(entry, format, compression):
            raise InputError(f"{files.shown(entry.path)} {problem}")
        about = entry.size, entry.mtime, format, compression, column or part, entry.ctime
        listed.append(InputFile(name, entry.path + options, *about, version=entry.version))
    if not listed:
        key = f"{name}.aligned.{column}" if column else f"{name}.paths"
        if not search.passed_over:
            raise MissingInputError(f"{key}: no file matches {files.shown(location)}. Check the path.")
        some = ", ".join(files.shown(os.path.basename(path.rstrip("/"))) for path in sorted(search.passed_over)[:5])
        advice = format_advice if unknown else "Name such a file in full to read it."
        raise MissingInputError(f"{key}: {files.shown(location)} has no data file, only such as {some}. {advice}")
    return listed, search


def _unreadable(entry: Entry, format: str, compression: str | None) -> str | None:
    if entry.size < 0 and not files.is_local(entry.path):
        return files.UNKNOWN_SIZE
    if entry.size < 0:
        return "is a broken link, a pipe or of unknown size. Save the data in an ordinary file."
    if entry.size > PLACE_MASK:
        return "is over the limit of 1 TiB for one file. Split it."
    if compression and not format_named(format).compressible:
        return f"is {format} inside {compression}, which cannot be read in parts. Decompress it."
    return None
