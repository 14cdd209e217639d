"""What a pre-training stack needs of the rows: aligned segments, one shape, one sequence, and bytes."""

import os
import sys
from itertools import pairwise
from unittest import mock

import pytest
import torch
import transformers

import raypack
from raypack.errors import ConfigError
from tests.integrations.recipes import on_ranks, summed_loss
from tests.samples import documents, id_lists, ids_job, run, stored_rows, text_job, write_jsonl
from tests.tokenize.support import BERT
from tests.transform.models import VOCABULARY, tiny

EXAMPLES = id_lists(60, longest=45, vocabulary=VOCABULARY)
LAYOUT = {"length": 32, "too_long": "split", "algorithm": "best_fit"}


def write(folder, layout=None, **settings):
    folder.mkdir(exist_ok=True)
    settings = ids_job(folder, EXAMPLES, layout=LAYOUT | (layout or {}), **settings)
    counts = run(settings | {"output": settings["output"] | {"path": folder / "out"}})["counts"]
    return folder / "out", counts


def pieces(batch):
    return [
        row[segments == own]
        for row, segments in zip(batch["input_ids"], batch["segment_ids"], strict=True)
        for own in range(1, int(segments.max()) + 1)
    ]


@pytest.mark.parametrize(
    "layout", [{}, {"algorithm": "auto"}, {"algorithm": "concat"}, {"pad_side": "left"}, {"pad_to": "longest"}]
)
@pytest.mark.parametrize("form", ["compact", "tensors"])
def test_every_segment_starts_at_the_multiple_and_the_loss_is_unchanged(tmp_path, layout, form, cli):
    data, counts = write(tmp_path, layout | {"segment_multiple": 8}, output={"form": form})
    model, tokens = tiny("llama"), 0
    for batch in raypack.Loader(data, global_batch_size=32):
        assert not ((batch["position_ids"] == 0) & (batch["segment_ids"] > 0)).nonzero()[:, 1].remainder(8).any()
        tokens += sum(map(len, pieces(batch)))
    expected = sum(summed_loss(model, ids, ids) for ids in pieces(batch)) / batch["num_trained_tokens"]
    assert raypack.step_loss(model, batch).item() == pytest.approx(expected.item(), abs=1e-4)
    assert tokens == counts["tokens_written"] == sum(map(len, EXAMPLES)) and cli("verify", data)[0] == 0
    assert "pad_to" in layout or counts["tokens_padding"] == 32 * counts["rows"] - tokens


@pytest.mark.parametrize("side", ["right", "left"])
def test_aligned_masked_tensors_give_the_batches_of_compact_rows(tmp_path, side):
    texts, batches = ["the cat sat", "a dog ran home", "birds fly south in winter"] * 3, []
    layout = {"length": 32, "segment_multiple": 8, "pad_side": side}
    for form in ("compact", "tensors"):
        output = {"path": tmp_path / form, "form": form}
        run(text_job(tmp_path, BERT, texts, fields={"text": {"objective": "masked"}}, layout=layout, output=output))
        (batch,) = raypack.Loader(tmp_path / form, global_batch_size=4, evaluate=True)
        batches.append({name: batch[name].tolist() for name in ("original_ids", "input_ids", "labels", "segment_ids")})
    assert batches[0] == batches[1]


def test_a_length_that_is_no_multiple_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="multiple of 12, and 32 is not"):
        write(tmp_path, {"segment_multiple": 12})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_megatron_gets_its_own_names_and_its_own_split(tmp_path, ranks):
    utils = pytest.importorskip("megatron.core.utils")
    data, counts = write(tmp_path, {"segment_multiple": 8})
    (batch,) = raypack.Loader(data, global_batch_size=counts["rows"] + 1)  # with a row of filler
    whole, keys = raypack.megatron_inputs(batch), ("tokens", "labels", "loss_mask", "position_ids", "padding_mask")
    packed = utils.PackedSeqParams(**whole["packed_seq_params"])
    edges = packed.cu_seqlens_q.tolist()
    assert edges == packed.cu_seqlens_q_padded.tolist() == packed.cu_seqlens_kv_padded.tolist()  # for flash attention
    assert whole["padding_mask"].sum() == edges[-1] - counts["tokens_written"] > 32
    assert packed.qkv_format == "thd" and packed.cu_seqlens_kv.dtype == torch.int32 and packed.max_seqlen_q == 32
    assert whole["loss_mask"].sum() == batch["num_trained_tokens"] and edges[-1] == batch["input_ids"].numel()
    for ids, start in zip(pieces(batch), edges, strict=False):
        length = len(ids)
        own = {key: whole[key][0, start : start + length].tolist() for key in keys}
        assert own == {
            "tokens": ids.tolist(),
            "labels": [*ids[1:].tolist(), -100],
            "loss_mask": [1] * (length - 1) + [0],
            "position_ids": list(range(length)),
            "padding_mask": [False] * length,
        }
    for rank in range(ranks):
        # Megatron splits one sequence so. For packed ones it calls Transformer Engine, which does that to each.
        with mock.patch.multiple(utils, get_pg_size=lambda _: ranks, get_pg_rank=lambda _, rank=rank: rank):
            shares = [
                utils.get_batch_on_this_cp_rank({key: whole[key][:, start:stop] for key in keys}, cp_group=object())
                for start, stop in pairwise(edges)
            ]
        own = raypack.megatron_inputs(batch, rank, ranks)
        assert all(torch.equal(own[key], torch.cat([share[key] for share in shares], dim=1)) for key in keys)
    with pytest.raises(ConfigError, match=r"layout\.segment_multiple set to 16"):
        raypack.megatron_inputs(batch, 0, 8)


def test_same_shape_fills_the_last_micro_batch(tmp_path):
    data, _ = write(tmp_path)
    settings = {"global_batch_size": 12, "micro_batch_size": 4, "dp_rank": 1, "dp_size": 2}
    plain, filled = list(raypack.Loader(data, **settings)), list(raypack.Loader(data, **settings, same_shape=True))
    assert [len(batch["input_ids"]) for batch in plain[:2]] == [4, 2]
    for was, now in zip(plain, filled, strict=True):
        assert now["input_ids"].shape == (4, 32) and now["num_trained_tokens"] == was["num_trained_tokens"]
        assert torch.equal(now["labels"][now["labels"] != -100], was["labels"][was["labels"] != -100])


@pytest.mark.parametrize("where", ["job", "stored tensors", "loader"])
def test_a_row_as_one_sequence(tmp_path, where):
    classic = {"isolate": False, "shift": True}
    data, counts = write(
        tmp_path,
        transform={} if where == "loader" else classic,
        output={"form": "tensors" if " " in where else "compact"},
    )
    (batch,) = raypack.Loader(
        data, global_batch_size=counts["rows"] + 1, transform=classic if where == "loader" else None
    )
    real, trained = batch["segment_ids"] == 1, counts["tokens_written"] - counts["rows"]
    assert (
        torch.equal(batch["position_ids"][real], torch.arange(32).expand_as(real)[real])
        and batch["segment_ids"].max() == 1
    )
    assert torch.equal(batch["labels"][:, 1:], batch["input_ids"].masked_fill(~real, -100)[:, 1:])
    assert torch.equal(batch["shift_labels"][:, :-1], batch["labels"][:, 1:])
    assert batch["num_trained_tokens"] == (batch["labels"] != -100).sum() == trained
    assert (counts["tokens_trained"] == trained) == (where != "loader")
    config = transformers.MambaConfig(vocab_size=VOCABULARY, hidden_size=8, num_hidden_layers=1, state_size=4)
    for model in (tiny("llama"), transformers.MambaForCausalLM(config).eval())[: 1 + (where == "job")]:
        losses = [summed_loss(model, ids, ids) for ids in pieces(batch)]
        assert model(**raypack.model_inputs(batch, model=model)).loss.item() == pytest.approx(
            sum(losses).item() / trained, abs=1e-4
        )
        by_example = raypack.log_probabilities(model, batch)
        assert len(by_example) == counts["segments"] and by_example.count_nonzero() == batch["num_examples"]
    if where == "job":
        isolated = next(iter(raypack.Loader(data, global_batch_size=4, transform={"isolate": True})))
        assert isolated["num_trained_tokens"] == (isolated["labels"] != -100).sum()
        assert len(raypack.model_inputs(isolated, model=model)["input_ids"]) == (isolated["example_ids"] >= 0).sum()


def test_one_sequence_keeps_a_loss_mask(tmp_path):
    settings = ids_job(tmp_path, [], fields={"ids": {"kind": "tokens", "loss_mask": "mask"}}, shuffle=False)
    write_jsonl(tmp_path / "in.jsonl", [{"ids": [5, 6, 7], "mask": mask} for mask in ([1, 1, 0], [1, 0, 1], [0, 1, 1])])
    run(settings | {"layout": {"length": 9, "algorithm": "first_fit"}})
    (batch,) = raypack.Loader(tmp_path / "out", global_batch_size=1, transform={"isolate": False})
    assert batch["labels"].tolist() == [[-100, 6, -100, 5, -100, 7, -100, 6, 7]] and batch["num_trained_tokens"] == 5


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
def test_token_bytes_add_up_to_the_texts(tmp_path, name):
    texts = ["A naïve café costs 42.", "Straße"] if "t5" in name else documents(30)
    run(text_job(tmp_path, name, texts))
    loader = raypack.Loader(tmp_path / "out", global_batch_size=8, evaluate=True)
    total = sum(loader.token_bytes[batch["input_ids"][batch["segment_ids"] > 0]].sum() for batch in loader)
    unknown_or_added = len(texts) - len("ï".encode()) if "t5" in name else 0  # T5 puts a space first, and lacks ï
    assert total == sum(len(text.encode()) for text in texts) + unknown_or_added
    ids = stored_rows(tmp_path / "out")[0]["input_ids"]
    assert loader.decode(torch.tensor([[*ids, -100]])) == [loader.decode(ids)] and "text (causal" in repr(loader)


def mean_loss_and_rows(data, model, **place):
    loader = raypack.Loader(data, global_batch_size=8, **place)
    batch = next(iter(loader))
    return raypack.step_loss(model, batch).detach(), batch["example_ids"]


@pytest.mark.long
def test_tensor_parallel_peers_get_the_same_rows_and_the_loss_of_one_rank(tmp_path, monkeypatch):
    data, _ = write(tmp_path)
    monkeypatch.chdir(tmp_path)
    losses, rows = zip(*on_ranks(4, "tests.load.test_parallelism", str(data)), strict=True)
    assert torch.equal(rows[0], rows[1]) and torch.equal(rows[2], rows[3]) and not torch.equal(rows[0], rows[2])
    assert list(map(float, losses)) == pytest.approx([float(mean_loss_and_rows(data, tiny("llama"))[0])] * 4, abs=1e-5)


if __name__ == "__main__":
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh, sharded = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), tiny("llama")
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for layer in sharded.model.layers:
        parallelize_module(layer.mlp, mesh["tp"], plan)
    loss, ids = mean_loss_and_rows(sys.argv[1], sharded, dp_rank=mesh["dp"].get_local_rank(), dp_size=2)
    torch.distributed.all_reduce(loss, group=mesh["dp"].get_group())
    torch.save((loss / 2, ids), f"rank-{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
