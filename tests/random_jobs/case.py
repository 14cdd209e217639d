"""What a seed gives: one or more jobs with their input, and a way to load what they write."""

from dataclasses import dataclass


@dataclass
class InputFile:
    """One file of a source. Its records have the job's column names, and lack the columns that get a default."""

    path: str
    records: list[dict]
    places: list[int]  # each record's line or row, counted from 1


@dataclass
class Job:
    """A job, its input, and the runs that write its dataset."""

    name: str
    settings: dict
    inputs: dict[str, list[InputFile]]  # by source
    history: str  # a key of `checks.runs.HISTORIES`
    other_chunk_mb: float

    @property
    def output(self):
        return self.settings["output"]["path"]


@dataclass
class Phase:
    """A stretch of a training run. The next one resumes from its state, with other settings."""

    ranks: int
    size: int  # the rows in a step, or the batches if the data is bucketed
    steps: int
    options: dict  # further arguments of the Loader
    excluded_share: float
    mixture: dict | None  # a mixture's keys, where `sources` lists the names of jobs
    lifts_exclusions: bool = False
    opened_mixture: dict | None = None  # the one that the Loader is given, where `set_weights` leads to `mixture`


@dataclass
class Case:
    """Jobs whose datasets can be mixed, and a training run on them."""

    seed: int
    jobs: list[Job]
    options: dict  # the arguments of the Loader that all phases share
    phases: list[Phase]  # without any, only the plainest Loader reads an epoch
