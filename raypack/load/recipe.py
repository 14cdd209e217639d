"""Turns a mixture's settings and its sources' sizes into the numbers that its order is made from."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from raypack.errors import ConfigError
from raypack.load.sources import Sources
from raypack.order.epoch import Anchor, EpochPlan, Recipe


def recipe_of(sources: Sources, evaluate: bool) -> Recipe:
    """A single dataset is a mixture of one."""
    mixture = sources.mixture
    sizes = tuple(map(len, sources.all))
    tokens = tuple(source.total("tokens_written") for source in sources.all)
    # By their data, so that neither their names nor their order in the file decide which row comes when.
    priority = tuple(sorted(range(len(sizes)), key=lambda number: sources.all[number].identity))
    if mixture is None or evaluate:
        return Recipe(sizes, tokens, (), None, priority, in_turn=True)
    weighed = tokens if mixture.weigh == "tokens" else tuple(source.total("tokens_trained") for source in sources.all)

    def shares_of_units(weights: Mapping[str, float] | None) -> tuple[Fraction, ...]:
        if weights is None:
            return tuple(map(Fraction, sizes))
        if empty := [name for name, total in zip(sources.names, weighed, strict=True) if weights[name] and not total]:
            raise ConfigError(f"weigh: the source {empty[0]} has no trained tokens. Weigh tokens, or give it 0.")
        entries = zip(sources.names, sizes, weighed, strict=True)
        return tuple(Fraction(str(weights[name])) * size / max(total, 1) for name, size, total in entries)

    stages = [(0.0, mixture.weights), *((stage.from_tokens, stage.weights) for stage in mixture.stages)]
    return Recipe(
        sizes, tokens, tuple((start, shares_of_units(weights)) for start, weights in stages), mixture.tokens, priority
    )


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
    plan = whole_epoch(recipe_of(sources, evaluate=False), sources)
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
