"""A config as a Ray Dataset. chain.py shows the whole flow."""

from raypack.pipeline.lazy import dataset
from raypack.pipeline.write import run

__all__ = ["dataset", "run"]
