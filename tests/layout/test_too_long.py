import numpy as np
import pyarrow as pa
import pytest

from raypack.core.field import Field
from raypack.errors import InputError
from raypack.layout import bucket
from tests.layout.jobs import examples_of, job, numbered, pair, run

PAD = {"mode": "pad"}
LONG_AND_SHORT = {"text": [[1, 5, 6, 7, 8, 9, 2], [1, 2]]}


def test_split_keeps_every_token_and_says_where_each_piece_starts():
    examples = examples_of(LONG_AND_SHORT, values={"weight": pa.array([0.5, 2.0])})
    table, counts = run(examples, *job(Field("text", 4, too_long="split"), values=("weight",), layout=PAD))
    assert table.to_pydict() == {
        "input_ids": [[1, 5, 6, 7], [8, 9, 2], [1, 2]],
        "seq_lengths": [[4], [3], [2]],
        "example_offsets": [[0], [4], [0]],
        "example_ids": [[0], [0], [1]],
        "weight": [0.5, 0.5, 2.0],
    }
    assert (counts.records_written, counts.records_split, counts.segments) == (2, 1, 3)
    assert counts.of("text").lengths == {"7": 1, "2": 1}


def test_split_copies_no_token():
    examples = examples_of(LONG_AND_SHORT)
    pieces = bucket(examples, *job(Field("text", 4, too_long="split"))).segments.pieces
    assert np.shares_memory(pieces.tokens["text"].values, examples.tokens["text"].values)


def test_truncate_keeps_the_head_and_the_end_marker():
    field = Field("text", 4, too_long="truncate", end_marker=(2,))
    table, counts = run(examples_of(LONG_AND_SHORT), *job(field, layout=PAD))
    assert table["input_ids"].to_pylist() == [[1, 5, 6, 2], [1, 2]]
    assert (counts.records_truncated, counts.of("text").tokens_truncated) == (1, 3)


def test_drop_takes_all_the_examples_fields_with_it():
    examples = examples_of({"source": [[5] * 5, [6]], "target": [[7, 7], [8]]})
    table, counts = run(examples, *job(*pair(4, too_long="drop")))
    assert table["target_input_ids"].to_pylist() == [[8]]
    assert counts.records_dropped == {"too_long": 1}
    assert (counts.of("source").tokens_dropped, counts.of("target").tokens_dropped) == (5, 2)


def test_fail_names_the_record_its_length_and_the_options():
    with pytest.raises(InputError, match=r"(?s)example 1: field text .* 7 tokens.*length allows 4.*split, truncate or"):
        run(examples_of({"text": numbered([4, 7])}), *job(Field("text", 4)))


def test_a_long_chat_is_never_offered_a_split():
    examples = examples_of({"chat": [[5] * 7]}, {"chat": [[1] * 7]})
    with pytest.raises(InputError, match="truncate or drop") as error:
        run(examples, *job(Field("chat", 4, kind="chat", masked=True)))
    assert "split" not in str(error.value)


def test_examples_with_nothing_to_train_on_are_dropped():
    cases = [
        ([5, 6, 7, 8, 9, 2], [0, 0, 1, 1, 0, 1]),
        ([5, 6, 7, 8, 9, 2], [0, 0, 0, 0, 1, 1]),  # truncation leaves only prompt and the end marker
        ([5, 6, 2], [0, 0, 0]),
        ([5, 6, 2], [1, 0, 0]),  # nothing predicts the first token
        ([5, 6, 2], [0, 0, 1]),  # an empty answer is still an answer
    ]
    examples = examples_of({"text": [ids for ids, _ in cases]}, {"text": [mask for _, mask in cases]})
    field = Field("text", 4, too_long="truncate", masked=True, end_marker=(2,))
    table, counts = run(examples, *job(field, layout=PAD))
    assert table["labels"].to_pylist() == [[-100, -100, 7, -100], [-100, -100, 2]]
    assert counts.records_dropped == {"nothing_to_train": 3}
    tokens = counts.of("text")
    assert (counts.records_truncated, tokens.tokens_truncated, tokens.tokens_dropped) == (1, 2, 12)
    assert tokens.tokens_trained == 2


def test_max_tokens_below_the_length_matters_only_to_an_example_that_exceeds_it():
    settings = job(Field("text", 64), layout=PAD, bucket={"max_tokens": 8})
    assert run(examples_of({"text": numbered([8, 3])}), *settings)[1].batches == 2
    with pytest.raises(InputError, match=r"9 tokens, and bucket\.max_tokens allows 8"):
        run(examples_of({"text": numbered([9, 3])}), *settings)


@pytest.mark.parametrize(
    ("too_long", "rows", "offsets"),
    [
        ("split", [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]], [[0, 0], [1], [5, 0]]),
        ("truncate", [[0, 1, 2, 3], [4, 5, 6, 9], [10]], [[0, 0], [1, 0], [1]]),
        ("drop", [[0, 1, 2, 9], [10]], [[0, 0], [1]]),
    ],
)
def test_concat_applies_the_policy_and_then_cuts_at_row_ends(too_long, rows, offsets):
    settings = job(Field("text", 4, too_long=too_long), layout={"algorithm": "concat"})
    table, _ = run(examples_of({"text": numbered([3, 6, 2])}), *settings)
    assert (table["input_ids"].to_pylist(), table["example_offsets"].to_pylist()) == (rows, offsets)


def test_concat_ends_a_row_early_only_at_max_segments():
    settings = job(Field("text", 4, too_long="split"), layout={"algorithm": "concat", "max_segments": 2})
    table, _ = run(examples_of({"text": numbered([1, 1, 1, 5, 1, 4])}), *settings)
    assert table["seq_lengths"].to_pylist() == [[1, 1], [1, 3], [2, 1], [4]]
