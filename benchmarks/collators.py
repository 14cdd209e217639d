"""The drop-ins against plain row-by-row versions of themselves, in CPU time on one thread.

python benchmarks/collators.py
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_sequence

from raypack.compat import bandit_nmt, claf, paccmann, t2t, texar

Job = Callable[[], Any]
KEEP = 0.8
CAPACITY = 128


def plain_prepare(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dropped = torch.bernoulli(torch.full((len(ids),), KEEP)) == 0
    decoder, target = ids.clone(), torch.zeros_like(ids)
    for column in range(ids.shape[1]):
        decoder[dropped, column] = 1
        target[:-1, column] = ids[1:, column]
    return ids, decoder, target


def plain_prepare_packed(samples: list[Tensor]) -> list[Any]:
    decoders = [ids.masked_fill(torch.bernoulli(torch.full(ids.shape, KEEP)) == 0, 1) for ids in samples]
    targets = [torch.cat([ids[1:], ids.new_zeros(1)]) for ids in samples]
    return [pack_sequence(part) for part in (samples, decoders, targets)]


def plain_sort(samples: list[Tensor]) -> list[Tensor]:
    return [samples[at] for at in sorted(range(len(samples)), key=lambda at: -len(samples[at]))]


def plain_pad_lists(rows: list[list[int]]) -> Tensor:
    padded = torch.zeros(len(rows), max(map(len, rows)), dtype=torch.int64)
    for number, row in enumerate(rows):
        padded[number, : len(row)] = torch.tensor(row)
    return padded


def plain_pad_words(rows: list[list[list[int]]]) -> Tensor:
    characters = max(len(word) for row in rows for word in row)
    padded = torch.zeros(len(rows), max(map(len, rows)), characters, dtype=torch.int64)
    for number, row in enumerate(rows):
        padded[number, : len(row)] = torch.tensor([word + [0] * (characters - len(word)) for word in row])
    return padded


def plain_pad_array(rows: list[Any]) -> tuple[Any, list[int]]:
    lengths = [len(row) for row in rows]
    padded = np.zeros((len(rows), max(lengths)), dtype=np.int64)
    for number, row in enumerate(rows):
        padded[number, : len(row)] = row
    return padded, lengths


def plain_text(examples: list[list[str]], ids: dict[str, int]) -> list[Any]:
    padded, lengths = plain_pad_array([[ids.get(token, 3) for token in tokens] for tokens in examples])
    text = [tokens + [""] * (padded.shape[1] - len(tokens)) for tokens in examples]
    return [text, torch.from_numpy(padded), torch.tensor(lengths)]


def plain_pad_tensors(rows: list[Tensor]) -> Tensor:
    lengths = [row.shape[0] for row in rows]
    padded = rows[0].new_zeros(len(rows), max(lengths))
    for number, row in enumerate(rows):
        padded[number, : lengths[number]] = row
    return padded


def plain_batch(rows: list[Tensor]) -> tuple[Any, ...]:
    lengths = [row.shape[0] for row in rows]
    order = sorted(range(len(rows)), key=lambda at: -lengths[at])
    src, tgt = (plain_pad_tensors([rows[at] for at in order]).T.contiguous() for _ in range(2))
    return (src, tuple(lengths[at] for at in order)), tgt, tuple(order)


def plain_pack(*features: Any) -> tuple[Any, ...]:
    packed = np.zeros((2, 3, len(features[0]), CAPACITY), dtype=np.int64)
    rows: list[list[int]] = []  # each side's cells in use, and the count of segments
    for example in zip(*features, strict=True):
        first, second = sizes = [int(np.count_nonzero(ids[:CAPACITY])) for ids in example]
        for row in range(max(len(rows) - t2t.WINDOW, 0), len(rows)):
            if rows[row][0] + first <= CAPACITY and rows[row][1] + second <= CAPACITY:
                break
        else:
            row = len(rows)
            rows.append([0, 0, 0])
        rows[row][2] += 1
        for side, size in enumerate(sizes):
            cells = packed[side, :, row, rows[row][side] : rows[row][side] + size]
            cells[0], cells[1], cells[2] = example[side][:size], rows[row][2], np.arange(size)
            rows[row][side] += size
    return tuple(packed[:, :, : len(rows)].reshape(6, len(rows), CAPACITY))


def jobs(size: int, vocab_file: Path) -> dict[str, tuple[Job, Job]]:
    """Each drop-in and its plain version, on sentences of 5 to 50 tokens."""
    random = np.random.default_rng(0)
    rows = [random.integers(4, 30_000, length).tolist() for length in random.integers(5, 51, size)]
    words = [[random.integers(1, 99, random.integers(1, 11)).tolist() for _ in row] for row in rows]
    tokens = [[str(token) for token in row] for row in rows]
    arrays = [np.array(row) for row in rows]
    tensors = [torch.tensor(row) for row in rows]
    by_length = paccmann.collate_fn(tensors)
    matrix, _ = texar.padded_batch(rows)
    other, time_major = random.permutation(matrix), torch.from_numpy(matrix.T.copy())
    text = texar.MonoTextData({"dataset": {"vocab_file": vocab_file}})
    pairs = bandit_nmt.Dataset({"src": tensors, "tgt": tensors, "pos": range(size)}, size, cuda=False)
    return {
        "paccmann.sequential_data_preparation": (
            lambda: paccmann.sequential_data_preparation(time_major, KEEP, device="cpu"),
            lambda: plain_prepare(time_major),
        ),
        "paccmann.packed_sequential_data_preparation": (
            lambda: paccmann.packed_sequential_data_preparation(by_length, KEEP, device="cpu"),
            lambda: plain_prepare_packed(by_length),
        ),
        "paccmann.collate_fn": (lambda: paccmann.collate_fn(tensors), lambda: plain_sort(tensors)),
        "claf.padding_tokens, words": (lambda: claf.padding_tokens(rows), lambda: plain_pad_lists(rows)),
        "claf.padding_tokens, characters": (lambda: claf.padding_tokens(words), lambda: plain_pad_words(words)),
        "claf.PadCollator": (
            lambda: claf.PadCollator()({"ids": rows}, {}).features,
            lambda: {"ids": plain_pad_lists(rows)},
        ),
        "texar.padded_batch, lists": (lambda: texar.padded_batch(rows), lambda: plain_pad_array(rows)),
        "texar.padded_batch, arrays": (lambda: texar.padded_batch(arrays), lambda: plain_pad_array(arrays)),
        "texar.MonoTextData.collate": (
            lambda: list(text.collate(tokens).values()),
            lambda: plain_text(tokens, text.vocab.token_to_id_map_py),
        ),
        "bandit_nmt.Dataset._batchify": (lambda: pairs._batchify(tensors), lambda: plain_pad_tensors(tensors)),
        "bandit_nmt.Dataset[i]": (lambda: pairs[0], lambda: plain_batch(tensors)),
        "t2t.pack_sequences2": (
            lambda: t2t.pack_sequences2(matrix, other, CAPACITY, CAPACITY),
            lambda: plain_pack(matrix, other),
        ),
    }


def result(job: Job) -> Any:
    def as_lists(value: Any) -> Any:
        if isinstance(value, dict | list | tuple):
            return [as_lists(item) for item in (value.values() if isinstance(value, dict) else value)]
        return value.tolist() if isinstance(value, Tensor | np.ndarray) else value

    torch.manual_seed(0)
    return as_lists(job())


def microseconds(job: Job) -> float:
    """A call's time, over 20 ms of calls."""
    calls, start = 0, time.process_time()
    while (spent := time.process_time() - start) < 0.02:
        job()
        calls += 1
    return spent / calls * 1e6


def main() -> None:
    torch.set_num_threads(1)
    print(f"{'':44}{'batch':>6}{'drop-in µs':>12}{'plain µs':>12}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as folder:
        vocab_file = Path(folder, "vocab.txt")
        vocab_file.write_text("\n".join(map(str, range(25_000))))
        for size in (32, 1024):
            for name, (drop_in, plain) in jobs(size, vocab_file).items():
                if result(drop_in) != result(plain):
                    raise SystemExit(f"{name} and its plain version disagree")
                ours, theirs = np.median([(microseconds(drop_in), microseconds(plain)) for _ in range(7)], axis=0)
                print(f"{name:44}{size:>6}{ours:>12.0f}{theirs:>12.0f}{theirs / ours:>7.1f}x")


if __name__ == "__main__":
    main()
