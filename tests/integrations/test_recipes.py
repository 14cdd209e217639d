import copy
from unittest import mock

import pytest
import torch

import raypack
from tests.integrations import recipes
from tests.integrations.recipes import RECIPES, loader_steps, mean_loss, plain_loop, run_recipe
from tests.transform.models import tiny

pytestmark = [pytest.mark.usefixtures("workplace"), pytest.mark.filterwarnings("ignore")]


def assert_same_weights(got, expected):
    got = got if isinstance(got, dict) else got.state_dict()
    torch.testing.assert_close(got, expected.state_dict(), atol=1e-4, rtol=0)
    assert (expected.lm_head.weight - tiny("llama").lm_head.weight).abs().max() > 0.002


def trainer_steps(*ranks):
    """From each rank's batches in two epochs, two to a step."""
    steps = []
    for half in (slice(len(ranks[0]) // 2), slice(len(ranks[0]) // 2, None)):
        for first in range(0, len(ranks[0][half]), 2):
            steps.append([row for batches in ranks for batch in batches[half][first : first + 2] for row in batch])
    return steps


def test_there_are_five_recipes_of_under_fifteen_lines():
    assert list(RECIPES) == ["Trainer", "SFTTrainer", "Lightning", "Accelerate", "FlexAttention"]
    assert max(len(code.splitlines()) for code in RECIPES.values()) < 15


@pytest.mark.parametrize(("heading", "folder"), [("Trainer", "trainer"), ("SFTTrainer", "sft")])
def test_trainers_equal_a_plain_loop(heading, folder):
    model, drawn = run_recipe(heading)
    steps = trainer_steps(drawn)
    rows = sorted(recipes.examples_by_row("out/chat"))
    assert sorted(row for step in steps for row in step) == sorted(rows * 2)
    expected = plain_loop(steps, mean_loss("out/chat"))
    assert_same_weights(model, expected)
    for step in (2, 3):
        assert_same_weights(run_recipe(heading, f"runs/{folder}/checkpoint-{step}")[0], expected)


def test_lightning_equals_a_plain_loop():
    expected = plain_loop(loader_steps("out/chat", 4), mean_loss("out/chat"))
    assert_same_weights(run_recipe("Lightning")[0], expected)
    for step in (2, 3, 4, 6):  # 3 and 6 end an epoch
        assert_same_weights(run_recipe("Lightning", f"runs/step={step}.ckpt")[0], expected)


def test_accelerate_equals_a_plain_loop():
    def save(names):
        names["accelerator"].save_state(f"runs/{names['loader'].epoch}-{names['loader'].step}")

    expected = plain_loop(loader_steps("out/chat", 4), mean_loss("out/chat"))
    assert_same_weights(run_recipe("Accelerate", after_step=save)[0], expected)
    for checkpoint in ("0-2", "0-3", "1-3"):
        assert_same_weights(run_recipe("Accelerate", f"runs/{checkpoint}")[0], expected)


def test_the_flex_attention_recipe_equals_a_loop_over_unpacked_examples():
    heading, data = "FlexAttention", "out/chat"
    saved = []

    def save(names):
        saved.append((copy.deepcopy(names["model"].state_dict()), names["loader"].state_dict()))

    expected = plain_loop(loader_steps(data, 4), mean_loss(data))
    assert_same_weights(run_recipe(heading, after_step=save)[0], expected)
    for weights, state in saved[1:3]:
        model, loader = tiny("llama"), raypack.Loader(data, global_batch_size=4, micro_batch_size=2)
        model.load_state_dict(weights)
        loader.load_state_dict(state)
        with mock.patch.object(raypack, "Loader", return_value=loader, create=True):
            assert_same_weights(run_recipe(heading, model=model)[0], expected)


@pytest.mark.long
def test_two_ranks_equal_a_plain_loop():
    # Lightning comes first, so that it starts the process group itself, after its script has begun.
    ranks = recipes.on_ranks(
        2, recipes.__name__, "Lightning", "runs/step=1.ckpt", "Trainer", "runs/trainer/checkpoint-1"
    )
    drawn = [rank["Trainer"][1] for rank in ranks]
    for heading, steps in {"Lightning": loader_steps("out/chat", 8), "Trainer": trainer_steps(*drawn)}.items():
        expected = plain_loop(steps, mean_loss("out/chat"))
        for whole, _, resumed in (rank[heading] for rank in ranks):
            assert_same_weights(whole, expected)
            assert_same_weights(resumed, expected)
