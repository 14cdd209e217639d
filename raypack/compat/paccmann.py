"""PaccMann's preparation of sequences for a VAE: encoder input, decoder input with word dropout, and target.

Against the original:

- Kept: The input is `[T, B]`, the outputs have its shape, and `start_index` and `end_index` are unused. Padded dropout
  takes whole time steps, start, end and padding included.
- Corrected: The device is chosen at each call: CUDA if there is one, except in a `DataLoader` worker.
- Added: `generator=` (a CPU generator) and `protected_ids=`, which dropout spares.
"""

from collections.abc import Collection, Sequence, Sized
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from raypack.compat.rows import joined
from raypack.core.ragged import Int64Array, Ragged
from raypack.transform.padding import pad
from raypack.transform.runs import shift

Sample = TypeVar("Sample", bound=Sized)


def sequential_data_preparation(
    input_batch: Tensor,
    input_keep: float = 1,
    start_index: int = 2,
    end_index: int = 3,
    dropout_index: int = 1,
    device: str | torch.device | None = None,
    *,
    generator: torch.Generator | None = None,
    protected_ids: Collection[int] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """`[T, B]` ids as encoder input, decoder input and target. Dropout takes whole time steps.

    No start or end token is added: as in the original, `start_index` and `end_index` are unused.

    >>> [ids.tolist() for ids in sequential_data_preparation(torch.tensor([[2], [5], [3]]), input_keep=0)]
    [[[2], [5], [3]], [[1], [1], [1]], [[5], [3], [0]]]
    """
    if input_batch.ndim != 2:
        raise RuntimeError(f"input_batch must be [time steps, batch], not {list(input_batch.shape)}")
    ids = input_batch.to(_device(device), torch.int64)
    return _prepare(ids, np.array([len(ids)]), input_keep, dropout_index, generator, protected_ids)


def packed_sequential_data_preparation(
    input_batch: Sequence[Tensor],
    input_keep: float = 1,
    start_index: int = 2,
    end_index: int = 3,
    dropout_index: int = 1,
    device: str | torch.device | None = None,
    *,
    generator: torch.Generator | None = None,
    protected_ids: Collection[int] = (),
) -> list[PackedSequence]:
    """1-D samples, longest first, as three packed sequences. Dropout takes single tokens."""
    if set(map(Tensor.dim, input_batch)) - {1}:
        raise ValueError("each sample must be a 1-D tensor")
    samples = joined(input_batch)
    lengths = samples.lengths
    if not len(lengths) or lengths.min() == 0 or (lengths[1:] > lengths[:-1]).any():
        raise RuntimeError("samples must not be empty, and must come longest first, as collate_fn sorts them")
    ids = torch.from_numpy(samples.values).to(_device(device), torch.int64)
    prepared = _prepare(ids, samples.offsets[1:], input_keep, dropout_index, generator, protected_ids)

    by_step = pad(Ragged(np.arange(len(ids)), samples.offsets), lengths[0], fill=-1).T
    real = by_step >= 0
    order, batch_sizes = torch.from_numpy(by_step[real]).to(ids.device), torch.from_numpy(real.sum(axis=1))
    return [PackedSequence(part.index_select(0, order), batch_sizes) for part in prepared]


def collate_fn(batch: Sequence[Sample]) -> list[Sample]:
    """Longest first. Samples of one length keep their order."""
    return sorted(batch, key=_length, reverse=True)


def _length(sample: Any) -> int:
    # len() of a tensor runs Python code, and takes far longer than its shape.
    return sample.shape[0] if type(sample) is Tensor else len(sample)


def _prepare(
    ids: Tensor,
    ends: Int64Array,
    keep: float,
    dropout_index: int,
    generator: torch.Generator | None,
    protected_ids: Collection[int],
) -> tuple[Tensor, Tensor, Tensor]:
    if not 0 <= keep <= 1:
        raise ValueError(f"input_keep must be from 0 to 1, not {keep}")
    decoder = ids.clone()
    if keep != 1:
        # This form of bernoulli, on the CPU, draws what the original's torch.distributions.Bernoulli draws.
        kept = torch.bernoulli(torch.full((len(ids),), float(keep), device="cpu"), generator=generator)
        dropped = (kept == 0).to(ids.device).view(len(ids), *[1] * (ids.ndim - 1))
        if protected_ids:
            dropped = dropped & ~torch.isin(ids, ids.new_tensor(list(protected_ids)))
        decoder.masked_fill_(dropped, dropout_index)
    return ids, decoder, shift(ids, ends, 0)


def _device(device: str | torch.device | None) -> torch.device:
    if device is not None:
        return torch.device(device)
    # A forked DataLoader worker cannot start CUDA.
    in_worker = torch.utils.data.get_worker_info() is not None
    return torch.device("cuda" if not in_worker and torch.cuda.is_available() else "cpu")
