"""`raypack vocab`: count the input's tokens, and write the vocabulary files."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from raypack import files
from raypack.config import Config
from raypack.core.account import Counts
from raypack.core.chunk import Origin
from raypack.core.wording import amount
from raypack.errors import ConfigError
from raypack.job.prepare import Selections, plan_input, selections_of
from raypack.job.stages import Stage, Task, cut_chunks
from raypack.read import Chunk, check_bad_share, read
from raypack.runners.choose import open_runner
from raypack.runners.environment import shared_path
from raypack.runners.progress import progress
from raypack.tokenize import count_tokens, vocabularies_to_build, write_vocabulary


class Tally(NamedTuple):
    """One chunk's counts of tokens."""

    origin: Origin
    counters: dict[str, Counter[str]]  # by vocabulary file


def build_vocabularies(config: Config) -> Iterator[str]:
    """Writes each file, and says what it holds."""
    if any(source.dataset for source in config.sources.values()):
        raise ConfigError("input.dataset holds no text to count, and brings its own vocabulary.")
    wanted = vocabularies_to_build(config)
    for path in wanted:
        shared_path(path, "tokenizer.vocab")
    plan = plan_input(config)
    work = [item for item in plan.work if item.repeat == 0]
    totals: dict[str, Counter[str]] = {path: Counter() for path in wanted}
    accounts = {name: Counts() for name in config.sources}
    tasks, stages = (
        [Task(item) for item in work],
        [Stage("cut", cut_chunks), Stage("count", partial(_count, config=config, selections=selections_of(config)))],
    )
    with (
        open_runner(config, plan, tasks) as runner,
        progress(sum(item.stored_bytes for item in work), 0) as advance,
    ):
        for origin, counters in runner.results(tasks, stages):
            accounts[origin.source].add(origin.counts)
            for path, counter in counters.items():
                totals[path].update(counter)
            advance(origin.stored_bytes, sum(counter.total() for counter in counters.values()))
    for name, source in config.sources.items():
        check_bad_share(accounts[name], source, name)
    if skipped := sum(counts.records_dropped["bad_record"] for counts in accounts.values()):
        yield f"Skipped {amount(skipped, 'bad record')}."
    for path, settings in wanted.items():
        lines = write_vocabulary(path, totals[path], settings)
        found = amount(len(totals[path]), "different one")
        yield f"Wrote {files.shown(path)}: {amount(lines, 'token')}; the input has {found}."


def _count(chunk: Chunk, config: Config, selections: Selections) -> list[Tally]:
    records = read(chunk, selections[chunk.origin.source])
    return [Tally(records.origin, count_tokens(records, config))]
