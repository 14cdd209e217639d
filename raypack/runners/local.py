"""The stages as a loop in this process."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from raypack.errors import ConfigError
from raypack.job.stages import Stage, ToTensors


def in_process(payloads: Iterable[Any], stages: list[Stage]) -> Iterator[Any]:
    """What the last stage gives. Each chunk passes all the stages before the next is read."""
    results = iter(payloads)
    for stage in stages:
        results = chain.from_iterable(map(stage, results))
    return results


class LocalRunner:
    """The runner that does all the work in this process."""

    def require_visible(self, checks: Mapping[str, Callable[[], object]]) -> None:
        """There is no other node that could lack a path."""

    def results(self, tasks: Sequence[Any], stages: list[Stage]) -> Generator[Any, None, None]:
        yield from in_process(tasks, list(map(on_local_device, stages)))


def on_local_device(stage: Stage) -> Stage:
    if not isinstance(stage.function, ToTensors) or stage.function.settings.device == "cpu":
        return stage
    import torch

    if torch.cuda.is_available():
        return Stage(stage.name, stage.function.on("cuda"))
    if stage.function.settings.device == "cuda":
        raise ConfigError(
            "transform.device is cuda, but torch finds no CUDA device here. Install a CUDA build of torch, or set "
            "transform.device to auto or cpu."
        )
    return stage
