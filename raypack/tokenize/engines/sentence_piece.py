"""SentencePiece `.model` files, through the optional `sentencepiece` library."""

import pyarrow as pa

from raypack.core.ragged import Ragged
from raypack.errors import ConfigError
from raypack.tokenize.engines.engine import encode_around


class SentencePiece:
    """The engine for a SentencePiece model."""

    def __init__(self, model: bytes, spelled: dict[str, int]) -> None:
        try:
            import sentencepiece
        except ImportError:
            raise ConfigError("A SentencePiece model needs one more package: pip install sentencepiece") from None
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(model)
        self._spelled = spelled
        self._adds_space = "".join(self._processor.encode("a", out_type=str)).startswith("▁")

    def encode(self, texts: pa.Array) -> Ragged:
        return encode_around(texts, self._spelled, self._encode, self._adds_space)

    def _encode(self, texts: pa.Array) -> Ragged:
        return Ragged.from_lists(self._processor.encode(texts.to_pylist(), num_threads=1))

    def decode(self, ids: list[int]) -> str:
        # The library decodes a control token as nothing.
        shown = {token_id: token for token, token_id in self.special_tokens(ids).items()}
        parts, start = [], 0
        for place, token_id in enumerate(ids):
            if token_id in shown:
                parts += [self._processor.decode(ids[start:place]) or "", shown[token_id]]
                start = place + 1
        return "".join(parts) + (self._processor.decode(ids[start:]) or "")

    def vocabulary(self) -> dict[str, int]:
        return {self._processor.id_to_piece(token_id): token_id for token_id in range(len(self._processor))}

    def special_tokens(self, among: list[int]) -> dict[str, int]:
        processor = self._processor
        return {processor.id_to_piece(i): i for i in among if processor.is_control(i) or processor.is_unknown(i)}

    def roles(self) -> dict[str, int]:
        ids = {role: getattr(self._processor, f"{role}_id")() for role in ("pad", "bos", "eos", "unk")}
        return {role: token_id for role, token_id in ids.items() if token_id >= 0}
