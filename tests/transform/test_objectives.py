"""Masked-LM and span corruption, from rows of ids."""

import random
from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from raypack.core.compact import compact
from raypack.core.field import Field, Shape
from raypack.objectives import Spans
from raypack.transform.tensors import Transform
from tests.transform.rows import CLS, END, MASK, SENTINELS, drawn_table, masked_field, spans_field


def examples(lengths, start=(), seed=0):
    rng = random.Random(seed)
    return [[*start, *(rng.randrange(10, 90) for _ in range(length)), END] for length in lengths]


def by_segment(batch, column, segments="segment_ids"):
    return [
        row[own == number].tolist()
        for row, own in zip(batch[column], batch[segments], strict=True)
        for number in range(1, int(own.max()) + 1)
    ]


def put_back(fed, labels):
    spans = {}
    for token in labels[:-1]:
        if token in SENTINELS:
            spans[token] = []
        else:
            spans[list(spans)[-1]].append(token)
    assert labels[-1] == END and list(spans) == list(SENTINELS[: len(spans)]) and all(spans.values())
    assert [token for token in fed if token in SENTINELS] == list(spans)
    return [own for token in fed for own in spans.get(token, [token])]


@pytest.mark.parametrize(("rate", "mean"), [(0.15, 3), (0.5, 1), (0.5, 8), (0.9, 2), (0.01, 64)])
@pytest.mark.parametrize(("mode", "start"), [("pad", ()), ("pack", (CLS,))])
def test_putting_the_spans_back_gives_every_example(rate, mean, mode, start):
    shape = Shape((spans_field(rate, mean, length=512, start_marker=start),), mode=mode, pad_to="longest")
    given = examples([*range(1, 100), 1, 1], start)
    rows = [[own] for own in given] if mode == "pad" else [given[at : at + 2] for at in range(0, len(given), 2)]
    batch = Transform(shape, 3).batch(drawn_table(shape, rows), rows=len(rows) + 1)
    fed, labels = by_segment(batch, "input_ids"), by_segment(batch, "labels", "decoder_segment_ids")
    assert list(map(put_back, fed, labels)) == given
    for own, inputs, targets in zip(given, fed, labels, strict=True):
        n = len(own) - len(start) - 1
        k = min(max(round(n * rate), 1), n - 1)
        s = min(max(round(k / mean), 1), n - k, k)
        assert (len(inputs) - len(start), len(targets)) == (n - k + s + 1, k + s + 1)
        assert inputs[len(start)] not in SENTINELS and (n == 1 or inputs[-2] == SENTINELS[s - 1])
    assert int((batch["labels"] != -100).sum()) == int(batch["label_counts"].sum()) == sum(map(len, labels))
    assert batch["seq_lengths"][batch["example_ids"] >= 0].tolist() == list(map(len, fed))


@pytest.mark.parametrize(
    ("rate", "mean", "n", "target", "sentinels"),
    [
        (0.15, 3, 568, 114, 28),
        (0.15, 8, 588, 100, 11),
        (0.15, 64, 600, 92, 1),
        (0.5, 8, 908, 512, 57),
        (0.5, 3, 766, 512, 128),
    ],
)
def test_the_longest_text_for_512_is_t5s(rate, mean, n, target, sentinels):
    field = spans_field(rate, mean, length=512)
    assert (field.longest(512) - 1, Shape((field,)).sequences[1].length, field.objective.spans(n)) == (
        n,
        target,
        sentinels,
    )


def test_every_way_to_lay_the_spans_is_as_likely():
    shape = Shape((spans_field(0.5, 1.4, length=16),), mode="pad")
    batch = Transform(shape, 0).batch(drawn_table(shape, [[[*range(10, 18), END]]] * 9000))
    ways = Counter(map(tuple, batch["labels"].tolist()))
    assert len(ways) == len(list(combinations(range(3), 2))) ** 2
    assert all(abs(count - 1000) < 4 * (1000 * 8 / 9) ** 0.5 for count in ways.values())


@pytest.mark.parametrize("rate", [0.15, 0.3, 1.0])
def test_each_segment_has_its_count_of_ordinary_tokens_chosen(rate):
    shape = Shape((masked_field(rate, length=256),), pad_side="left")
    given = examples(range(1, 100), (CLS,))
    for own in given[5::3]:
        own[2] = own[4] = END
    batch = Transform(shape, 1).batch(drawn_table(shape, [given[at : at + 2] for at in range(0, 99, 2)]), rows=60)
    assert by_segment(batch, "original_ids") == given and (batch["labels"][batch["segment_ids"] == 0] == -100).all()
    for own, fed, labels in zip(given, by_segment(batch, "input_ids"), by_segment(batch, "labels"), strict=True):
        chosen = [label for label in labels if label != -100]
        assert len(chosen) == max(1, round(rate * sum(token >= 10 for token in own))) and min(chosen) >= 10
        assert [token if label == -100 else label for token, label in zip(fed, labels, strict=True)] == own


def test_the_shares_are_right_within_sampling_error():
    shape = Shape((masked_field(0.15, length=102),), mode="pad")
    batch = Transform(shape, 0).batch(drawn_table(shape, [[own] for own in examples([100] * 4000, (CLS,))]))
    chosen = (batch["labels"] != -100).numpy()
    fed, labels = batch["input_ids"].numpy()[chosen], batch["labels"].numpy()[chosen]
    assert np.abs(chosen[:, 1:-1].mean(axis=0) - 0.15).max() < 4.5 * (0.15 * 0.85 / 4000) ** 0.5
    assert abs((chosen[:, 1:-2] & chosen[:, 2:-1]).mean() - 0.15 * 14 / 99) < 0.001
    ordinary = sorted(set(range(100)) - set(shape.fields[0].special_ids))
    for found, share in [(fed == MASK, 0.8), (fed == labels, 0.1 + 0.1 / len(ordinary))]:
        assert abs(found.mean() - share) < 4 * (share * (1 - share) / len(fed)) ** 0.5
    assert sorted(set(fed[(fed != MASK) & (fed != labels)])) == ordinary


@pytest.mark.parametrize(
    "field", [masked_field(0.3, length=64), spans_field(0.3, 2, length=64)], ids=["masked", "spans"]
)
def test_a_draw_follows_seed_epoch_and_example_alone(field):
    shape = Shape((field,), mode="pad")
    table = drawn_table(shape, [[own] for own in examples([40] * 8, field.start_marker)])

    def fed(rows=table, seed=0, epoch=0, shape=shape):
        return Transform(shape, seed).batch(rows, epoch)["input_ids"].tolist()

    assert fed(table.take([5, 2])) == [fed()[5], fed()[2]] and fed(seed=1) != fed() != fed(epoch=1)
    fixed = replace(shape, fields=(replace(field, objective=replace(field.objective, fixed_seed=0)),))
    assert fed(seed=4, epoch=3, shape=fixed) == fed()
    laid = Transform(shape, 0).table(table)
    assert laid["input_ids"].to_pylist() == fed() and compact(laid, shape).select(table.column_names) == table


def test_spans_without_markers():
    shape = Shape((Field("text", 8, role="encoder", objective=Spans(0.5, SENTINELS)),), mode="pad")
    batch = Transform(shape, 0).batch(drawn_table(shape, [[[10]], [[11, 12]]]))
    assert by_segment(batch, "input_ids") == [[10], [11, SENTINELS[0]]]
    assert batch["labels"][:, :3].tolist() == [[-100] * 3, [SENTINELS[0], 12, -100]]
