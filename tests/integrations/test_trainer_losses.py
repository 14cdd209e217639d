"""With the callback, a step's loss and eval_loss are means over the trained tokens, for any model."""

import copy

import pytest
import torch
import transformers
from torch.utils.data import ConcatDataset

import raypack
from benchmarks import architectures
from raypack.errors import ConfigError
from tests.integrations.recipes import RATE
from tests.integrations.test_frameworks import expected_loss, trainer, with_raypack
from tests.transform.models import tiny, with_convolution

pytestmark = [pytest.mark.usefixtures("workplace"), pytest.mark.filterwarnings("ignore")]
ONE_STEP = {"max_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 8}


class OwnMean(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


def without_dropout(model):
    model.train = lambda mode=True: model
    return model


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [("gemma4:wrapper", None), ("qwen3_5:wrapper", None), ("bart", None), ("gemma4:wrapper", OwnMean)],
)
def test_an_accumulated_step_has_the_gradient_of_each_example_alone(model_type, kind, monkeypatch):
    model = architectures.tiny(model_type)
    before = copy.deepcopy(model)
    expected_loss(before).backward()
    if kind:
        monkeypatch.setattr(transformers, "Trainer", kind)
    trainer(raypack.Rows("out/chat"), without_dropout(model), ONE_STEP, **with_raypack()).train()
    moved = [
        (was, now) for was, now in zip(before.parameters(), model.parameters(), strict=True) if was.grad is not None
    ]
    found, expected = [(was - now) / RATE for was, now in moved], [was.grad for was, _ in moved]
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)


def test_a_routers_loss_counts_once_in_a_step():
    model = architectures.tiny("mixtral")
    model.config.output_router_logits, model.router_aux_loss_coef = True, 0.5
    whole = raypack.step_loss(model, next(iter(raypack.Loader("out/chat", global_batch_size=16))))
    assert whole > expected_loss(model) + 0.5
    found = trainer(raypack.Rows("out/chat"), model, ONE_STEP, **with_raypack()).train().training_loss
    assert found == pytest.approx(whole.item(), abs=0.1)  # each part's routing is its own


@pytest.mark.parametrize("size", [1, 4])
def test_eval_loss_is_the_mean_over_tokens_also_for_a_wrapped_set_in_the_models_own_form(size):
    model, rows = with_convolution(tiny("llama")), ConcatDataset([raypack.Rows("out/chat", evaluate=True)])
    evaluating = trainer(None, model, {"per_device_eval_batch_size": size}, **with_raypack())
    found = evaluating.evaluate(rows)["eval_loss"]
    assert (
        found == evaluating.state.log_history[-1]["eval_loss"] == pytest.approx(expected_loss(model).item(), abs=1e-5)
    )


def check_predictions_of_unpacked_rows():
    model, rows = architectures.tiny("bloom"), raypack.Rows("out/chat", evaluate=True)
    found = trainer(None, model, {"per_device_eval_batch_size": 4}, **with_raypack()).predict(rows)
    assert found.metrics["test_loss"] == pytest.approx(expected_loss(model).item(), abs=1e-5)
    assert (found.label_ids != -100).sum() == sum(label != -100 for row in rows for label in row["labels"])
    assert found.predictions.shape[:2] == found.label_ids.shape


def test_predictions_of_unpacked_rows_lose_no_example(caplog):
    check_predictions_of_unpacked_rows()
    assert sum("padded row of its own" in message for message in caplog.messages) == 1


def test_label_smoothing_that_trainer_would_not_shift_stops():
    model, settings = architectures.tiny("qwen2_5_vl:wrapper"), {"label_smoothing_factor": 0.1}
    with pytest.raises(ConfigError, match="label_smoothing_factor=0"):
        trainer(raypack.Rows("out/chat"), model, settings, **with_raypack()).train()
