"""What every format shares: column names, parsed columns, and Arrow strings built from buffers.

`pa.array` imports pandas, which costs a preview a third of its time.
"""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from raypack.core.chunk import RecordColumn
from raypack.core.ragged import offsets_of
from raypack.errors import InputError

LIST_HINT = "; messages need a field of kind: chat, and ids one of kind: tokens"


@dataclass
class Parsed:
    """The columns of some records, by the names that the file gives them. A bad record holds a filler."""

    columns: dict[str, RecordColumn] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)  # why, by the record's index
    lacking: set[str] = field(default_factory=set)  # needed keys that none of these JSON objects has
    culprits: dict[int, str] = field(default_factory=dict)  # which of several aligned files a fault is in
    semicolons: bool = False  # they are from a CSV of the kind that has decimal commas


def their_name(ours: str, rename: dict[str, str]) -> str:
    """What a source calls a column.

    >>> their_name("meta.body", {"info": "meta"})
    'info.body'
    """
    for file_name, renamed in sorted(rename.items(), key=lambda pair: -len(pair[1])):
        if ours == renamed or ours.startswith(f"{renamed}."):
            return file_name + ours[len(renamed) :]
    return ours


def splits(name: str) -> list[tuple[str, str]]:
    """The ways to read a name as a column and a path within it, longest column first.

    >>> splits("a.b.c")
    [('a.b.c', ''), ('a.b', 'c'), ('a', 'b.c')]
    """
    parts = name.split(".")
    return [(".".join(parts[:count]), ".".join(parts[count:])) for count in range(len(parts), 0, -1)]


def missing_column(where: str, name: str, present: Iterable[str], hint: str = "") -> InputError:
    names = list(dict.fromkeys(column[:60] for column in present))
    shown = ", ".join(map(repr, names[:30])) + (f" and {len(names) - 30:,} more" if len(names) > 30 else "")
    by_case = {column.casefold(): column for column in names[:1000]}
    near = difflib.get_close_matches(name.casefold(), by_case, n=1)
    guess = f" Did you mean {by_case[near[0]]!r}?" if near else ""
    return InputError(
        f"{where} has no column {name!r}. Its columns are: {shown or 'none'}.{guess}{hint}\n"
        "Set the field's column, or input.rename: {theirs: ours}. If it is optional, give it a value in input.defaults."
    )


def strings(values: Sequence[bytes | memoryview | None]) -> pa.Array:
    """A large_string array of values that are known to be UTF-8."""
    filled = [value for value in values if value is not None]
    lengths = np.fromiter(map(len, filled), np.int64, len(filled))
    validity = None
    if len(filled) < len(values):
        valid = np.array([value is not None for value in values], bool)
        validity = pa.py_buffer(np.packbits(valid, bitorder="little"))
        offsets = offsets_of(lengths)[offsets_of(valid)]
    else:
        offsets = offsets_of(lengths)
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(b"".join(filled))]
    return pa.Array.from_buffers(pa.large_string(), len(values), buffers)


def joined(parts: list[RecordColumn], is_text: bool) -> RecordColumn:
    """One column from many. Files whose types differ give Python values, which lose nothing."""
    if not parts:
        return strings([]) if is_text else []
    kind = getattr(parts[0], "type", None)
    if all(isinstance(part, pa.Array) and part.type == kind for part in parts):
        return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)
    return [value for part in parts for value in (part if isinstance(part, list) else part.to_pylist())]
