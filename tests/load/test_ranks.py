"""Where a Loader finds its rank and its device."""

import sys

import pytest
import torch

from raypack.load import ranks


@pytest.mark.filterwarnings("ignore")
def test_ray_train_v1_outside_a_worker_leaves_the_rank_to_torchrun(monkeypatch):
    import ray.train
    from ray.train import context

    monkeypatch.setattr(sys.modules["ray.train"], "get_context", context.TrainContext)  # V1's
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert ranks.current_world() == (2, 4)
    assert ray.train.get_context().get_world_size() == 1


@pytest.mark.parametrize(("current", "local_rank", "expected"), [(3, "1", 3), (2, "0", 2), (0, "1", 1), (0, "", 0)])
def test_batches_go_to_the_gpu_that_the_framework_chose(monkeypatch, current, local_rank, expected):
    for name, value in {"is_available": True, "device_count": 4, "current_device": current}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert ranks.default_device() == torch.device("cuda", expected)
