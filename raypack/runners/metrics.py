"""Counters that Ray exports to Prometheus. This module does not import Ray, and does nothing until Ray is running."""

import sys
from functools import cache
from typing import Any, NamedTuple

from raypack import files


class Metric(NamedTuple):
    """A counter, which Prometheus shows as `ray_raypack_<name>_total`."""

    name: str
    description: str

    def add(self, amount: float, **labels: str) -> None:
        """Adds to the counter. Every call for one metric must give the same label names."""
        if amount > 0 and ray_is_running():
            _counter(self, tuple(sorted(labels))).inc(float(amount), labels)


def ray_is_running() -> bool:
    """Whether this process is the driver or a worker of a Ray."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def dataset_label(location: str | None) -> str:
    """The name under which a dataset appears in metrics and in Ray's dashboard, which is the name of its folder.

    >>> dataset_label("s3://key:secret@bucket/data/web/?region=eu-west-1"), dataset_label(None)
    ('web', 'raypack')
    """
    if location is None:
        return "raypack"
    return files.split_options(files.redact(files.absolute(location)))[0].rstrip("/").rpartition("/")[2]


@cache
def _counter(metric: Metric, label_names: tuple[str, ...]) -> Any:
    from ray.util.metrics import Counter

    return Counter(f"raypack_{metric.name}", metric.description, label_names)
