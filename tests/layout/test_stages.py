import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raypack.core.field import Field
from raypack.core.widths import row_widths
from raypack.errors import ConfigError
from raypack.layout.stages import batch_ids
from tests.layout.jobs import batches_of, examples_of, job, numbered, pair, run

quick = settings(derandomize=True, deadline=None, max_examples=250, database=None)
layouts = st.fixed_dictionaries(
    {
        "mode": st.sampled_from(["pack", "pad"]),
        "algorithm": st.sampled_from(["auto", "best_fit", "first_fit", "concat"]),
        "too_long": st.sampled_from(["split", "truncate", "drop"]),
        "max_segments": st.none() | st.integers(1, 4),
        "pad_to": st.sampled_from(["auto", "length", "longest"]),
        "pad_multiple": st.sampled_from([1, 4]),
    }
)
buckets = st.sampled_from(
    [
        None,
        {"max_tokens": 24},
        {"max_tokens": 10, "boundaries": [3, 6]},
        {"batch_size": 3, "longest_first": True},
        {"batch_size": [4, 2], "boundaries": [5]},
    ]
)


def check_rows(table, counts, shape, config):
    assert counts.rows_lower_bound <= counts.rows == table.num_rows
    most = 1 if shape.mode == "pad" else config.layout.max_segments or counts.segments
    assert all(1 <= len(ids) <= most for ids in table["example_ids"].to_pylist())
    for field in shape.fields:
        widths = row_widths(shape, field, table)
        filled = [len(ids) for ids in table[field.column("input_ids")].to_pylist()]
        assert (filled <= widths).all() and (widths <= field.length).all()
        assert counts.of(field.name).tokens_padding == widths.sum() - sum(filled)
        if shape.bucketed:
            ids = table["batch_id"].to_numpy()
            assert (np.diff(ids) >= 0).all() and len(set(ids)) == counts.batches
            for batch in set(ids):
                (width,) = set(widths[ids == batch])
                assert width * (ids == batch).sum() <= (config.bucket.max_tokens or np.inf)


def recovered(table, field):
    """Each example's tokens, joined from its pieces."""
    pieces = []
    for row in table.to_pylist():
        lengths = row[field.column("seq_lengths")]
        parts = np.split(row[field.column("input_ids")], np.cumsum(lengths)[:-1])
        offsets = row.get(field.column("example_offsets"), [0] * len(lengths))
        pieces += zip(row["example_ids"], offsets, [part.tolist() for part in parts], strict=True)
    examples = {}
    for example, offset, tokens in sorted(pieces):
        assert len(examples.setdefault(example, [])) == offset
        examples[example] += tokens
    return examples


@quick
@given(st.lists(st.integers(0, 6) | st.integers(0, 35), max_size=30), layouts, buckets, st.booleans())
def test_no_token_is_lost_or_repeated_in_any_layout(lengths, layout, bucket, shuffle):
    tokens, policy = numbered(lengths), layout["too_long"]
    shape, config = job(Field("text", 10, too_long=policy), layout=layout, bucket=bucket, shuffle=shuffle)
    table, counts = run(examples_of({"text": tokens}), shape, config)
    check_rows(table, counts, shape, config)
    assert recovered(table, shape.fields[0]) == {
        example: ids[:10] if policy == "truncate" else ids
        for example, ids in enumerate(tokens)
        if policy != "drop" or len(ids) <= 10
    }
    assert table.schema == run(examples_of({"text": [[1]]}), shape, config)[0].schema


@quick
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 10)), max_size=30), layouts, buckets)
def test_an_examples_fields_share_a_row_and_a_segment(lengths, layout, bucket):
    tokens = {
        "source": numbered([length for length, _ in lengths]),
        "target": numbered([length for _, length in lengths]),
    }
    layout["algorithm"] = layout["algorithm"].replace("concat", "auto")
    shape, config = job(pair(6)[0], pair(10)[1], layout=layout, bucket=bucket, shuffle=True)
    table, counts = run(examples_of(tokens), shape, config)
    check_rows(table, counts, shape, config)
    for field in shape.fields:
        assert recovered(table, field) == dict(enumerate(tokens[field.name]))


def test_compact_columns_and_their_types():
    examples = examples_of(
        {"chat": [[5, 6, 7, 2], [0, 70_000, 2]]},
        {"chat": [[0, 0, 1, 1], [0, 1, 1]]},
        {"vector": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2))},
    )
    table, _ = run(examples, *job(Field("chat", 9, masked=True), values=("vector",), bucket={"batch_size": 1}))
    assert [(column.name, column.type, table[column.name][0].as_py()) for column in table.schema] == [
        ("input_ids", pa.list_(pa.int32()), [5, 6, 7, 2, 0, 70_000, 2]),
        ("labels", pa.list_(pa.int32()), [-100, -100, 7, 2, -100, 70_000, 2]),
        ("seq_lengths", pa.list_(pa.int32()), [4, 3]),
        ("example_ids", pa.list_(pa.int64()), [0, 1]),
        ("batch_id", pa.int64(), 0),
        ("vector", pa.list_(pa.list_(pa.float32(), 2)), [[1, 2], [3, 4]]),
    ]


def test_unshuffled_first_fit_keeps_opening_order():
    table, _ = run(
        examples_of({"text": numbered([3, 4, 2, 1])}), *job(Field("text", 4), layout={"algorithm": "first_fit"})
    )
    assert table["example_ids"].to_pylist() == [[0, 3], [1], [2]]


@pytest.mark.parametrize("bucket", [None, {"batch_size": 2}])
def test_the_shuffle_depends_on_the_seed_and_the_chunk(bucket):
    def order(seed, key):
        settings = job(Field("text", 40), layout={"mode": "pad"}, bucket=bucket, shuffle=True, seed=seed)
        return run(examples_of({"text": numbered(range(1, 41))}, key=key), *settings)[0]["example_ids"].to_pylist()

    assert order(0, (0, 0)) == order(0, (0, 0))
    assert order(1, (0, 0)) != order(0, (0, 0)) != order(0, (0, 1))


def test_boundaries_are_inclusive_and_each_bucket_has_its_size():
    bucket = {"boundaries": [2, 4], "batch_size": [3, 2, 1], "longest_first": True}
    settings = job(Field("text", 8), layout={"mode": "pad"}, bucket=bucket)
    table, _ = run(examples_of({"text": numbered([1, 5, 2, 3, 2, 4, 2, 8])}), *settings)
    lengths = [[row["seq_lengths"][0] for row in batch] for batch in batches_of(table)]
    assert lengths == [[2, 2, 1], [2], [4, 3], [5], [8]]


def test_a_packed_bucket_has_rows_of_its_own_width():
    shape, config = job(Field("text", 16), bucket={"boundaries": [4], "max_tokens": 16})
    table, _ = run(examples_of({"text": numbered([2, 2, 3, 6, 7])}), shape, config)
    assert table["seq_lengths"].to_pylist() == [[2, 2], [3], [6, 7]]
    assert row_widths(shape, shape.fields[0], table).tolist() == [4, 4, 16]


def test_widths_round_up_but_never_pass_the_length():
    shape, config = job(Field("text", 20), layout={"mode": "pad", "pad_multiple": 8}, bucket={"batch_size": 2})
    table, _ = run(examples_of({"text": numbered([3, 5, 7, 9, 17])}), shape, config)
    assert row_widths(shape, shape.fields[0], table).tolist() == [8, 8, 16, 16, 20]


def test_batches_of_pairs_pad_less_than_sorting_by_one_length_and_then_the_other():
    lengths = np.array([(source, target) for source in range(20, 60) for target in range(20, 60)])
    examples = examples_of({"source": numbered(lengths[:, 0]), "target": numbered(lengths[:, 1])})
    _, counts = run(examples, *job(*pair(64), layout={"mode": "pad"}, bucket={"batch_size": 25}))
    plain = lengths.reshape(-1, 25, 2).max(axis=1).sum() * 25 - lengths.sum()
    assert counts.to_json()["tokens_padding"] < plain / 3


def test_batch_ids_rise_with_the_chunk_and_refuse_to_collide():
    keys = [(0, 0), (0, 1), (0, 2**18 - 1), (1, 0), (2**24 - 1, 2**18 - 1)]
    ids = np.concatenate([batch_ids(key, np.array([0, 2**21 - 1])) for key in keys])
    assert (np.diff(ids) > 0).all()
    for key, batch in (((2**24, 0), 0), ((0, 2**18), 0), ((0, 0), 2**21)):
        with pytest.raises(ConfigError, match="chunk_mb"):
            batch_ids(key, np.array([batch]))
