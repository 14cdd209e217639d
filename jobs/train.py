"""Train a small causal language model with Ray Train. Run it again to go on from the last checkpoint.

python jobs/train.py configs/pretrain.yaml [train.workers=3] [train.stream=true]
python jobs/train.py configs/mixture.yaml
"""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import ray.train
import torch
from launch import Data, Training, launch, vocab_size
from ray.train.torch import get_device, prepare_model

import raypack


class Settings(Training):
    global_batch_size: int | dict[int, int] = 8  # or a size from each step on
    micro_batch_size: int | None = None
    balance: bool = False
    checkpoint_every: int = 100  # steps
    model: dict[str, Any] = {}  # noqa: RUF012 (LlamaConfig's arguments)


SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def train_loop(data: Data, settings: Settings) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM  # only the workers need it

    loader = raypack.Loader(
        data,
        global_batch_size=settings.global_batch_size,
        micro_batch_size=settings.micro_batch_size,
        balance=settings.balance,
    )
    torch.manual_seed(0)
    bare: Any = LlamaForCausalLM(LlamaConfig.from_dict({**SMALL, "vocab_size": vocab_size(loader), **settings.model}))
    model = prepare_model(bare)
    optimizer = torch.optim.AdamW(model.parameters(), lr=settings.learning_rate)
    parts = {"model": bare, "optimizer": optimizer, "loader": loader}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            for name, state in torch.load(Path(folder, "state.pt"), map_location="cpu").items():
                parts[name].load_state_dict(state)

    while loader.epoch < settings.epochs:
        loss = mean = torch.zeros((), device=get_device())
        for batch in loader:
            waits = not batch["last_in_step"] and hasattr(model, "no_sync")
            with model.no_sync() if waits else contextlib.nullcontext():  # type: ignore[operator]
                part = model(**raypack.model_inputs(batch, model=model)).loss
                part.backward()
            loss = loss + part.detach()
            if batch["last_in_step"]:
                optimizer.step()
                optimizer.zero_grad()
                mean, loss = loss / loader.dp_size, torch.zeros_like(loss)
                torch.distributed.all_reduce(mean)
                if loader.dp_rank == 0:
                    print(f"epoch {loader.epoch} step {loader.step} loss {float(mean):.4f}", flush=True)
                if loader.step % settings.checkpoint_every == 0:
                    save(parts, float(mean))
        save(parts, float(mean))


def save(parts: dict[str, Any], loss: float) -> None:
    loader = parts["loader"]
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if loader.dp_rank == 0:  # the loader's state is the same on every rank
            torch.save({name: part.state_dict() for name, part in parts.items()}, Path(folder, "state.pt"))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        metrics = {"epoch": loader.epoch, "step": loader.step, "loss": loss}
        ray.train.report(metrics | {f"loader_{name}": value for name, value in loader.stats.items()}, checkpoint)


if __name__ == "__main__":
    launch(train_loop, Settings)
