"""Finds out about the cluster and the machine's CPUs without importing Ray."""

import contextlib
import logging
import os
from pathlib import Path

from raypack import files
from raypack.errors import ConfigError

log = logging.getLogger(__name__)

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
    import loky

    return loky.cpu_count()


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
