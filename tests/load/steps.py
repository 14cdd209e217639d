"""Loaders of several ranks, stepped together in one process."""

import tempfile
import warnings

import torch.distributed.checkpoint as dcp

import raypack


def ranks(source, size, **options):
    return [raypack.Loader(source, dp_rank=rank, dp_size=size, device="cpu", **options) for rank in range(size)]


def rows_of(batch, column="input_ids"):
    """The rows that are not filler, each as its example ids and its tokens."""
    return [
        (tuple(ids[ids >= 0].tolist()), tuple(tokens[real > 0].tolist()))
        for ids, tokens, real in zip(batch["example_ids"], batch[column], batch["segment_ids"], strict=True)
        if ids[0] >= 0
    ]


def steps_of(loader):
    """The rest of the epoch, as the micro-batches of each step."""
    steps = [[]]
    for batch in loader:
        steps[-1].append(batch)
        if batch["last_in_step"]:
            steps.append([])
    return steps[:-1]


def global_steps(loaders, column="input_ids"):
    together = zip(*map(steps_of, loaders), strict=True)
    return [[row for rank in step for batch in rank for row in rows_of(batch, column)] for step in together]


def save_distributed(parts, folder):
    with warnings.catch_warnings(action="ignore"):  # that there is only one process
        dcp.save(parts, checkpoint_id=folder)


def load_distributed(parts, folder, partial=False):
    with warnings.catch_warnings(action="ignore"):
        dcp.load(parts, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=partial))


def through_checkpoint(state, fresh):
    """The state as torch.distributed.checkpoint gives it back, by the keys of the `fresh` Loader's."""
    loaded = {"dataloader": fresh.state_dict()}
    with tempfile.TemporaryDirectory() as folder:
        save_distributed({"dataloader": state}, folder)
        load_distributed(loaded, folder)
    return loaded["dataloader"]
