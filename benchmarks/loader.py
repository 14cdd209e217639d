"""The Loader against Ray Data with a hand-written collate, and how soon a resumed Loader gives its first batch.

python benchmarks/loader.py DATASET

DATASET is a folder that `raypack run` wrote from one packed text field.
"""

import statistics
import sys
import time
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import ray.data
import torch

import raypack
from raypack.cluster.connect import start_private
from raypack.store.manifest import StoredDataset

ROWS = 64
EPOCHS = 3


def collate(rows: dict[str, Any], length: int, pad_id: int) -> dict[str, torch.Tensor]:
    """The Loader's four token tensors, as one would write them with NumPy."""
    shape = len(rows["input_ids"]), length
    input_ids, labels = np.full(shape, pad_id, np.int64), np.full(shape, -100, np.int64)
    segment_ids, position_ids, counting = np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.arange(length)
    for row, (ids, lengths) in enumerate(zip(rows["input_ids"], rows["seq_lengths"], strict=True)):
        input_ids[row, : len(ids)] = labels[row, : len(ids)] = ids
        start = 0
        for number, size in enumerate(lengths.tolist(), 1):
            segment_ids[row, start : start + size] = number
            position_ids[row, start : start + size] = counting[:size]
            labels[row, start] = -100
            start += size
        position_ids[row, start:] = counting[: length - start]
    arrays = {"input_ids": input_ids, "labels": labels, "segment_ids": segment_ids, "position_ids": position_ids}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def seconds(batches: Iterable[Any]) -> float:
    started = time.perf_counter()
    for _ in batches:
        pass
    return time.perf_counter() - started


def epoch_seconds(batches: Iterable[Any]) -> float:
    return statistics.median(seconds(batches) for _ in range(EPOCHS))


def first_batch_seconds(folder: Path, state: dict[str, Any]) -> float:
    started = time.perf_counter()
    loader = raypack.Loader(folder, global_batch_size=ROWS, device="cpu")
    loader.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    return time.perf_counter() - started


def main(folder: Path) -> None:
    torch.set_num_threads(1)  # as in a Ray Train worker with one CPU
    dataset = StoredDataset(folder)
    (field,) = dataset.shape.fields
    tokens = dataset.counts.of(field.name).tokens_written
    by_hand = partial(collate, length=field.length, pad_id=field.pad_id)
    first = next(dataset.groups(dataset.shards[0])).slice(0, 8)
    expected = by_hand({name: first[name].to_numpy() for name in ("input_ids", "seq_lengths")})
    batch = next(iter(raypack.Loader(folder, global_batch_size=len(first), evaluate=True, device="cpu")))
    assert all(torch.equal(batch[name], expected[name]) for name in expected), "the two make different tensors"

    own = {}
    for rows in (8, ROWS):
        before = psutil.Process().memory_info().rss
        own[rows] = tokens / epoch_seconds(raypack.Loader(folder, global_batch_size=rows, device="cpu"))
        grown = (psutil.Process().memory_info().rss - before) / 1e6
        print(f"Loader, {rows} rows: {own[rows] / 1e6:.1f} M tokens/s; memory grew {grown:.0f} MB", flush=True)
    quarter = raypack.Loader(folder, global_batch_size=4 * ROWS, dp_rank=1, dp_size=4, device="cpu")
    print(f"Loader, one rank of 4, {ROWS} rows each: {tokens / 4 / epoch_seconds(quarter) / 1e6:.1f} M tokens/s")

    loader = raypack.Loader(folder, global_batch_size=ROWS, device="cpu")
    states = {"start": loader.state_dict()}
    seconds(islice(loader, len(loader) * 9 // 10))
    states["90%"] = loader.state_dict()
    waits = {
        name: statistics.median(first_batch_seconds(folder, state) for _ in range(7)) for name, state in states.items()
    }
    print(f"First batch: {waits['start']:.3f} s at the start, {waits['90%']:.3f} s at 90%", end=": ")
    print(f"{waits['90%'] / waits['start']:.2f}x", flush=True)

    with start_private():
        ray.data.DataContext.get_current().enable_progress_bars = False
        rows_on_ray = ray.data.read_parquet(str(folder), columns=["input_ids", "seq_lengths"])
        seconds(rows_on_ray.limit(20_000).iter_batches())  # starts the workers
        for rows in own:
            theirs = tokens / epoch_seconds(rows_on_ray.iter_torch_batches(batch_size=rows, collate_fn=by_hand))
            print(f"Ray Data, {rows} rows: {theirs / 1e6:.1f} M tokens/s; the Loader is {own[rows] / theirs:.1f}x")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
