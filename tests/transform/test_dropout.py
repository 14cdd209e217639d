from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

from raypack.core.compact import compact
from raypack.core.field import Field, Shape
from raypack.core.randomness import hashed, key
from raypack.errors import ConfigError
from raypack.transform.tensors import Transform
from tests.transform.rows import INTS, compact_table, one_field, random_rows

UNK = 99


def noisy(rate=0.3, **settings):
    return one_field(dropout=rate, dropout_id=UNK, **settings)


def dropped(shape, table, seed=0, **options):
    return Transform(shape, seed).batch(table, **options)["noised_input_ids"] == UNK


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.9])
def test_the_rate_is_right_and_neighbours_are_independent(rate):
    shape = noisy(rate, length=500)
    mask = dropped(shape, compact_table(shape, [[[7] * 500]] * 400)).double()
    error = 4 * (rate * (1 - rate) / mask.numel()) ** 0.5
    assert mask.mean() == pytest.approx(rate, abs=error)
    assert (mask[1:] * mask[:-1]).mean() == pytest.approx(rate**2, abs=2 * error)
    assert (mask[:, 1:] * mask[:, :-1]).mean() == pytest.approx(rate**2, abs=2 * error)


def test_the_draws_are_the_shared_hash_of_example_and_position():
    shape = noisy(0.5, length=200)
    first = hashed(key("dropout", "token", 3, 4, "text"), 2**62 + 5)[0] >> np.uint64(2)
    expected = hashed(0, first + np.arange(200, dtype=np.uint64)) < 2**63
    table = compact_table(shape, [[[7] * 200]], ids=[[2**62 + 5]])
    assert dropped(shape, table, seed=3, epoch=4)[0].tolist() == expected.tolist()


def test_special_tokens_markers_padding_and_labels_are_spared():
    shape = noisy(1.0, pad_id=6, special_ids=(3, 4, 40), start_marker=(1,), end_marker=(2,), shift=True)
    table = compact_table(shape, [[[1, 0, 4, 5, 40, 6, 2]]])
    batch = Transform(shape, 0).batch(table)
    assert batch["noised_input_ids"].tolist() == [[1, UNK, 4, UNK, 40, UNK, 2, 6, 6]]
    assert batch["input_ids"].tolist() == [[1, 0, 4, 5, 40, 6, 2, 6, 6]]
    assert batch["shift_labels"].tolist() == [[0, 4, 5, 40, 6, 2, -100, -100, -100]]


def test_an_example_loses_the_same_tokens_wherever_it_lies():
    shape = noisy(length=100)
    whole = dropped(shape, compact_table(shape, [[[7] * 100]], ids=[[42]]))[0]
    left = replace(shape, pad_side="left")
    rows = [[[8] * 9, [7] * 40], [[7] * 60]]
    pieces = compact_table(left, rows, ids=[[1, 42], [42]], example_offsets=pa.array([[0, 60], [0]], INTS))
    mask = dropped(left, pieces, rows=5)
    assert torch.equal(torch.cat([mask[1, -60:], mask[0, -40:]]), whole)
    assert whole.any()


def test_seed_epoch_and_field_each_change_the_draw():
    shape = noisy(length=100)
    table = compact_table(shape, [[[7] * 100]])
    renamed = replace(shape, fields=(replace(shape.fields[0], name="other"),))
    masks = [dropped(shape, table), dropped(shape, table, 1), dropped(shape, table, epoch=1), dropped(renamed, table)]
    assert len({tuple(mask[0].tolist()) for mask in masks}) == 4


def test_a_source_stays_clean_while_its_target_is_noised():
    target = Field("b", 3, "b_", role="decoder", dropout=1.0, dropout_id=UNK)
    shape = Shape((Field("a", 3, "a_", role="encoder"), target))
    batch = Transform(shape, 0).batch(compact_table(shape, [[[5, 6]]], [[[7, 8]]]))
    assert "a_noised_input_ids" not in batch
    assert batch["b_noised_input_ids"].tolist() == [[UNK, UNK, 0]]


@pytest.mark.parametrize("side", ["right", "left"])
def test_step_dropout_takes_whole_time_steps_of_each_bucketed_batch(side):
    shape = replace(noisy(mode="pad", length=2000, unit="step", side=side), bucketed=True, pad_to="longest")
    table = compact_table(shape, [[[7] * 2000], [[7] * 50], [[7] * 2000]], batch_id=[4, 4, 5])
    laid = Transform(shape, 0).table(table)
    mask, real = np.array(laid["noised_input_ids"].to_pylist()) == UNK, np.array(laid["attention_mask"].to_pylist())
    assert (mask[1] == mask[0] & real[1]).all()
    assert (mask[2] != mask[0]).any()
    assert mask[0].mean() == pytest.approx(0.3, abs=0.04)
    assert dropped(shape, table[:2])[1].tolist() == mask[1].tolist()


def test_ranks_that_share_a_step_lose_the_same_time_steps():
    shape = noisy(mode="pad", length=100, unit="step")
    table = compact_table(shape, [[[7] * 100]] * 2)
    assert torch.equal(dropped(shape, table[:1], step=3), dropped(shape, table[1:], step=3))
    assert not torch.equal(dropped(shape, table[:1], step=3), dropped(shape, table[:1], step=4))
    assert not torch.equal(dropped(shape, table[:1]), dropped(shape, table[1:]))


def test_a_stored_draw_is_laid_out_again_in_any_epoch():
    shape = noisy(length=32)
    laid = Transform(shape, 0).table(compact_table(shape, random_rows(5, 32)))
    batch = Transform(shape, 1).batch(compact(laid, shape), epoch=7)
    assert batch["noised_input_ids"].tolist() == laid["noised_input_ids"].to_pylist() != batch["input_ids"].tolist()


def test_dropout_without_a_token_is_refused():
    with pytest.raises(ConfigError, match="dropout_token"):
        Transform(one_field(dropout=0.1), 0)
