"""`raypack vocab`: count the input's tokens on Ray, and write the vocabulary files."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from raypack import files
from raypack.cluster.resources import task_options
from raypack.cluster.visibility import refuse_relative, require_on_every_node
from raypack.config import Config
from raypack.core.account import Counts
from raypack.core.chunk import Origin
from raypack.job.prepare import plan_input
from raypack.pipeline import chain
from raypack.pipeline.session import quiet_ray, results
from raypack.pipeline.write import input_checks
from raypack.read import Chunk, check_bad_share, read
from raypack.report.progress import progress
from raypack.tokenize import count_tokens, vocabularies_to_build, wanted_columns, write_vocabulary


class Tally(NamedTuple):
    origin: Origin
    counters: dict[str, Counter[str]]  # by vocabulary file


def build_vocabularies(config: Config) -> Iterator[str]:
    """Writes each file, and says what it holds."""
    wanted = vocabularies_to_build(config)
    for path in wanted:
        refuse_relative("tokenizer.vocab", path)
    plan = plan_input(config)
    work = [item for item in plan.work if item.repeat == 0]
    totals: dict[str, Counter[str]] = {path: Counter() for path in wanted}
    accounts = {name: Counts() for name in config.sources}
    with quiet_ray(), progress(sum(item.stored_bytes for item in work), 0) as advance:
        require_on_every_node(input_checks(plan))
        options = task_options(beside_trainers=False)
        ds = chain.chunks([chain.Task(item) for item in work], options)
        for origin, counters in results(chain.stage(ds, "count", partial(_count, config=config), options)):
            accounts[origin.source].add(origin.counts)
            for path, counter in counters.items():
                totals[path].update(counter)
            advance(origin.stored_bytes, sum(counter.total() for counter in counters.values()))
    for name, source in config.sources.items():
        check_bad_share(accounts[name], source, name)
    if skipped := sum(counts.records_dropped["bad_record"] for counts in accounts.values()):
        yield f"Skipped {skipped:,} bad records."
    for path, settings in wanted.items():
        lines = write_vocabulary(path, totals[path], settings)
        yield f"Wrote {files.redact(path)}: {lines:,} tokens; the input has {len(totals[path]):,} different ones."


def _count(chunk: Chunk, config: Config) -> list[Tally]:
    records = read(chunk, wanted_columns(config))
    return [Tally(records.origin, count_tokens(records, config))]
