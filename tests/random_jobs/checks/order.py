"""Finds the sequence of a run's rows, and checks what the manual promises of it.

The manual does not spell the shuffle out. So the sequence is read from the plainest Loader, which has one rank and
takes one unit in each step. A unit is a row or, if the data is bucketed, a batch.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import raypack
from tests.random_jobs.checks.rows import same


@dataclass
class Turn:
    """One unit of the sequence."""

    epoch: int
    dataset: str
    rows: tuple
    draws: list
    state: dict  # of the plain Loader, after this unit


def make_loader(case, mixture, size, **options):
    jobs = {job.name: job for job in case.jobs}
    source = case.jobs[0].output
    if mixture:
        source = raypack.Mixture(**mixture | {"sources": {name: jobs[name].output for name in mixture["sources"]}})
    size_key = "batches_per_step" if "bucket" in case.jobs[0].settings else "global_batch_size"
    return raypack.Loader(source, **{size_key: size, "device": "cpu"} | case.options | options)


def endless(loader):
    """Batches through all epochs, each with its epoch."""
    while True:
        epoch = loader.epoch
        for batch in loader:
            yield epoch, batch


def plain_turns(case, mixture, checker, state):
    loader = make_loader(case, mixture, 1, dp_rank=0, dp_size=1, drop_last=False)
    if state:
        loader.load_state_dict(state)
    for epoch, batch in endless(loader):
        rows, draws = checker.check(batch, loader.sources)
        yield Turn(epoch, rows[0][0][0] if mixture else case.jobs[0].name, tuple(rows), draws, loader.state_dict())


def check_passes(turns, checker, mixed):
    """A unit comes again only after all the others of its dataset."""
    by_dataset = defaultdict(list)
    for turn in turns:
        by_dataset[turn.dataset].append(turn)
    for name, taken in by_dataset.items():
        stored = checker.units[name]
        for start in range(0, len(taken), len(stored)):
            units = [turn.rows for turn in taken[start : start + len(stored)]]
            assert len(set(units)) == len(units) and set(units) <= set(stored), f"a pass over {name} gave {units}"
            if checker.evaluate:
                same("the order of evaluation", units, stored[: len(units)])
        if checker.evaluate or not mixed:
            same("the epochs", [turn.epoch for turn in taken], [index // len(stored) for index in range(len(taken))])


def check_shares(turns, checker, mixture):
    """Each source is within a few units of its share of the tokens, at every step of an epoch."""
    if checker.evaluate or "stages" in mixture:
        return
    totals = {name: sum(map(checker.tokens, checker.units[name])) for name in mixture["sources"]}
    means = {name: total / len(checker.units[name]) for name, total in totals.items()}
    weights, by_epoch = mixture.get("weights", totals), defaultdict(Counter)
    for turn in turns:
        tokens = by_epoch[turn.epoch]
        tokens[turn.dataset] += means[turn.dataset]
        for name, weight in weights.items():
            share = tokens.total() * weight / sum(weights.values())
            assert abs(tokens[name] - share) <= 2 * max(means.values()), f"{name} is far from its share in {tokens}"
