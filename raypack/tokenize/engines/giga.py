"""gigatoken, taught to load two kinds of byte-level tokenizer that it refuses. SmolLM2's is both.

- A vocabulary that lacks some bytes gets a stand-in for each: an id past the real ones. The reference leaves such
  a byte out and merges across the gap, so text in which a stand-in turns up goes to the reference.
- A rule that makes each digit a word of its own is applied here, in digits.py.
"""

from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from raypack.core.memory import release_freed
from raypack.core.ragged import Ragged, offsets_of
from raypack.tokenize.engines.digits import cut_at_digits, take_digit_rule
from raypack.tokenize.engines.engine import Engine, Specials, redone
from raypack.tokenize.strings import bytes_of, strings_of
from raypack.tokenize.watchdog import resident_bytes

# gigatoken remembers every word that it has met, without limit, so it is loaded afresh once the process has grown
# by this much. The ids do not depend on when that is.
MOST_GROWTH_BYTES = 512 << 20
BYTES_KEPT_PER_BYTE = 4  # at worst; stands in for the process's size where that cannot be read
SHORT_TEXT_BYTES = 2048  # for longer texts, a call each is faster than a batch
TEXTS_BEFORE_BATCHES = 50_000  # short ones; batches need awkward, whose import takes as long as so many calls
MOST_STAND_INS = 32  # with more, ordinary text would go to the reference, and the probe would prove little


class GigatokenEngine:
    """The engine that runs a BPE tokenizer on gigatoken."""

    def __init__(self, definition: bytes, specials: Specials, reference: Engine) -> None:
        spec = msgspec.json.decode(definition)
        added = spec.get("added_tokens") or []
        self._reference = reference
        self._first_stand_in = 1 + max([*spec["model"]["vocab"].values(), *(token["id"] for token in added)])
        spec["added_tokens"] = [token for token in added if specials == "token" or not token["special"]]
        self._cuts_digits = take_digit_rule(spec)
        self._has_stand_ins = _fill_bytes(spec, self._first_stand_in)
        self._definition = msgspec.json.encode(spec | {"padding": None, "truncation": None})
        self._texts_seen = 0
        self._load()

    def _load(self) -> None:
        import gigatoken

        self._tokenizer = gigatoken.Tokenizer.from_json(self._definition)
        self._bytes_seen = 0
        self._size_at_load = self._size()

    def _size(self) -> int:
        """The memory that the engine holds.

        It leaves out Arrow's pool, which a large chunk alone may fill past the limit.
        """
        resident = resident_bytes()
        return resident - pa.default_memory_pool().max_memory() if resident else self._bytes_seen * BYTES_KEPT_PER_BYTE

    def _forget(self) -> None:
        del self._tokenizer
        release_freed()  # or it would count as part of the process's size at the next load
        self._load()

    def encode(self, texts: pa.Array) -> Ragged:
        data = bytes_of(texts)
        if not self._cuts_digits:
            return self._encode(data)
        pieces = cut_at_digits(data)
        ids = self._encode(pieces)
        return Ragged(ids.values, ids.offsets[np.searchsorted(pieces.offsets, data.offsets)])

    def _encode(self, data: Ragged) -> Ragged:
        if self._size() - self._size_at_load > MOST_GROWTH_BYTES:
            self._forget()
        self._bytes_seen += len(data.values)
        short = len(data.values) < SHORT_TEXT_BYTES * len(data)
        self._texts_seen += short * len(data)
        ids = self._batch(data) if short and self._texts_seen > TEXTS_BEFORE_BATCHES else self._one_by_one(data)
        if self._has_stand_ins and ids.values.max(initial=0) >= self._first_stand_in:
            owners = np.searchsorted(ids.offsets, np.flatnonzero(ids.values >= self._first_stand_in), side="right") - 1
            return redone(ids, strings_of(data), owners, self._reference)
        return ids

    def _one_by_one(self, data: Ragged) -> Ragged:
        encode, view = self._tokenizer.backend.encode, data.values.data
        arrays = [encode(bytes(view[start:stop])) for start, stop in pairwise(data.offsets.tolist())]
        values = np.concatenate([np.zeros(0, np.uint32), *arrays])
        return Ragged(values.view(np.int32), offsets_of(list(map(len, arrays))))

    def _batch(self, data: Ragged) -> Ragged:
        import awkward as ak

        characters = ak.contents.NumpyArray(data.values, parameters={"__array__": "char"})
        layout = ak.contents.ListOffsetArray(
            ak.index.Index64(data.offsets), characters, parameters={"__array__": "string"}
        )
        encoded = self._tokenizer.encode_batch(ak.Array(layout), parallel=False).layout
        return Ragged(encoded.content.data.view(np.int32), np.asarray(encoded.offsets.data, dtype=np.int64))


def _fill_bytes(spec: dict[str, Any], first_id: int) -> bool:
    """Adds the bytes that a byte-level vocabulary lacks, and says whether there were any."""
    if spec["model"].get("byte_fallback"):
        return False
    # Byte-level vocabularies spell printable Latin-1 bytes as themselves, and the other 68 from U+0100 on.
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 256 + 68)])
    missing = [symbol for symbol in alphabet if symbol not in spec["model"]["vocab"]]
    if len(missing) > MOST_STAND_INS:
        raise ValueError(f"its vocabulary lacks {len(missing)} bytes")
    spec["model"]["vocab"] |= {symbol: first_id + number for number, symbol in enumerate(missing)}
    return bool(missing)
