"""`input.dataset`: the sources, fields and tokenizers that a job takes over from written datasets."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa
from pydantic import ValidationError

from raypack.config import Config, FieldConfig, SourceConfig, TokenizerConfig
from raypack.config.formats import SHARD, TOKEN_FORMATS
from raypack.config.messages import explain
from raypack.core.field import Field, PerToken, Shape
from raypack.errors import ConfigError, DatasetError, MissingInputError
from raypack.job.stored import read_inputs, tokenizers_of
from raypack.read import Inputs
from raypack.read.find.listing import parquet_files
from raypack.read.inputs import InputSource
from raypack.shards.folder import Folder
from raypack.shards.shard import Shard
from raypack.store.manifest import INPUTS, StoredDataset
from raypack.store.source import Source
from raypack.tokenize import Tokenizer, Tokenizing

# A field's keys that act after tokenizing. The others are fixed by the dataset's tokens.
_LATER_KEYS = {
    "role",
    "length",
    "min_length",
    "max_length",
    "too_long",
    "truncation_side",
    "pad_value",
    "shift",
    "dropout",
    "tokenizer",
    "objective",
}


class SourceShards(NamedTuple):
    """What a worker needs to read one source of a dataset."""

    folder: Folder
    shape: Shape
    entries: dict[str, Shard]  # by location
    names: dict[str, str]  # the dataset's name for each of the job's fields

    def __repr__(self) -> str:
        return f"SourceShards({self.folder}, {len(self.entries)} shards)"  # a location may hold credentials


@dataclass(frozen=True)
class Inheritance:
    """The settings and sources that a job takes over from the datasets that it reads."""

    config: Config  # with a source for each of the datasets' own, and with their fields and tokenizers
    sources: dict[str, Source]
    names: dict[str, dict[str, str]]  # for each source, as in SourceShards
    merged_as: dict[str, str]  # for the sources that had the same name in their datasets: that name

    def inputs(self) -> dict[str, Inputs]:
        return {
            name: _listed(name, source, self.config.sources[name], self.merged_as.get(name))
            for name, source in self.sources.items()
        }

    def shards(self, inputs: Inputs) -> dict[str, SourceShards]:
        return {
            name: SourceShards(
                source.folder,
                source.shape,
                {file.location: shard for (file,), shard in zip(inputs.file_sets[name], source.shards, strict=True)},
                self.names[name],
            )
            for name, source in self.sources.items()
        }

    def _theirs(self, name: str) -> list[tuple[Source, Field]]:
        """A sequence field in each source. One that has a loss mask comes first."""
        found = [
            (source, field)
            for key, source in self.sources.items()
            for field in source.shape.fields
            if field.name == self.names[key][name]
        ]
        return sorted(found, key=lambda pair: not pair[1].masked)

    def tokenizers(self, given: Config) -> dict[str, Tokenizer]:
        """The stored tokenizers of the fields for which the job names none."""
        return {
            name: tokenizers_of(source.dataset)[field.tokenizer]
            for name in self.config.fields
            for source, field in self._theirs(name)[:1]
            if field.tokenizer and not (given.tokenizer or (name in given.fields and given.fields[name].tokenizer))
        }

    def value_types(self) -> dict[str, pa.DataType]:
        key, source = next(iter(self.sources.items()))
        kinds = {
            name: source.schema.field(field_names).type
            for name, field_names in self.names[key].items()
            if field_names in source.shape.values
        }
        return {name: kind.value_type if source.shape.mode == "pack" else kind for name, kind in kinds.items()}

    def per_token(self) -> dict[str, PerToken]:
        """The per-token value fields that the job keeps. Refuses datasets that differ in one."""
        first, *others = (
            {
                per_token.name: per_token
                for field in source.shape.fields
                for per_token in field.per_token
                if per_token.name in self.config.fields
            }
            for source in self.sources.values()
        )
        if any(other != first for other in others):
            raise ConfigError("input.dataset: the datasets' per-token values differ in their dtype or size.")
        return first

    def adopted(self, tokenizing: Tokenizing) -> Tokenizing:
        """The fields with the markers that the tokens have. Refuses a tokenizer that would give other ids."""
        fields = []
        for field in tokenizing.fields:
            stored_field, tokenizer = self._theirs(field.name), tokenizing.tokenizers.get(field.tokenizer or "")
            for source, stored in stored_field:
                other = tokenizers_of(source.dataset).get(stored.tokenizer or "")
                if (
                    tokenizer
                    and other
                    and tokenizer.fingerprint != other.fingerprint
                    and not tokenizer.gives_the_ids_of(other)
                ):
                    raise ConfigError(
                        f"input.dataset: {source.folder} has the ids of {other.name}, and field {field.name} "
                        f"has those of {tokenizer.name}. Its text is not tokenized again, so use one tokenizer."
                    )
            markers: dict[str, Any] = {
                key: getattr(stored_field[0][1], key) for key in ("start_marker", "language_marker", "end_marker")
            }
            for source, stored in stored_field:
                cut_to_fit = field.objective.drawn or field.pair
                if stored.pair != stored_field[0][1].pair or (
                    cut_to_fit and any(getattr(stored, key) != getattr(field, key) for key in markers)
                ):
                    raise ConfigError(
                        f"input.dataset: in {source.folder}, field {stored.name} has other markers than field "
                        f"{field.name} needs. Write it again from its text."
                    )
            fields.append(replace(field, masked=stored_field[0][1].masked, **markers))
        return replace(tokenizing, fields=tuple(fields), classes=self._classes())

    def _classes(self) -> dict[str, tuple[str, ...]]:
        first, *others = (
            {
                name: names
                for name, field_names in self.names[key].items()
                if (names := dict(source.shape.classes).get(field_names))
            }
            for key, source in self.sources.items()
        )
        if any(other != first for other in others):
            raise ConfigError("input.dataset: the datasets have other classes, so an id would mean two things.")
        return first


def inherit(config: Config) -> Inheritance | None:
    opened = {name: _open(name, source) for name, source in config.sources.items() if source.dataset}
    if not opened:
        return None
    counts = Counter(
        [
            *config.sources.keys() - opened.keys(),
            *(inner for opened_dataset in opened.values() for inner in opened_dataset),
        ]
    )
    sections, sources, merged_as = [], {}, {}
    for outer, section in config.sources.items():
        if outer not in opened:
            sections.append(section.model_copy(update={"name": outer}))
        for inner, source in opened.get(outer, {}).items():
            alone = len(opened[outer]) == 1
            name = (
                outer
                if alone and (section.name or counts[inner] > 1)
                else inner
                if counts[inner] == 1
                else f"{outer}.{inner}"
            )
            sections.append(section.model_copy(update={"name": name, "source": inner}))
            sources[name] = source
            is_given = inner not in config.sources and not re.fullmatch(r"input(\.\d+)?", inner)
            if counts[inner] > 1 and is_given and not section.name:
                merged_as[name] = inner
    shown = [merged_as.get(str(section.name), section.name) for section in sections]
    sections.sort(key=lambda section: shown.index(merged_as.get(str(section.name), section.name)))
    if len({section.name for section in sections}) < len(sections):
        raise ConfigError("input: a source has the name of one of a dataset's sources. Give it another.")
    base = max(sources.values(), key=lambda source: any(field.masked for field in source.shape.fields))
    stored = base.dataset.header["config"]
    given = config.fields if "fields" in config.model_fields_set else dict.fromkeys(stored["fields"], FieldConfig())
    names, inputs = (
        _names(given, base),
        stored["input"] if isinstance(stored["input"], list) else [stored["input"] or {}],
    )
    if any(section.get("format") in TOKEN_FORMATS for section in inputs) and base.shape.fields[0].too_long == "split":
        first = base.shape.fields[0].name  # the documents of token files go on being split
        stored = stored | {"fields": stored["fields"] | {first: stored["fields"][first] | {"too_long": "split"}}}
    fields = {name: _merged(name, field, stored["fields"][names[name]], config) for name, field in given.items()}
    renamed = {their_names: name for name, their_names in names.items()}
    for name, field in fields.items():
        if field.per_token and field.per_token not in renamed:
            raise ConfigError(f"fields.{name} has a value for each token of field {field.per_token}. List that too.")
        fields[name] = field.model_copy(update={"per_token": renamed.get(field.per_token or "")})
    tokenizer = config.tokenizer or (stored["tokenizer"] and _stored(TokenizerConfig, stored["tokenizer"]))
    merged = config.model_copy(update={"input": sections, "fields": fields, "tokenizer": tokenizer})
    if config.dedup and len(sources) < len(sections):
        raise ConfigError(
            "dedup cannot compare a dataset's tokens with records in files. Write those as a dataset first."
        )
    return Inheritance(merged, sources, {name: _names(fields, source) for name, source in sources.items()}, merged_as)


def _open(name: str, section: SourceConfig) -> dict[str, Source]:
    try:
        dataset = StoredDataset(str(section.dataset))
        dataset.require_shards()
        inner = (
            [section.source]
            if section.source
            else [source_name for source_name, counts in dataset.source_counts.items() if counts.rows]
        )
        return {source_name: Source(dataset, source_name) for source_name in inner or dataset.source_counts}
    except DatasetError as error:
        raise (DatasetError if Folder(str(section.dataset)).sizes() else MissingInputError)(
            f"{name}.dataset: {error}"
        ) from None


def _names(fields: dict[str, FieldConfig], source: Source) -> dict[str, str]:
    """Fields go by their names, but the only sequence field of a job is the only one of a dataset."""
    sequences = [field.name for field in source.shape.fields]
    values = [*source.shape.values, *(per_token.name for field in source.shape.fields for per_token in field.per_token)]
    names = {name: name for name in fields if name in (*sequences, *values)}
    missing = [name for name in fields if name not in names]
    if len(missing) == len(sequences) == 1 and sequences[0] not in names and fields[missing[0]].kind != "value":
        names[missing.pop()] = sequences[0]
    if missing:
        known = ", ".join([*sequences, *values])
        raise ConfigError(f"fields.{missing[0]}: {source.folder} has no such field. It has {known}.")
    return names


def _stored(section: Any, stored: dict[str, Any]) -> Any:
    """A section of a manifest's config, by the keys that this release knows."""
    try:
        return section(**{key: value for key, value in stored.items() if key in section.model_fields})
    except ValidationError as error:
        raise DatasetError(f"input.dataset: its manifest's config is damaged: {explain(error, section)}") from None


def _merged(name: str, given: FieldConfig, stored: dict[str, Any], config: Config) -> FieldConfig:
    """The dataset's keys, then those of the job's layout, then the field's own."""
    stored_field = _stored(FieldConfig, stored)
    for key in sorted(given.model_fields_set - _LATER_KEYS):
        if getattr(given, key) != getattr(stored_field, key):
            raise ConfigError(
                f"fields.{name}.{key} differs from the dataset's, whose text is not tokenized again. Leave it out."
            )
    if "objective" in given.model_fields_set and given.objective != stored_field.objective:
        for objective in filter(None, (given.objective, stored_field.objective)):
            if objective.rewrites_text:
                raise ConfigError(
                    f"fields.{name}.objective: {objective.name} is made before tokenizing, so it cannot change here."
                )
    cleared = dict.fromkeys({"length", "too_long", "truncation_side"} & config.layout.model_fields_set)
    cleared |= {"tokenizer": None} if config.tokenizer else {}
    merged = stored_field.model_copy(update=cleared | {key: getattr(given, key) for key in given.model_fields_set})
    try:
        return FieldConfig(**dict(merged))
    except ValidationError as error:
        raise ConfigError(f"fields.{name}, with the dataset's keys: {explain(error, FieldConfig)}") from None


def _listed(name: str, source: Source, section: SourceConfig, merged_as: str | None) -> Inputs:
    saved = read_inputs(source.dataset)
    if saved is None:
        raise DatasetError(
            f"{source.folder.name(INPUTS)} is missing or damaged. Run that dataset's job again to restore it."
        )
    before, first = saved, 0
    for earlier_source in before.sources:
        if earlier_source.name == section.source:
            break
        first += before.slots(earlier_source) * earlier_source.passes
    inherited = Inputs([file for file in before.files if file.source == earlier_source.name], [earlier_source])
    if saved.later or any(other.merged_as for other in saved.sources):  # its slots lie between the others'
        inherited, first = saved, 0
    found = parquet_files(name, source.folder.location)
    shards = [found[shard.path]._replace(format=SHARD) for shard in source.shards]
    return Inputs(
        shards, [InputSource(name, section.repeat, inherited=inherited, first_slot=first, merged_as=merged_as)]
    )
