"""A vocabulary of four special tokens and a file's lines."""

import os
from collections.abc import Iterable
from functools import reduce
from itertools import repeat
from operator import iadd
from typing import Any

import numpy as np
import numpy.typing as npt

from raypack.compat.rows import integers
from raypack.core.ragged import Int64Array


class Vocab:
    """A mapping between words and ids, with Texar's four special tokens first."""

    pad_token_id, bos_token_id, eos_token_id, unk_token_id = range(4)

    def __init__(
        self,
        filename: str | os.PathLike[str],
        pad_token: str = "<PAD>",
        bos_token: str = "<BOS>",
        eos_token: str = "<EOS>",
        unk_token: str = "<UNK>",
    ) -> None:
        self.pad_token, self.bos_token, self.eos_token, self.unk_token = pad_token, bos_token, eos_token, unk_token
        self.special_tokens = [pad_token, bos_token, eos_token, unk_token]
        self.token_to_id_map_py = {token: number for number, token in enumerate(self.special_tokens)}
        if len(self.token_to_id_map_py) < 4:
            raise ValueError(f"the special tokens must differ: {self.special_tokens}")
        with open(filename, encoding="utf-8-sig") as lines:
            for line, token in enumerate(map(str.strip, lines), start=1):
                if token in self.token_to_id_map_py:
                    what = "a special token" if token in self.special_tokens else "there twice"
                    raise ValueError(f"{filename}, line {line}: {token!r} is {what}. Remove the line.")
                self.token_to_id_map_py[token] = len(self.token_to_id_map_py)
        self.id_to_token_map_py = dict(enumerate(self.token_to_id_map_py))

    @property
    def size(self) -> int:
        return len(self.token_to_id_map_py)

    def ids_of(self, *examples: Iterable[str]) -> Int64Array:
        """The examples' ids, end to end."""
        tokens: list[str] = reduce(iadd, examples, [])
        return integers(list(map(self.token_to_id_map_py.get, tokens, repeat(self.unk_token_id))))

    def map_tokens_to_ids_py(self, tokens: Any) -> Int64Array:
        tokens = np.asarray(tokens)
        return self.ids_of(tokens.ravel().tolist()).reshape(tokens.shape)

    def map_ids_to_tokens_py(self, ids: Any) -> npt.NDArray[np.str_]:
        ids = np.asarray(ids)
        tokens = [self.id_to_token_map_py.get(number, self.unk_token) for number in ids.ravel().tolist()]
        return np.array(tokens, dtype=np.str_).reshape(ids.shape)
