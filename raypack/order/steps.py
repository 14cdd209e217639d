"""Positions cut into steps by a batch-size schedule."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple


class Schedule(NamedTuple):
    """A batch size for each step of a run.

    `sizes[i]` units in each step from `starts[i]` on. Steps count through the whole run, and `starts[0]` is 0.
    """

    starts: tuple[int, ...]
    sizes: tuple[int, ...]

    def size_at(self, run_step: int) -> int:
        return self.sizes[bisect_right(self.starts, run_step) - 1]

    def steps_until_change(self, run_step: int) -> int | None:
        return next((start - run_step for start in self.starts if start > run_step), None)

    def to_json(self) -> int | dict[str, int]:
        return dict(zip(map(str, self.starts), self.sizes, strict=True)) if self.starts[1:] else self.sizes[0]


class EqualSteps(NamedTuple):
    """Steps of one size over the positions from `start` to `stop`. Only the last may be short."""

    step: int
    start: int
    stop: int
    size: int

    @property
    def steps(self) -> int:
        return -((self.start - self.stop) // self.size)

    @property
    def full_steps(self) -> int:
        return (self.stop - self.start) // self.size


def step_count(steps: Sequence[EqualSteps]) -> int:
    """The number of steps in the epoch, including a short last one."""
    return steps[-1].step + steps[-1].steps


def cut_steps(schedule: Schedule, steps_before: int, step: int, position: int, ends: Sequence[int]) -> list[EqualSteps]:
    """An epoch's steps from one on. No step crosses any of the rising `ends`, of which the last is the epoch's.

    >>> [tuple(part) for part in cut_steps(Schedule((0, 12), (2, 4)), steps_before=10, step=0, position=0, ends=[9])]
    [(0, 0, 4, 2), (2, 4, 9, 4)]
    """
    parts = []
    for end in ends:
        while position < end:
            size, steps = schedule.size_at(steps_before + step), schedule.steps_until_change(steps_before + step)
            parts.append(EqualSteps(step, position, min(end, position + steps * size) if steps else end, size))
            step, position = step + parts[-1].steps, parts[-1].stop
    return parts


def steps_given(steps: Sequence[EqualSteps], drop_last: bool) -> int:
    return steps[-1].step + steps[-1].full_steps if drop_last else step_count(steps)
