"""`raypack.in_input_order`: results by example id, put back beside the lines of the input."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from raypack.errors import ConfigError, DatasetError
from raypack.job.stored import read_inputs
from raypack.read import changed_since_listed
from raypack.read.chunks.fragments import fragments_of
from raypack.read.chunks.plan import FileSpan
from raypack.read.fan_out import record_ids
from raypack.read.formats.base import format_of
from raypack.read.inputs import FileSet, InputSource
from raypack.read.limits import MIB, PLACE_BITS
from raypack.read.reader import FileReader
from raypack.store.manifest import StoredDataset


def in_input_order(dataset: str | os.PathLike[str], results: Mapping[Any, Any], missing: Any = None) -> list[Any]:
    """Gives a list with an entry for each line of a dataset's input, from a dict of results by example id.

    A line that is blank, was dropped or has no result gets `missing`, so the list can be written beside the input. For
    a table or a CSV file there is an entry for each record. Several files follow each other in their input order. It
    reads the input again, which must be as it was. The id -1, which marks filler, is ignored.
    """
    stored = StoredDataset(dataset)
    folder, inputs = stored.folder, read_inputs(stored)
    if inputs is None or any(source.inherited or source.passes > 1 for source in inputs.sources):
        raise DatasetError(f"{folder} must be written straight from its input files, and without input.repeat.")
    if changed := changed_since_listed(inputs.files):
        raise DatasetError(f"{changed[0].name} has changed since {folder} was written. Run its job again first.")
    given = {int(example_id): result for example_id, result in results.items() if example_id >= 0}
    by_record = dict(zip(record_ids(np.array(list(given), np.int64)).tolist(), given.values(), strict=True))
    if len(by_record) < len(given):
        raise ConfigError("Some results are for several examples of one record. Keep one for each record.")
    file_sets = [(file_set, source) for source in inputs.sources for file_set in inputs.file_sets[source.name]]
    ordered = [
        missing if place is None else by_record.pop(slot << PLACE_BITS | place, missing)
        for slot, (file_set, source) in enumerate(file_sets)
        for place in _places_by_line(file_set, source)
    ]
    if by_record:
        raise ConfigError(f"{folder} has no example with the id {min(by_record)}. Use the ids of its own batches.")
    return ordered


def _places_by_line(file_set: FileSet, source: InputSource) -> list[int | None]:
    with FileReader(file_set[0]) as reader:
        lines = format_of(file_set[0]).line_count(reader, source)
    places: dict[int, int] = {}
    for fragment in fragments_of(FileSpan(0, [file_set], file_set[0].size, True), source, MIB):
        numbers = (
            np.arange(len(fragment.places)) + len(places) + 1
            if lines is None or fragment.lines is None
            else fragment.lines
        )
        places.update(zip(numbers.tolist(), fragment.places.tolist(), strict=True))
    return [places.get(number) for number in range(1, (lines or len(places)) + 1)]
