"""From spans of text to masks over tokens, without the offsets that most engines do not give.

A token is trained on if any part of it lies in a span.
"""

import re

import numpy as np
import pyarrow as pa

from raypack.ragged import Int64Array, Ragged, offsets_of
from raypack.tokenize.engine import Specials, alias
from raypack.tokenize.strings import bytes_of, strings
from raypack.tokenize.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_widths: dict[tuple[str, bool], np.ndarray] = {}


def trained_mask(tokenizer: Tokenizer, specials: Specials, texts: pa.Array, ids: Ragged, spans: Int64Array) -> Ragged:
    """`spans` has a row for each span: its text's index, its first byte and the byte after its last."""
    spans = spans[spans[:, 2] > spans[:, 1]]
    owners = spans[:, 0]
    data = bytes_of(texts)
    widths = _token_widths(tokenizer, specials == "alias")
    edges = offsets_of(widths[ids.values])
    origins = edges[ids.offsets]
    places = origins[owners, None] + spans[:, 1:]
    # Where a text's tokens add up to its bytes, a byte's place among them is known already.
    spelled_out = (np.diff(origins) == data.lengths) & tokenizer.byte_level
    for row in np.flatnonzero(~spelled_out[owners]).tolist():
        owner = owners[row]
        for side, byte in enumerate(spans[row, 1:].tolist()):
            reach = _reach(tokenizer, specials, data[owner], ids[owner], byte, widths)
            places[row, side] = origins[owner] + reach
    first = np.searchsorted(edges, places[:, 0], side="right") - 1
    stop = np.minimum(np.searchsorted(edges, places[:, 1], side="left"), ids.offsets[owners + 1])
    mask = np.zeros(len(ids.values), dtype=bool)
    for begin, end in zip(first.tolist(), stop.tolist(), strict=True):
        mask[begin:end] = True
    return Ragged(mask, ids.offsets)


def _reach(
    tokenizer: Tokenizer, specials: Specials, text: np.ndarray, ids: np.ndarray, byte: int, widths: np.ndarray
) -> int:
    """How far along the tokens a byte lies: the width of the text before it, normalised as the tokenizer does."""
    if byte < len(text):
        ids = tokenizer.encode(strings([text[:byte].tobytes().decode()]), specials).values
    return int(widths[ids].sum())


def _token_widths(tokenizer: Tokenizer, aliased: bool) -> np.ndarray:
    """The bytes of normalised text that each token stands for."""
    key = (tokenizer.fingerprint, aliased)
    if key not in _widths:
        widths = np.ones(tokenizer.vocab_size, dtype=np.int32)
        vocabulary = tokenizer.codec().vocabulary()
        width = len if tokenizer.byte_level else _piece_width
        widths[list(vocabulary.values())] = [width(token) or 1 for token in vocabulary]
        for token, token_id in (tokenizer.added_tokens | tokenizer.special_tokens).items():
            widths[token_id] = len(
                (alias(token_id) if aliased and token in tokenizer.special_tokens else token).encode()
            )
        if tokenizer.unknown_id is not None and not tokenizer.byte_level:
            widths[tokenizer.unknown_id] = 1
        _widths[key] = widths
    return _widths[key]


def _piece_width(token: str) -> int:
    return 1 if _BYTE_TOKEN.fullmatch(token) else len(token.removeprefix("##").removesuffix("</w>").encode())
