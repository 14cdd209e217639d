"""Runs the recipes of docs/trainers.md as printed, and the plain loop that they must equal.

As a script, it is one rank: recipes.py [HEADING CHECKPOINT]...
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, models
from torch.nn.functional import cross_entropy

import raypack
from tests.samples import ROOT, stored_rows
from tests.transform.models import VOCABULARY, tiny

RATE = 0.1
ARGUMENTS = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
ARGUMENTS |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_steps": 1, "disable_tqdm": True}
RECIPES = dict(re.findall(r"^## (\w+)\n.*?```python\n(.*?)```", (ROOT / "docs/trainers.md").read_text(), re.M | re.S))


def words():
    """The tokenizer of out/chat, with a few more tokens."""
    tokens = [f"w{number}" for number in range(VOCABULARY)]
    tokens[40:44] = ["<pad>", "<bos>", "<eos>", "<unk>"]
    tokenizer = Tokenizer(models.WordLevel({token: number for number, token in enumerate(tokens)}, unk_token="w3"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="w0", eos_token="w2")


@contextlib.contextmanager
def small_settings(heading, ranks):
    """Each framework's own defaults, but for SGD on the CPU and a checkpoint at every step."""
    if heading == "Trainer":
        patch = mock.patch.object(
            transformers, "TrainingArguments", partial(transformers.TrainingArguments, **ARGUMENTS)
        )
    elif heading == "SFTTrainer":
        import trl

        patch = mock.patch("trl.SFTConfig", partial(trl.SFTConfig, **ARGUMENTS))
    elif heading == "Lightning":
        import lightning

        saving = lightning.pytorch.callbacks.ModelCheckpoint("runs", "{step}", every_n_train_steps=1, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = partial(lightning.Trainer, accelerator="cpu", devices=ranks, callbacks=[saving], **quiet)
        patch = mock.patch("lightning.Trainer", trainer)
    elif heading == "FlexAttention":
        patch = contextlib.ExitStack()
        patch.enter_context(torch.compiler.set_stance("force_eager"))
        patch.enter_context(mock.patch("torch.nn.attention.flex_attention._validate_device"))
    else:
        patch = contextlib.nullcontext()
    with patch:
        yield


def run_recipe(heading, checkpoint=None, ranks=1, after_step=None, model=None):
    """The trained model, and the first example id of each row of each batch that `collate` made."""
    model, drawn, collate = model or tiny("llama"), [], raypack.collate
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)

    def recording(rows):
        drawn.append([row["example_ids"][0] for row in rows])
        return collate(rows)

    names = {"torch": torch, "transformers": transformers, "raypack": raypack, "tokenizer": words()}
    names |= {"model": model, "reference": tiny("llama"), "optimizer": optimizer, "checkpoint": checkpoint}
    if after_step:
        optimizer.register_step_post_hook(lambda *_: after_step(names))
    with small_settings(heading, ranks), mock.patch.object(raypack, "collate", recording, create=True):
        exec(RECIPES[heading], names)
    return model, drawn


def examples_by_row(folder, prefix=""):
    """Each stored row's `(ids, labels)` pairs, by its first example id."""
    found = {}
    for row in stored_rows(folder):
        ids, labels = (torch.tensor(row[prefix + name]) for name in ("input_ids", "labels"))
        sizes = row[prefix + "seq_lengths"]
        found[row["example_ids"][0]] = list(zip(ids.split(sizes), labels.split(sizes), strict=True))
    return found


def summed_loss(model, ids, labels):
    return cross_entropy(model(input_ids=ids[None]).logits[0, :-1], labels[1:], reduction="sum")


def plain_loop(steps, loss_of):
    model = tiny("llama")
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for step in steps:
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def mean_loss(folder):
    rows = examples_by_row(folder)

    def loss_of(model, step):
        examples = [example for row in step for example in rows[row]]
        trained = sum((labels[1:] != -100).sum() for _, labels in examples)
        return sum(summed_loss(model, *example) for example in examples) / trained

    return loss_of


def loader_steps(folder, size):
    loader = raypack.Loader(folder, global_batch_size=size)
    return [[row for row in batch["example_ids"][:, 0].tolist() if row >= 0] for _ in range(2) for batch in loader]


def on_ranks(count, *arguments):
    """Runs a module as so many ranks on loopback, and gives what each saved."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "TORCHELASTIC_RUN_ID": "test"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", *arguments],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank, "PYTHONPATH": str(ROOT)},
            stdout=subprocess.DEVNULL,
        )
        for rank in map(str, range(count))
    ]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(f"rank-{rank}.pt") for rank in range(count)]


if __name__ == "__main__":
    results = {}
    for heading, checkpoint in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        trained, batches = run_recipe(heading, ranks=2)
        torch.distributed.barrier()
        resumed, _ = run_recipe(heading, checkpoint, ranks=2)
        results[heading] = trained.state_dict(), batches, resumed.state_dict()
    torch.save(results, Path(f"rank-{os.environ['RANK']}.pt"))
