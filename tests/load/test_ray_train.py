"""Real Ray Train workers, with gloo. Starting them is slow, so each run shows several things."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import ray.train
import torch
from ray.train.torch import TorchTrainer

import raypack
from tests.samples import ROOT, id_lists, ids_job, run

pytestmark = pytest.mark.usefixtures("cluster")

KILLED_AT = 7


def fit(loop, workers, folder, **options):
    scaling = ray.train.ScalingConfig(num_workers=workers, resources_per_worker={"CPU": 1 if workers == 2 else 0.5})
    run_config = ray.train.RunConfig(storage_path=str(folder / "runs"), name=f"on-{workers}")
    return TorchTrainer(loop, scaling_config=scaling, run_config=run_config, **options).fit()


def make_learner():
    """Defined in here so that Ray sends it by value."""

    class Learner:
        def __init__(self, source, global_batch_size):
            torch.manual_seed(0)
            self.loader = raypack.Loader(source, global_batch_size=global_batch_size, micro_batch_size=2, device="cpu")
            self.bare = torch.nn.Sequential(torch.nn.Embedding(100, 8), torch.nn.Linear(8, 100))
            together = torch.distributed.is_initialized()
            self.model = torch.nn.parallel.DistributedDataParallel(self.bare) if together else self.bare
            self.optimizer = torch.optim.SGD(self.bare.parameters(), lr=1.0)
            self.steps = []  # this rank's example ids

        def train(self, until=None):
            seen = []
            for batch in self.loader:
                inputs = raypack.model_inputs(batch, model=None)  # its tokens never see each other
                logits, labels = self.model(inputs["input_ids"])[:, :-1], inputs["labels"][:, 1:]
                total = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
                (total / inputs["num_items_in_batch"]).backward()
                assert total.isfinite()
                seen += batch["example_ids"][batch["example_ids"] >= 0].tolist()
                if batch["last_in_step"]:
                    self.optimizer.step()
                    self.optimizer.zero_grad()
                    self.steps.append(seen)
                    seen = []
                    if self.loader.step == until:
                        break
            return self

        def save(self, path):
            torch.save({"model": self.bare.state_dict(), "loader": self.loader.state_dict(), "steps": self.steps}, path)

        def load(self, path):
            self.bare.load_state_dict(torch.load(path)["model"])
            self.loader.load_state_dict(torch.load(path)["loader"])
            return self

    return Learner


def joined_steps(folder, name, workers):
    own = [torch.load(folder / f"{name}-{workers}-{rank}.pt")["steps"] for rank in range(workers)]
    return [[example for part in step for example in part] for step in zip(*own, strict=True)]


@pytest.fixture(scope="module")
def runs(cluster, tmp_path_factory):
    """A run on two workers that is killed, and one on three that resumes it. The workers leave what they saw."""
    place, learner, folders = tmp_path_factory.mktemp("runs"), make_learner(), {}
    buckets = {"layout": {"mode": "pad", "length": 32}, "bucket": {"max_tokens": 128}}
    bucketed = ids_job(place, id_lists(200), **buckets)
    for name, count in {"seven": 7, "one": 1, "other": 90, "main": 400}.items():
        (place / name).mkdir()
        layout = {"length": 32, "mode": "pack" if count > 7 else "pad"}
        settings = ids_job(
            place / name, id_lists(count), layout=layout, transform={"dropout": 0.2, "dropout_token": 99}
        )
        run(settings)
        folders[name] = settings["output"]["path"]
    # Relative to this process's directory, which is not the workers'.
    written = {name: os.path.relpath(folders[name]) for name in ("main", "other")}
    mixture = raypack.Mixture(sources=written, weights={"main": 1, "other": 2}, tokens=6000)
    sources = {"written": written["main"], "mixture": mixture, "raw": raypack.Config(**settings)}

    def first():
        rank = ray.train.get_context().get_world_rank()
        shard = ray.train.get_dataset_shard("train")
        shapes = [raypack.model_inputs(batch)["input_ids"].shape for batch in shard.iter_torch_batches(batch_size=1)]
        (place / f"ingested-{rank}.json").write_text(json.dumps(shapes))
        learner(folders["seven"], 2).train().save(place / f"seven-2-{rank}.pt")
        learners = {name: learner(source, 10).train(until=KILLED_AT) for name, source in sources.items()}
        for name, one in learners.items():
            one.save(place / f"{name}-2-{rank}.pt")
        learners["raw"].train(until=KILLED_AT + 2)  # lost with the worker
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        learners["raw"].train()

    def second():
        rank = ray.train.get_context().get_world_rank()
        learner(folders["one"], 3).train().save(place / f"one-3-{rank}.pt")
        for name, source in sources.items():
            learner(source, 10).load(place / f"{name}-2-1.pt").train().save(place / f"{name}-3-{rank}.pt")

    with pytest.raises(ray.train.WorkerGroupError, match=r"died|killed|health check"):
        fit(first, 2, place, datasets={"train": raypack.dataset(raypack.Config(**bucketed))})
    fit(second, 3, place)
    return SimpleNamespace(folder=place, sources=sources, bucketed_batches=run(bucketed)["counts"]["batches"])


@pytest.mark.long
def test_a_run_killed_on_two_workers_and_resumed_on_three_equals_an_unbroken_one(runs):
    place, learner = runs.folder, make_learner()
    for name, source in runs.sources.items():
        alone = learner(source, 10).train()
        assert len(alone.steps) > 2 * KILLED_AT
        assert joined_steps(place, name, 2) + joined_steps(place, name, 3) == alone.steps
        weights = torch.load(place / f"{name}-3-0.pt")["model"]
        torch.testing.assert_close(weights, alone.bare.state_dict(), atol=1e-5, rtol=0)
    seven = joined_steps(place, "seven", 2)
    assert len(seven) == 4 and sorted(example for step in seven for example in step) == list(range(7))
    assert joined_steps(place, "one", 3) == [[0]]


@pytest.mark.long
def test_rays_own_ingest_keeps_bucketed_batches_whole_while_trainers_hold_every_cpu(runs):
    for rank in range(2):
        shapes = json.loads((runs.folder / f"ingested-{rank}.json").read_text())
        assert len(shapes) == runs.bucketed_batches // 2 and all(rows * width <= 128 for rows, width in shapes)


@pytest.mark.long
def test_the_vae_learns_from_a_vocabulary_built_on_ray(tmp_path, cluster, cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    job = ["configs/smiles_vae.yaml", f"tokenizer.vocab={tmp_path}/vocab.txt", f"output.path={tmp_path}/out"]
    status, _, message = cli("run", *job)
    assert status == 2 and "raypack vocab" in message
    assert cli("vocab", *job, "chunk_mb=0.0003")[0] == 0
    tokens = (tmp_path / "vocab.txt").read_text().split()
    assert tokens[4:6] == ["C", "c"] and {"Cl", "[C@H]", "[Na+]"} < set(tokens)

    line = [sys.executable, "jobs/train_vae.py", *job]
    log = subprocess.run(line, env=os.environ | cluster, text=True, capture_output=True, timeout=300)
    assert log.returncode == 0, log.stderr
    last = float(log.stdout.rpartition("'reconstruction': ")[2].partition("}")[0])
    assert last < 0.7 * torch.tensor(len(tokens)).log()
