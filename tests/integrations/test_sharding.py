"""The trial and a distributed checkpoint under FSDP, and tensor parallelism. They share one start of two ranks."""

import os
from itertools import islice

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import raypack
from raypack.errors import ConfigError
from tests.integrations.test_trial import lora
from tests.load.steps import global_steps, load_distributed, save_distributed
from tests.transform.models import tiny


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp1(model):
    layers = ModuleWrapPolicy({type(model.get_decoder().layers[0])})
    return FullyShardedDataParallel(model, auto_wrap_policy=layers, use_orig_params=True, device_id=torch.device("cpu"))


def gated():
    """Its second layer will mix in the token before, once training has opened a gate."""
    model = tiny("llama")
    mlp = model.model.layers[1].mlp
    mlp.gate = torch.nn.Parameter(torch.zeros(16))
    mlp.register_forward_hook(lambda own, _, cells: cells + own.gate * torch.nn.functional.pad(cells, (0, 0, 1, -1)))
    return model


def losses(model, tried):
    if tried:
        raypack.Rows("out/chat", model=model)
    optimizer, found = torch.optim.SGD(model.parameters(), 0.5), []
    for batch in raypack.Loader("out/chat", global_batch_size=4, device="cpu"):
        (loss := model(**raypack.model_inputs(batch, model=None)).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def one_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    for shard in (fsdp2, fsdp1):
        for adapt in (lora, lambda model: model):
            assert losses(shard(adapt(tiny("llama"))), True) == losses(shard(adapt(tiny("llama"))), False)
        batch = next(iter(raypack.Loader("out/chat", global_batch_size=4, device="cpu")))
        assert "attention_mask" in raypack.model_inputs(batch, model=shard(gated()))

    split = tiny("llama")
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    parallelize_module(split.model.layers[0].mlp, init_device_mesh("cpu", (2,)), plan)
    with pytest.raises(ConfigError, match="dp_rank and dp_size=1"):
        raypack.step_loss(split, batch)
    batch = next(iter(raypack.Loader("out/chat", global_batch_size=4, device="cpu", dp_rank=0, dp_size=1)))
    torch.testing.assert_close(raypack.step_loss(split, batch), raypack.step_loss(tiny("llama"), batch))

    loader = raypack.Loader("out/chat", global_batch_size=4, device="cpu")
    list(islice(loader, 1))
    save_distributed({"model": fsdp2(tiny("llama")), "dataloader": loader}, "step-1")
    resumed = raypack.Loader("out/chat", global_batch_size={0: 4, 9: 2}, device="cpu")
    load_distributed({"dataloader": resumed}, "step-1")
    if rank == 0:  # no other rank takes part
        assert raypack.read_state("step-1") == loader.state_dict()
    assert global_steps([resumed]) == global_steps([loader]) != []
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_the_trial_changes_no_step_under_fsdp_and_the_loader_resumes(workplace):
    # Forking saves the imports, but autograd does not survive it on a machine with a GPU.
    start = "spawn" if torch.cuda.is_available() else "fork"
    torch.multiprocessing.start_processes(one_rank, (workplace,), nprocs=2, start_method=start)
