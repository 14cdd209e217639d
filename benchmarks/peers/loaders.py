"""Usage: loaders.py NAME DATASET SCRATCH

Prints the tokens a second that one loader gives for each batch size, as JSON. All but Ray Data shuffle, and all make
the Loader's four token tensors. Each peer first writes the rows in its own format, which is not timed.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch

SIZES, EPOCHS = (8, 64), 3
LENGTH, PAD_ID = 2048, 50256

Epoch = Callable[[int], Iterable[Any]]  # from a batch size


def collate(rows: Any) -> dict[str, torch.Tensor]:
    """From pairs of ids and segment lengths, as one would write it with NumPy."""
    shape = len(rows), LENGTH
    input_ids, labels = np.full(shape, PAD_ID, np.int64), np.full(shape, -100, np.int64)
    segment_ids, position_ids, counting = np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.arange(LENGTH)
    for row, (ids, lengths) in enumerate(rows):
        input_ids[row, : len(ids)] = labels[row, : len(ids)] = ids
        start = 0
        for number, size in enumerate(lengths.tolist(), 1):
            segment_ids[row, start : start + size] = number
            position_ids[row, start : start + size] = counting[:size]
            labels[row, start] = -100
            start += size
        position_ids[row, start:] = counting[: LENGTH - start]
    arrays = {"input_ids": input_ids, "labels": labels, "segment_ids": segment_ids, "position_ids": position_ids}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def rows_of(shard: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    table = pq.read_table(shard, columns=["input_ids", "seq_lengths"])
    for ids, lengths in zip(*(column.to_numpy() for column in table.columns), strict=True):
        yield ids.astype(np.uint16), lengths.astype(np.uint16)


def all_rows(dataset: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for shard in sorted(dataset.glob("part-*")):
        yield from rows_of(shard)


def as_bytes(row: tuple[np.ndarray, np.ndarray]) -> bytes:
    return np.concatenate([np.array([len(row[1])], np.uint16), row[1], row[0]]).tobytes()


def from_bytes(record: bytes) -> tuple[np.ndarray, np.ndarray]:
    numbers = np.frombuffer(record, np.uint16)
    return numbers[1 + numbers[0] :], numbers[1 : 1 + numbers[0]]


def collate_bytes(records: Any) -> dict[str, torch.Tensor]:
    return collate([from_bytes(record) for record in records])


def with_raypack(dataset: Path, scratch: Path) -> Epoch:
    import raypack

    batch = next(iter(raypack.Loader(dataset, global_batch_size=8, evaluate=True, device="cpu")))
    expected = collate([row for row, _ in zip(all_rows(dataset), range(8), strict=False)])
    assert all(torch.equal(batch[name], expected[name]) for name in expected), "the peers make other tensors"
    return lambda size: raypack.Loader(dataset, global_batch_size=size, device="cpu")


def with_memmap(dataset: Path, scratch: Path) -> Epoch:
    with (scratch / "rows.bin").open("wb") as file:
        offsets = np.cumsum([0, *(file.write(as_bytes(row)) for row in all_rows(dataset))]).tolist()
    data = memoryview(np.memmap(scratch / "rows.bin", mode="r"))  # type: ignore[arg-type]

    def epoch(size: int) -> Iterator[Any]:
        order = np.random.default_rng().permutation(len(offsets) - 1).tolist()
        for start in range(0, len(order), size):
            yield collate_bytes([data[offsets[row] : offsets[row + 1]] for row in order[start : start + size]])

    return epoch


def with_grain(dataset: Path, scratch: Path, threads: int) -> Epoch:
    import grain
    from array_record.python.array_record_module import ArrayRecordWriter

    path = str(scratch / "rows.array_record")
    writer = ArrayRecordWriter(path, "group_size:1,uncompressed")
    for row in all_rows(dataset):
        writer.write(as_bytes(row))
    writer.close()
    rows = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(path)).shuffle(seed=0)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    return lambda size: rows.batch(size, batch_fn=collate_bytes).to_iter_dataset(options)


def with_litdata(dataset: Path, scratch: Path, workers: int) -> Epoch:
    import litdata
    from litdata.streaming import Cache

    cache = Cache(str(scratch / "litdata"), chunk_bytes="64MB")
    for number, row in enumerate(all_rows(dataset)):
        cache[number] = as_bytes(row)
    cache.done()
    cache.merge()
    rows = litdata.StreamingDataset(str(scratch / "litdata"), shuffle=True)
    return lambda size: litdata.StreamingDataLoader(
        rows, batch_size=size, collate_fn=collate_bytes, num_workers=workers
    )


def with_tokens_loader(dataset: Path, scratch: Path) -> Epoch:
    """litdata's fast path, which maps blocks of one size. So a row is padded, and its lengths stand before its ids."""
    import litdata
    from litdata.streaming import Cache, TokensLoader

    counting, header = np.arange(LENGTH), 1 + max(len(lengths) for _, lengths in all_rows(dataset))
    cache = Cache(str(scratch / "tokens"), chunk_bytes="64MB", item_loader=TokensLoader())
    for number, (ids, lengths) in enumerate(all_rows(dataset)):
        block = np.full(header + LENGTH, PAD_ID, np.uint16)
        block[0], block[1 : 1 + len(lengths)], block[header : header + len(ids)] = len(lengths), lengths, ids
        cache[number] = block
    cache.done()
    cache.merge()

    def collate_blocks(blocks: Any) -> dict[str, torch.Tensor]:
        stacked = np.stack(blocks)
        input_ids = stacked[:, header:].astype(np.int64)
        labels, segment_ids, position_ids = input_ids.copy(), np.empty_like(input_ids), np.empty_like(input_ids)
        for row, (count, *lengths) in enumerate(stacked[:, :header].tolist()):
            start = 0
            for number, size in enumerate(lengths[:count], 1):
                segment_ids[row, start : start + size], position_ids[row, start : start + size] = (
                    number,
                    counting[:size],
                )
                labels[row, start], start = -100, start + size
            if start < LENGTH:
                labels[row, start:], segment_ids[row, start:] = -100, 0
                position_ids[row, start:] = counting[: LENGTH - start]
        arrays = {"input_ids": input_ids, "labels": labels, "segment_ids": segment_ids, "position_ids": position_ids}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    rows = litdata.StreamingDataset(str(scratch / "tokens"), item_loader=TokensLoader(header + LENGTH), shuffle=True)
    return lambda size: litdata.StreamingDataLoader(rows, batch_size=size, collate_fn=collate_blocks)


def with_ray_data(dataset: Path, scratch: Path) -> Epoch:
    import ray.data

    from raypack.runners.ray.connect import connect

    connect(hidden=True)
    ray.data.DataContext.get_current().enable_progress_bars = False
    rows = ray.data.read_parquet(str(dataset), columns=["input_ids", "seq_lengths"])
    list(rows.limit(20_000).iter_batches())  # starts the workers

    def by_hand(batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        return collate(list(zip(batch["input_ids"], batch["seq_lengths"], strict=True)))

    return lambda size: rows.iter_torch_batches(batch_size=size, collate_fn=by_hand)


LOADERS: dict[str, Callable[[Path, Path], Epoch]] = {
    "raypack": with_raypack,
    "memmap": with_memmap,
    "Grain, no threads": partial(with_grain, threads=0),
    "Grain, 2 threads": partial(with_grain, threads=2),
    "litdata, TokensLoader": with_tokens_loader,
    "litdata, no workers": partial(with_litdata, workers=0),
    "litdata, 2 workers": partial(with_litdata, workers=2),
    "Ray Data": with_ray_data,
}


def seconds(batches: Iterable[Any]) -> tuple[float, float]:
    """By the clock, and of this process's CPU time."""
    started, used = time.perf_counter(), time.process_time()
    for _ in batches:
        pass
    return time.perf_counter() - started, time.process_time() - used


if __name__ == "__main__":
    name, dataset = sys.argv[1], Path(sys.argv[2])
    torch.set_num_threads(1)  # as in a Ray Train worker with one CPU
    tokens = json.loads((dataset / "_manifest.json").read_text())["counts"]["tokens_written"]
    epoch = LOADERS[name](dataset, Path(sys.argv[3]))
    rates: dict[Any, Any] = {}
    for size in SIZES:
        clock, cpu = map(statistics.median, zip(*(seconds(epoch(size)) for _ in range(EPOCHS)), strict=True))
        rates |= {str(size): tokens / clock, f"{size} cpu": tokens / cpu}
    print("\nrates:", json.dumps(rates))
