"""What every engine offers, and how it treats text that spells a special token."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, Protocol

import numpy as np
import pyarrow as pa

from raypack.core.ragged import Int64Array, Ragged
from raypack.tokenize.strings import bytes_of, strings, strings_of

# text   no string is a special token
# token  a special token's own string is that token
# alias  only its alias is, so that one text can hold both a template's tokens and a user's spelling of them
Specials = Literal["text", "token", "alias"]

ALIAS_STEM = "5f1c9be7alias"


class Engine(Protocol):
    """The interface of a library that turns text into ids."""

    def encode(self, texts: pa.Array) -> Ragged:
        """The int32 ids, without markers, of a large_string array without nulls."""


class Codec(Engine, Protocol):
    """An engine that defines a tokenizer's ids, and can turn them back into text."""

    def decode(self, ids: list[int]) -> str: ...

    def vocabulary(self) -> dict[str, int]: ...


def redone(ids: Ragged, texts: pa.Array, chosen: Int64Array, reference: Engine) -> Ragged:
    """The ids, with the reference's in place of those of the chosen texts."""
    if not len(chosen := np.unique(chosen)):
        return ids
    order = np.arange(len(ids))
    order[chosen] = len(ids) + np.arange(len(chosen))
    return Ragged.concat([ids, reference.encode(strings_of(bytes_of(texts).take(chosen)))]).take(order)


def alias(token: str) -> str:
    """A token's stand-in, in lower-case letters and digits, which no normaliser changes."""
    return f"{ALIAS_STEM}{token.encode().hex()}z"


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the words, as group 1."""
    return re.compile("(" + ("|".join(map(re.escape, sorted(words, key=lambda word: -len(word)))) or "(?!)") + ")")


def spellings(special_tokens: Mapping[str, int], specials: Specials) -> dict[str, int]:
    """The strings that stand for special tokens."""
    if specials == "alias":
        return {alias(token): token_id for token, token_id in special_tokens.items()}
    return dict(special_tokens) if specials == "token" else {}


def encode_around(
    texts: pa.Array, spelled: Mapping[str, int], encode: Callable[[pa.Array], Ragged], adds_space: bool = False
) -> Ragged:
    """Lends special tokens to an `encode` that knows none, by giving it only the text between them.

    If it `adds_space` before each text, as SentencePiece does, that stands for the space after a special token.
    """
    if not spelled:
        return encode(texts)
    pattern = any_of(spelled)
    splits = [pattern.split(text) for text in texts.to_pylist()]
    if adds_space:
        for parts in splits:
            parts[2::2] = [part.removeprefix(" ") for part in parts[2::2]]
    between = encode(strings([part for parts in splits for part in parts[::2]]))
    first = np.cumsum([0] + [len(parts) // 2 + 1 for parts in splits])
    followed = np.setdiff1d(np.arange(len(between)), first[1:] - 1)
    tokens = np.array([spelled[part] for parts in splits for part in parts[1::2]], dtype=np.int32)
    values = np.insert(between.values, between.offsets[followed + 1], tokens)
    return Ragged(values, between.offsets[first] + first - np.arange(len(first)))
