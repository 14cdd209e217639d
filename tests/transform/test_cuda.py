"""These need neither Ray nor transformers, so that they run on a bare machine with a GPU."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

from raypack.core.field import Shape
from raypack.errors import ConfigError
from raypack.integrations.transformers.model_inputs import model_inputs
from raypack.train.handover import Handover
from raypack.train.prefetch import prefetched
from raypack.transform import runs
from raypack.transform.batch import Cut
from raypack.transform.tensors import Transform
from tests.transform.rows import CLS, END, compact_table, drawn_table, masked_field, one_field, random_rows, spans_field

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")
NOISY = {"length": 512, "shift": True, "dropout": 0.3, "dropout_id": 99, "special_ids": (1, 2, 40)}
SETTINGS = [{}, {"side": "left", "unit": "step"}, {"role": "decoder", "start_marker": (1,)}]


def packed(**settings):
    shape = replace(one_field(**NOISY, **settings), values=("weight",))
    rows = random_rows(300, 512)
    return shape, compact_table(shape, rows, weight=[[0.5] * len(row) for row in rows])


def bucketed(**settings):
    shape = replace(one_field("pad", **NOISY, **settings), bucketed=True, pad_to="longest")
    rows = [row[:1] for row in random_rows(300, 512)]
    return shape, compact_table(shape, rows, batch_id=pa.array([row // 7 for row in range(300)]))


def masked(side="right", **_):
    shape = Shape((masked_field(0.3, 512),), pad_side=side)
    return shape, drawn_table(shape, [[[CLS, *ids, END] for ids in row[:5]] for row in random_rows(300, 400)])


def spans(side="right", **_):
    shape = Shape((spans_field(0.3, 2, 512),), mode="pad", pad_side=side, pad_to="longest")
    return shape, drawn_table(shape, [[[*row[0], END]] for row in random_rows(300, 400)])


def several(transform, table):
    """Three batches from one call: with filler, without, and of filler alone."""
    cut = Cut(edges=np.array([0, 7, 14, 14]), sizes=np.array([9, 7, 2]), steps=np.array([4, 5, 6]))
    return [batch for batches in transform.batches(table[:14], cut, epoch=2) for batch in batches]


@needs_cuda
@pytest.mark.parametrize("make", [packed, bucketed, masked, spans])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_cuda_equals_the_cpu_bit_for_bit(make, settings):
    shape, table = make(**settings)
    cpu, cuda = Transform(shape, 5, "cpu"), Transform(shape, 5, "cuda")
    assert cuda.table(table, epoch=2) == cpu.table(table, epoch=2)
    for expected, batch in zip(several(cpu, table), several(cuda, table), strict=True):
        assert list(batch) == list(expected)
        for name, cells in batch.items():
            assert cells.is_cuda
            assert torch.equal(cells.cpu(), expected[name]), name
        if make is not masked:  # packed rows of an encoder need the model
            assert torch.equal(model_inputs(batch)["labels"].cpu(), model_inputs(expected)["labels"])


@needs_cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_making_a_batch_never_waits_for_the_gpu():
    shape, table = packed()
    transform = Transform(shape, 0, "cuda")
    transform.batch(table)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert model_inputs(transform.batch(table))["labels"].is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_cuda
def test_a_trainer_on_its_own_stream_gets_whole_batches():
    shape, table = packed()
    transform, handover = Transform(shape, 0, "cuda"), Handover(torch.device("cuda", 0))

    def make():
        handover.enter_thread()
        for _ in range(20):
            torch.cuda._sleep(10**7)
            yield transform.batch(table), handover.made()

    sums = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch, made in prefetched(make(), 2):
            handover.receive(batch, made)
            sums.append(batch["labels"].sum())
    torch.cuda.synchronize()
    assert set(map(int, sums)) == {int(Transform(shape, 0).batch(table)["labels"].sum())}


@pytest.mark.parametrize("make", [packed, bucketed, masked, spans])
def test_a_batch_is_made_on_its_device_without_reading_anything_back(make):
    # Tensors on torch's meta device have no values, so any read raises.
    shape, table = make()
    assert all(cells.is_meta for batch in several(Transform(shape, 0, "meta"), table) for cells in batch.values())


@pytest.mark.parametrize("make", [packed, bucketed, masked, spans])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_code_for_a_gpu_gives_the_same_when_run_on_the_cpu(make, settings, monkeypatch):
    shape, table = make(**settings)
    transform = Transform(shape, 5, "cpu")

    def outputs():
        return transform.table(table), [*several(transform, table), transform.batch(table[:0], rows=9)]

    expected = outputs()
    monkeypatch.setattr(runs, "HOST_DEVICES", ())
    laid, batches = outputs()
    assert laid == expected[0]
    torch.testing.assert_close(batches, expected[1], atol=0, rtol=0)


def test_cuda_is_refused_where_there_is_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="no CUDA device"):
        Transform(one_field(), 0, "cuda")
