"""The reference's ids, with each distinct word tokenized once. For tokenizers such as BERT's, T5's and XLM-R's.

A *word* here is a stretch of text with the white space before it. It ends only after a character at which the reference
has shown that the two sides do not touch, or before one that BERT sets apart.
"""

import re
import string
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from raypack.core.ragged import BoolArray, Int64Array, Ragged, as_arrow, as_numpy, offsets_of
from raypack.tokenize.engines.engine import Engine
from raypack.tokenize.strings import bytes_of, code_points, strings, strings_of

MOST_WORDS = 1 << 20  # about 200 MB; then the table starts afresh
LONGEST_WORD = 100  # in bytes; a longer one will hardly come again
BLANKS = " \n\t"

_BY_CHARACTER = {"BertNormalizer", "Precompiled", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Lowercase", "StripAccents"}
_WITHIN_BLANKS = [{"Regex": " {2,}"}, {"Regex": r"\s+"}, {"Regex": r"\s{2,}|[\n\r\t]"}]
_AT_BLANKS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_UNTRIED, _ENDS_WORDS, _JOINS = range(3)


def goes_by_word(spec: Mapping[str, Any]) -> bool:
    """Whether no rule of a parsed tokenizer.json looks from one word into the next."""

    def steps(section: str, key: str) -> list[dict[str, Any]]:
        return (spec[section].get(key) or [spec[section]]) if spec.get(section) else []

    def normalizes_apart(step: dict[str, Any]) -> bool:
        if step.get("type") == "Replace":
            return step["pattern"] in _WITHIN_BLANKS or bool(re.fullmatch(r"\S+", step["pattern"].get("String", "")))
        return step.get("type") in {*_BY_CHARACTER, "Strip"}

    def splits(step: dict[str, Any]) -> bool:
        if step.get("type") == "Metaspace":
            return step.get("split", True) and step.get("prepend_scheme", "always") == "always"
        return step.get("type") in _AT_BLANKS

    splitters = steps("pre_tokenizer", "pretokenizers")
    return (
        bool(splitters)
        and all(map(splits, splitters))
        and all(map(normalizes_apart, steps("normalizer", "normalizers")))
        and not any(token["rstrip"] or re.search(r"\s", token["content"]) for token in spec.get("added_tokens") or [])
    )


def _set_apart(spec: Mapping[str, Any]) -> BoolArray:
    """By first byte: characters that BERT's rules make words of their own, and that no added token holds."""
    apart, normalizer = np.zeros(256, bool), spec.get("normalizer") or {}
    if (spec["pre_tokenizer"].get("type"), normalizer.get("type")) == ("BertPreTokenizer", "BertNormalizer"):
        apart[list(string.punctuation.encode())] = True
        apart[0xE5:0xEA] = normalizer["handle_chinese_chars"]  # U+5000 to U+9FFF
        for token in spec.get("added_tokens") or []:
            apart[list(token["content"].encode())] = False
            # These look at what follows them, or may be normalized to other bytes.
            if token["single_word"] or (token["normalized"] and not token["content"].isascii()):
                return np.zeros(256, bool)
    return apart


class ByWord:
    def __init__(self, definition: bytes, reference: Engine) -> None:
        self._reference, self._apart = reference, _set_apart(msgspec.json.decode(definition))
        self._ids: dict[bytes, bytes] = {}
        self._characters = np.full(0x110000, _UNTRIED, np.int8)

    def encode(self, texts: pa.Array) -> Ragged:
        data = bytes_of(texts)
        starts = np.zeros(len(data.values) + 1, bool)
        starts[data.offsets] = starts[self._word_ends(data.values)] = True
        if self._apart.any():
            starts[:-1] |= self._apart.take(data.values)
        words = Ragged(data.values, np.flatnonzero(starts))
        coded = strings_of(words).dictionary_encode()
        ids = self._look_up(coded.dictionary).take(as_numpy(coded.indices))
        return Ragged(ids.values, ids.offsets[np.searchsorted(words.offsets, data.offsets)])

    def _look_up(self, distinct: pa.Array) -> Ragged:
        if len(self._ids) > MOST_WORDS:
            self._ids.clear()
        words = distinct.view(pa.large_binary()).to_pylist()
        found: list[Any] = list(map(self._ids.get, words))
        if new := [index for index, ids in enumerate(found) if ids is None]:
            made = self._reference.encode(distinct.take(as_arrow(np.array(new))))
            values, edges = made.values.tobytes(), (4 * made.offsets).tolist()
            for index, start, stop in zip(new, edges, edges[1:], strict=False):
                found[index] = values[start:stop]
                if len(words[index]) <= LONGEST_WORD:
                    self._ids[words[index]] = found[index]
        return Ragged(np.frombuffer(b"".join(found), np.int32), offsets_of(list(map(len, found))) // 4)

    def _word_ends(self, data: np.ndarray) -> Int64Array:
        blank = np.logical_or.reduce([data == byte for byte in BLANKS.encode()])
        ends = np.flatnonzero(blank[1:] & ~blank[:-1]) + 1
        last = data[ends - 1].astype(np.int32)
        if (wide := np.flatnonzero(last > 127)).size:
            leads = ends[wide] - 2
            for _ in range(2):
                leads -= data[leads] < 0xC0
            last[wide] = code_points(data, leads)[0]
        if (untried := np.unique(last[self._characters[last] == _UNTRIED])).size:
            self._characters[untried] = np.where(self._end_words(list(map(chr, untried))), _ENDS_WORDS, _JOINS)
        return ends[self._characters[last] == _ENDS_WORDS]

    def _end_words(self, characters: list[str]) -> Any:
        """Not, for one, a character that the normalizer removes or turns into a space: blanks would meet across it."""
        sides = [(f"a{gap}{own}", f"{blank}b") for own in characters for gap in ("", " ", "\xa0") for blank in BLANKS]
        ids = self._reference.encode(strings([text for left, right in sides for text in (left + right, left, right)]))
        same = [ids[at].tolist() == ids[at + 1].tolist() + ids[at + 2].tolist() for at in range(0, len(ids), 3)]
        return np.reshape(same, (len(characters), -1)).all(axis=1)
