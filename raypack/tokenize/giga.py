"""gigatoken, taught to load two kinds of byte-level tokenizer that it refuses.

Both rest on stand-ins: ids past the real vocabulary that never leave this module.

- A vocabulary that lacks some bytes gets a stand-in for each. The reference leaves such a byte out and merges
  across the gap, so a text in which one turns up goes to the reference.
- A rule that makes each digit a word of its own becomes an added token for each digit, which splits the text
  in the same way. A digit that takes several ids gets a stand-in, later replaced by them.
"""

import unicodedata
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from raypack.ragged import Ragged, offsets_of
from raypack.tokenize.engine import Engine, Specials
from raypack.tokenize.strings import bytes_of, strings, strings_of

# gigatoken remembers every word that it has met, without limit, so it is loaded afresh after this much text.
CACHE_LIFE_BYTES = 1 << 30

_EACH_DIGIT = {"type": "Digits", "individual_digits": True}
# Numerals that Unicode gained in versions 15 to 17, which an older Python does not know.
_NEWER_NUMERALS = (
    *((start, start + 10) for start in (0x10D40, 0x11BF0, 0x11DE0, 0x11F50, 0x16130, 0x16D70, 0x1CCF0)),
    *((start, start + 10) for start in (0x116D0, 0x116DA, 0x1E4F0, 0x1E5F1)),
    (0x16FF4, 0x16FF7),
    (0x1D2C0, 0x1D2D4),
)


class Giga:
    def __init__(self, definition: bytes, specials: Specials, reference: Callable[[], Engine]) -> None:
        spec = msgspec.json.decode(definition)
        self._reference = reference
        self._first_stand_in = 1 + max([*spec["model"]["vocab"].values(), *(t["id"] for t in spec["added_tokens"])])
        if specials == "text":
            spec["added_tokens"] = [token for token in spec["added_tokens"] if not token["special"]]
        self._digits = _digits_as_tokens(spec, self._first_stand_in)
        self._stand_ins = len(self._digits) + _fill_bytes(spec, self._first_stand_in + len(self._digits))
        self._definition = msgspec.json.encode(spec | {"padding": None, "truncation": None})
        self._digit_ids: Ragged | None = None
        self._load()

    def _load(self) -> None:
        import gigatoken

        self._tokenizer = gigatoken.Tokenizer.from_json(self._definition)
        self._bytes_seen = 0

    def encode(self, texts: pa.Array) -> Ragged:
        import awkward as ak

        if self._bytes_seen > CACHE_LIFE_BYTES:
            self._load()
        data = bytes_of(texts)
        self._bytes_seen += len(data.values)
        characters = ak.contents.NumpyArray(data.values, parameters={"__array__": "char"})
        layout = ak.contents.ListOffsetArray(
            ak.index.Index64(data.offsets), characters, parameters={"__array__": "string"}
        )
        encoded = self._tokenizer.encode_batch(ak.Array(layout), parallel=False).layout
        ids = Ragged(encoded.content.data.view(np.int32), np.asarray(encoded.offsets.data, dtype=np.int64))
        if self._stand_ins and ids.values.max(initial=0) >= self._first_stand_in:
            return self._without_stand_ins(ids, data)
        return ids

    def _without_stand_ins(self, ids: Ragged, data: Ragged) -> Ragged:
        places = np.flatnonzero(ids.values >= self._first_stand_in)
        which = ids.values[places] - self._first_stand_in
        is_digit = which < len(self._digits)
        gapped = np.unique(np.searchsorted(ids.offsets, places[~is_digit], side="right") - 1)
        if is_digit.any():
            if self._digit_ids is None:
                self._digit_ids = self._reference().encode(strings(self._digits))
            ids = _replace(ids, places[is_digit], self._digit_ids.take(which[is_digit]))
        if len(gapped):
            order = np.arange(len(ids))
            order[gapped] = len(ids) + np.arange(len(gapped))
            ids = Ragged.concat([ids, self._reference().encode(strings_of(data.take(gapped)))]).take(order)
        return ids


def _replace(ids: Ragged, places: np.ndarray, replacements: Ragged) -> Ragged:
    """The id at each place gives way to a sequence.

    >>> _replace(Ragged.from_lists([[1, 9], [9, 2]]), np.array([1, 2]), Ragged.from_lists([[3, 4], [5]])).tolist()
    [[1, 3, 4], [5, 2]]
    """
    edges = np.concatenate([[0], np.column_stack([places, places + 1]).ravel(), [len(ids.values)]])
    runs = Ragged.concat([Ragged(ids.values, edges), replacements])
    order = np.arange(len(edges) - 1)
    order[1::2] = len(order) + np.arange(len(places))
    growth = offsets_of(replacements.lengths - 1)
    return Ragged(runs.take(order).values, ids.offsets + growth[np.searchsorted(places, ids.offsets)])


def _digits_as_tokens(spec: dict[str, Any], first_id: int) -> list[str]:
    """Rewrites a rule that splits off each digit. Returns the digits that got stand-ins."""
    steps = (spec.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if len(steps) != 2 or steps[0] != _EACH_DIGIT or spec.get("normalizer"):
        return []
    spec["pre_tokenizer"] = steps[1]
    known = (code for code in range(128, 0x20000) if unicodedata.category(chr(code))[0] == "N")
    digits = list(map(chr, sorted({*known, *(code for span in _NEWER_NUMERALS for code in range(*span))})))
    ids = {digit: spec["model"]["vocab"][digit] for digit in "0123456789"}
    ids |= {digit: first_id + number for number, digit in enumerate(digits)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    spec["added_tokens"] += [{"id": token_id, "content": digit, **flags} for digit, token_id in ids.items()]
    return digits


def _fill_bytes(spec: dict[str, Any], first_id: int) -> int:
    """Adds the bytes that a byte-level vocabulary lacks. Returns how many."""
    if spec["model"].get("byte_fallback"):
        return 0
    # Byte-level vocabularies spell printable Latin-1 bytes as themselves, and the other 68 from U+0100 on.
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 256 + 68)])
    missing = [symbol for symbol in alphabet if symbol not in spec["model"]["vocab"]]
    spec["model"]["vocab"] |= {symbol: first_id + number for number, symbol in enumerate(missing)}
    return len(missing)
