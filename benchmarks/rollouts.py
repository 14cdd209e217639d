"""`raypack.pack` beside the two usual ways to batch RL rollouts: padding, balance, and one rank's time.

python benchmarks/rollouts.py

A step has 2,048 rollouts of up to 4,096 tokens, on 8 ranks. Each has ids, a loss mask and a float for each token.
"""

import heapq
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import raypack
from raypack.packing.bounds import rows_lower_bound

ROLLOUTS, LONGEST, RANKS = 2048, 4096, 8
KEYS = "input_ids", "loss_mask", "advantages"

Examples = list[dict]
Plan = list[list[list[int]]]  # for each rank, each micro-batch's examples


def karmarkar_karp(weights: dict[int, int], parts: int) -> list[list[int]]:
    """The largest differencing method: it joins the two most uneven partitions, each heavy part with a light one."""
    heap = [(-weight, key, [(weight, [key])] + [(0, [])] * (parts - 1)) for key, weight in weights.items()]
    heapq.heapify(heap)
    while len(heap) > 1:
        (_, key, one), (_, _, other) = heapq.heappop(heap), heapq.heappop(heap)
        joined = sorted(((a + b, c + d) for (a, c), (b, d) in zip(one, other[::-1], strict=True)), reverse=True)
        heapq.heappush(heap, (joined[-1][0] - joined[0][0], key, joined))
    return [keys for _, keys in heap[0][2]]


def differencing_plan(lengths: list[int], budget: int, ranks: range) -> Plan:
    """Splits the tokens evenly over the ranks, and then each rank's over the fewest micro-batches that fit."""
    plan = []
    for own in map(karmarkar_karp(dict(enumerate(lengths)), RANKS).__getitem__, ranks):
        count = -(-sum(lengths[index] for index in own) // budget)
        while True:
            bins = karmarkar_karp({index: lengths[index] for index in own}, count)
            if max(sum(lengths[index] for index in one) for one in bins) <= budget:
                break
            count += 1
        plan.append(bins)
    return plan


def sorted_plan(lengths: list[int], budget: int, ranks: range) -> Plan:
    """Sorts by length, fills each padded batch up to the budget, and gives the batches to the ranks in turn."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    bins: list[list[int]] = []
    while order:
        count = budget // lengths[order[0]]
        bins, order = [*bins, order[:count]], order[count:]
    return [bins[rank::RANKS] for rank in ranks]


def first_rank(planner: Callable[..., Plan], join: Callable, examples: Examples, budget: int) -> list[dict]:
    (bins,) = planner([len(example["input_ids"]) for example in examples], budget, range(1))
    return [{key: join([torch.as_tensor(examples[index][key]) for index in own]) for key in KEYS} for own in bins]


def pad_all(examples: Examples) -> dict:
    return {key: pad_sequence([torch.as_tensor(own[key]) for own in examples], batch_first=True) for key in KEYS}


def milliseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[1:])


def compare(title: str, lengths: np.ndarray, budget: int, as_lists: bool) -> None:
    examples = [
        {
            "input_ids": torch.randint(50_000, (n,)),
            "loss_mask": (torch.arange(n) >= n // 4).long(),
            "advantages": torch.randn(n),
        }
        for n in lengths.tolist()
    ]
    ours = [
        [batch["example_ids"][0].tolist() for batch in raypack.pack(examples, budget, rank, RANKS)]
        for rank in range(RANKS)
    ]
    examples = [{key: value.tolist() for key, value in own.items()} for own in examples] if as_lists else examples
    bound = -(-rows_lower_bound(lengths[:, None], np.array([budget]), None) // RANKS)
    form = "lists" if as_lists else "tensors"
    print(f"{title}, max_tokens {budget:,}, as {form}: at least {bound} micro-batches a rank")
    padded = partial(pad_sequence, batch_first=True)
    ways: dict[str, tuple[Plan, Callable[[], object]]] = {
        "raypack.pack": (ours, partial(raypack.pack, examples, budget, 0, RANKS)),
        "Karmarkar-Karp": (
            differencing_plan(lengths.tolist(), budget, range(RANKS)),
            partial(first_rank, differencing_plan, torch.cat, examples, budget),
        ),
        "sort and pad": (
            sorted_plan(lengths.tolist(), budget, range(RANKS)),
            partial(first_rank, sorted_plan, padded, examples, budget),
        ),
    }
    for name, (plan, work) in ways.items():
        pads = name == "sort and pad"
        cells = [
            np.concatenate([np.full(len(own), lengths[own].max()) if pads else lengths[own] for own in rank])
            for rank in plan
        ]
        costs, padding = [(own**2).sum() for own in cells], 1 - lengths.sum() / sum(own.sum() for own in cells)
        print(
            f"  {name:<16} {max(map(len, plan)):>3} micro-batches, {padding:.2%} padding, "
            f"busiest rank {max(costs) / np.mean(costs):.3f}x the mean, {milliseconds(work):.0f} ms"
        )
    padding, taken = 1 - lengths.mean() / lengths.max(), milliseconds(partial(pad_all, examples))
    print(f"  padding all the rollouts: {padding:.0%} padding, {taken:.0f} ms")


def main() -> None:
    torch.set_num_threads(1)
    generator = np.random.default_rng(0)
    tailed = generator.lognormal(7, 0.8, ROLLOUTS).clip(32, LONGEST).astype(np.int64)
    compare("Log-normal lengths", tailed, 8192, as_lists=False)
    compare("Log-normal lengths", tailed, 8192, as_lists=True)
    compare("Log-normal lengths", tailed, 65536, as_lists=False)
    compare("Uniform lengths", generator.integers(512, LONGEST + 1, ROLLOUTS), 8192, as_lists=False)


if __name__ == "__main__":
    main()
