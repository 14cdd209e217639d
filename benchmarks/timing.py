"""Timing of functions within one process."""

import statistics
import time
from collections.abc import Callable, Iterable


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def medians_in_turns(works: Iterable[Callable[[], object]], runs: int, warm_ups: int = 0) -> list[float]:
    """Gives each function's median seconds. They take turns, so a change in the machine's speed affects them alike."""
    works = list(works)
    rounds = [[seconds(work) for work in works] for _ in range(warm_ups + runs)]
    return [statistics.median(times) for times in zip(*rounds[warm_ups:], strict=True)]
