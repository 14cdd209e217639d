"""Resolves a config once on the driver: the input's chunks, the tokenizers and the rows' shape."""

from base64 import b64decode
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import pyarrow as pa

from raypack.config import Config, SourceConfig
from raypack.config.columns import grouping_columns, number_columns, usual_token_columns, wanted_columns
from raypack.config.schema import TOKEN_KEYS
from raypack.core.chunk import Key, Records
from raypack.core.field import PerToken, Shape
from raypack.core.findings import refuse_losses
from raypack.errors import ConfigError, InputError
from raypack.job.classes import resolve_classes
from raypack.job.dedup import Duplicates
from raypack.job.inherit import Inheritance, SourceShards, inherit
from raypack.job.rereading import require_same_reading
from raypack.layout import resolve_shape
from raypack.read import Chunk, Inputs, Selection, WorkItem, chunk_bytes, cut, list_inputs, plan_work, read
from raypack.read.chunks.plan import check_chunk_bytes
from raypack.read.formats.plain_text import is_running_text
from raypack.select.conditions import Comparison
from raypack.select.mapping import Mapper
from raypack.store.manifest import StoredDataset
from raypack.tokenize import Tokenizing, resolve_fields
from raypack.tokenize.fields.usual_columns import with_usual_columns

READ_AHEAD = "to find the types and classes of value fields"

Selections = dict[str, Selection]  # by source
Reading = Callable[[Selections], Iterable[Records]]


@dataclass(frozen=True)
class Job:
    """A resolved config: all that a worker needs beside its chunk."""

    config: Config
    selections: Selections
    tokenizing: Tokenizing
    shape: Shape
    shards: dict[str, SourceShards] = field(default_factory=dict)  # of the sources that are written datasets
    duplicates: Duplicates | None = None
    read_ahead: dict[Key, str] = field(default_factory=dict)  # as in InputPlan


@dataclass(frozen=True)
class InputPlan:
    """A job's input files, divided into work items."""

    inputs: Inputs
    chunk_bytes: int
    work: list[WorkItem]
    read_ahead: dict[Key, str] = field(default_factory=dict)  # checksums of the mapped chunks that the driver has read
    earlier_hashes: Sequence[str] = ()  # the dataset's files with the hashes of earlier commits' records, for dedup

    def first_records(self, selections: Selections) -> Iterable[Records]:
        """The first chunk of each source of files that has a record after its selection."""
        for source, selection in selections.items():
            source_work = [work for work in self.work if work.source == source and not work.reading.source.inherited]
            found = (self._read(chunk, selection) for work in source_work for chunk in cut(work))
            if (first := next((records for records in found if len(records.ids)), None)) is not None:
                yield first

    def all_records(self, selections: Selections) -> Iterable[Records]:
        """One pass over the input, in this process."""
        firsts = (work for work in self.work if not work.repeat)
        return (self._read(chunk, selections[work.source]) for work in firsts for chunk in cut(work))

    def _read(self, chunk: Chunk, selection: Selection) -> Records:
        records, origin = read(chunk, selection), chunk.origin
        if selection.mapper and origin.checksum and not selection.is_provisional:
            require_same_reading(origin, self.read_ahead.setdefault(origin.key, origin.checksum), READ_AHEAD)
        return records


@dataclass(frozen=True)
class FirstCommit:
    """What a dataset's first commit made of each `auto`, which holds for all that is appended."""

    chunk_bytes: int
    shape: Shape
    value_types: dict[str, pa.DataType]
    fields: dict[str, dict[str, Any]]  # of the stored config

    @classmethod
    def of(cls, dataset: StoredDataset) -> "FirstCommit":
        header = dataset.header
        schema = pa.ipc.read_schema(pa.py_buffer(b64decode(header["value_types"])))
        value_types = dict(zip(schema.names, schema.types, strict=True))
        return cls(header["chunk_bytes"], dataset.shape, value_types, header["config"]["fields"])

    def applied_to(self, config: Config) -> Config:
        fields = dict(config.fields)
        for name in fields.keys() & self.fields.keys():
            usual = usual_token_columns(config, name)
            found = {key: column for key in TOKEN_KEYS if usual.get(column := self.fields[name].get(key, "")) == key}
            fields[name] = fields[name].with_found(found) if found else fields[name]
        return config.model_copy(update={"fields": fields})


def plan_input(config: Config, inputs: Inputs | None = None, auto_bytes: int | None = None) -> InputPlan:
    if not config.sources:
        raise ConfigError("input: the job has none. Give input.paths a file, folder, glob or URI.")
    inputs = inputs or list_inputs(config)
    refuse_losses(inputs.findings, config.allow)
    _refuse_wrapped_lines(config, inputs)
    size = auto_bytes if auto_bytes and config.chunk_mb == "auto" else chunk_bytes(config, inputs)
    check_chunk_bytes(config, inputs, size)
    return InputPlan(inputs, size, plan_work(config, inputs, size))


def _refuse_wrapped_lines(config: Config, inputs: Inputs) -> None:
    """Stops a job that would take each line of running text for a document, unless it names that format."""
    field, *others = config.fields.values()
    tokenizer = field.tokenizer or config.tokenizer
    if others or field.kind != "text" or not (tokenizer and tokenizer.name):
        return
    for name, source in config.sources.items():
        first = next((file for file, *_ in inputs.file_sets[name] if file.format == "lines"), None)
        if first and source.format == "auto" and not first.is_aligned and is_running_text(first, source.encoding):
            raise InputError(
                f"{first.name} looks like running text, and each of its lines would become an example. To read its "
                f"paragraphs, set {name}.separator to blank_line or to the line between documents. To read each file "
                f"whole, set {name}.format: documents. If the lines are the examples, set {name}.format: lines."
            )


def selections_of(config: Config) -> Selections:
    """Imports the sources' `map` functions."""
    wanted, carried, selections = wanted_columns(config), tuple(grouping_columns(config)), {}
    for name, source_config in (config.sources or {"input": SourceConfig()}).items():
        for condition in source_config.where:
            Comparison(condition, source_config.date_format)  # refuses an ambiguous date before any work starts
        mapper = Mapper.of(source_config.map, f"{name}.map") if source_config.map else None
        selection = Selection(
            wanted,
            source_config.rename,
            source_config.defaults,
            source_config.where,
            mapper,
            source_config.date_format,
            carried,
        )
        selections[name] = replace(
            selection, decimal_mark=source_config.decimal_mark, numbers=number_columns(config, source_config)
        )
    return selections


def resolve_job(
    config: Config, sample: Reading, whole: Reading | None = None, commits: Mapping[str, str] | None = None
) -> Job:
    """The job's own config has the columns that its `auto` keys found."""
    given = config
    config = with_usual_columns(given, cache(lambda: list(sample(_provisional(selections_of(given))))))
    selections = selections_of(config)
    classes = resolve_classes(config, whole and partial(whole, selections))
    tokenizing = resolve_fields(config, lambda: list(sample(selections)), commits=commits)
    vectors = {
        name: pa.list_(kind.value_type, len(classes[name]))
        for name, kind in tokenizing.value_types.items()
        if name in classes and pa.types.is_list(kind)
    }
    return _job(config, selections, replace(tokenizing, classes=classes, value_types=tokenizing.value_types | vectors))


def _provisional(selections: Selections) -> Selections:
    return {name: replace(selection, is_provisional=True) for name, selection in selections.items()}


def prepare(
    config: Config,
    inputs: Inputs | None = None,
    commits: Mapping[str, str] | None = None,
    first: FirstCommit | None = None,
) -> tuple[Job, InputPlan]:
    """Resolves a config. The job's own config has what it takes over from written datasets.

    A rerun passes `commits`, from `tokenize.hub_commits`, to keep the tokenizers that the job began with.
    """
    if not isinstance(config, Config):
        raise ConfigError(f"Expected a Config, from raypack.load_config(path); got {type(config).__name__}.")
    if first:
        return _prepare_later_commit(first.applied_to(config), inputs, commits, first)
    if inheritance := inherit(config):
        return _prepare_from_datasets(config, inheritance, commits)
    plan = plan_input(config, inputs)
    return replace(resolve_job(config, plan.first_records, plan.all_records, commits), read_ahead=plan.read_ahead), plan


def inputs_of(config: Config) -> Inputs:
    inheritance = inherit(config)
    return list_inputs(inheritance.config, inheritance.inputs()) if inheritance else list_inputs(config)


def _prepare_later_commit(
    config: Config, inputs: Inputs | None, commits: Mapping[str, str] | None, first: FirstCommit
) -> tuple[Job, InputPlan]:
    """Prepares a job that appends, without reading a record.

    A field that the first commit lacks gets any type, since its job is refused anyway.
    """
    values = {name: field for name, field in config.fields.items() if field.kind == "value"}
    types = {name: first.value_types.get(name, pa.null()) for name, field in values.items() if not field.per_token}
    per_token = {name: PerToken(name, "float32", None) for name in values}
    per_token |= {entry.name: entry for field in first.shape.fields for entry in field.per_token}
    tokenizing = resolve_fields(config, list, None, types, per_token, commits)
    classes = {name: dict(first.shape.classes).get(name, ()) for name, field in config.fields.items() if field.classes}
    job = _job(config, selections_of(config), replace(tokenizing, classes=classes))
    return job, plan_input(config, inputs, first.chunk_bytes)


def _prepare_from_datasets(
    given: Config, inheritance: Inheritance, commits: Mapping[str, str] | None
) -> tuple[Job, InputPlan]:
    config = inheritance.config
    plan = plan_input(config, list_inputs(config, inheritance.inputs()))
    tokenizing = resolve_fields(
        config, list, inheritance.tokenizers(given), inheritance.value_types(), inheritance.per_token(), commits
    )
    job = _job(config, selections_of(config), inheritance.adopted(tokenizing))
    return replace(job, shards=inheritance.shards(plan.inputs)), plan


def _job(config: Config, selections: Selections, tokenizing: Tokenizing) -> Job:
    shape = resolve_shape(config, tokenizing.fields, tuple(tokenizing.value_types))
    return Job(config, selections, tokenizing, replace(shape, classes=tuple(tokenizing.classes.items())))
