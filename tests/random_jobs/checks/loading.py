"""Runs a case's phases on all their ranks, and checks each step against the sequence of rows."""

import json
import random
from contextlib import ExitStack, closing
from itertools import islice

from tests.random_jobs.checks.batches import BatchChecker
from tests.random_jobs.checks.order import check_passes, check_shares, endless, make_loader, plain_turns
from tests.random_jobs.checks.rows import same


class Sequence:
    """The units of a run in their order, cut into steps."""

    def __init__(self, case, checker):
        self.case, self.checker, self.mixture = case, checker, None
        self.taken, self._ahead, self._turns, self._since = [], [], None, 0

    def follow(self, mixture):
        """Only a new mixture makes the plain Loader resume. So other resumes are compared with an unbroken run."""
        if self._turns is None or mixture != self.mixture:
            self.close()
            self.mixture, self._ahead, self._since = mixture, [], len(self.taken)
            self._turns = plain_turns(self.case, mixture, self.checker, self.taken[-1].state if self.taken else None)

    def take_epoch(self, units):
        self.taken += islice(self._turns, units)

    def next_step(self, size):
        """A step ends with its epoch and, in the evaluation of a mixture, with its source."""
        while True:
            while len(self._ahead) < size:
                self._ahead.append(next(self._turns))
            first, step = self._ahead[0], []
            while len(step) < size and self._ahead and self._ahead[0].epoch == first.epoch:
                if self.checker.evaluate and self._ahead[0].dataset != first.dataset:
                    break
                step.append(self._ahead.pop(0))
            self.taken += step
            if len(step) == size or not self.case.options.get("drop_last"):
                return step

    def close(self):
        if self._turns:
            self._turns.close()
        if self.mixture:
            check_shares(self.taken[self._since :], self.checker, self.mixture)


def check_loading(case, datasets):
    mixed = len(datasets) > 1
    checker = BatchChecker(datasets, case.options, mixed)
    chance, state, excluded = random.Random(case.seed), None, set()
    with closing(Sequence(case, checker)) as sequence:
        if not case.phases:
            sequence.follow(None)
            sequence.take_epoch(len(checker.units[case.jobs[0].name]))
        for phase in case.phases:
            if case.options.get("drop_last") and phase.size > len(checker.units[case.jobs[0].name]):
                continue  # the Loader refuses to drop everything
            sequence.follow(phase.mixture)
            examples = sorted({key[:2] for key in checker.segments if not mixed or key[0] in phase.mixture["sources"]})
            given = {example for example in examples if chance.random() < phase.excluded_share}
            excluded = set() if state and phase.lifts_exclusions else excluded | checker.with_copies(given)
            state = _check_phase(case, phase, sequence, given, excluded, state)
    check_passes(sequence.taken, checker, mixed)


def _check_phase(case, phase, sequence, given, excluded, state):
    """Gives the state at the phase's end. Of the excluded examples, the Loaders are told only those that are given."""
    exclude = {source: sorted(number for name, number in given if name == source) for source, _ in sorted(given)}
    options = phase.options | {"dp_size": phase.ranks, "exclude": exclude or None}
    mixture = phase.opened_mixture or phase.mixture
    loaders = [make_loader(case, mixture, phase.size, dp_rank=rank, **options) for rank in range(phase.ranks)]
    with ExitStack() as stack:
        for loader in loaders if state else ():
            loader.load_state_dict(state)
            if phase.lifts_exclusions:
                loader.lift_exclusions()
            if phase.opened_mixture:
                loader.set_weights(phase.mixture["weights"])
        streams = [stack.enter_context(closing(endless(loader))) for loader in loaders]
        for step in range(phase.steps):
            if step and sequence.taken[-1].epoch > 0:  # a few rows would go through many epochs, which takes time
                break
            turns = sequence.next_step(phase.size)
            _check_step(
                phase, sequence.checker, loaders[0].sources, [_step(stream) for stream in streams], turns, excluded
            )
        states = [json.loads(json.dumps(loader.state_dict())) for loader in loaders]
    same("the ranks' states", states, states[:1] * phase.ranks)
    return states[0]


def _step(stream):
    batches = [next(stream)[1]]
    while not batches[-1]["last_in_step"]:
        batches.append(next(stream)[1])
    return batches


def _check_step(phase, checker, sources, ranks, turns, excluded):
    assert len({len(batches) for batches in ranks}) == 1, "the ranks got different numbers of batches"
    expected = [tuple(key for key in row if key[:2] not in excluded) for turn in turns for row in turn.rows]
    expected = sorted(row for row in expected if row)
    counts = checker.step_counts(expected) | {"dp_size": phase.ranks}
    rows, draws = [], []
    for batch in (batch for batches in ranks for batch in batches):
        batch_rows, batch_draws = checker.check(batch, sources, excluding=bool(excluded))
        rows, draws = rows + batch_rows, draws + batch_draws
        if size := phase.options.get("micro_batch_size"):
            assert len(batch["example_ids"]) <= size
    same("the step's rows", sorted(rows), expected)
    for batch in (batch for batches in ranks for batch in batches):
        same("the step's counts", {name: int(batch[name]) for name in counts}, counts)
    if phase.options.get("same_shape"):
        assert len({len(batch["example_ids"]) for batches in ranks for batch in batches}) == 1
    if checker.settings["transform"].get("dropout_unit") != "step":  # that draw belongs to a step, and not to a row
        same(
            "the draws",
            sorted(draws),
            sorted(draw for turn in turns for draw in turn.draws if draw[0][:2] not in excluded),
        )
