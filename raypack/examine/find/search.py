"""Runs a search over all shards, and gives its hits their places in the input and their steps in a run."""

import logging
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np

from raypack.errors import ConfigError
from raypack.examine.find.folding import fold
from raypack.examine.find.scan import Hit, Patterns, ShardToScan, SourceSearch, TokenSearch, scan_shard
from raypack.examine.locate import places_of
from raypack.examine.over_shards import over_shards
from raypack.examine.past_run import PastRun
from raypack.job.stages import Stage
from raypack.job.stored import read_inputs, tokenizers_of
from raypack.load.exclusion_file import ExcludedExample
from raypack.load.sources import Sources, Written
from raypack.read import Inputs
from raypack.store.source import Source

log = logging.getLogger(__name__)


@dataclass
class SearchResult:
    """What a search found, and how much it searched."""

    texts: Sequence[str]
    hits: list[dict[str, Any]]  # one for each example and text, as `find --json` prints them
    exclusions: list[ExcludedExample]
    fields: list[str]
    examples: int
    tokens: int
    run_steps: int | None  # those that the state's run had finished


def find(
    data: Written,
    texts: Sequence[str],
    field: str | None = None,
    state: Mapping[str, Any] | None = None,
    runner: str = "auto",
) -> SearchResult:
    """Searches one field, or all that have a tokenizer. With a state, it also searches the run's earlier sources."""
    run = None if state is None else PastRun(data, state)
    sources = run.sources if run else Sources.without_transform(data)
    sources.require_shards()
    searches = _searches(sources, texts, field)
    tasks = [
        ShardToScan(number, shard, first_unit)
        for number, source in enumerate(sources.all)
        for shard, first_unit in zip(source.shards, source.unit_offsets.tolist(), strict=False)
    ]
    stage = Stage("find", partial(scan_shard, searches=searches))
    hits: list[Hit] = []
    examples = tokens = 0
    for scanned in over_shards(tasks, stage, [source.folder for source in sources.all], runner):
        hits += scanned.hits
        examples, tokens = examples + scanned.examples, tokens + scanned.tokens
    names = [name for search in searches for name in (*(field.name for field in search.fields), *search.values)]
    result = SearchResult(texts, [], [], list(dict.fromkeys(names)), examples, tokens, run.run_step if run else None)
    hits.sort(key=attrgetter("source", "example_id", "text"))
    for number, of_source in groupby(hits, attrgetter("source")):
        _add_hits(result, sources, number, list(of_source), run)
    if run and run.first_known_step:
        log.warning("An earlier release saved this run, so its steps before %s are not known.", run.first_known_step)
    if run:
        for name in run.missing_sources:
            log.warning("The run also trained on the source %s, which is gone and was not searched.", name)
    return result


def _searches(sources: Sources, texts: Sequence[str], chosen: str | None) -> list[SourceSearch]:
    by_tokenizer: dict[str, TokenSearch] = {}
    in_values = Patterns(list(enumerate(map(fold, texts))))

    def search_of(source: Source) -> SourceSearch:
        fields, shape = {}, source.shape
        for field, shared in zip(shape.fields, sources.shape.fields, strict=True):
            if chosen not in (None, field.name, shared.name) or field.role == "tags":
                continue
            if not field.tokenizer:
                raise ConfigError(
                    f"The ids of field {field.name} in {source.folder} came without a tokenizer, so they have no text. "
                    "Name one in a job that reads this dataset as input.dataset, and search what that writes."
                )
            tokenizer = tokenizers_of(source.dataset)[field.tokenizer]
            if tokenizer.fingerprint not in by_tokenizer:
                by_tokenizer[tokenizer.fingerprint] = TokenSearch(tokenizer, texts)
            fields[field] = by_tokenizer[tokenizer.fingerprint]
        values = {chosen: in_values} if chosen and chosen in shape.values else {}
        if not fields and not values:
            known = [*(field.name for field in shape.fields if field.role != "tags"), *shape.values]
            raise ConfigError(f"--field: {source.folder} has no text in a field {chosen!r}. It has {', '.join(known)}.")
        return SourceSearch(source.folder, shape, source.dataset.form, fields, values)

    return list(map(search_of, sources.all))


def _add_hits(result: SearchResult, sources: Sources, number: int, hits: list[Hit], run: PastRun | None) -> None:
    source = sources.all[number]
    places = places_of(source.dataset, read_inputs(source.dataset) or Inputs([], []), [hit.example_id for hit in hits])
    inputs = source.inputs_of(np.array([hit.units[0] for hit in hits])).tolist()
    if run:
        _add_steps(hits, run, number)
    excluded = {}
    for hit, place, of_input in zip(hits, places, inputs, strict=True):
        name = sources.names[number if sources.mixture else of_input]
        about = {"source": name, "example_id": hit.example_id, **place._asdict(), "field": hit.field}
        about |= {"text": result.texts[hit.text], "excerpt": hit.excerpt}
        result.hits.append(about | ({"steps": hit.steps} if run else {}))
        excluded[hit.example_id] = ExcludedExample(name, hit.example_id, hit.hash, source.identity, *place)
    result.exclusions += excluded.values()


def _add_steps(hits: list[Hit], run: PastRun, number: int) -> None:
    """A step at which the example was excluded does not count."""
    units = np.unique([unit for hit in hits for unit in hit.units])
    steps_of = dict(zip(units.tolist(), run.steps_of(number, units), strict=True))
    changes, identity = run.exclusions.steps, run.sources.all[number].identity
    excluded = [set(), *(set(map(int, run.exclusions.at(step).get(identity, ()))) for step in changes)]
    for hit in hits:
        held = sorted({step for unit in hit.units for step in steps_of[unit]})
        hit.steps = [step for step in held if hit.example_id not in excluded[bisect_right(changes, step)]]
