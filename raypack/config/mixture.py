"""A mixture's keys. descriptions.py says what each means."""

import os
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raypack.config.schema import Location, Section, TopLevel

Weights = dict[str, NonNegativeFloat]


class MixtureSource(Section):
    """One entry of a mixture's `sources`."""

    path: Location
    source: str | None = None
    commit: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, data: Any) -> Any:
        return {"path": data} if isinstance(data, str | os.PathLike) else data


class MixtureStage(Section):
    """One entry of a mixture's `stages`."""

    from_tokens: PositiveFloat
    weights: Weights


class Mixture(TopLevel):
    """Written datasets, weighted by their tokens. Takes the YAML's keys as keyword arguments."""

    sources: Annotated[dict[str, MixtureSource], Field(min_length=1)]
    weights: Weights | None = None
    weigh: Literal["tokens", "trained_tokens"] = "tokens"
    tokens: Annotated[float, Field(ge=1, le=1e18)] | None = None
    max_passes: PositiveFloat | None = None
    stages: list[MixtureStage] = []  # noqa: RUF012
    seed: NonNegativeInt = 0

    if TYPE_CHECKING:  # sections may be given as dicts

        def __init__(self, /, **settings: Any) -> None: ...

    @model_validator(mode="after")
    def _whole(self) -> Self:
        every = {"weights": self.weights} | {
            f"stages.{n}.weights": stage.weights for n, stage in enumerate(self.stages)
        }
        for key, weights in every.items():
            if weights is None:
                continue
            if unknown := [name for name in weights if name not in self.sources]:
                raise ValueError(f"{key}: {unknown[0]} is not a source. They are {', '.join(self.sources)}.")
            if missing := [name for name in self.sources if name not in weights]:
                raise ValueError(f"{key}: the source {missing[0]} has no weight. Give it one, or 0 to leave it out.")
            if not any(weights.values()):
                raise ValueError(f"{key}: at least one weight must be above 0.")
        starts = [stage.from_tokens for stage in self.stages]
        if any(later <= earlier for earlier, later in pairwise(starts)):
            raise ValueError("stages: from_tokens must rise from stage to stage.")
        if self.tokens and starts and starts[-1] >= self.tokens:
            raise ValueError(
                f"stages: from_tokens is {starts[-1]:,.0f}, and the epoch ends at tokens: {self.tokens:,.0f}."
            )
        return self
