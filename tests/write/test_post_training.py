"""Whole jobs: chats that lose turns, preference pairs that are cut, and values for each token."""

import random

import pytest
import torch

import raypack
from raypack.errors import ConfigError, DatasetError, InputError
from tests.samples import examples_of, run, stored_rows, write_jsonl
from tests.tokenize.real_templates import TOOLS, say, write_tokenizer


def job(folder, records, fields, name="out", **settings):
    source = write_jsonl(folder / f"{name}.jsonl", records)
    return {"input": {"paths": source}, "fields": fields, "output": {"path": str(folder / name)}} | settings


def decoded(folder, prefix=""):
    loader = raypack.Loader(folder, global_batch_size=1)
    return [loader.decode(ids) for ids in examples_of(stored_rows(folder), prefix).values()]


def exchanges(count):
    return [say(role, f"{role[0]}{number} " * 5) for number in range(count) for role in ("user", "assistant")]


@pytest.mark.parametrize(("side", "kept"), [("right", [0, 1]), ("left", [3, 4])])
def test_drop_turns_keeps_the_system_message_the_tools_and_as_many_exchanges_as_fit(tmp_path, side, kept):
    system, tokenizer = say("system", "Be brief."), write_tokenizer(tmp_path / "tokenizer", "qwen2_5")
    field = {"kind": "chat", "tools": "tools"}
    wanted = [system, *(message for number in kept for message in exchanges(5)[2 * number : 2 * number + 2])]
    run(job(tmp_path, [{"chat": wanted, "tools": TOOLS}], {"chat": field}, "short", tokenizer=tokenizer))
    (expected,) = examples_of(stored_rows(tmp_path / "short")).values()
    records = [{"chat": [system, *exchanges(5)], "tools": TOOLS}, {"chat": [say("user", "x" * 999), exchanges(1)[1]]}]
    layout = {"length": len(expected) + 20, "too_long": "drop_turns", "truncation_side": side}
    counts = run(job(tmp_path, records, {"chat": field}, tokenizer=tokenizer, layout=layout))["counts"]
    assert list(examples_of(stored_rows(tmp_path / "out")).values()) == [expected]
    assert (counts["records_truncated"], counts["records_dropped"]) == (1, {"too_long": 1})
    assert counts["tokens_truncated"] == 3 * (2 * 15 + len("user\n\nassistant\n\n") + 4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_pair_keeps_one_prompt_and_goes_once_it_no_longer_differs(tmp_path, side):
    (tmp_path / "vocab.txt").write_text("\n".join("abcdefghijklmnopqrstuvwxyz"))
    records = [
        {"prompt": "abcdef", "chosen": "x", "rejected": "yyyy"},
        {"prompt": "a", "chosen": "b" * 12 + "x", "rejected": "b" * 12 + "y"},
    ]
    fields = {name: {"prompt": "prompt"} for name in ("chosen", "rejected")}
    settings = {"tokenizer": {"vocab": str(tmp_path / "vocab.txt"), "split": "chars"}}
    layout = {"length": 10, "too_long": "truncate", "truncation_side": side}
    counts = run(job(tmp_path, records, fields, layout=layout, **settings))["counts"]
    prompt, rejected = ("cdef", "yyyy") if side == "left" else ("abcdef", "yy")
    assert decoded(tmp_path / "out", "chosen_") == [f"<bos>{prompt}x<eos>"]
    assert decoded(tmp_path / "out", "rejected_") == [f"<bos>{prompt}{rejected}<eos>"]
    assert counts["records_dropped"] == {"same_answers": 1}


def valued(count, longest, seed=0):
    """Each token's values follow from its id, so any batch shows whether they stayed beside it."""
    rng = random.Random(seed)
    lists = [[rng.randrange(1, 500) for _ in range(rng.randint(2, longest))] for _ in range(count)]
    return [{"ids": ids, "half": [id_ / 2 for id_ in ids], "top": [[id_, -id_] for id_ in ids]} for ids in lists]


VALUED = {
    "ids": {"kind": "tokens"},
    "half": {"kind": "value", "per_token": "ids", "dtype": "float32"},
    "top": {"kind": "value", "per_token": "ids", "dtype": "int32"},
}


def tokens_with_their_values(batches):
    tokens = 0
    for batch in batches:
        ids = batch["input_ids"] * (batch["segment_ids"] > 0)
        assert torch.equal(batch["half"], ids / 2) and torch.equal(batch["top"], torch.stack([ids, -ids], dim=-1))
        tokens += int((ids > 0).sum())
    return tokens


@pytest.mark.parametrize("form", ["compact", "tensors"])
@pytest.mark.parametrize(
    "settings",
    [
        {"layout": {"length": 16, "too_long": "split"}},
        {"layout": {"length": 16, "algorithm": "concat"}},
        {"layout": {"length": 16, "too_long": "truncate", "truncation_side": "left"}},
        {"layout": {"length": 16, "too_long": "truncate", "mode": "pad", "pad_side": "left"}},
        {"layout": {"length": 16, "too_long": "drop", "mode": "pad"}, "bucket": {"max_tokens": 40}},
    ],
)
def test_values_stay_beside_their_tokens_through_every_layout_and_a_second_packing(tmp_path, settings, form):
    first = job(tmp_path, valued(40, 40), VALUED, chunk_mb=0.004, **settings)
    first["output"]["form"] = form
    written = run(first)["counts"]["tokens_written"]
    size = {} if "bucket" in settings else {"global_batch_size": 3}
    assert tokens_with_their_values(raypack.Loader(tmp_path / "out", **size)) == written
    again = {"input": {"dataset": str(tmp_path / "out")}, "layout": {"length": 64}}
    run(again | {"output": {"path": str(tmp_path / "again")}})
    assert tokens_with_their_values(raypack.Loader(tmp_path / "again", global_batch_size=3)) == written


def test_values_pass_through_a_mixture_unless_a_source_lacks_them(tmp_path):
    for seed, (name, fields) in enumerate({"a": VALUED, "b": VALUED, "c": {"ids": VALUED["ids"]}}.items()):
        run(job(tmp_path, valued(20, 16, seed), fields, name, layout={"length": 16}))
    sources = {name: str(tmp_path / name) for name in "ab"}
    assert tokens_with_their_values(raypack.Loader(raypack.Mixture(sources=sources), global_batch_size=4)) > 200
    with pytest.raises(DatasetError, match=r"per_token values"):
        raypack.Loader(raypack.Mixture(sources=sources | {"c": str(tmp_path / "c")}), global_batch_size=4)


def test_values_reach_rays_own_batches(tmp_path, cluster):
    records = valued(20, 16)
    config = raypack.Config(**job(tmp_path, records, VALUED, layout={"length": 16}, transform={"device": "cpu"}))
    batches = raypack.dataset(config).iter_torch_batches(batch_size=4)
    assert tokens_with_their_values(batches) == sum(len(record["ids"]) for record in records)


def test_a_list_has_an_entry_for_each_token_or_each_trained_token_and_no_other_length(tmp_path):
    lists = [[1.0, 2.0, 3.0, 4.0], [3.0, 4.0], [1.0, 2.0, 3.0]]
    records = [{"ids": [5, 6, 7, 8], "mask": [0, 0, 1, 1], "gain": own} for own in lists]
    fields = {"ids": {"kind": "tokens", "loss_mask": "mask"}, "gain": {"kind": "value", "per_token": "ids"}}
    settings = job(tmp_path, records, fields, layout={"mode": "pad", "length": 5}, shuffle=False)
    with pytest.raises(InputError, match=r"line 3: field gain has 3 entries.* 4 tokens, of which 2 are trained"):
        run(settings)
    settings["input"]["on_bad_record"] = "skip"
    run(settings, overwrite=True)
    (batch,) = raypack.Loader(tmp_path / "out", global_batch_size=2, evaluate=True)
    assert batch["gain"].tolist() == [[1, 2, 3, 4, 0], [0, 0, 3, 4, 0]]


def test_a_list_as_long_as_its_tokens_is_a_finding_only_when_they_are_cut(tmp_path):
    records, fields = valued(10, 20), {"ids": {"kind": "tokens"}, "half": {"kind": "value"}}
    whole = run(job(tmp_path, records, fields, "whole", layout={"length": 20}))
    cut = run(job(tmp_path, records, fields, layout={"length": 10, "too_long": "truncate"}) | {"allow": "uncut_list"})
    assert not whole["warnings"] and "fields.half.per_token: ids" in cut["warnings"]["uncut_list"]["message"]
    assert cut["counts"]["warnings"] == {"uncut_list": sum(len(record["ids"]) > 10 for record in records)}


def test_per_token_must_name_a_field_with_tokens(tmp_path):
    with pytest.raises(ConfigError, match=r"fields\.half\.per_token: expected a field with tokens, ids"):
        run(job(tmp_path, valued(2, 4), VALUED | {"half": {"kind": "value", "per_token": "top"}}))
