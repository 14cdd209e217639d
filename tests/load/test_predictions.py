"""After training: targets that are numbers, and results in the order of the input."""

import gzip

import pytest
import torch
import transformers

import raypack
from raypack.errors import ConfigError, DatasetError, InputError
from tests.samples import jsonl, run
from tests.transform.models import tiny

PAD = {"mode": "pad", "length": 4, "too_long": "drop"}


def results_of(folder):
    batches = raypack.Loader(folder, global_batch_size=4, evaluate=True)
    return {
        own: int(ids[0])
        for batch in batches
        for own, ids in zip(batch["example_ids"][:, 0], batch["input_ids"], strict=True)
    }


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.txt", b"\n5\r\n1 1 1 1 1\n \n7 8\n\n", [None, 5, None, None, 7, None]),
        ("a.txt.gz", gzip.compress(b"5\n\n7", mtime=0), [5, None, 7]),
        (
            "a.jsonl",
            jsonl([{"text": [5]}, {"text": None}]) + b"{broken\n\n" + jsonl([{"text": [7]}]),
            [5, None, None, None, 7],
        ),
        ("a.csv", b'n,text\n"a\nb",5\n2,\n3,7\n', [5, None, 7]),
        ("a.json", b'[\n{"text": [5]},\n\n{"text": []}]', [5, None]),
    ],
)
def test_results_line_up_with_the_input(tmp_path, name, data, expected):
    (tmp_path / name).write_bytes(data)
    source = {"paths": tmp_path / name, "on_bad_record": "skip"}
    run({"input": source, "fields": {"text": {"kind": "tokens"}}, "layout": PAD, "output": {"path": tmp_path / "out"}})
    assert raypack.in_input_order(tmp_path / "out", results_of(tmp_path / "out")) == expected
    with pytest.raises(ConfigError, match="no example with the id 99"):
        raypack.in_input_order(tmp_path / "out", {99: "x"})
    (tmp_path / name).write_bytes(data * 2)
    with pytest.raises(DatasetError, match="has changed"):
        raypack.in_input_order(tmp_path / "out", {})


def test_aligned_files_and_one_past_a_mebibyte(tmp_path):
    lines = [str(number % 50) + " " * 999 if number % 7 else "" for number in range(1500)]
    (path := tmp_path / "a.txt").write_text("\n".join(lines) + "\n")
    for source in ({"paths": path}, {"aligned": {"text": path}}):
        settings = {"input": source, "fields": {"text": {"kind": "tokens"}}, "layout": PAD, "chunk_mb": 0.3}
        run(settings | {"output": {"path": tmp_path / "out"}}, overwrite=True)
        assert raypack.in_input_order(tmp_path / "out", results_of(tmp_path / "out"), "") == [
            line and int(line) for line in lines
        ]


@pytest.fixture
def table(tmp_path):
    (tmp_path / "a.csv").write_text("ids,y,a,b\n5 6,0.5,1,0\n7,2,,1\n8 9 4,-1,0,\n")
    fields = {
        "ids": {"kind": "tokens", "role": "encoder"},
        "y": {"kind": "value"},
        "both": {"kind": "value", "columns": ["a", "b"]},
    }
    run({"input": tmp_path / "a.csv", "fields": fields, "layout": PAD, "output": {"path": tmp_path / "out"}})
    return tmp_path / "out"


def classifier(outputs, problem=None):
    config = tiny("bert").config
    config.num_labels, config.problem_type = outputs, problem
    return transformers.BertForSequenceClassification(config).eval()


def test_regression_and_several_labels_give_the_mean_over_the_step(table):
    def step(model, target):
        ranks = [
            raypack.Loader(table, global_batch_size=4, micro_batch_size=1, dp_rank=rank, dp_size=2) for rank in (0, 1)
        ]
        return sum(raypack.step_loss(model, batch, target=target).item() for rank in ranks for batch in rank) / 2

    def alone(model):
        return torch.cat([model(input_ids=torch.tensor([ids])).logits for ids in ([5, 6], [7], [8, 9, 4])]).detach()

    model = classifier(1)
    assert step(model, "y") == pytest.approx(
        ((alone(model)[:, 0] - torch.tensor([0.5, 2, -1])) ** 2).mean().item(), abs=1e-5
    )
    model = classifier(2, "multi_label_classification")
    known = alone(model)[[0, 0, 1, 2], [0, 1, 1, 0]], torch.tensor([1.0, 0, 1, 0])
    assert step(model, "both") == pytest.approx(
        torch.nn.BCEWithLogitsLoss(reduction="sum")(*known).item() / 6, abs=1e-5
    )
    for model, target, words in [
        (classifier(2), "both", "problem_type"),
        (classifier(1), "both", "num_labels"),
        (classifier(1), None, "y, both"),
    ]:
        with pytest.raises(ConfigError, match=words):
            step(model, target)


@pytest.mark.parametrize("form", ["compact", "tensors"])
def test_an_evaluation_keeps_noised_input_ids_without_the_noise(tmp_path, form):
    settings = {"fields": {"ids": {"kind": "tokens"}}, "transform": {"dropout": 1, "dropout_token": 0}}
    run(settings | {"output": {"path": tmp_path / "out", "form": form}}, records=[{"ids": [5, 6, 7]}])
    (batch,) = raypack.Loader(tmp_path / "out", global_batch_size=1, evaluate=True)
    assert batch["noised_input_ids"][0, :3].tolist() == [5, 6, 7]


def test_advice_for_a_forgotten_role_and_a_long_molecule(tmp_path):
    fields = {"source": {"kind": "tokens"}, "target": {"kind": "tokens", "role": "decoder"}}
    run(
        {"fields": fields, "layout": PAD, "output": {"path": tmp_path / "out"}},
        records=[{"source": [5, 6], "target": [7]}],
    )
    with pytest.raises(ConfigError, match=r"fields\.source\.role: encoder"):
        raypack.step_loss(tiny("t5"), next(iter(raypack.Loader(tmp_path / "out", global_batch_size=1))))
    (tmp_path / "atoms.txt").write_text("C\nO\n")
    settings = {"tokenizer": {"vocab": tmp_path / "atoms.txt", "split": "smiles"}, "layout": PAD | {"too_long": "auto"}}
    with pytest.raises(InputError, match=r"too_long to drop\. A molecule"):
        run(settings | {"output": {"path": tmp_path / "molecules"}}, records=[{"text": "CCCCCO"}])


@pytest.mark.parametrize("other", ["Caf\u00e9", "cafe\u0301", "caf\u00e9."])
def test_classes_that_look_alike_stop_the_job(tmp_path, other):
    fields = {"ids": {"kind": "tokens"}, "label": {"kind": "value", "classes": "auto"}}
    config = raypack.Config(fields=fields, output={"path": tmp_path / "out"}, runner="local")
    with pytest.raises(raypack.RaypackError, match="look like one"):
        raypack.run(config, records=[{"ids": [1], "label": label} for label in ("caf\u00e9", other)])
    assert raypack.run(config, records=[{"ids": [1], "label": label} for label in ("caf\u00e9", "cafe")])
