"""model_inputs(batch, model=...) and step_loss, on a few models of each kind."""

import copy

import pytest
import torch

import raypack
from benchmarks import architectures
from raypack.errors import ConfigError
from raypack.integrations.transformers import causal
from tests.integrations.test_model_inputs import SOURCES, TAGS, TARGETS, alone, batch_of, pair
from tests.samples import id_lists, ids_job, run, write_jsonl
from tests.transform.models import tiny, with_convolution

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    return architectures.batches(tmp_path_factory.mktemp("rows"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    run(ids_job(folder, id_lists(40, vocabulary=50)))
    return folder / "out"


def step_of(data, micro_batch_size=None, **options):
    loader = raypack.Loader(data, global_batch_size=8, micro_batch_size=micro_batch_size, **options)
    return [batch for _, batch in zip(range(loader.micro_batches_per_step), loader, strict=False)]


@pytest.mark.parametrize(
    ("model_type", "packed"),
    [(name, "exact") for name in ("llama", "mixtral", "gpt2", "qwen2_5_vl:wrapper")]
    + [(name, "exact as padded rows") for name in ("lfm2", "mamba", "rwkv", "bloom", "bart", "roberta")],
)
@torch.no_grad()
def test_a_model_is_exact_on_packed_and_padded_rows(batches, model_type, packed):
    model = architectures.tiny(model_type)
    assert architectures.verdict(model, batches["packed"]) == packed
    assert architectures.verdict(model, batches["padded"]) == "exact"
    assert architectures.verdict(model, batches["left"]) in ("exact", "refused")


@torch.no_grad()
def test_llama_4_gets_padded_rows_from_its_floor_scale_on(batches):
    model = architectures.tiny("llama4_text")
    assert architectures.verdict(model, batches["packed"]) == "exact"
    assert architectures.verdict(model, batches["packed, long"]) == "exact as padded rows"


def test_a_model_that_sees_its_padding_is_refused(batches):
    model = architectures.tiny("llama")
    model.model.embed_tokens.register_forward_hook(lambda _, __, cells: cells + cells.roll(-1, 1))
    with pytest.raises(ConfigError, match="would see the padding"):
        raypack.model_inputs(batches["packed"], model=model)


def test_padding_is_logged_once_with_its_cost_and_the_missing_kernel(batches, caplog):
    model = architectures.tiny("lfm2")
    for _ in range(2):
        raypack.model_inputs(batches["packed"], model=model)
    (message,) = (message for message in caplog.messages if "padded row" in message)
    assert "58% of the cells" in message and "270 cells in place of 144" in message and "causal_conv1d" in message


def test_unpacked_rollouts_keep_their_shape_and_each_rank_makes_one_pass_even_on_filler():
    model, calls = architectures.tiny("bloom"), []
    examples = [{"input_ids": ids} for ids in ([5, 6, 7, 8], [9, 10], [11, 12, 13])]
    alone = [model(torch.tensor([example["input_ids"]])).logits[0] for example in examples]
    (batch,) = raypack.pack(examples)
    found = raypack.unpack(raypack.token_logits(model, batch), batch)
    torch.testing.assert_close([found[number] for number in range(3)], alone)

    model.register_forward_pre_hook(lambda *_: calls.append(1))
    losses = [raypack.step_loss(model, *raypack.pack(examples, dp_rank=rank, dp_size=4)) for rank in range(4)]
    assert len(calls) == 4 and min(losses) == 0 and all(loss.requires_grad for loss in losses)
    torch.testing.assert_close(sum(losses) / 4, raypack.step_loss(model, batch))


@pytest.mark.parametrize(("model_type", "leaks"), [("llama", False), ("mixtral", False), ("lfm2", True)])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_does_not_change_the_verdict(batches, model_type, leaks, autocast):
    model = architectures.tiny(model_type).to(torch.float32 if autocast else torch.bfloat16)
    with torch.autocast("cpu", enabled=autocast):
        assert ("attention_mask" in raypack.model_inputs(batches["packed"], model=model)) == leaks


@torch.no_grad()
def test_models_that_no_list_knows_are_judged_by_what_they_do(batches):
    def one_row_only(module, arguments, options):
        assert len(options["input_ids"]) == 1

    flat = architectures.tiny("llama")
    flat.register_forward_pre_hook(one_row_only, with_kwargs=True)
    assert architectures.verdict(flat, batches["packed"]).endswith("in one row")

    assert (
        architectures.verdict(with_convolution(architectures.tiny("llama")), batches["packed"]) == "exact with seq_idx"
    )

    gated = architectures.tiny("llama")
    gated.gate = torch.nn.Parameter(torch.zeros(()))  # shut at first, as training will not leave it

    def mix_in_the_token_before(module, arguments, cells):
        return cells + 0.1 * gated.gate * torch.nn.functional.pad(cells, (0, 0, 1, -1))

    gated.model.embed_tokens.register_forward_hook(mix_in_the_token_before)
    assert architectures.verdict(gated, batches["packed"]) == "exact as padded rows"


def test_the_trial_runs_once_and_leaves_no_trace(batches):
    model, calls = tiny("gpt2").train(), []
    model.transformer.h[0].eval()
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    before = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()], torch.get_rng_state()
    raypack.model_inputs(batches["packed"], model=model)
    tried = len(calls)
    raypack.model_inputs(batches["packed"], model=torch.compile(model))
    assert len(calls) == tried > 0
    after = model.state_dict(), [module.training for module in model.modules()], torch.get_rng_state()
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_a_routers_loss_counts_once_in_a_step(data):
    model = architectures.tiny("mixtral")
    model.config.output_router_logits, model.router_aux_loss_coef = True, 0.5
    whole, parts = model(**raypack.model_inputs(step_of(data)[0], model=model)), step_of(data, 1)
    assert whole.aux_loss > 1
    with pytest.raises(ConfigError, match="step_loss"):
        raypack.model_inputs(parts[0], model=model)
    divided = [model(**raypack.model_inputs(batch, model=model, accumulation=8)).loss / 8 for batch in parts]
    for losses in (divided, [raypack.step_loss(model, batch) for batch in parts]):
        assert sum(losses).item() == pytest.approx(whole.loss.item(), abs=0.1)  # each part's routing is its own


def test_a_model_that_ignores_the_count_needs_step_loss(data):
    model = architectures.tiny("bart")
    run(
        ids_job(
            data.parent,
            id_lists(7, vocabulary=50),
            layout={"mode": "pad", "length": 32},
            output={"path": f"{data}-pad"},
        )
    )
    whole, parts = step_of(f"{data}-pad")[0], step_of(f"{data}-pad", 1)
    with pytest.raises(ConfigError, match="step_loss"):
        raypack.model_inputs(parts[0], model=model)
    total = sum(raypack.step_loss(model, batch) for batch in parts)
    torch.testing.assert_close(total, model(**raypack.model_inputs(whole, model=model)).loss)


@pytest.mark.parametrize("name", ["t5", "bart", "bert"])
def test_step_loss_weighs_pairs_with_plain_labels_and_filler_gives_zero(name):
    model, shape, targets = (
        tiny(name),
        pair("tags" if name == "bert" else "decoder"),
        TAGS if name == "bert" else TARGETS,
    )

    def plain_labels(module, arguments, options):
        assert type(options["labels"]) is torch.Tensor

    expected = model(**raypack.model_inputs(batch_of(shape, alone(SOURCES), alone(targets)))).loss
    model.register_forward_pre_hook(plain_labels, with_kwargs=True)
    total = 0
    for part in (slice(1), slice(1, 3), slice(0)):
        batch = batch_of(shape, alone(SOURCES[part]), alone(targets[part]), rows=2)
        batch["num_trained_tokens"] = sum(map(len, targets))
        total += raypack.step_loss(model, batch, accumulation=3) / 3
    torch.testing.assert_close(total, expected)
    weights = list(model.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, weights) for loss in (total, expected)), atol=1e-4, rtol=1e-4
    )


def test_a_decoder_starts_from_its_models_token():
    batch = batch_of(pair(start_marker=(1,)), [[[7, 2]]], [[[1, 5, 2]]])
    assert raypack.model_inputs(batch, model=tiny("bart"))["decoder_input_ids"].tolist() == [[2, 1, 5]]


def test_nothing_is_read_back_from_a_loaders_device(data, monkeypatch):
    # Tensors on torch's meta device have no values, so any read raises.
    expected = [raypack.model_inputs(batch, model=None) for batch in step_of(data, 3)]
    monkeypatch.setattr(causal, "upload", lambda array, device: torch.from_numpy(array))
    for batch, inputs in zip(step_of(data, 3, device="meta"), expected, strict=True):
        got = raypack.model_inputs(type(batch)(batch.to("meta").items()), model=None)
        assert got["labels"].is_meta and type(got["num_items_in_batch"]) is float
        for name in ("cu_seq_lens_q", "max_length_k", "num_items_in_batch"):
            torch.testing.assert_close(got[name], inputs[name])


@pytest.mark.parametrize("role", ["decoder", "tags"])
def test_nor_for_pairs(tmp_path, role):
    source = write_jsonl(tmp_path / "pairs.jsonl", [{"a": ids, "b": ids} for ids in id_lists(9)])
    fields = {"a": {"kind": "tokens", "role": "encoder"}, "b": {"kind": "tokens", "role": role}}
    run({"input": source, "fields": fields, "layout": {"mode": "pad"}, "output": {"path": tmp_path / "out"}})
    assert raypack.model_inputs(step_of(tmp_path / "out", device="meta")[0])["labels"].is_meta


def test_fsdp_in_float16_takes_a_step_of_131_000_tokens(tmp_path, monkeypatch):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    examples = torch.randint(50, (4100, 33), generator=torch.Generator().manual_seed(0))
    run(ids_job(tmp_path, examples.tolist(), layout={"length": 66}, chunk_mb=4))
    batch = next(iter(raypack.Loader(tmp_path / "out", global_batch_size=2050, micro_batch_size=205)))
    assert batch["num_trained_tokens"] == 131_200
    model, examples = tiny("llama"), batch["input_ids"].view(-1, 33)
    expected = model(input_ids=examples, labels=examples).loss.item() / 10
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        fully_shard(model, mp_policy=MixedPrecisionPolicy(param_dtype=torch.float16))
        loss = model(**raypack.model_inputs(batch, model=model)).loss
        assert loss.item() == pytest.approx(expected, rel=1e-3)
        (10 * 1024 * loss).backward()
        assert model.lm_head.weight.grad.full_tensor().abs().max() > 1
    finally:
        torch.distributed.destroy_process_group()
