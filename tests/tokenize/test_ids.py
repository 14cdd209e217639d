import pyarrow as pa
import pytest

from raypack.errors import InputError
from tests.tokenize.support import ROBERTA, Stage

IDS = {"ids": {"kind": "tokens"}}
TAGGING = {"ids": {"kind": "tokens", "role": "encoder"}, "tags": {"kind": "tokens", "role": "tags"}}


@pytest.mark.parametrize(
    "column",
    [
        [[0, 70000], None, [], [5]],
        ["0 70000", "", "[]", "[5]"],
        pa.array([[9], [0, 70000], [], [], [5]], pa.large_list(pa.uint32()))[1:],
        pa.array([[0, 70000], None, [], [5]]),
    ],
    ids=["json", "csv", "arrow", "arrow with nulls"],
)
def test_ids_come_through_as_they_are(column):
    examples = Stage(fields=IDS)(ids=column)
    assert examples.tokens["ids"].tolist() == [[0, 70000], [5]]
    assert examples.origin.counts.records_dropped == {"empty": 2}


def test_an_id_outside_the_named_tokenizer_is_a_bad_record():
    examples = Stage(tokenizer=ROBERTA, fields=IDS)(ids=[[0, 50264], [0, 50265]], skip_bad=True)
    assert examples.tokens["ids"].tolist() == [[0, 50264]]
    assert "the id 50265" in examples.origin.bad[0].reason


def test_markers_are_added_on_request_and_only_where_missing():
    stage = Stage(tokenizer=ROBERTA, fields={"ids": {"kind": "tokens", "bos": True, "eos": True}})
    assert stage(ids=[[7], [0, 7], [7, 2], [0, 7, 2]]).tokens["ids"].tolist() == [[0, 7, 2]] * 4


@pytest.mark.parametrize("value", [[1.5], [True], [[1]], [None], "a b", 7, [-1], [-100], [2**31], [2**70]], ids=repr)
def test_what_is_no_list_of_ids_is_a_bad_record(value):
    stage = Stage(fields=IDS)
    with pytest.raises(InputError, match="example 1: field ids"):
        stage(ids=[[1], value])
    assert stage(ids=[[1], value, [2]], skip_bad=True).tokens["ids"].tolist() == [[1], [2]]


def test_tags_may_be_ignored_but_must_match_their_tokens():
    examples = Stage(fields=TAGGING)(ids=[[5, 6], [5, 6]], tags=[[-100, 0], [1]], skip_bad=True)
    assert examples.tokens["tags"].tolist() == [[-100, 0]]
    assert examples.origin.bad[0].reason.startswith("field tags has 1 tags for the 2 tokens of field ids")
