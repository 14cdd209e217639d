"""Records in memory as a job's input. They are saved for the time of the job, and read as any file is."""

import contextlib
import json
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

import pyarrow as pa

from raypack import files
from raypack.config import Config, SourceConfig
from raypack.errors import ConfigError, InputError
from raypack.read import Inputs, list_inputs
from raypack.shards.folder import Folder

LABEL = "<records>"
BATCH_ROWS = 1024


@contextlib.contextmanager
def as_input(config: Config, records: Any) -> Iterator[tuple[Config, Inputs]]:
    """The config as the manifest shows it, and its input. The files lie beside the output, which every node sees."""
    shown = with_paths(config, LABEL)
    folder = Folder(str(config.output.path)).sibling(f"-records-{uuid.uuid4().hex[:8]}")
    with files.cleaning_up(lambda: folder.remove_subfolder("")):
        tables = _tables(records)
        labels = _save_dicts(folder, _dicts(records)) if tables is None else _save_tables(folder, tables)
        inputs = list_inputs(with_paths(config, list(labels)))
        labelled = [file._replace(label=label) for file, label in zip(inputs.files, labels.values(), strict=True)]
        yield shown, replace(inputs, files=labelled)


def is_ray_dataset(records: Any) -> bool:
    return _is_a(records, "ray.data", "Dataset")


def with_paths(config: Config, paths: str | list[str]) -> Config:
    """The config with these in place of whatever its only source reads."""
    if len(config.sources) > 1:
        raise ConfigError("records take the place of one source, and input lists several.")
    source = next(iter(config.sources.values()), SourceConfig())
    kept = source.model_dump(
        exclude={"paths", "aligned", "dataset", "ray", "source", "format", "encoding"}, exclude_unset=True
    )
    return config.model_copy(update={"input": SourceConfig(paths=paths, **kept)})


def _is_a(records: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(records, getattr(sys.modules[module], name))


def _tables(records: Any) -> Iterable[pa.Table | pa.RecordBatch] | None:
    """None where the records are better taken one by one."""
    if _is_a(records, "datasets", "Dataset"):
        # A transform, and features that are decoded from JSON text, show only in the records that it gives.
        plain = records.format["type"] != "custom" and "Json" not in repr(records.features)
        return records.with_format("arrow").iter(BATCH_ROWS) if plain else None
    if hasattr(records, "__arrow_c_stream__") and not _is_a(records, "pandas", "DataFrame"):  # whose types may be mixed
        return pa.RecordBatchReader.from_stream(records)
    return None


def _dicts(records: Any) -> Iterable[Any]:
    if _is_a(records, "pandas", "DataFrame"):
        if len(twice := records.columns[records.columns.duplicated()]):
            raise InputError(f"{LABEL}: several columns are called {twice[0]!r}. Rename one.")
        return records.astype(object).where(records.notna(), None).to_dict("records")
    if isinstance(records, str | bytes | os.PathLike | Mapping) or not isinstance(records, Iterable):
        remedy = " Choose one split." if _is_a(records, "datasets", "DatasetDict") else ""
        raise ConfigError(
            "records: expected a list of dicts, a datasets.Dataset, an Arrow table, a DataFrame or a Ray Dataset; "
            f"got {type(records).__name__}.{remedy}"
        )
    return records


def _save_dicts(folder: Folder, records: Iterable[Any]) -> dict[str, str]:
    location, number = files.join(folder.location, "0.jsonl.zst"), 0
    with _created(location, "zstd") as file:
        for number, record in enumerate(records, 1):
            if not isinstance(record, Mapping):
                kind = type(record).__name__
                raise InputError(f'{LABEL}, record {number}: expected a dict, such as {{"text": ...}}; got {kind}.')
            line = json.dumps(record, ensure_ascii=False, default=_as_json)
            file.write(line.encode(errors="surrogatepass") + b"\n")
    if not number:
        raise InputError("records: there are none.")
    return {location: LABEL}


def _as_json(value: Any) -> Any:
    """An object that JSON has no form for is no text either, so a field that reads it makes a bad record."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else {"python_type": type(value).__name__}


def _save_tables(folder: Folder, tables: Iterable[pa.Table | pa.RecordBatch]) -> dict[str, str]:
    """A file for each stretch of tables with one schema."""
    labels: dict[str, str] = {}
    rows = 0
    for schema, stretch in groupby(filter(len, tables), lambda table: table.schema):
        location = files.join(folder.location, f"{len(labels)}.arrow")
        labels[location] = f"<records after the first {rows}>" if rows else LABEL
        with _created(location, None) as file, pa.ipc.new_stream(file, schema) as writer:
            for batch in chain.from_iterable(pa.table(table).to_batches(BATCH_ROWS) for table in stretch):
                writer.write_batch(batch)
                rows += len(batch)
    if not rows:
        raise InputError("records: there are none.")
    return labels


def _created(location: str, compression: str | None) -> pa.NativeFile:
    filesystem, path = files.open_location(location)
    try:
        filesystem.create_dir(path.rpartition("/")[0])
        return filesystem.open_output_stream(path, compression=compression)
    except OSError as error:
        raise ConfigError(f"output.path: cannot save the records beside it, at {files.shown(location)}.") from error
