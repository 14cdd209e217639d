import pickle

import pytest

from raypack.config.schema import Config
from raypack.core.field import Field
from raypack.errors import ConfigError
from raypack.tokenize import resolve_fields
from tests.tokenize.support import BERT, GPT2, SMOL, T5, Stage

PAIR = {"source": {"role": "encoder"}, "target": {"role": "decoder"}}
TOKENS = {"kind": "tokens"}


def test_the_default_job_is_one_split_text_field_and_reads_no_sample():
    tokenizing = resolve_fields(Config(tokenizer=GPT2), sample=pytest.fail)
    ends = {"pad_id": 50256, "end_marker": (50256,), "special_ids": (50256,), "eos_id": 50256}
    assert tokenizing.fields == (Field("text", 2048, too_long="split", tokenizer="tokenizer", **ends),)
    assert pickle.loads(pickle.dumps(tokenizing)) == tokenizing


def test_a_source_stays_clean_while_its_target_is_noised():
    fields = PAIR | {"target": {"role": "decoder", "length": 64, "too_long": "drop", "pad_value": 9}}
    source, target = Stage(tokenizer=T5, fields=fields, transform={"dropout": 0.1, "shift": True}).tokenizing.fields
    assert (source.prefix, source.length, source.too_long, source.pad_id) == ("source_", 2048, "fail", 0)
    assert (target.prefix, target.length, target.too_long, target.pad_id) == ("target_", 64, "drop", 9)
    assert (source.dropout, source.shift, target.dropout, target.shift, target.dropout_id) == (0, False, 0.1, True, 2)


@pytest.mark.parametrize(("token", "token_id"), [("[MASK]", 103), (7, 7), ("Hello", 7592), ("auto", 100)])
def test_the_dropout_token_is_a_token_or_an_id(token, token_id):
    stage = Stage(
        tokenizer=BERT, fields={"text": {"role": "encoder", "dropout": 0.1}}, transform={"dropout_token": token}
    )
    assert stage.fields["text"].dropout_id == token_id


@pytest.mark.parametrize(
    ("field", "layout", "too_long"),
    [
        ({}, {"mode": "pad"}, "fail"),
        ({"prompt": "p"}, {}, "fail"),
        ({"kind": "chat"}, {}, "fail"),
        (TOKENS, {}, "fail"),
        (TOKENS, {"too_long": "split"}, "split"),
        (TOKENS, {"algorithm": "concat"}, "split"),
        ({"too_long": "drop"}, {"too_long": "truncate"}, "drop"),
    ],
)
def test_too_long_splits_only_plain_packed_text_unasked(field, layout, too_long):
    assert Stage(tokenizer=SMOL, fields={"x": field}, layout=layout).fields["x"].too_long == too_long


def test_a_fields_own_tokenizer_has_a_safe_folder():
    own = {"tokenizer": BERT}
    stage = Stage(tokenizer=T5, fields={"a": {}, "b/c": own, "b_c": own, "tags": TOKENS | {"role": "tags"}})
    assert [field.tokenizer for field in stage.fields.values()] == [
        "tokenizer",
        "tokenizer-b_c",
        "tokenizer-b_c.2",
        None,
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fields": PAIR, "layout": {"too_long": "split"}}, r"layout\.too_long: .*several sequence fields"),
        ({"fields": {"x": {"prompt": "p", "too_long": "split"}}}, r"fields\.x\.too_long: .*prompt cannot be split"),
        ({"fields": {"x": {"kind": "chat"}}, "layout": {"too_long": "split"}}, "a chat cannot be split"),
        ({"fields": PAIR, "layout": {"algorithm": "concat"}}, r"layout\.algorithm: concat"),
        ({"fields": {"labels": {"kind": "value"}, "text": {}}}, r"fields\.labels: labels is a stored column"),
        ({"fields": PAIR | {"source_input_ids": {"kind": "value"}}}, "stored column of field source"),
        ({"fields": {"text": {}, "batch_id": {"kind": "value"}}}, "batch_id is a stored column"),
        ({"fields": {"a": {}, "a_noised": {}}}, "a_noised_input_ids is a stored column of field a"),
        ({"fields": {"x": {"template": "no column"}}}, r"fields\.x\.template names no column"),
        ({"fields": {"x": {"role": "encoder", "prompt": "p"}}}, "an encoder field has no labels"),
        ({"layout": {"length": 1, "too_long": "truncate"}}, r"layout\.length: 1 leaves no room"),
        ({"transform": {"dropout": 0.1}}, r"transform\.dropout_token: .* no unknown token"),
        ({"transform": {"dropout": 0.1, "dropout_token": "two words"}}, "is not one token"),
        ({"tokenizer": T5, "fields": {"x": {"bos": True}}}, r"no BOS token\. Name one in tokenizer\.bos_token"),
        ({"tokenizer": None, "fields": {"x": TOKENS | {"eos": True}}}, r"fields\.x\.eos: true needs a tokenizer"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        Stage(**{"tokenizer": GPT2} | settings)
