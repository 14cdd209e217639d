"""splintr, for WordPiece and Unigram tokenizers such as BERT's, T5's and XLM-R's."""

import msgspec
import numpy as np
import pyarrow as pa

from raypack.core.ragged import Ragged, offsets_of
from raypack.tokenize.engines.engine import Engine, Specials, redone


class SplintrEngine:
    """Runs a tokenizer.json on one thread, a text at a time."""

    def __init__(self, definition: bytes, specials: Specials, reference: Engine) -> None:
        import splintr

        # The vocabulary is left unparsed, since XLM-R's would take a second.
        spec: dict[str, object] = dict(raw := msgspec.json.decode(definition, type=dict[str, msgspec.Raw]))
        added = msgspec.json.decode(raw.get("added_tokens", b"null")) or []
        spec["added_tokens"] = kept = [token for token in added if specials == "token" or not token["special"]]
        if any(token["normalized"] for token in kept):
            raise ValueError("it seeks added tokens before normalizing, and this tokenizer has some to be sought after")
        spec |= dict.fromkeys(["post_processor", "padding", "truncation"])
        self._tokenizer, self._reference = splintr.from_json_bytes(msgspec.json.encode(spec)), reference
        self._fused_id = msgspec.json.decode(
            msgspec.json.decode(raw["model"], type=dict[str, msgspec.Raw]).get("unk_id", b"null")
        )

    def encode(self, texts: pa.Array) -> Ragged:
        parts = list(map(self._tokenizer.encode_flat, texts.to_pylist()))
        ids = Ragged(np.frombuffer(bytearray().join(parts), "<i4"), offsets_of(list(map(len, parts))) // 4)
        if self._fused_id is None:
            return ids
        # The reference makes one unknown token of a run, even where the text spells them out. splintr does not.
        unknown = np.flatnonzero(ids.values == self._fused_id)
        owners = np.searchsorted(ids.offsets, unknown[1:][np.diff(unknown) == 1], side="right") - 1
        return redone(ids, texts, owners, self._reference)
