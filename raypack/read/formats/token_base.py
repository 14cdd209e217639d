"""What the formats that hold only token ids share."""

from typing import Any

import numpy as np

from raypack.config.formats import TOKEN_COLUMN
from raypack.core.chunk import RecordColumn, Wanted
from raypack.core.ragged import Int64Array, Ragged
from raypack.errors import InputError
from raypack.read.formats.base import CutPoints, FileFormat, Fragment
from raypack.read.formats.columns import Parsed
from raypack.read.inputs import InputSource, name_of
from raypack.read.reader import FileReader


class TokenFormat(FileFormat[Ragged]):
    """A file of integers that is cut by byte range. A fragment holds its documents' ids as they are stored."""

    compressible = False
    cuttable = True

    def cut_points(self, reader: FileReader, source: InputSource) -> CutPoints:
        return True

    def fragment(self, places: Int64Array, documents: Ragged) -> Fragment[Ragged]:
        return Fragment(places, documents, documents.values.nbytes, self.wording)

    def parse(self, fragment: Fragment[Ragged], wanted: Wanted) -> Parsed:
        if "record" in wanted.values():  # for input.map
            return Parsed({name: [{TOKEN_COLUMN: ids} for ids in fragment.content.tolist()] for name in wanted})
        for name, how in wanted.items():
            if how == "text" or (name != TOKEN_COLUMN and how != "optional"):
                raise InputError(
                    f"{name_of(fragment.file_set)} holds only token ids, in the column {TOKEN_COLUMN}, and the job "
                    f"reads {name!r}{' as text' if how == 'text' else ''}. "
                    f"Set fields: {{{TOKEN_COLUMN}: {{kind: tokens}}}}."
                )
        absent: RecordColumn = [None] * len(fragment.places)
        return Parsed({name: fragment.content.to_arrow() if name == TOKEN_COLUMN else absent for name in wanted})

    def hash(self, hasher: Any, fragment: Fragment[Ragged], columns: list[RecordColumn] | None) -> None:
        hasher.update(fragment.content.offsets.data)
        hasher.update(np.ascontiguousarray(fragment.content.values).data)


class StoredArray:
    """An array that lies in a file, and is read a slice at a time."""

    def __init__(self, reader: FileReader, start: int, dtype: np.dtype | str, count: int) -> None:
        self._reader, self.start, self.dtype, self._count = reader, start, np.dtype(dtype), count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])

    @property
    def end(self) -> int:
        """The byte after its last."""
        return self.start + self._count * self.dtype.itemsize

    def read(self, first: int, stop: int) -> np.ndarray:
        """Reads a range of ids in this machine's byte order. As with a slice, `stop` may lie past the end."""
        size = self.dtype.itemsize
        data = self._reader.at(self.start + first * size, (min(stop, self._count) - first) * size)
        return np.frombuffer(data, self.dtype).astype(self.dtype.newbyteorder("="), copy=False)
