"""The transform on the CPU and, where there is one, on a GPU, beside the bare copy to the GPU and back.

python benchmarks/transform.py [--tokens 30000000]

It needs no Ray. The CPU runs on one thread and is timed in CPU time; the GPU is timed by the clock.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import torch

from raypack.core.columns import token_tensors
from raypack.core.field import Field, Shape
from raypack.core.ragged import Ragged, offsets_of
from raypack.transform.runs import HOST_DEVICES, upload
from raypack.transform.tensors import Transform

LENGTH = 2048
SEGMENTS = 4
SHAPES = {
    "plain": Shape((Field("text", LENGTH),)),
    "shift, dropout": Shape((Field("text", LENGTH, shift=True, dropout=0.1, dropout_id=1, special_ids=(0, 1, 2)),)),
}


def packed_rows(rows: int) -> pa.Table:
    random = np.random.default_rng(0)
    cuts = np.sort(random.integers(1, LENGTH - 16, (rows, SEGMENTS - 1)), axis=1)
    lengths = np.diff(cuts, prepend=0, append=random.integers(LENGTH - 16, LENGTH + 1, (rows, 1)))
    tokens = random.integers(0, 50_000, lengths.sum(), dtype=np.int32)
    segments = np.arange(rows + 1) * SEGMENTS
    return pa.table(
        {
            "input_ids": Ragged(tokens, offsets_of(lengths.sum(axis=1))).to_arrow(),
            "seq_lengths": Ragged(lengths.ravel().astype(np.int32), segments).to_arrow(),
            "example_ids": Ragged(np.arange(rows * SEGMENTS), segments).to_arrow(),
        }
    )


def batches(transform: Transform, table: pa.Table, rows: int) -> None:
    for start in range(0, len(table), rows):
        transform.batch(table.slice(start, rows))


def bare_copy(table: pa.Table, columns: int) -> None:
    """The ids go up once, and an int32 column of their size comes back for each stored column."""
    ids = upload(Ragged.from_arrow(table["input_ids"]).values, torch.device("cuda"))
    for _ in range(columns):
        ids.cpu()


def seconds(job: Callable[[], object], device: str) -> float:
    """The median of three runs, after one to warm up."""
    clock = time.process_time if device == "cpu" else time.perf_counter
    times = []
    for _ in range(4):
        start = clock()
        job()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(clock() - start)
    return float(np.median(times[1:]))


def report(most_tokens: int) -> None:
    table = packed_rows(max(most_tokens // LENGTH, 1))
    tokens = len(Ragged.from_arrow(table["input_ids"]).values)
    torch.set_num_threads(1)
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    print(f"{tokens:,} tokens; GPU: {torch.cuda.get_device_name() if 'cuda' in devices else 'none'}")
    if not HOST_DEVICES:
        print("numba is missing, so the CPU is slower than in a full install.")

    for name, shape in SHAPES.items():
        for device in devices:
            transform = Transform(shape, 0, device)
            jobs: dict[str, Callable[[], object]] = {"chunk to Arrow": partial(transform.table, table)}
            jobs |= {f"batches of {rows}": partial(batches, transform, table, rows) for rows in (8, 64)}
            if device == "cuda":
                if transform.table(table) != Transform(shape, 0, "cpu").table(table):
                    raise AssertionError("the GPU's output differs from the CPU's")
                jobs["bare copy"] = partial(bare_copy, table, len(token_tensors(shape, shape.fields[0])))
            for label, job in jobs.items():
                each = seconds(job, device) / tokens
                print(f"{name:16}{device:6}{label:16}{each * 1e9:7.1f} ns a token{1e-6 / each:7.0f} M tokens/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=30_000_000)
    report(parser.parse_args().tokens)
