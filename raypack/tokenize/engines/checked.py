"""A fast engine that hands the reference any text with a character on which the two differ.

Engines are built with different releases of Unicode, so they class, strip or normalize a few characters differently.
Which ones depends on the tokenizer and on the installed releases. So they are compared on every character
when a job first meets it.
"""

import mmap
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from raypack.core.ragged import Int64Array, Ragged
from raypack.tokenize.engines.engine import Engine, redone
from raypack.tokenize.strings import bytes_of, strings

_SAME, _DIFFERENT, _UNTRIED = range(3)


def in_contexts(character: str) -> str:
    """Puts a character at both ends of a text, alone, doubled, and beside letters, digits, a contraction, a ligature
    and accents.
    """
    return "@a@b @ e@'s 1@@\n\ufb01@ o\u0301@\u0323 .@".replace("@", character)


def differing(fast: Engine, reference: Engine, code_points: Iterable[int]) -> Int64Array:
    """The characters among these for which the engines give different ids."""
    codes = np.fromiter(code_points, np.int64)
    texts = strings([in_contexts(chr(code)) for code in codes.tolist()])
    actual, expected = fast.encode(texts), reference.encode(texts)
    if np.array_equal(actual.offsets, expected.offsets) and np.array_equal(actual.values, expected.values):
        return codes[:0]
    return codes[[one != other for one, other in zip(actual.tolist(), expected.tolist(), strict=True)]]


class CheckedEngine:
    """Wraps a fast engine. ASCII is not its concern, since an engine that differs there is never chosen."""

    def __init__(self, fast: Engine, reference: Engine) -> None:
        self.fast, self._reference = fast, reference
        self._verdicts = np.frombuffer(mmap.mmap(-1, 0x110000), np.uint8)  # forked workers share this memory
        self._verdicts[:] = _UNTRIED

    def encode(self, texts: pa.Array) -> Ragged:
        ids, data = self.fast.encode(texts), bytes_of(texts)
        if data.values.max(initial=0) < 0x80:
            return ids
        codes = np.frombuffer(data.values[data.values >= 0x80].tobytes().decode().encode("utf-32-le"), "<u4")
        if not (verdicts := self._verdicts.take(codes)).any():
            return ids
        untried = np.unique(codes[verdicts == _UNTRIED])
        different = differing(self.fast, self._reference, untried.tolist())
        self._verdicts[untried] = np.where(np.isin(untried, different), _DIFFERENT, _SAME)
        places = np.flatnonzero(data.values >= 0xC0)[self._verdicts.take(codes) == _DIFFERENT]
        return redone(ids, texts, np.searchsorted(data.offsets, places, side="right") - 1, self._reference)
