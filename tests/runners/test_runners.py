import gzip
import json
import subprocess
import sys

import pytest
import yaml
from ray import cloudpickle

import raypack
from raypack.errors import ConfigError
from raypack.job import stages
from raypack.job.prepare import prepare
from raypack.runners.ray.envelope import unwrap, wrap
from tests.samples import ROOT, id_lists, ids_job, jsonl, run, save, shard_bytes
from tests.store.released import contents

JOBS = sorted(path.stem for path in ROOT.glob("configs/*.yaml") if "input" in yaml.safe_load(path.read_text()))
ON_RAY = ["chat", "smiles_vae", "translation_packed"]  # a template; a vocabulary and buckets; two fields as tensors


@pytest.mark.parametrize("name", ON_RAY)
def test_both_runners_write_the_same_bytes(name, cluster, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(ROOT)
    overrides = [f"output.path={tmp_path}/out/data", "chunk_mb=0.002"]
    overrides += [f"tokenizer.vocab={tmp_path}/out/vocab.txt"] * (name == "smiles_vae")
    written = []
    for choice in ("local", "ray"):
        job = [f"configs/{name}.yaml", *overrides, f"runner={choice}"]
        for command in ["vocab"] * (name == "smiles_vae") + ["run"]:
            status, _, log = cli(command, *job)
            assert status == 0 and f"Runner: {choice}" in log
        written.append(contents((tmp_path / "out").rename(tmp_path / choice)))
        del written[-1]["data/_timings.json"]
    assert written[0] == written[1] and "data/_manifest.json" in written[0]


@pytest.mark.parametrize("name", [name for name in JOBS if name not in ON_RAY])
def test_stages_and_chunks_write_the_same_bytes_once_serialized_as_for_ray(name, tmp_path, monkeypatch):
    def written(folder):
        overrides = [f"output.path={tmp_path / folder}", "chunk_mb=0.002", "runner=local"]
        counts = raypack.run(raypack.load_config(f"configs/{name}.yaml", overrides))["counts"]
        return counts, shard_bytes(tmp_path / folder)

    def as_in_a_worker(stage, payload):
        sent.append(stage.name)
        for result in call(cloudpickle.loads(cloudpickle.dumps(stage)), *unwrap(wrap(payload))):
            yield from unwrap(wrap(result))

    monkeypatch.chdir(ROOT)
    expected, call, sent = written("plain"), stages.Stage.__call__, []
    monkeypatch.setattr(stages.Stage, "__call__", as_in_a_worker)
    assert written("serialized") == expected and "tokenize" in sent


def test_a_small_job_imports_neither_ray_nor_torch(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    code = "import sys, raypack.cli as c\ntry: c.main()\nfinally: print({'ray', 'torch'} & set(sys.modules))"
    line = [sys.executable, "-c", code, "run", save(tmp_path, ids_job(tmp_path, id_lists(1000)))]
    done = subprocess.run(line, text=True, capture_output=True, check=True)
    assert "Runner: local" in done.stderr and "1,000 written" in done.stdout and done.stdout.endswith("set()\n")


def test_auto_takes_the_ray_that_the_program_has_started(cluster, tmp_path, cli):
    assert "Runner: ray (a cluster is at hand)" in cli("run", save(tmp_path, ids_job(tmp_path, [[1, 2]])))[2]


def test_the_local_runner_never_falls_back_from_cuda_in_silence(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    output = {"path": str(tmp_path / "out"), "form": "tensors"}
    with pytest.raises(ConfigError, match="torch finds no CUDA device"):
        run(ids_job(tmp_path, [[1, 2]], transform={"device": "cuda"}, output=output))


def test_tokens_that_vanish_between_stages_unbalance_the_account(tmp_path, monkeypatch):
    bucket = stages.bucket_examples

    def losing(examples, job):
        examples.tokens["ids"] = examples.tokens["ids"].from_lists([ids[1:] for ids in examples.tokens["ids"].tolist()])
        return bucket(examples, job)

    monkeypatch.setattr(stages, "bucket_examples", losing)
    with pytest.raises(AssertionError, match="5 tokens came in but 3 are accounted for"):
        run(ids_job(tmp_path, [[1, 2], [3, 4, 5]]))


@pytest.mark.parametrize(("name", "value"), [("a.text.jsonl", "12"), ("a.csv.d/a.jsonl", "12"), ("a.jsonl.csv", 12)])
def test_only_a_files_real_format_makes_numbers_of_strings(tmp_path, cli, name, value):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("ids,code\n1 2,12\n" if name.endswith("csv") else '{"ids": [1, 2], "code": "12"}\n')
    fields = {"ids": {"kind": "tokens"}, "code": {"kind": "value"}}
    config = save(tmp_path, ids_job(tmp_path, [], input={"paths": str(path)}, fields=fields))
    assert json.loads(cli("preview", config, "--json")[1])["code"] == [value]


def test_one_archive_is_tokenized_by_several_tasks(tmp_path, cluster):
    import ray

    from raypack.runners.ray.resources import task_options
    from raypack.runners.ray.runner import from_tasks, map_chunks

    source = tmp_path / "in.jsonl.gz"
    source.write_bytes(gzip.compress(jsonl({"ids": ids} for ids in id_lists(400))))
    job, plan = prepare(raypack.Config(**ids_job(tmp_path, [], input={"paths": str(source)})))
    options = task_options(beside_trainers=False)
    ds = from_tasks([stages.Task(work) for work in plan.work], stages.stages_of(job, tensors=False), options)
    ds = map_chunks(ds, lambda _: [{"task": [ray.get_runtime_context().get_task_id()]}], "note", **options)
    tasks = [row["task"] for row in ds.take_all()]
    assert len(plan.work) == 1 and len(set(tasks)) == len(tasks) > 5
