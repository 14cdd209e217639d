import numpy as np
import pyarrow as pa
import pytest

from raypack.config.columns import content_columns
from raypack.config.schema import Config
from raypack.core.chunk import Origin, Records
from raypack.core.ragged import Ragged
from raypack.errors import InputError
from raypack.tokenize import tokenize, tokenizer
from raypack.tokenize.fields.markers import collect_marked
from tests.tokenize.support import BERT, GPT2, ROBERTA, SMOL, T5, Stage, reference_ids

EOS = 50256


@pytest.mark.parametrize("name", [ROBERTA, T5, BERT])
def test_auto_adds_the_tokenizers_own_markers_once(name):
    assert Stage(tokenizer=name)(text=["One. Two."]).tokens["text"].tolist() == reference_ids(name, ["One. Two."], True)


@pytest.mark.parametrize(
    ("name", "field", "ids"),
    [
        (GPT2, {}, [15496, EOS]),
        (GPT2, {"bos": True}, [EOS, 15496, EOS]),
        (GPT2, {"eos": False}, [15496]),
        (ROBERTA, {"bos": True, "eos": True}, [0, 31414, 2]),
        (ROBERTA, {"bos": False}, [31414, 2]),
    ],
)
def test_markers_follow_bos_and_eos(name, field, ids):
    assert Stage(tokenizer=name, fields={"text": field})(text=["Hello"]).tokens["text"].tolist() == [ids]


def test_a_spelled_end_marker_is_text_or_else_is_not_doubled():
    text = ["Hello<|endoftext|>"]
    assert Stage(tokenizer=GPT2)(text=text).tokens["text"].tolist() == [[15496, 27, 91, 437, 1659, 5239, 91, 29, EOS]]
    as_token = Stage(tokenizer={"name": GPT2, "special_text": "token"})
    assert as_token(text=[*text, "Hello"]).tokens["text"].tolist() == [[15496, EOS], [15496, EOS]]


def test_null_and_empty_text_are_dropped_and_counted():
    examples = Stage(tokenizer=GPT2)(text=[None, "!", "", "a\0b", None])
    assert examples.ids.tolist() == [1, 3]
    assert examples.tokens["text"].tolist() == [[0, EOS], [64, 188, 65, EOS]]
    assert examples.tokens["text"].values.dtype == np.int32
    assert examples.origin.counts.records_dropped == {"empty": 3}


def test_a_record_with_no_token_in_one_field_is_dropped_from_all():
    stage = Stage(tokenizer=T5, fields={"en": {"role": "encoder"}, "de": {"role": "decoder"}})
    examples = stage(en=["yes", "no", "thanks"], de=["ja", " \n", None])
    assert (examples.ids.tolist(), len(examples.tokens["en"]), len(examples.tokens["de"])) == ([0], 1, 1)
    assert examples.origin.counts.records_dropped == {"empty": 2}


@pytest.mark.parametrize("texts", [[], [None, ""]])
@pytest.mark.parametrize("field", [{}, {"prompt": "text"}, {"template": "a {text}"}, {"kind": "chat"}])
def test_a_chunk_may_give_no_example(texts, field):
    examples = Stage(tokenizer=SMOL, fields={"text": field})(text=texts)
    assert (len(examples), examples.tokens["text"].offsets.tolist()) == (0, [0])


def test_slices_of_a_chunk_and_of_an_array_change_nothing(monkeypatch):
    texts = [f"word {number} " * (number % 5) or None for number in range(40)]
    stage = Stage(tokenizer=GPT2)
    monkeypatch.setattr(tokenizer, "SLICE_BYTES", 20)
    records = Records(Origin(), np.arange(29), {"text": pa.array(texts, pa.large_string())[11:]})
    expected = [[*ids, EOS] for ids in reference_ids(GPT2, filter(None, texts[11:]))]
    assert tokenize(records, stage.tokenizing).tokens["text"].tolist() == expected


def test_more_tokens_than_bytes_still_fit():
    parts = [Ragged.from_lists([[1], [2]]), Ragged.from_lists([[3] * 900]), Ragged.from_lists([[4, 9]])]
    assert collect_marked(parts, (), (9,), room=4).tolist() == [[1, 9], [2, 9], [3] * 900 + [9], [4, 9]]


def test_unknown_tokens_are_counted():
    assert Stage(tokenizer=BERT)(text=["a 🦀 b 🦀", "c"]).origin.counts.of("text").tokens_unknown == 2


def test_a_template_is_plain_substitution():
    stage = Stage(tokenizer=GPT2, fields={"text": {"template": '{"q": "{q}"} {meta.note}{{q}}', "eos": False}})
    examples = stage(**{"q": ["{meta.note}", "b", None, ""], "meta.note": ["%s", "", "x", ""]})
    texts = [stage.decode("text", ids) for ids in examples.tokens["text"].tolist()]
    assert texts == ['{"q": "{meta.note}"} %s{q}', '{"q": "b"} {q}']
    assert examples.origin.counts.records_dropped == {"empty": 2}


def test_wanted_columns_say_how_each_is_read():
    fields = {
        "a": {"template": "{x} {y}", "prompt": "p"},
        "b": {"kind": "chat", "prompt": {"template": "{z}"}, "tools": "tools"},
        "c": {"kind": "value", "column": "y"},
        "d": {"kind": "tokens"},
    }
    expected = {"x": "text", "y": "any", "p": "text", "b": "any", "z": "text", "d": "any", "tools": "optional"}
    assert content_columns(Config(tokenizer=GPT2, fields=fields)) == expected


def test_one_column_can_be_both_text_and_a_value():
    fields = {"text": {}, "raw": {"kind": "value", "column": "text"}}
    stage = Stage({"text": ["a"]}, tokenizer=GPT2, fields=fields)
    examples = stage(text=["Hello", None])
    assert (examples.tokens["text"].tolist(), examples.values["raw"].to_pylist()) == ([[15496, EOS]], ["Hello"])
    with pytest.raises(InputError, match=r"example 0: column text holds \['a'\], which is not text"):
        stage(text=[["a"]])
