"""Turns a mixture and its sources into the first change of a run, and checks and describes its plan."""

from typing import Any

import numpy as np

from raypack.errors import ConfigError
from raypack.load.changes import Change, Course, RunPosition, SourceAtChange
from raypack.load.sources import Sources
from raypack.order.epoch import Anchor, EpochPlan, Recipe


def first_change(sources: Sources, batch_size: int | dict[str, int] = 1, drop_last: bool = False) -> Change:
    """The settings of a run that starts on these sources."""
    mixture = sources.mixture
    weighed = "tokens_trained" if mixture and mixture.weigh == "trained_tokens" else "tokens_written"
    entries = tuple(
        SourceAtChange(
            source.identity,
            name,
            len(source),
            source.total("tokens_written"),
            source.total(weighed),
            source.version(len(source.shards)),
        )
        for name, source in sources.by_name.items()
    )
    described = mixture.model_dump(include={"weights", "weigh", "tokens", "stages"}) if mixture else None
    return Change(RunPosition(), batch_size, drop_last, described, entries)


def whole_epoch(recipe: Recipe, sources: Sources) -> EpochPlan:
    """The first epoch's plan. Refuses one that cannot be what was meant."""
    plan = EpochPlan(recipe, Anchor.at_start([0] * len(recipe.sizes)))
    if recipe.budget is None and plan.phases[-1].stage < len(recipe.stages) - 1:
        passes = plan.passes_at(plan.stop)
        raise ConfigError(
            f"stages: the epoch ends at {plan.tokens_at(plan.stop):,.0f} tokens, before the stage from "
            f"{recipe.stages[plan.phases[-1].stage + 1][0]:,.0f}, because the source "
            f"{sources.names[passes.index(max(passes))]} would start its second pass. Set tokens."
        )
    check_passes(plan, sources)
    return plan


def check_passes(plan: EpochPlan, sources: Sources) -> None:
    limit = sources.mixture.max_passes if sources.mixture and not plan.recipe.in_turn else None
    if limit is None or max(passes := plan.passes_at(plan.stop)) <= limit:
        return
    fits, over = plan.anchor.position, plan.stop
    while over - fits > 1:
        middle = (fits + over) // 2
        fits, over = (middle, over) if max(plan.passes_at(middle)) <= limit else (fits, middle)
    first = plan.passes_at(over).index(max(plan.passes_at(over)))
    # A little less than where the limit is reached, since a budget becomes units at their mean size.
    most = plan.tokens_at(max(fits - len(passes), plan.anchor.position))
    raise ConfigError(
        f"max_passes: the plan needs {passes[first]:.4g} passes over the source {sources.names[first]}, and the limit "
        f"is {limit:g}. Lower its weight, raise max_passes, or set tokens to at most {int(most):,}."
    )


def describe_plan(sources: Sources) -> dict[str, Any]:
    """An epoch's tokens, and each source's tokens, share and passes: in all, and in each stage."""
    assert sources.mixture is not None
    weigh = sources.mixture.weigh
    plan = whole_epoch(Course(first_change(sources), evaluate=False).recipe, sources)
    trained = [source.total("tokens_trained") for source in sources.all]

    def between(start: int, stop: int) -> dict[str, Any]:
        passes = np.subtract(plan.passes_at(stop), plan.passes_at(start))
        counts = {"tokens": passes * plan.recipe.tokens, "trained_tokens": passes * trained}
        weighed = counts[weigh]
        entries = {
            name: {key: round(values[number]) for key, values in counts.items()}
            | {"share": float(weighed[number] / (weighed.sum() or 1)), "passes": float(passes[number])}
            for number, name in enumerate(sources.names)
        }
        return {
            "from_tokens": round(plan.tokens_at(start)),
            "tokens": round(counts["tokens"].sum()),
            "sources": entries,
        }

    whole = between(0, plan.stop)
    for entry, source, tokens in zip(whole["sources"].values(), sources.all, plan.recipe.tokens, strict=True):
        entry |= {"path": str(source.folder), "size_tokens": tokens}
    units = {"batches" if sources.shape.bucketed else "rows": plan.stop}
    stages = [between(phase.start, phase.stop) for phase in plan.phases]
    return {"tokens": whole["tokens"], **units, "weigh": weigh, "sources": whole["sources"], "stages": stages}
