"""Folded text, which has no white space, one case and one Unicode form. A search compares only that.

Decoding a shard and folding the result would take several times as long as writing it did. So each token is folded
once, and a compiled loop joins the results.
"""

import unicodedata
from functools import cache
from typing import Any

import numpy as np

from raypack.core.compiled import compiled
from raypack.core.ragged import Ragged, offsets_of
from raypack.tokenize import Tokenizer

FOLDED_CODE_POINTS = 0x20000  # no later one has another case


def fold(text: str) -> bytes:
    """Gives a text in the form in which it is compared.

    >>> fold("Die  Stra\\u00dfe\\n") == fold("DIE STRASSE") == b"diestrasse"
    True
    """
    joined = "".join(text.casefold().split())
    if joined.isascii():
        return joined.encode()
    # Each character is decomposed alone, since a token's neighbours are not known when it is folded.
    return "".join(map(_decomposed, joined)).encode(errors="replace")


def _decomposed(character: str) -> str:
    return unicodedata.normalize("NFD", character) if ord(character) < FOLDED_CODE_POINTS else character


def joined_bytes(parts: list[bytes]) -> Ragged:
    return Ragged(np.frombuffer(b"".join(parts), np.uint8), offsets_of(list(map(len, parts))))


@cache
def _folded_characters() -> Ragged:
    return joined_bytes([fold(chr(code_point)) for code_point in range(FOLDED_CODE_POINTS)])


class FoldedTokens:
    """A tokenizer's tokens as folded text. A token that holds part of a character keeps its bytes as they are."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        spellings = [*tokenizer.spellings(), b"\xff"]  # the last stands for any id outside the vocabulary
        texts = [spelling.decode(errors="replace") for spelling in spellings]
        self._is_partial = np.array([text.encode() != raw for text, raw in zip(texts, spellings, strict=True)])
        self._bytes = joined_bytes(
            [
                raw if partial else fold(text)
                for raw, text, partial in zip(spellings, texts, self._is_partial, strict=True)
            ]
        )
        self._characters = _folded_characters()

    def text_of(self, ids: Ragged) -> Ragged:
        """Each sequence's folded text, as bytes."""
        tables = (
            self._is_partial,
            self._bytes.values,
            self._bytes.offsets,
            self._characters.values,
            self._characters.offsets,
        )
        text, offsets = np.empty(4 * len(ids.values) + 1024, np.uint8), np.zeros(len(ids) + 1, np.int64)
        while not compiled(_join)(np.array(ids.values, np.int32, copy=None), ids.offsets, *tables, text, offsets):
            text = np.empty(2 * len(text), np.uint8)
        return Ragged(text[: offsets[-1]], offsets)


def _join(
    ids: Any, edges: Any, is_partial: Any, data: Any, starts: Any, folded: Any, folded_starts: Any, text: Any, ends: Any
) -> bool:
    """Fills `text`, and `ends` with where each sequence's text ends. Gives False if `text` is too small."""
    size = code_point = missing = character_start = 0
    for sequence in range(len(edges) - 1):
        for index in range(edges[sequence], edges[sequence + 1]):
            token = min(np.uint32(ids[index]), np.uint32(len(is_partial) - 1))
            start, stop = starts[token], starts[token + 1]
            if size + 16 * (stop - start) > len(text):
                return False
            if not is_partial[token]:
                for place in range(start, stop):
                    text[np.uint64(size)] = data[np.uint64(place)]
                    size += 1
                missing = 0
                continue
            for byte in data[start:stop]:
                if byte & 0xC0 == 0x80:  # in UTF-8, it continues a character
                    code_point, missing = code_point << 6 | byte & 0x3F, missing - 1
                else:
                    missing = 0 if byte < 0x80 else 1 if byte < 0xE0 else 2 if byte < 0xF0 else 3
                    code_point, character_start = byte & (0x3F >> missing if missing else 0x7F), size
                text[size] = byte
                size += 1
                if missing == 0 and code_point < len(folded_starts) - 1:  # the character is whole, and is replaced
                    size = character_start
                    for place in range(folded_starts[code_point], folded_starts[code_point + 1]):
                        text[size] = folded[place]
                        size += 1
        ends[sequence + 1] = size
    return True
