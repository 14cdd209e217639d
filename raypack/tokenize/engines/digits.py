"""The rule "each digit is a word of its own, then GPT-2's split", for an engine that has only GPT-2's split.

Cutting the text at every digit would be exact but slow. Without merges that hold an ASCII digit, such digits stay
single anyway, and the one difference left is that GPT-2's split takes the last of several spaces before a digit
away from the others. So the text is cut only there, and around numerals outside ASCII.
"""

import re
import unicodedata
from functools import cache
from typing import Any

import numpy as np

from raypack.core.ragged import BoolArray, Ragged
from raypack.tokenize.strings import code_points

BLOCK = 1 << 20
LAST_NUMERAL = 0x1FFFF

_EACH_DIGIT = {"type": "Digits", "individual_digits": True}
_ASCII_DIGIT = re.compile("[0-9]")
# The numerals of Unicode 15 to 17, which an older Python does not know: first code point and count.
_NEWER_NUMERALS = {0x116D0: 20, 0x16FF4: 3, 0x1D2C0: 20} | dict.fromkeys(
    (0x10D40, 0x11BF0, 0x11DE0, 0x11F50, 0x16130, 0x16D70, 0x1CCF0, 0x1E4F0, 0x1E5F1), 10
)


def take_digit_rule(spec: dict[str, Any]) -> bool:
    """Removes the rule from a parsed tokenizer.json, if it has it and `cut_at_digits` can stand for it."""
    steps, model = (spec.get("pre_tokenizer") or {}).get("pretokenizers", []), spec["model"]
    if len(steps) != 2 or steps[0] != _EACH_DIGIT or steps[1]["type"] != "ByteLevel":
        return False
    if spec.get("normalizer") or model.get("ignore_merges") or steps[1].get("add_prefix_space"):
        return False
    for token in spec["added_tokens"]:
        if token["rstrip"] or token["lstrip"] or len(_cuts(np.frombuffer(token["content"].encode(), np.uint8))):
            return False
    spec["pre_tokenizer"] = steps[1]
    model["merges"] = [merge for merge in model["merges"] if not _ASCII_DIGIT.search("".join(merge))]
    return True


def cut_at_digits(texts: Ragged) -> Ragged:
    """Cuts the texts into more pieces, without changing their bytes.

    >>> pieces = cut_at_digits(Ragged.from_lists(["a 1  23x²y".encode()], np.uint8))
    >>> [bytes(piece).decode() for piece in pieces.tolist()]
    ['a 1  ', '23x', '²', 'y']
    """
    # Blocks overlap by a character, and keep the working memory small for a long document.
    cuts = [start + _cuts(texts.values[start : start + BLOCK + 4]) for start in range(0, len(texts.values), BLOCK)]
    offsets = np.sort(np.concatenate([texts.offsets, *cuts]))
    return Ragged(texts.values, offsets[np.append(True, offsets[1:] > offsets[:-1])])


def _cuts(data: np.ndarray) -> np.ndarray:
    # As signed bytes, all that may be part of white space is at most 32. A needless cut before a digit is harmless.
    blank = data.view(np.int8) <= 32
    spaced = np.flatnonzero((data[2:] - 48 < 10) & blank[1:-1] & blank[:-2]) + 2
    starts = np.flatnonzero(data >= 0xC0)
    if len(starts) == 0:
        return spaced
    codes, sizes = code_points(data, starts)
    numeral = _numerals().take(codes, mode="clip") & (starts + sizes <= len(data))
    return np.concatenate([spaced, starts[numeral], starts[numeral] + sizes[numeral]])


@cache
def _numerals() -> BoolArray:
    """A table that marks the numerals by code point. The last entry, false, stands for all that are higher."""
    table = np.zeros(LAST_NUMERAL + 2, dtype=bool)
    numeric = filter(str.isnumeric, map(chr, range(128, LAST_NUMERAL + 1)))
    table[[ord(character) for character in numeric if unicodedata.category(character)[0] == "N"]] = True
    for first, count in _NEWER_NUMERALS.items():
        table[first : first + count] = True
    return table
