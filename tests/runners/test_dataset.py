import gc
import json

import numpy as np
import pytest
import ray
import torch

import raypack
from raypack.config import TransformConfig
from raypack.errors import ClusterError, InputError
from raypack.runners.ray import resources
from raypack.runners.ray.resources import Actors, plan_actors
from tests.samples import examples_of, id_lists, ids_job, run, stored_rows, wait_until, write_jsonl

pytestmark = pytest.mark.usefixtures("cluster")

EXAMPLES = id_lists(300)


@pytest.fixture
def gpu():
    """Waits until earlier tests' actors have given the GPU back."""
    wait_until(lambda: gc.collect() >= 0 and ray.available_resources().get("GPU") == 1)


def plain(row):
    return {name: np.asarray(value).tolist() for name, value in row.items()}


def test_compact_rows_are_those_that_run_writes(tmp_path):
    settings = ids_job(tmp_path, EXAMPLES)
    ds = raypack.dataset(raypack.Config(**settings), form="compact")
    assert not (tmp_path / "out").exists()
    run(settings)
    assert [plain(row) for row in ds.take_all()] == stored_rows(tmp_path / "out")


@pytest.mark.long
def test_tensors_of_several_chunks_stack_in_iter_torch_batches_while_an_actor_holds_its_share_of_a_gpu(tmp_path, gpu):
    records = [{"ids": ids, "weight": number / 2, "point": [number, 1.0]} for number, ids in enumerate(EXAMPLES)]
    fields = {"ids": {"kind": "tokens"}, "weight": {"kind": "value"}, "point": {"kind": "value"}}
    settings = ids_job(tmp_path, [], fields=fields, transform={"gpus_per_actor": 0.5})
    write_jsonl(tmp_path / "in.jsonl", records)
    found, free = {}, set()
    for batch in raypack.dataset(raypack.Config(**settings)).iter_torch_batches(batch_size=50):
        free.add(ray.available_resources().get("GPU", 0))
        assert batch["input_ids"].shape[1:] == (32,)
        for row, segment in (batch["example_ids"] >= 0).nonzero().tolist():
            ids = batch["input_ids"][row][batch["segment_ids"][row] == segment + 1].tolist()
            values = {name: batch[name][row, segment].tolist() for name in ("weight", "point")}
            found[int(batch["example_ids"][row, segment])] = {"ids": ids} | values
    assert [found[number] for number in sorted(found)] == records
    assert min(free) < 1  # Ray reports a moment late, so the actors' shares may show one at a time


def test_a_bucketed_row_is_one_whole_batch(tmp_path):
    layout = {"layout": {"mode": "pad", "length": 32}, "bucket": {"max_tokens": 128}}
    settings = ids_job(tmp_path, EXAMPLES, transform={"device": "cpu"}, **layout)
    batches = list(raypack.dataset(raypack.Config(**settings)).iter_torch_batches(batch_size=1))
    shapes = {tuple(batch["input_ids"].shape) for batch in batches}
    assert len(shapes) > 3 and all(one == 1 and rows * width <= 128 for one, rows, width in shapes)
    assert torch.cat([batch["example_ids"].flatten() for batch in batches]).sort().values.tolist() == list(range(300))


def test_records_can_come_from_any_ray_dataset(tmp_path):
    config = raypack.Config(fields={"ids": {"kind": "tokens"}}, layout={"length": 32})
    records = ray.data.from_items([{"ids": ids, "unused": 1} for ids in EXAMPLES], override_num_blocks=4)
    rows = [plain(row) for row in raypack.dataset(config, records=records, form="compact").take_all()]
    assert list(examples_of(rows).values()) == EXAMPLES
    with pytest.raises(InputError, match="unused"):
        raypack.dataset(config, records=records.drop_columns(["ids"]), form="compact").take_all()


@pytest.mark.usefixtures("gpu")
class TestActors:
    def test_they_share_the_gpus_that_are_free(self):
        assert plan_actors(TransformConfig(), 10) == Actors(1, 0.25)
        assert plan_actors(TransformConfig(actors=8), 10) == Actors(8, 0.12)
        assert plan_actors(TransformConfig(device="cpu", actors=2), 10) == Actors(2, 0)

    def test_their_number_follows_the_cpus_but_not_beyond_four_a_gpu(self, monkeypatch):
        monkeypatch.setattr(resources, "total_cpus", lambda: 256)
        assert plan_actors(TransformConfig(), 1000) == Actors(4, 0.25)
        assert plan_actors(TransformConfig(gpus_per_actor=0.01), 1000) == Actors(4, 0.01)
        assert plan_actors(TransformConfig(device="cpu"), 1000) == Actors(64, 0)
        monkeypatch.setattr(resources, "total_cpus", lambda: 0)
        assert plan_actors(TransformConfig(device="cpu"), 10) == Actors(1, 0, most=10)

    def test_too_many_shares_are_refused_moved_to_the_cpu_or_waited_for(self, monkeypatch):
        monkeypatch.setattr(resources, "RELEASE_SECONDS", 0.3)
        greedy = {"actors": 3, "gpus_per_actor": 0.5}
        with pytest.raises(ClusterError, match=r"needs 3 x 0\.5 GPU, but 1 of the cluster's 1 are free"):
            plan_actors(TransformConfig(device="cuda", **greedy), 10)
        assert plan_actors(TransformConfig(**greedy), 10) == Actors(3, 0)
        assert plan_actors(TransformConfig(device="cuda", wait_for_gpus=True, **greedy), 10) == Actors(3, 0.5)

    @pytest.mark.long
    def test_a_dataset_does_not_wait_for_gpus_that_were_taken_after_it_was_built(self, tmp_path):
        built = {
            device: raypack.dataset(raypack.Config(**ids_job(tmp_path, EXAMPLES, transform={"device": device})))
            for device in ("auto", "cuda")
        }
        trainers = ray.util.placement_group([{"GPU": 1, "CPU": 2}])
        try:
            assert trainers.wait(60)
            assert sum(sum(row["seq_lengths"]) for row in built["auto"].take_all()) == sum(map(len, EXAMPLES))
            with pytest.raises(ClusterError, match="beside the trainers"):
                built["cuda"].take_all()
        finally:
            ray.util.remove_placement_group(trainers)

    @pytest.mark.skipif(torch.cuda.is_available(), reason="needs a logical GPU with no real one behind it")
    def test_cuda_never_falls_back_in_silence(self, tmp_path):
        output = {"path": str(tmp_path / "out"), "form": "tensors"}
        with pytest.raises(ClusterError, match="torch finds no CUDA device"):
            run(ids_job(tmp_path, EXAMPLES, transform={"device": "cuda"}, output=output, runner="ray"))


@pytest.mark.parametrize("written", [False, True])
@pytest.mark.long
def test_each_pass_draws_new_dropout_and_a_written_datasets_rows_have_ids(tmp_path, written):
    settings = ids_job(tmp_path, EXAMPLES) | {"transform": {"dropout": 0.5, "dropout_token": 0, "device": "cpu"}}
    rows = run(settings)["counts"]["rows"]
    ds = raypack.dataset(tmp_path / "out" if written else raypack.Config(**settings))
    first, second = (next(iter(list(ds.iter_torch_batches(batch_size=rows)))) for _ in range(2))
    assert first["input_ids"].tolist() == second["input_ids"].tolist()
    assert first["noised_input_ids"].tolist() != second["noised_input_ids"].tolist()
    expected = next(iter(raypack.Loader(tmp_path / "out", global_batch_size=rows, device="cpu")))
    assert sorted(first["noised_input_ids"].tolist()) == sorted(expected["noised_input_ids"].tolist())
    assert not written or first["row_id"].tolist() == list(range(rows))


@pytest.mark.long
def test_ray_train_resumes_a_written_dataset_mid_epoch_and_refuses_raw_text(tmp_path):
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    settings = ids_job(tmp_path, EXAMPLES)
    rows = run(settings)["counts"]["rows"]

    def loop():
        saved = tmp_path / "state.json"
        shard = ray.train.get_dataset_shard("train", json.loads(saved.read_text()) if saved.exists() else None)
        try:
            for step, batch in enumerate(shard.iter_batches(batch_size=8)):
                with open(tmp_path / "seen", "a") as file:
                    print(*batch["row_id"], file=file)
                if step == 2 and not saved.exists():
                    saved.write_text(json.dumps(shard.state_dict()))
                    raise RuntimeError("The worker fails once.")
        except raypack.RaypackError as error:
            (tmp_path / "refusal").write_text(str(error))

    def fit(source, failures):
        checkpointing = {"train": ray.train.DatasetCheckpointConfig(id_column="row_id")}
        DataParallelTrainer(
            loop,
            datasets={"train": raypack.dataset(source, form="compact")},
            dataset_config=ray.train.DataConfig(dataset_checkpoint_configs=checkpointing),
            scaling_config=ray.train.ScalingConfig(num_workers=1, resources_per_worker={"CPU": 0.1}),
            run_config=ray.train.RunConfig(
                storage_path=str(tmp_path), failure_config=ray.train.FailureConfig(failures)
            ),
        ).fit()

    fit(raypack.Config(**settings), 0)
    assert "would repeat them" in (tmp_path / "refusal").read_text()
    fit(tmp_path / "out", 1)
    assert sorted(map(int, (tmp_path / "seen").read_text().split())) == list(range(rows))
