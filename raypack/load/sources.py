"""The written datasets of a run, opened and checked against each other, as one pool of rows of one shape."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raypack import files
from raypack.config import Mixture, load_mixture
from raypack.core import randomness
from raypack.core.account import Counts
from raypack.core.field import Shape
from raypack.core.memory import release_freed
from raypack.core.ragged import Int64Array, Ragged, offsets_of
from raypack.core.units import COST, ROWS, TRAINED, groups_of, in_order
from raypack.errors import ConfigError, DatasetError
from raypack.job.stored import tokenizers_of
from raypack.load.compatibility import common_shape
from raypack.load.exclusion import Exclusions
from raypack.load.feed import Block, Cursor
from raypack.load.overrides import reshape
from raypack.order.dealing import Dealing
from raypack.store.manifest import StoredDataset
from raypack.store.source import Source
from raypack.tokenize import Tokenizer
from raypack.transform.columns import NOISE_KEY, SOURCE_ID, STORED_SEED

Written = str | os.PathLike[str] | Mixture


def as_mixture(data: Written) -> Mixture | None:
    """None for a dataset's folder."""
    if isinstance(data, Mixture):
        return data
    if not isinstance(data, str | os.PathLike):
        raise ConfigError(
            f"Expected a dataset's folder, a Mixture or its YAML file, or a Config; got {type(data).__name__}."
        )
    location = files.absolute(os.fspath(data))
    named_so = files.split_options(location)[0].lower().endswith((".yaml", ".yml")) and not os.path.isdir(location)
    return load_mixture(location) if named_so else None


class Sources:
    """A mixture's sources, or a single dataset.

    `names` are what users see: a mixture's own, or else those of the dataset's input sources.
    """

    def __init__(
        self,
        data: Written,
        overrides: Mapping[str, Any] | None = None,
        evaluate: bool = False,
        commit: int | None = None,
    ) -> None:
        self.mixture = as_mixture(data)
        if self.mixture is None:
            assert not isinstance(data, Mixture)
            self.by_name = {"dataset": Source(StoredDataset(data, commit))}
            self.names = list(self.by_name["dataset"].accounts)
        elif commit is not None:
            raise ConfigError("A mixture names each source's commit itself, as in web: {path: out/web, commit: 3}.")
        else:
            self.by_name = _open(self.mixture)
            self.names = list(self.by_name)
        release_freed()  # a large manifest's bytes
        self.all = list(self.by_name.values())
        self._input_offsets = offsets_of([len(source.accounts) for source in self.all])
        shapes = {name: _reshaped(source, overrides or {}, evaluate) for name, source in self.by_name.items()}
        self.shape = common_shape(self.by_name, shapes)
        for name, source in self.by_name.items():
            source.counted_as = shapes[name]
        self._has_stored_draws = all(source.dataset.form == "tensors" for source in self.all)
        self._redraw = any(key.startswith("dropout") for key in overrides or {})
        sizes = [entry["vocab_size"] for source in self.all for entry in source.dataset.header["tokenizers"].values()]
        self.vocab_size: int | None = max(sizes, default=None)
        self.seed: int = self.all[0].dataset.seed if self.mixture is None else self.mixture.seed
        self.excluded = Exclusions(self.all, self.names, self.mixture is not None)

    @classmethod
    def without_transform(cls, data: Written) -> "Sources":
        """Opens the sources for looking at rows, where shift and dropout play no part."""
        return cls(data, {"shift": False, "dropout_unit": "token", "isolate": True}, evaluate=True)

    @property
    def counts(self) -> Counts:
        if self.mixture is None:
            return self.all[0].dataset.counts
        total = Counts()
        for source in self.all:
            for counts in source.accounts.values():
                pairs = zip(self.shape.fields, source.shape.fields, strict=True)
                total.add(
                    replace(counts, fields={field.name: counts.of(source_field.name) for field, source_field in pairs})
                )
        return total

    def require_shards(self) -> None:
        for dataset in {source.folder.location: source.dataset for source in self.all}.values():
            dataset.require_shards()

    def location_of(self, name: str) -> dict[str, Any]:
        """The location of a mixture's source, without credentials, for listing its steps after it is removed."""
        if self.mixture is None:
            return {}
        return {"path": files.redact(self.by_name[name].folder.location), "source": self.mixture.sources[name].source}

    def inputs_of(self, sources: Int64Array, units: Int64Array) -> Int64Array:
        """Each unit's input source, numbered through all the datasets."""
        inputs = np.empty(len(units), np.int64)
        for source, places in groups_of(sources):
            inputs[places] = self._input_offsets[source] + self.all[source].inputs_of(units[places])
        return inputs

    def by_source(self, by_input: Int64Array) -> list[Int64Array]:
        """Splits what has an entry for each input source."""
        return np.split(by_input, self._input_offsets[1:-1])

    def measure(self, sources: Int64Array, units: Int64Array, extra: Sequence[int]) -> Int64Array:
        """Rows and trained tokens, and the extra measures."""
        result = np.zeros((len(units), TRAINED + len(self.shape.fields)), np.int64)
        for source, places in groups_of(sources):
            result[places] = self.all[source].measure(units[places], [ROWS, *extra, *range(TRAINED, result.shape[1])])
        return result

    def deal(
        self,
        dealing: Dealing,
        slots: int,
        sources: Int64Array,
        units: Int64Array,
        passes: Int64Array,
        measures: Int64Array,
        first_draw: bool = True,
    ) -> tuple[pa.Table, Int64Array]:
        """Deals consecutive steps, and returns this rank's rows and the measures of all units in the order dealt.

        With `first_draw`, stored tensors keep their dropout and masks.
        """
        order = dealing.order(slots, measures[:, COST])
        rank_units = order[dealing.owns(slots, len(order))]
        sizes, groups = measures[rank_units, ROWS], groups_of(sources[rank_units]) or [(0, rank_units)]
        parts = [
            self._take(source, units[rank_units[at]], passes[rank_units[at]], sizes[at], first_draw)
            for source, at in groups
        ]
        return in_order(parts, [places for _, places in groups], sizes), measures[order]

    def block(
        self,
        dealing: Dealing,
        slots: int,
        chosen: tuple[Int64Array, ...],
        measures: Int64Array,
        cursors: list[Cursor],
        first_draw: bool,
    ) -> Block:
        """Makes a Block of consecutive steps, without what is excluded.

        `chosen` has each unit's source, number and pass.
        """
        sources, units, passes = chosen
        table, dealt = self.deal(dealing, slots, sources, units, passes, measures, first_draw)
        if not self.excluded:
            return Block(slots, table, dealt, cursors)
        table, kept = self.excluded.applied(table, self.shape)
        return Block(slots, table, dealt, cursors, self.excluded.losses(sources, units, measures.shape[1]), kept)

    def tokenizers(self) -> dict[str, Tokenizer]:
        """The tokenizer of each field that has one in any source.

        Of several, it is the one with the most added tokens.
        """
        found = [
            (field.name, tokenizers_of(source.dataset)[source_field.tokenizer])
            for source in self.all
            for field, source_field in zip(self.shape.fields, source.shape.fields, strict=True)
            if source_field.tokenizer
        ]
        return dict(sorted(found, key=lambda entry: entry[1].vocab_size))

    def _take(
        self, number: int, units: Int64Array, passes: Int64Array, sizes: Int64Array, first_draw: bool
    ) -> pa.Table:
        """A source's rows, with the columns that all sources' then have."""
        source = self.all[number]
        table = source.take(units)
        columns = dict(zip(table.column_names, table.columns, strict=True))
        for field in self.shape.fields:
            noised, offsets = field.column("noised_input_ids"), field.column("example_offsets")
            if (
                self._redraw
                or not first_draw
                or (self.mixture and not all(noised in other.schema.names for other in self.all))
            ):
                columns.pop(noised, None)
            if field.masked:
                columns.setdefault(field.column("labels"), columns[field.column("input_ids")])
            if self.mixture and offsets not in columns and any(offsets in other.schema.names for other in self.all):
                ids = Ragged.from_arrow(table["example_ids"])
                columns[offsets] = Ragged(np.zeros_like(ids.values), ids.offsets).to_arrow()
        if first_draw and self._has_stored_draws and any(field.objective.drawn for field in self.shape.fields):
            columns[STORED_SEED] = pa.repeat(str(self.all[0].dataset.seed), len(table))
        if self.mixture is None:
            return pa.table(columns | {SOURCE_ID: source.inputs_of(units).repeat(sizes)})
        # Sources share example ids, and may pass several times in an epoch, so dropout needs more to tell them apart.
        keys = randomness.hashed(randomness.key("noise", source.identity), passes).view(np.int64)
        columns |= {SOURCE_ID: np.full(len(table), number), NOISE_KEY: keys.repeat(sizes)}
        table = pa.table({name: columns[name] for name in sorted(columns)})
        return table.cast(pa.schema([_as_stored(column) for column in table.schema]))


def _reshaped(source: Source, overrides: Mapping[str, Any], evaluate: bool) -> Shape:
    dataset = source.dataset
    shape = replace(source.shape, list_values=dataset.list_values)
    return reshape(shape, dataset.header["config"], partial(tokenizers_of, dataset), overrides, evaluate)


def _as_stored(column: pa.Field) -> pa.Field:
    """Parquet renames a list's items, and tables join only if they agree on that."""
    return column.with_type(pa.list_(column.type.value_type)) if pa.types.is_list(column.type) else column


def _open(mixture: Mixture) -> dict[str, Source]:
    datasets: dict[tuple[str, int | None], StoredDataset] = {}
    sources = {}
    for name, settings in mixture.sources.items():
        try:
            if (key := (settings.path, settings.commit)) not in datasets:
                datasets[key] = StoredDataset(*key)
            sources[name] = Source(datasets[key], settings.source)
        except DatasetError as error:
            raise DatasetError(f"sources.{name}: {error}") from None
    # The same rows under two names get an order and a cursor each.
    identities = [sources[name].identity for name in sorted(sources)]
    for number, name in enumerate(sorted(sources)):
        if copies := identities[:number].count(identities[number]):
            sources[name].identity += f"-{copies}"
    return sources
