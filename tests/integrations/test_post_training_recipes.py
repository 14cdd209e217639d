"""The recipes of docs/post-training.md as printed, against plain loops over unpacked examples.

As a script, it is one rank that runs them all.
"""

import os
import random
import re
from unittest import mock

import pytest
import torch
import transformers
import yaml
from torch.nn.functional import logsigmoid

import raypack
from tests.integrations import recipes
from tests.integrations.recipes import RATE, examples_by_row, summed_loss
from tests.samples import ROOT, run, write_jsonl
from tests.transform.models import VOCABULARY, tiny

pytestmark = [pytest.mark.usefixtures("teacher"), pytest.mark.filterwarnings("ignore")]

PAGE = (ROOT / "docs/post-training.md").read_text()
RECIPES = dict(re.findall(r"^## ([\w ]+)\n.*?```python\n(.*?)```", PAGE, re.M | re.S)[:4])


def predictions(model, own, temperature=1):
    """The model's distribution for each trained token."""
    logits = model(input_ids=torch.tensor([own["input_ids"]])).logits[0, -sum(own["loss_mask"]) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def rollout(group, rng, sampler):
    """A completion of the group's prompt, whose log-probabilities are nearly those of the sampler at 0.7."""
    of_group = random.Random(group)
    prompt, answer = of_group.choices(range(VOCABULARY), k=of_group.randint(2, 6)), rng.randint(1, 20)
    ids = rng.choices(range(VOCABULARY), k=answer)
    own = {"input_ids": prompt + ids, "loss_mask": [0] * len(prompt) + [1] * answer}
    exact = predictions(sampler, own, 0.7)[range(answer), ids].tolist()
    noise = [rng.choice([-0.3, 0.3]) if rng.random() < 0.1 else rng.uniform(-0.03, 0.03) for _ in ids]
    return own | {"logprobs": [sum(pair) for pair in zip(exact, noise, strict=True)], "reward": rng.random()}


def with_top_k(own, rng):
    top_ids = [rng.sample(range(VOCABULARY), 3) for _ in own["logprobs"]]
    return own | {"top_ids": top_ids, "top_logprobs": [[rng.uniform(-3, 0) for _ in ids] for ids in top_ids]}


SAMPLER = tiny("llama")
ROLLOUTS = [rollout(seed // 4, random.Random(seed), SAMPLER) for seed in range(24)]
TAUGHT = [with_top_k(own, random.Random(seed)) for seed, own in enumerate(ROLLOUTS)]


@pytest.fixture
def teacher(workplace):
    if not os.path.exists("out/teacher"):
        settings = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE, re.S)[1])
        run(settings | {"input": write_jsonl(workplace / "teacher.jsonl", TAUGHT), "layout": {"length": 32}})


def fresh(heading):
    model = tiny("llama")
    if heading == "A reward model":
        model.config.num_labels = 1
        return transformers.LlamaForTokenClassification(model.config).eval()
    return model


def run_recipe(heading, ranks=1):
    """The weights after it, and the first example id of each row of each batch that `collate` made."""
    model, drawn, collate = fresh(heading), [], raypack.collate
    if heading == "DPO":  # the recipe must turn this off
        model.model.layers[0].self_attn.attention_dropout = 0.5
        model.model.layers[0].mlp.act_fn = torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Dropout(0.5))
        model.accepts_loss_kwargs = False  # as Gemma 4's class says

    def recording(rows, **options):
        if names["trainer"].is_in_train:
            drawn.append([row["example_ids"][0] for row in rows])
        return collate(rows, **options)

    wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 and heading != "DPO" else model
    names = {"torch": torch, "raypack": raypack, "device": "cpu", "rollouts": ROLLOUTS}
    names["transformers"] = recipes.transformers  # which is patched: transformers replaces its module as it loads
    names |= {"model": wrapped, "reference": tiny("llama"), "optimizer": torch.optim.SGD(model.parameters(), lr=RATE)}
    with recipes.small_settings("Trainer", ranks), mock.patch.object(raypack, "collate", recording, create=True):
        exec(RECIPES[heading], names)
    if heading == "DPO":
        expected = dpo_loss(model, examples_by_row("out/preference", "chosen_")).item()
        assert names["trainer"].state.log_history[-1]["eval_loss"] == pytest.approx(expected, abs=1e-5)
    return model.state_dict(), drawn


def pairs_of(rows):
    chosen, rejected = (examples_by_row("out/preference", f"{name}_") for name in ("chosen", "rejected"))
    return [pair for row in rows for pair in zip(chosen[row], rejected[row], strict=True)]


def dpo_loss(model, rows):
    def margins(model):
        return torch.stack([summed_loss(model, *bad) - summed_loss(model, *good) for good, bad in pairs_of(rows)])

    return -logsigmoid(0.1 * (margins(model) - margins(tiny("llama")).detach())).mean()


def reward_loss(model, rows):
    scores = torch.stack([model(input_ids=ids[None]).logits[0, -1, 0] for pair in pairs_of(rows) for ids, _ in pair])
    return -logsigmoid(scores[::2] - scores[1::2]).mean()


def distillation_loss(model, examples):
    losses = [
        -(
            torch.tensor(own["top_logprobs"]).softmax(-1)
            * predictions(model, own).gather(1, torch.tensor(own["top_ids"]))
        ).sum(1)
        for own in map(TAUGHT.__getitem__, examples)
    ]
    return torch.cat(losses).mean()


def grpo_loss(model, rollouts):
    gains = []
    for number, own in enumerate(rollouts):
        group = torch.tensor([other["reward"] for other in rollouts[number // 4 * 4 :][:4]])
        advantage, ids = (
            (own["reward"] - group.mean()) / (group.std() + 1e-6),
            own["input_ids"][-len(own["logprobs"]) :],
        )
        ratios = (predictions(model, own, 0.7)[range(len(ids)), ids] - torch.tensor(own["logprobs"])).exp()
        gains.append(torch.minimum(ratios * advantage, ratios.clamp(0.8, 1.2) * advantage))
    return -torch.cat(gains).mean()


def expected_weights(heading, drawn):
    """`drawn` has each rank's batches under Trainer, which takes two for a step, in each of three epochs."""

    def loader_steps(folder, segments):
        ids = (batch["example_ids"][:, segments] for batch in raypack.Loader(folder, global_batch_size=8))
        return [own[own >= 0].tolist() for own in ids]

    size = len(drawn[0]) // 3
    spans = [(start, min(start + 2, end)) for end in (size, 2 * size, 3 * size) for start in range(end - size, end, 2)]
    loss_of, steps = {
        "DPO": (
            dpo_loss,
            [[row for own in drawn for batch in own[start:stop] for row in batch] for start, stop in spans],
        ),
        "A reward model": (reward_loss, loader_steps("out/preference", 0)),
        "Distillation": (distillation_loss, loader_steps("out/teacher", slice(None))),
        "GRPO": (grpo_loss, [ROLLOUTS]),
    }[heading]
    optimizer = torch.optim.SGD((model := fresh(heading)).parameters(), lr=RATE)
    for step in steps:
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (
        max((now - was).abs().max() for now, was in zip(model.parameters(), fresh(heading).parameters(), strict=True))
        > 0.002
    )
    return model.state_dict()


@pytest.mark.parametrize("heading", ["DPO", "A reward model", "Distillation", "GRPO"])
def test_one_rank_equals_a_plain_loop(heading):
    weights, drawn = run_recipe(heading)
    torch.testing.assert_close(weights, expected_weights(heading, [drawn]), atol=1e-4, rtol=0)


def test_the_grpo_recipe_stops_for_logprobs_at_another_temperature():
    names = {"torch": torch, "raypack": raypack, "device": "cpu", "rollouts": ROLLOUTS, "model": tiny("llama")}
    with pytest.raises(AssertionError, match="ratios must be near 1"):
        exec(RECIPES["GRPO"].replace("temperature = 0.7", "temperature = 0.05"), names)


@pytest.mark.long
def test_two_ranks_equal_a_plain_loop():
    ranks = recipes.on_ranks(2, "tests.integrations.test_post_training_recipes")
    for heading in RECIPES:
        expected = expected_weights(heading, [rank[heading][1] for rank in ranks])
        for rank in ranks:
            torch.testing.assert_close(rank[heading][0], expected, atol=1e-4, rtol=0)


if __name__ == "__main__":
    from tests.integrations.test_trainer_losses import check_predictions_of_unpacked_rows

    torch.save({heading: run_recipe(heading, ranks=2) for heading in RECIPES}, f"rank-{os.environ['RANK']}.pt")
    check_predictions_of_unpacked_rows()  # here, since starting two ranks takes long
