"""Draws a training run: the Loader's arguments, and what changes at each resume."""

from tests.random_jobs.case import Phase


def draw_loading(chance, jobs):
    """Gives the arguments that all phases share, and the phases."""
    settings, mixed = jobs[0].settings, len(jobs) > 1
    options = chance.some(0.2, evaluate=[True], seed=[0, 5]) | chance.some(0.15, transform=[{"shift": True}])
    if not mixed:
        options |= chance.some(0.15, drop_last=[True])
    mixture = _draw_mixture(chance, jobs) if mixed else None
    phases, opened = [], None
    for _ in range(chance.one_of(1, 2, 2, 3) if mixed else chance.one_of(0, 0, 0, 0, 1, 1, 2, 2)):
        ranks, arguments = chance.one_of(1, 1, 1, 2, 2, 3), chance.some(balance=[True])
        if "bucket" not in settings:
            arguments |= chance.some(0.5, micro_batch_size=[1, 2, 3])
            if "micro_batch_size" in arguments and settings["layout"].get("pad_to") != "longest":
                arguments |= chance.some(same_shape=[True])
        size = ranks * chance.randint(1, 2) if "bucket" in settings else chance.randint(ranks, 5)
        phases.append(Phase(ranks, size, chance.randint(1, 3), arguments, chance.one_of(0, 0, 0.1, 0.5), mixture))
        phases[-1].lifts_exclusions, phases[-1].opened_mixture = chance.happens(0.2), opened
        if mixed and "evaluate" not in options and "stages" not in mixture and chance.happens(0.3):
            opened = opened or mixture
            mixture = mixture | {"weights": {name: chance.one_of(1, 3, 0.25) for name in mixture["sources"]}}
        elif mixed and "evaluate" not in options and chance.happens(0.5):
            opened = None
            mixture = _draw_mixture(chance, jobs, keeping=mixture["sources"][0])
    return options, phases


def _draw_mixture(chance, jobs, keeping=None):
    """A state is refused where all of the data has changed, so a later mixture is `keeping` one source."""
    names = [job.name for job in jobs]
    if len(names) > 2 and chance.happens(0.4):
        names.remove(chance.choice([name for name in names if name != keeping]))

    def weights():
        return {name: chance.one_of(1, 2, 5, 0.5) for name in names}

    mixture = {"sources": names, **chance.some(0.7, weights=[weights()]), **chance.some(tokens=[150, 600])}
    if "tokens" in mixture:
        mixture |= chance.some(0.6, stages=[[{"from_tokens": 60, "weights": weights()}]])
    return mixture
