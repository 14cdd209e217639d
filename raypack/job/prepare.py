"""What the driver resolves once: the input's chunks, the tokenizers and the rows' shape."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from raypack.config import Config
from raypack.config.columns import wanted_columns
from raypack.core.chunk import Records, Wanted
from raypack.core.field import Shape
from raypack.errors import ConfigError
from raypack.layout import resolve_shape
from raypack.read import Inputs, Work, chunk_bytes, cut, list_inputs, plan_work, read
from raypack.tokenize import Tokenizing, resolve_fields


@dataclass(frozen=True)
class Job:
    """All that a worker needs beside its chunk."""

    config: Config
    wanted: Wanted
    tokenizing: Tokenizing
    shape: Shape


@dataclass(frozen=True)
class InputPlan:
    inputs: Inputs
    chunk_bytes: int
    work: list[Work]

    @property
    def first_work(self) -> list[Work]:
        """The first work item of each source."""
        return sorted({work.source: work for work in reversed(self.work)}.values(), key=lambda work: work.index)

    def first_records(self, wanted: Wanted) -> Iterator[Records]:
        """The first chunk of each source."""
        for work in self.first_work:
            yield read(next(iter(cut(work))), wanted)


def plan_input(config: Config, inputs: Inputs | None = None) -> InputPlan:
    if not config.sources:
        raise ConfigError("input: the job has none. Give input.paths a file, folder, glob or URI.")
    inputs = inputs or list_inputs(config)
    size = chunk_bytes(config, inputs)
    return InputPlan(inputs, size, plan_work(config, inputs, size))


def resolve_job(config: Config, sample: Callable[[Wanted], Iterator[Records]]) -> Job:
    wanted = wanted_columns(config)
    tokenizing = resolve_fields(config, lambda: list(sample(wanted)))
    return Job(config, wanted, tokenizing, resolve_shape(config, tokenizing.fields, tuple(tokenizing.value_types)))


def prepare(config: Config, inputs: Inputs | None = None) -> tuple[Job, InputPlan]:
    if not isinstance(config, Config):
        raise ConfigError(f"Expected a Config, from raypack.load_config(path); got {type(config).__name__}.")
    plan = plan_input(config, inputs)
    return resolve_job(config, plan.first_records), plan
