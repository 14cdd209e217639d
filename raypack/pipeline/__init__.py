"""The runners, and the commands that run a job's stages on them. Importing this package loads no Ray."""

from typing import Any

from raypack.pipeline.write import run

__all__ = ["dataset", "run"]


def __getattr__(name: str) -> Any:
    if name != "dataset":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from raypack.pipeline.lazy import dataset

    return dataset
