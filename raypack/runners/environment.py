"""Finds out about the cluster and the machine's CPUs without importing Ray."""

import contextlib
import logging
import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from raypack import files
from raypack.errors import ConfigError

log = logging.getLogger(__name__)

OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
SHARED = "a URI such as s3://bucket/folder, or an absolute path that every node mounts"


def cluster_address() -> str | None:
    address = os.environ.get("RAY_ADDRESS", "")
    return None if address in ("", "local") else address


def mention_started_cluster() -> None:
    """`ray start` leaves its address in a file, where `ray.init()` would find it. raypack joins only when told to."""
    parent = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    with contextlib.suppress(OSError):
        if not os.environ.get("RAY_ADDRESS"):
            log.warning(
                "`ray start` has been run here for a cluster at %s, which this job does not use. Set RAY_ADDRESS=auto "
                "to join it, or RAY_ADDRESS=local to go without this message.",
                Path(parent, "ray", "ray_current_cluster").read_text(errors="replace").strip(),
            )


def usable_cpus() -> int:
    """The CPUs that this process may run on, within its container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([cpus, *_cpu_quotas()])))


def _cpu_quotas() -> Iterator[float]:
    """Those of this process's cgroup and of the groups above it. A container may see only its own, as the root."""
    for line in _words_of(OWN_CGROUPS, "\n"):
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mounts = [CGROUP_ROOT / controllers, CGROUP_ROOT / "cpu"] if controllers else [CGROUP_ROOT]
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # version 1, or 2
        group = Path(path.lstrip("/"))
        for mount, folder in product(mounts, [group, *group.parents]):
            words = [word for name in names for word in _words_of(mount / folder / name)]
            if len(words) == 2 and words[0].isdecimal():  # no quota is "max" or -1
                yield int(words[0]) / int(words[1])


def _words_of(file: Path, separator: str | None = None) -> list[str]:
    """Nothing for a file that is absent or unreadable."""
    try:
        return list(filter(None, file.read_text(errors="replace").split(separator)))
    except OSError:
        return []


def shared_path(location: str | os.PathLike[str], key: str = "The path") -> str:
    """Gives an output path or URI in a form that means the same on every worker. `key` names it in the error.

    Under `ray job submit` a relative path is refused: it is in a temporary folder, so the result would be lost.
    """
    location = os.fspath(location)
    submitted = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    if submitted and not files.is_uri(location) and not location.startswith(("/", "~")):
        raise ConfigError(
            f"{key} is the relative path {location}. Under `ray job submit` that is a temporary folder on each node, "
            f"and the result would be lost. Use {SHARED}."
        )
    return files.absolute(location)
