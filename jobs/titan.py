"""A torchtitan data loader over a raypack dataset or mixture, and an example of a recipe that uses it.

    RAYPACK_DATA=out/pretrain torchrun --nproc-per-node 8 -m torchtitan.train --module jobs.titan --config llama3_8b

It is written for torchtitan 0.4. In a recipe of your own, set `config.dataloader` as `with_raypack` does.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch

import raypack


class RaypackDataLoader(BaseDataLoader):
    """Gives torchtitan flat micro-batches of one size. Its checkpoints resume on any number of data-parallel ranks."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        data: str = ""  # a dataset's folder, or a mixture's YAML file
        tokens_per_step: int = -1  # the recipe's training.num_tokens_per_train_step
        exclude: dict[str, list[int]] = field(default_factory=dict)

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **unused: Any,
    ) -> None:
        tokens = config.tokens_per_step if config.tokens_per_step > 0 else num_tokens_per_microbatch * dp_world_size
        if config.num_mtp_layers or num_tokens_per_microbatch % max_context_length:
            raise ValueError("This loader needs micro-batches of whole rows, and no multi-token prediction.")
        self.max_num_documents, self._length = config.max_num_documents, max_context_length
        rows = num_tokens_per_microbatch // max_context_length
        self._loader = raypack.Loader(
            config.data,
            global_batch_size=tokens // max_context_length,
            micro_batch_size=rows,
            dp_rank=dp_rank,  # tensor, context and pipeline peers have the same one, and so get the same rows
            dp_size=dp_world_size,
            same_shape=True,
            device="cpu",  # torchtitan moves each micro-batch itself
            transform={"shift": True},
            exclude=config.exclude,
        )
        # torchtitan asserts its cap on the GPU, at whichever step first has too many documents.
        cap, most = config.max_num_documents, rows * (self._loader.max_segments or max_context_length)
        if cap is not None and most > cap:
            raise ValueError(
                f"A micro-batch of {rows} rows may hold {most} documents, and dataloader.max_num_documents is {cap}. "
                f"Write the dataset with layout.max_segments: N, and make the cap at least {rows} * N"
                + (f", as it is for N = {cap // rows}" if cap >= rows else "")
                + ". Without varlen attention, or without CUDA graphs, the cap can be None."
            )

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        while True:  # torchtitan ends the run after its number of steps
            yield from map(self._converted, self._loader)

    def _converted(self, batch: dict[str, Any]) -> TokenizedTrainingMicrobatch:
        if (width := batch["input_ids"].shape[1]) != self._length:
            raise ValueError(f"The rows have {width} tokens, and training.max_context_length is {self._length}.")
        labels, padding = batch["shift_labels"].flatten(), batch["segment_ids"].flatten() == 0
        # torchtitan starts a sequence at each position 0, and has room for one of padding in each row. So padding
        # goes on counting from the document before it, which cannot see it under causal attention.
        places = torch.arange(width)
        starts = torch.where((batch["position_ids"] == 0) & (batch["segment_ids"] > 0), places, 0)
        # torchtitan adds up the ranks' counts itself, so these are the micro-batch's own.
        return TokenizedTrainingMicrobatch(
            input=batch["input_ids"].flatten(),
            labels=labels,
            positions=(places - starts.cummax(1).values).flatten(),
            padding_mask=padding,
            loss_token_counts=(labels != -100).sum(),
            routing_token_counts=(~padding).sum()[None],
        )

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loader.load_state_dict(state_dict)


def with_raypack(config: Any, data: str) -> Any:
    """Makes a torchtitan recipe read that data."""
    config.dataloader = RaypackDataLoader.Config(
        data=data,
        tokens_per_step=config.training.num_tokens_per_train_step,
        max_num_documents=config.dataloader.max_num_documents,
    )
    return config


def llama3_8b() -> Any:
    from torchtitan_recipes.models import llama3

    return with_raypack(llama3.llama3_8b(), os.environ["RAYPACK_DATA"])
