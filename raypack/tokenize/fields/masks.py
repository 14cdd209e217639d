"""From spans of text to masks over tokens, without the offsets that most engines do not give.

A token is trained on if any part of it lies in a span.
"""

import sys

import numpy as np
import pyarrow as pa

from raypack.core.ragged import Int64Array, Ragged, offsets_of
from raypack.tokenize.engines.engine import Specials, alias
from raypack.tokenize.strings import bytes_of, strings_of
from raypack.tokenize.tokenizer import BYTE_TOKEN, SLICE_BYTES, Tokenizer

_widths: dict[tuple[str, bool], np.ndarray] = {}


def trained_mask(tokenizer: Tokenizer, specials: Specials, texts: pa.Array, ids: Ragged, spans: Int64Array) -> Ragged:
    """`spans` has a row for each span: its text's index, its first byte and the byte after its last."""
    spans = spans[spans[:, 2] > spans[:, 1]]
    owners = spans[:, 0]
    data = bytes_of(texts)
    widths = token_widths(tokenizer, specials == "alias")
    edges = offsets_of(widths.take(ids.values))
    origins = edges[ids.offsets]
    places = origins[owners, None] + spans[:, 1:]
    # Where a text's tokens add up to its bytes, a byte's place among them is known already.
    spelled_out = (np.diff(origins) == data.lengths) & tokenizer.byte_level
    rows = np.flatnonzero(~spelled_out[owners])
    reach = _reach(tokenizer, specials, data, ids, np.repeat(owners[rows], 2), spans[rows, 1:].ravel())
    places[rows] = origins[owners[rows], None] + reach.reshape(-1, 2)
    first = np.searchsorted(edges, places[:, 0], side="right") - 1
    stop = np.minimum(np.searchsorted(edges, places[:, 1], side="left"), ids.offsets[owners + 1])
    mask = np.zeros(len(ids.values), dtype=bool)
    for begin, end in zip(first.tolist(), stop.tolist(), strict=True):
        mask[begin:end] = True
    return Ragged(mask, ids.offsets)


def _reach(
    tokenizer: Tokenizer, specials: Specials, data: Ragged, ids: Ragged, owners: Int64Array, places: Int64Array
) -> Int64Array:
    """How far along its text's tokens each byte lies: the width of the tokens of the text before it."""
    widths = token_widths(tokenizer, specials == "alias")
    reach = Ragged(widths[ids.values], ids.offsets).sums()[owners] if len(owners) else owners.copy()
    inner = np.flatnonzero(places < data.lengths[owners])
    batch_of = np.cumsum(places[inner]) // SLICE_BYTES
    if len(inner):
        for batch in np.split(inner, np.flatnonzero(np.diff(batch_of)) + 1):
            heads = [data[owner][:place] for owner, place in zip(owners[batch], places[batch], strict=True)]
            before = tokenizer.encode(strings_of(Ragged(np.concatenate(heads), offsets_of(places[batch]))), specials)
            reach[batch] = Ragged(widths[before.values], before.offsets).sums()
            if tokenizer.unknown_id is not None and tokenizer.unknown_id in ids.values:
                for number, row in enumerate(batch.tolist()):
                    reach[row] = min(reach[row], _unknown_at_join(before[number], ids[owners[row]], tokenizer, widths))
    return reach


def _unknown_at_join(before: np.ndarray, whole: np.ndarray, tokenizer: Tokenizer, widths: np.ndarray) -> int:
    """A place inside the unknown token, whose width is not its text's, if the join made a known word into one."""
    shared = min(len(before), len(whole))
    differing = np.flatnonzero(before[:shared] != whole[:shared])
    if len(differing) and whole[differing[0]] == tokenizer.unknown_id:
        return int(widths[whole[: differing[0]]].sum()) + 1
    return sys.maxsize


def token_widths(tokenizer: Tokenizer, aliased: bool) -> np.ndarray:
    """The bytes of normalised text that each token stands for."""
    key = (tokenizer.fingerprint, aliased)
    if key not in _widths:
        widths = np.ones(tokenizer.vocab_size, dtype=np.int64)
        vocabulary = tokenizer.codec().vocabulary()
        width = len if tokenizer.byte_level else _piece_width
        widths[list(vocabulary.values())] = [width(token) or 1 for token in vocabulary]
        for token, token_id in (tokenizer.added_tokens | tokenizer.special_tokens).items():
            widths[token_id] = len((alias(token) if aliased and token in tokenizer.special_tokens else token).encode())
        if tokenizer.unknown_id is not None and not tokenizer.byte_level:
            widths[tokenizer.unknown_id] = 2
        _widths[key] = widths
    return _widths[key]


def _piece_width(token: str) -> int:
    return 1 if BYTE_TOKEN.fullmatch(token) else len(token.removeprefix("##").removesuffix("</w>").encode())
