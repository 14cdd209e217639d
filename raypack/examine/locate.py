"""Finds the records that a batch, or a step of a saved run, holds."""

import os
from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from raypack.config import Config, Mixture
from raypack.core.chunk import Place
from raypack.core.ragged import Int64Array, Ragged
from raypack.core.units import ROWS, groups_of
from raypack.errors import ConfigError
from raypack.examine.past_run import PastRun
from raypack.examine.views.decode import segments
from raypack.job.prepare import inputs_of
from raypack.job.stored import read_inputs, tokenizers_of
from raypack.load.sources import Sources
from raypack.order.dealing import Dealing
from raypack.read import Inputs
from raypack.read import locate as locate_in
from raypack.read.inputs import RAY_DATASET
from raypack.read.limits import PLACE_BITS
from raypack.shards.reader import ShardReader
from raypack.store.examples import StoredExamples
from raypack.store.manifest import StoredDataset

_NamedInputs = tuple[str | None, Inputs, StoredDataset | None]  # a name in a mixture, input files, and their dataset


def locate(
    source: str | os.PathLike[str] | Mixture | Config, example_ids: Any, source_ids: Any = None
) -> list[dict[str, Any]]:
    """Finds the records behind a batch's `example_ids`. `source` is the data that its Loader was given.

    Each is a dict of `row`, `example_id`, `source`, `file` and `place`, such as "line 12". Filler is left out. A
    mixture's sources share ids, so it needs the batch's `source_ids` too.
    """
    rows = _rows_of(example_ids)
    if isinstance(source, Config):
        return _records([(None, inputs_of(source), None)], rows, np.zeros(len(rows), np.int64))
    sources = Sources.without_transform(source)
    numbers = np.zeros(len(rows), np.int64)
    if sources.mixture is not None and (source_ids is not None or len(sources.all) > 1):
        numbers = np.array(source_ids.tolist() if hasattr(source_ids, "tolist") else source_ids or [], np.int64).ravel()
        if len(numbers) != len(rows) or not np.isin(numbers[rows.lengths > 0], range(len(sources.all))).all():
            raise ConfigError(
                'For a mixture, give each row\'s source too: locate(data, batch["example_ids"], batch["source_ids"]).'
            )
    return _records(_inputs_of(sources), rows, numbers)


def step_records(
    data: str, state: Mapping[str, Any], step: int | None, whole_run: bool = False, text: bool = False
) -> tuple[int, int, list[dict[str, Any]]]:
    """The epoch, the step in it, and that step's records on all ranks, with each field's `text` on request.

    `step` counts within the state's epoch, or through the `whole_run`. By default it is the one that comes next.
    Examples that were excluded then are left out.
    """
    run = PastRun(data, state)
    sources = run.sources
    epoch, step, run_step, numbers, units = run.units_of(run.step if step is None else step, whole_run)
    table, measures = sources.deal(
        Dealing(), len(units), numbers, units, units * 0, sources.measure(numbers, units, [])
    )
    numbers = numbers.repeat(measures[:, ROWS])
    records = _records(_inputs_of(sources), Ragged.from_arrow(table["example_ids"]), numbers)
    if text:
        for record, texts in zip(records, _texts(sources, table, numbers), strict=True):
            record["text"] = texts
    excluded = run.exclusions.at(run_step)
    owners = (sources.all[numbers[record["row"]]].identity for record in records)
    kept = [record["example_id"] not in excluded.get(owner, ()) for record, owner in zip(records, owners, strict=True)]
    return epoch, step, list(compress(records, kept))


def _texts(sources: Sources, table: pa.Table, numbers: Int64Array) -> Iterator[dict[str, str]]:
    """Each segment's stored tokens as text, by field."""
    for row, number in enumerate(numbers.tolist()):
        source = sources.all[number]
        yield from (
            segment.texts for segment in segments(table.slice(row, 1), source.shape, tokenizers_of(source.dataset))
        )


def _rows_of(example_ids: Any) -> Ragged:
    """Splits example ids into rows.

    They come as `[rows, segments]`, or as a flat list, which counts as one id a row.
    """
    listed = example_ids.tolist() if hasattr(example_ids, "tolist") else example_ids
    rows = [np.atleast_1d(row) for row in (listed if isinstance(listed, list | tuple) else [listed])]
    if any(row.size and row.dtype.kind != "i" for row in rows):
        raise ConfigError('example_ids must be integers, such as batch["example_ids"].')
    return Ragged.from_lists([row[row >= 0].tolist() for row in rows], np.int64)


def _inputs_of(sources: Sources) -> list[_NamedInputs]:
    names = sources.names if sources.mixture else [None]
    datasets = zip(names, (source.dataset for source in sources.all), strict=True)
    return [(name, read_inputs(dataset) or Inputs([], []), dataset) for name, dataset in datasets]


def places_of(dataset: StoredDataset | None, inputs: Inputs, example_ids: list[int]) -> list[Place]:
    """Finds where a dataset's examples came from.

    Examples from a Ray Dataset are named by its `id_column`, if it has one.
    """
    places = locate_in(inputs, example_ids)
    if dataset is None or (field := _id_field(dataset)) is None:
        return places
    names: dict[int, Any] = {}
    tasks = {example_id >> PLACE_BITS for example_id in example_ids}
    for shard in (shard for shard in dataset.shards if shard.key[0] in tasks):
        examples = StoredExamples(
            ShardReader(dataset.folder, shard).read(columns=["example_ids", field]), dataset.shape
        )
        names |= zip(examples.ids.tolist(), examples.values(field).to_pylist(), strict=True)
    named = zip(example_ids, places, strict=True)
    return [Place(RAY_DATASET, str(names[key])) if key in names else place for key, place in named]


def _id_field(dataset: StoredDataset) -> str | None:
    config = dataset.header["config"]
    source = config["input"][0] if isinstance(config["input"], list) else config["input"] or {}
    return Config(**config).id_field if source.get("id_column") else None


def _records(datasets: list[_NamedInputs], rows: Ragged, numbers: Int64Array) -> list[dict[str, Any]]:
    row_of = np.arange(len(rows)).repeat(rows.lengths)
    records: list[dict[str, Any]] = [{} for _ in row_of]
    for number, places in groups_of(numbers[row_of]):
        (name, inputs, dataset), ids = datasets[number], rows.values[places].tolist()
        for at, example_id, place in zip(places.tolist(), ids, places_of(dataset, inputs, ids), strict=True):
            source = name or inputs.source_of(example_id)
            records[at] = {"row": int(row_of[at]), "example_id": example_id, "source": source, **place._asdict()}
    return records
