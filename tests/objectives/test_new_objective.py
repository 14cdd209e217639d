"""An objective that only this file defines: prefix-LM, with a column for each segment and a float for each token."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
import torch

import raypack
from raypack.core.field import IGNORE, Column
from raypack.core.ragged import positions
from raypack.objectives import OBJECTIVES
from raypack.objectives.setup import NamedObjective
from tests.samples import run, stored_rows, write_jsonl


@dataclass(frozen=True)
class PrefixLM(NamedObjective):
    """The start of each segment is context, which a model may attend to in both directions and is not trained on."""

    name = "prefix"
    roles = ("causal",)

    rate: float

    @classmethod
    def resolve(cls, setup):
        return setup.field_with(cls(setup.asked.rate))

    def columns(self, field):
        return Column("prefix_lengths", "segment"), Column("weights", "token", pa.float32(), fill=-1.0)

    def entries(self, field, segments):
        return {"prefix_lengths": np.ceil(segments.lengths * self.rate), "weights": positions(segments.lengths) / 4}

    def label_counts(self, field, rows):
        return rows.entries(field, "seq_lengths") - rows.entries(field, "prefix_lengths")

    def tensors(self, field, usual):
        return [*usual, Column("prefix_mask", "token", derived=True)]

    def draw(self, field, draw):
        in_prefix = draw.runs.count_from(-draw.rows.entries(field, "prefix_lengths")) < 0
        cells = super().draw(field, draw)
        return cells | {"labels": cells["labels"].masked_fill(in_prefix, IGNORE), "prefix_mask": in_prefix.long()}


@pytest.mark.parametrize("form", ["compact", "tensors"])
def test_it_is_configured_stored_loaded_and_padded(form, tmp_path, monkeypatch, cli):
    monkeypatch.setitem(OBJECTIVES, "prefix", PrefixLM)
    (tmp_path / "vocab.txt").write_text("a\nb\nc\n")
    out, markers = tmp_path / "out", {"bos": False, "eos": False}
    manifest = run(
        {
            "input": write_jsonl(tmp_path / "in.jsonl", [{"text": "a b c a"}, {"text": "c b"}]),
            "tokenizer": {"vocab": str(tmp_path / "vocab.txt")},
            "fields": {"text": {"objective": {"name": "prefix", "rate": 0.5}, **markers}},
            "layout": {"length": 7},
            "output": {"path": str(out), "form": form},
        }
    )
    assert manifest["counts"]["tokens_trained"] == 3 and cli("verify", out)[0] == 0
    assert stored_rows(out)[0]["prefix_lengths"] == [2, 1]

    (batch,) = raypack.Loader(out, global_batch_size=1, transform={"shift": True})
    assert batch["input_ids"].tolist() == [[0, 1, 2, 0, 2, 1, 3]]
    assert batch["prefix_mask"].tolist() == [[1, 1, 0, 0, 1, 0, 0]]
    assert batch["labels"].tolist() == [[-100, -100, 2, 0, -100, 1, -100]]
    assert batch["shift_labels"].tolist() == [[-100, 2, 0, -100, 1, -100, -100]]
    assert batch["weights"].tolist() == [[0, 0.25, 0.5, 0.75, 0, 0.25, -1]] and batch["weights"].dtype == torch.float32
    assert batch["prefix_lengths"].tolist() == [[2, 1]] and batch["num_trained_tokens"] == 3


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(raypack.RaypackError, match=r"objective.name: .*'masked', 'spans' or 'infill'.*'prefix'"):
        raypack.Config(tokenizer="gpt2", fields={"text": {"objective": "prefix"}})
