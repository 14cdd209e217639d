"""Error messages for a job that would lose most of its input, or cannot run as it is asked to."""

import contextlib
from collections.abc import Iterator, Sequence

from raypack.config import Config
from raypack.core.account import Counts
from raypack.core.chunk import BadRecord
from raypack.errors import ConfigError, InputError

MOST_NAMED = 3


def refuse_dedup(config: Config, what: str) -> None:
    if getattr(config, "dedup", False):
        raise ConfigError(
            f"dedup has to read the whole input before the first row, and {what} makes rows as they are read. "
            "Write the dataset with raypack.run."
        )


def nothing_to_write(counts: Counts) -> InputError:
    fates = [*counts.records_dropped.items(), ("held out", counts.records_held_out)]
    reasons = "".join(f"; {reason}: {count:,}" for reason, count in fates if count)
    return InputError(f"The input gives no rows. Records read: {counts.records_read:,}{reasons}.")


@contextlib.contextmanager
def naming_skipped(skipped: Sequence[BadRecord]) -> Iterator[None]:
    """Adds the first skipped records to such an error."""
    try:
        yield
    except InputError as error:
        raise type(error)("\n".join([str(error), *map(str, skipped[:MOST_NAMED])])) from None
