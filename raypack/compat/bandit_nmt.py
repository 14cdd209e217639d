"""bandit-nmt's dataset of padded, time-major translation batches.

Against the original:

- Kept: `restore_pos` does not undo the sort within a batch. Put column `j` at `indices[j]` first.
- Corrected: Iteration ends with `IndexError`, negative indices count from the end, and no tensor asks for gradients.
"""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raypack.compat.rows import joined, longest
from raypack.transform.padding import pad

PAD, UNK, BOS, EOS = range(4)


class Dataset:
    """Batches of consecutive examples. `data` holds `src` and `tgt`, lists of 1-D tensors, and `pos`."""

    def __init__(self, data: Mapping[str, Sequence[Any]], batchSize: int, cuda: bool, eval: bool = False) -> None:
        self.src, self.tgt, self.pos = data["src"], data["tgt"], data["pos"]
        if len(self.src) != len(self.tgt):
            raise AssertionError(f"src has {len(self.src)} examples and tgt has {len(self.tgt)}")
        self.batchSize = batchSize
        self.numBatches = -(-len(self.src) // batchSize)
        self.cuda = cuda
        self.eval = eval

    def __len__(self) -> int:
        return self.numBatches

    def __getitem__(self, index: int) -> tuple[tuple[Tensor, tuple[int, ...]], Tensor, tuple[int, ...]]:
        """`((src, lengths), tgt, indices)`, longest source first. Column `j` is example `indices[j]` of the batch."""
        if not -self.numBatches <= index < self.numBatches:
            raise IndexError(f"no batch {index} among {self.numBatches}")
        start = index % self.numBatches * self.batchSize
        src, lengths = self._batchify(self.src[start : start + self.batchSize], include_lengths=True)
        tgt = self._batchify(self.tgt[start : start + self.batchSize])
        order = np.argsort(-np.array(lengths), kind="stable")
        src, tgt = (torch.from_numpy(np.ascontiguousarray(rows.numpy().take(order, axis=0).T)) for rows in (src, tgt))
        if self.cuda:
            src, tgt = src.cuda(), tgt.cuda()
        return (src, tuple(sorted(lengths, reverse=True))), tgt, tuple(order.tolist())

    def _batchify(self, data: Sequence[Tensor], align_right: bool = False, include_lengths: bool = False) -> Any:
        rows = joined(data)
        padded = torch.from_numpy(pad(rows, longest(rows), PAD, "left" if align_right else "right"))
        return (padded, rows.lengths.tolist()) if include_lengths else padded

    def shuffle(self) -> None:
        order = list(range(len(self.src)))
        random.shuffle(order)
        self.src, self.tgt, self.pos = (tuple(part[at] for at in order) for part in (self.src, self.tgt, self.pos))

    def restore_pos(self, sents: Sequence[Any]) -> list[Any]:
        """Puts `sents[k]` at `pos[k]`. Undo each batch's own sort first, with its `indices`."""
        restored = [None] * len(self.pos)
        for position, sentence in zip(self.pos, sents, strict=False):
            restored[position] = sentence
        return restored
