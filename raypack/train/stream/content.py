"""Checks that a raw stream's input is still the same, without reading all of it."""

from itertools import accumulate

import numpy as np
import xxhash

from raypack import files
from raypack.errors import InputError
from raypack.read import InputFile, changed_since_listed
from raypack.read.reader import FileReader

SAMPLES, SAMPLE_BYTES = 256, 2**18
MOST_WHOLE_FILES = 1024


def content_checksum(listed: list[InputFile]) -> tuple[str, bool]:
    """A hash of all the bytes, or of evenly spread samples of a large input; and whether it is of all."""
    starts = [0, *accumulate(file.size for file in listed)]
    whole = starts[-1] <= SAMPLES * SAMPLE_BYTES and len(listed) <= MOST_WHOLE_FILES
    parts = [(file, 0, file.size) for file in listed]
    if not whole:
        places = [starts[-1] * number // SAMPLES for number in range(SAMPLES)]
        owners = np.minimum(np.searchsorted(starts, places, side="right"), len(listed)) - 1
        parts = [
            (listed[owner], place - starts[owner], SAMPLE_BYTES) for owner, place in zip(owners, places, strict=True)
        ]

    def hashed(part: tuple[InputFile, int, int]) -> bytes:
        with FileReader(part[0]) as reader:
            reader.wanted_end = 0
            return xxhash.xxh3_128_digest(reader.at(*part[1:]))

    return xxhash.xxh3_128_hexdigest(b"".join(files.side_by_side(listed[0].location, hashed, parts))), whole


class InputWatch:
    """Notices files that are written to while they are streamed."""

    def __init__(self, listed: list[InputFile]) -> None:
        self._listed = listed
        self.checksum, self.whole = content_checksum(listed)

    def check(self, read: list[InputFile]) -> None:
        if not (touched := changed_since_listed(read)):
            return
        # Samples cannot clear a file that is known to have been written to.
        written = not self.whole and any(file.is_dated for file in touched)
        if written or content_checksum(self._listed)[0] != self.checksum:
            raise InputError(f"{touched[0].name} changed while it was being streamed. Start again when it is complete.")
