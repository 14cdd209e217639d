"""Checks that a job which reads a chunk twice finds the same records both times."""

from raypack.core.chunk import Origin
from raypack.errors import InputError
from raypack.read.reader import changed_while_running
from raypack.select.checksums import difference


def require_same_reading(origin: Origin, earlier: str | None, purpose: str) -> None:
    """`earlier` is the chunk's checksum from when it was read for that purpose."""
    changed = difference(earlier, origin.checksum)
    if changed == "inputs":
        raise changed_while_running(origin.label)
    if changed == "map":
        raise InputError(
            f"{origin.source}.map gave two answers for the records of {origin.label}, which were first read {purpose}. "
            "Its result must depend on the record alone: no memory of earlier records, no clock, no unseeded chance."
        )
