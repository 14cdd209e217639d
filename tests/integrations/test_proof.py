import sys
from dataclasses import replace

import pytest
import torch

from raypack.core.field import Field, Shape
from raypack.errors import ConfigError, DatasetError
from raypack.integrations.transformers import proof
from raypack.integrations.transformers.model_inputs import model_inputs
from raypack.integrations.transformers.proof import compare_losses, load_model
from tests.transform.models import tiny
from tests.transform.rows import compact_table, joined, one_field, random_rows

PACKED = one_field(length=32, dropout=0.5, dropout_id=3)
ROWS = random_rows(4, 32, longest=9)


def pair(role, **target):
    fields = (Field("source", 8, "source_", role="encoder"), Field("target", 8, "target_", role=role, **target))
    return Shape(fields, mode="pad")


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_packed_and_unpacked_losses_agree(name, monkeypatch):
    monkeypatch.setattr(proof, "CELLS_A_CALL", 96)
    model = tiny(name).train()
    losses = compare_losses(model, compact_table(PACKED, ROWS), PACKED)
    assert losses.agree
    assert losses.worst_token < 1e-4
    assert losses.segments == sum(map(len, ROWS))
    assert losses.tokens == sum(len(segment) - 1 for row in ROWS for segment in row)
    assert model.training


@pytest.mark.parametrize(
    "broken",
    [
        lambda inputs: {"attention_mask": torch.ones_like(inputs["input_ids"])},
        lambda inputs: {"use_cache": True},
        lambda inputs: {"labels": inputs["input_ids"]},
    ],
    ids=["one mask over the row", "a cache", "labels across segments"],
)
def test_a_broken_mask_is_caught(monkeypatch, broken):
    monkeypatch.setattr(
        proof, "model_inputs", lambda *args, model: (inputs := model_inputs(*args, model=None)) | broken(inputs)
    )
    losses = compare_losses(tiny("llama"), compact_table(PACKED, ROWS), PACKED)
    assert not losses.agree
    assert losses.worst_token > 0.1


@pytest.mark.parametrize(
    ("name", "role"), [("t5", "decoder"), ("bart", "decoder"), ("bert", "tags")], ids=["t5", "bart", "bert"]
)
@pytest.mark.parametrize("marker", [(), (1,), (1, 3)])
@pytest.mark.parametrize("masked", [False, True])
def test_padded_pairs_agree(name, role, marker, masked):
    shape = pair(role, start_marker=marker, masked=masked)
    labels = {"target_labels": joined([[[-100, -100, 4, 2]], [[-100, -100, 2]]])} if masked else {}
    table = compact_table(shape, [[[5, 6, 7, 2]], [[8, 9, 2]]], [[[1, 3, 4, 2]], [[1, 3, 2]]], **labels)
    losses = compare_losses(tiny(name), table, shape)
    assert losses.agree
    assert losses.tokens == (3 if masked else 7 - 2 * len(marker))


@pytest.mark.parametrize(
    ("name", "length", "row", "message"),
    [
        ("gpt2", 8, [5, 70], "vocabulary of 50.*id 70"),
        ("gpt2", 80, [5] * 70, "64 positions.*needs 70"),
        ("t5", 8, [5, 6], "needs a causal language model"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(name, length, row, message):
    shape = one_field(length=length)
    with pytest.raises(ConfigError, match=message):
        compare_losses(tiny(name), compact_table(shape, [[row]]), shape)


def test_rows_with_nothing_to_train_on_prove_nothing():
    with pytest.raises(DatasetError, match="no trained token"):
        compare_losses(tiny("gpt2"), compact_table(PACKED, [[[5]]]), PACKED)


def test_a_saved_model_loads_for_its_own_role_only(tmp_path):
    tiny("t5").save_pretrained(tmp_path)
    assert type(load_model(str(tmp_path), pair("decoder"))).__name__ == "T5ForConditionalGeneration"
    with pytest.raises(ConfigError, match="needs a causal language model"):
        load_model(str(tmp_path), PACKED)
    with pytest.raises(ConfigError, match=r"The data has source \(encoder\)"):
        load_model(str(tmp_path), replace(PACKED, fields=pair("decoder").fields[:1]))


def test_a_missing_model_or_library_is_named(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="cannot load"):
        load_model(str(tmp_path), PACKED)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ConfigError, match=r"needs transformers"):
        load_model("any", PACKED)
