"""The three objectives through whole jobs, with real tokenizers."""

import random

import pytest
import torch
from tokenizers import Tokenizer

import raypack
from raypack.errors import ConfigError, DatasetError, InputError
from tests.samples import documents, examples_of, run, save, shard_bytes, stored_rows, text_job, write_jsonl
from tests.tokenize.support import BERT, T5
from tests.transform.test_objectives import by_segment

FIM = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
PRE, SUF, MID, EOS = 50257, 50258, 50259, 50256
TOKENIZERS = {"masked": BERT, "spans": T5}
LAYOUTS = [
    {"layout": {"length": 48, "mode": "pad"}},
    {"layout": {"length": 48}},
    {"layout": {"length": 48, "mode": "pad", "pad_multiple": 8}, "bucket": {"max_tokens": 256}},
    {"layout": {"length": 64}, "bucket": {"max_tokens": 256}},
]


def job(folder, objective, name="out", form="compact", **settings):
    output = {"path": str(folder / name), "form": form}
    settings = {"fields": {"text": {"objective": objective}}, "output": output, "chunk_mb": 0.004} | settings
    return text_job(folder, TOKENIZERS[objective], documents(50, longest=70), **settings)


def loader(path, bucketed=False, **options):
    return raypack.Loader(path, **({"batches_per_step": 2} if bucketed else {"global_batch_size": 6}), **options)


def draws(batches):
    """Each piece's input and labels."""
    found = {}
    for batch in batches:
        real = batch["example_ids"] >= 0
        pieces = zip(batch["example_ids"][real].tolist(), batch["example_offsets"][real].tolist(), strict=True)
        labels = by_segment(batch, "labels", "decoder_segment_ids" if "decoder_segment_ids" in batch else "segment_ids")
        found |= dict(zip(pieces, zip(by_segment(batch, "input_ids"), labels, strict=True), strict=True))
    return found


@pytest.mark.parametrize("objective", TOKENIZERS)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_counts_are_exact_and_draws_the_same_on_any_ranks_and_in_either_form(tmp_path, objective, layout, cli):
    manifest, bucketed = run(job(tmp_path, objective, **layout)), "bucket" in layout
    run(job(tmp_path, objective, "tensors", "tensors", **layout))
    assert manifest["counts"]["records_split"] > 5
    assert cli("verify", tmp_path / "out")[0] == cli("verify", tmp_path / "tensors")[0] == 0
    whole = loader(tmp_path / "out", bucketed)
    first, second, trained = list(whole), list(whole), 0
    for batch in first:
        assert max(batch["input_ids"].shape[1], batch["labels"].shape[1]) <= layout["layout"]["length"]
        trained += int((batch["labels"] != -100).sum())
    steps = sum(int(batch["num_trained_tokens"]) for batch in first if batch["last_in_step"])
    assert trained == steps == manifest["counts"]["tokens_trained"]
    ranks = [batch for rank in range(2) for batch in loader(tmp_path / "out", bucketed, dp_rank=rank, dp_size=2)]
    assert draws(ranks) == draws(first) != draws(second)
    fixed, stored = loader(tmp_path / "out", bucketed, evaluate=True, seed=9), loader(tmp_path / "tensors", bucketed)
    assert draws(fixed) == draws(first) == draws(fixed)
    assert draws(stored) == draws(first) and draws(stored) == draws(second)
    row = stored_rows(tmp_path / "tensors")[0]
    fed, _ = draws(first)[row["example_ids"][0], row["example_offsets"][0]]
    assert row["input_ids"][: row["seq_lengths"][0]] == fed


def test_each_piece_has_its_own_markers_and_packing_again_takes_them_off(tmp_path):
    run(job(tmp_path, "masked", layout={"length": 16}))
    pieces = [own for batch in loader(tmp_path / "out") for own in by_segment(batch, "original_ids")]
    assert all(own[0] == 101 and own[-1] == 102 and {101, 102}.isdisjoint(own[1:-1]) for own in pieces)
    plain = {"fields": {"text": {"role": "encoder"}}, "layout": {"length": 512}}
    run(job(tmp_path, "masked", "plain", **plain))
    run({"input": {"dataset": tmp_path / "out"}, "layout": {"length": 512}, "output": {"path": tmp_path / "long"}})
    assert examples_of(stored_rows(tmp_path / "long")) == examples_of(stored_rows(tmp_path / "plain"))
    again = {
        "fields": {"text": {"objective": "masked"}},
        "layout": {"length": 16},
        "output": {"path": tmp_path / "again"},
    }
    run(again | {"input": {"dataset": tmp_path / "plain"}})
    assert draws(loader(tmp_path / "again")) == draws(loader(tmp_path / "out"))


@pytest.mark.parametrize("objective", TOKENIZERS)
def test_a_mixture_draws_each_pass_afresh_and_refuses_another_objective(tmp_path, objective):
    for name, form in (("a", "compact"), ("b", "tensors")):
        tokens = run(job(tmp_path, objective, name, form, **LAYOUTS[0]))["counts"]["tokens_written"]
    batches = list(loader(raypack.Mixture(sources={name: tmp_path / name for name in "ab"}, tokens=4 * tokens)))
    assert all(int(batch["num_trained_tokens"]) == int((batch["labels"] != -100).sum()) for batch in batches)
    rows = [tuple(row) for batch in batches for row in batch["input_ids"].tolist() if row[40]]
    assert len(set(rows)) > 0.95 * len(rows)
    run(job(tmp_path, objective, "c", fields={"text": {"objective": {"name": objective, "rate": 0.3}}}, **LAYOUTS[0]))
    with pytest.raises(DatasetError, match="differ in objective"):
        loader(raypack.Mixture(sources={name: tmp_path / name for name in "ac"}))


@pytest.mark.parametrize("objective", TOKENIZERS)
@pytest.mark.long
def test_actors_the_stream_and_ray_data_give_the_written_draw(cluster, tmp_path, objective):
    settings = job(tmp_path, objective, form="tensors", transform={"device": "cpu"}, **LAYOUTS[0])
    run(settings)
    run(settings | {"runner": "ray", "output": {"path": tmp_path / "ray", "form": "tensors"}})
    assert shard_bytes(tmp_path / "ray") == shard_bytes(tmp_path / "out")
    expected = draws(loader(tmp_path / "out"))
    assert draws(loader(raypack.Config(**settings))) == expected
    batches = list(raypack.dataset(raypack.Config(**settings)).iter_torch_batches(batch_size=16))
    assert draws(batches) == expected and "position_ids" not in raypack.model_inputs(batches[0])
    assert torch.equal(raypack.model_inputs(batches[0])["labels"], batches[0]["labels"])


@pytest.mark.parametrize(("objective", "shown"), [("masked", "⟦[MASK] → "), ("spans", "⟦<extra_id_0> → ")])
def test_preview_and_the_page_show_what_is_predicted(tmp_path, objective, shown, cli):
    settings = job(tmp_path, objective, **LAYOUTS[0])
    assert shown in cli("preview", save(tmp_path, settings))[1]
    assert cli("preview", save(tmp_path, settings), "--compare")[0] == 0
    run(settings)
    status, out, _ = cli("inspect", tmp_path / "out", "--row", 0, "--html", tmp_path / "page.html")
    rows = raypack.Rows(tmp_path / "out")
    rows.set_epoch(0)
    batch = raypack.collate([rows[0]])
    marked = batch["input_ids"] >= 32000 if objective == "spans" else batch["labels"] != -100
    assert status == 0 and out.count(" → ") == int(marked.sum())
    assert shown[1:].replace("<", "&lt;").replace(">", "&gt;") in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("tokenizer", "field", "layout", "words"),
    [
        (T5, {"objective": {"name": "spans", "rate": 0.5}}, {"length": 512}, "needs 128 sentinels, and .* has 100"),
        (BERT, {"objective": "spans"}, {}, "has no sentinels"),
        (T5, {"objective": "masked"}, {}, "has no mask token"),
        (T5, {"objective": "infill"}, {}, "has no markers"),
        (BERT, {"objective": {"name": "masked", "tokens": "[NONE]"}}, {}, "is no token"),
        (BERT, {"objective": "masked"}, {"algorithm": "concat"}, "concat cuts anywhere"),
        (BERT, {"objective": "masked"}, {"length": 2}, "leaves no room"),
        (BERT, {"objective": "masked", "role": "causal"}, {}, "has role: encoder"),
        (BERT, {"objective": "masked", "dropout": 0.1}, {}, "give no dropout"),
        (BERT, {"objective": {"name": "masked", "mean_span": 2}}, {}, "applies only to spans"),
        (BERT, {"objective": "mlm"}, {}, "fields.text.objective.name: expected 'masked'"),
        (BERT, {"objective": "infill"}, {"too_long": "truncate"}, "cut off the middle"),
    ],
)
def test_what_cannot_work_is_refused_before_the_job_starts(tmp_path, tokenizer, field, layout, words):
    with pytest.raises(ConfigError, match=words):
        run(text_job(tmp_path, tokenizer, ["a"], fields={"text": field}, layout=layout))
    assert not (tmp_path / "out").exists()


def test_a_sentinel_in_the_text_stays_text_or_stops_the_job(tmp_path):
    job = text_job(tmp_path, T5, ["a <extra_id_0> b", "c d"], fields={"text": {"objective": "spans"}})
    assert run(job)["counts"]["warnings"] == {"special_text": 1}
    with pytest.raises(InputError, match=r"line 1.*allow: \[objective_token\]"):
        run(job | {"tokenizer": {"name": T5, "special_text": "token"}}, overwrite=True)


def infill_job(folder, gpt2, texts, length, objective="infill", **settings):
    settings = {"fields": {"text": {"objective": objective}}, "layout": {"length": length}} | settings
    return text_job(folder, gpt2, texts, **settings) | {"tokenizer": {"name": gpt2, "add_special_tokens": FIM}}


def pieces_of(folder):
    pieces = {}
    for (example, _), (ids, _) in sorted(draws(loader(folder)).items()):
        pieces.setdefault(example, []).append(ids)
    return list(pieces.values())


def undone(pieces):
    """The ids of an example's text."""
    if pieces[0][0] != PRE:
        return [id_ for piece in pieces for id_ in piece][:-1]
    ids = []
    for piece in pieces:
        assert (piece[0], piece[-1]) == (PRE, EOS) and [id_ for id_ in piece if id_ >= EOS] == [PRE, SUF, MID, EOS]
        suffix, middle = piece.index(SUF), piece.index(MID)
        ids += piece[1:suffix] + piece[middle + 1 : -1] + piece[suffix + 1 : middle]
    return ids


@pytest.mark.parametrize("length", [12, 40, 1024])
def test_undoing_the_infill_gives_every_document(tmp_path, gpt2, length, cli):
    rng = random.Random(length)
    texts = ["".join(rng.choices("def x(): \n\t+1é雪🙂", k=size)) for size in range(1, 300)]
    counts = run(infill_job(tmp_path, gpt2, texts, length))["counts"]
    examples, decode = pieces_of(tmp_path / "out"), Tokenizer.from_file(f"{gpt2}/tokenizer.json").decode
    assert [decode(undone(own)) for own in examples] == texts and cli("verify", tmp_path / "out")[0] == 0
    assert counts["tokens_in"] == counts["tokens_written"] == sum(len(piece) for own in examples for piece in own)
    run({"input": {"dataset": tmp_path / "out"}, "layout": {"length": 2048}, "output": {"path": tmp_path / "again"}})
    whole = [own if own[0][0] == PRE else [[id_ for piece in own for id_ in piece]] for own in examples]
    assert pieces_of(tmp_path / "again") == whole
    with pytest.raises(InputError, match="cannot be cut"):
        run({"input": {"dataset": tmp_path / "out"}, "layout": {"length": 8}, "output": {"path": tmp_path / "short"}})


def test_infill_has_its_shares_and_is_keyed_by_the_example(tmp_path, gpt2):
    texts = ["abcdefghij" * 20] * 1600
    run(infill_job(tmp_path, gpt2, texts, 256))
    run(infill_job(tmp_path, gpt2, texts, 256, chunk_mb=1, output={"path": tmp_path / "whole"}))
    examples = examples_of(stored_rows(tmp_path / "out"))
    assert examples == examples_of(stored_rows(tmp_path / "whole"))
    cut = [ids for ids in examples.values() if ids[0] == PRE]
    decode = Tokenizer.from_file(f"{gpt2}/tokenizer.json").decode
    suffixes = [len(decode(ids[ids.index(SUF) + 1 : ids.index(MID)])) for ids in cut]
    assert abs(len(cut) - 800) < 80 and abs(sum(ids[1] == SUF for ids in cut) - len(cut) / 2) < 60
    assert abs(sum(suffixes) / len(cut) - 200 / 3) < 7


def test_infill_never_cuts_a_templates_special_token(tmp_path, gpt2):
    settings = infill_job(tmp_path, gpt2, [], 64, {"name": "infill", "rate": 1})
    write_jsonl(tmp_path / "in.jsonl", [{"text": "x"}] * 40 + [{"text": "<sep_of_file>"}])
    settings["tokenizer"]["add_special_tokens"] = [*FIM, "<sep_of_file>"]
    settings["fields"]["text"]["template"] = "<sep_of_file>{text}"
    run(settings)
    assert [ids.count(MID + 1) for ids in examples_of(stored_rows(tmp_path / "out")).values()] == [1] * 41


def test_spans_can_fall_anywhere_with_the_same_lengths(tmp_path):
    def inputs(name, objective):
        job = text_job(
            tmp_path,
            T5,
            ["a man in a blue shirt is standing on a ladder today"],
            fields={"text": {"objective": objective}},
        )
        warnings = run(job | {"output": {"path": tmp_path / name}})["counts"].get("warnings", {})
        own = raypack.Loader(tmp_path / name, global_batch_size=1)
        return {
            tuple(batch["input_ids"][batch["segment_ids"] > 0].tolist()) for _ in range(12) for batch in own
        }, warnings

    (fixed,), warnings = inputs("published", {"name": "spans", "anywhere": False})
    varied, none = inputs("anywhere", {"name": "spans", "anywhere": True})
    assert (
        inputs("default", "spans")[0] == varied
        and not warnings
        and not none
        and len(varied) > 4
        and set(map(len, varied)) == {len(fixed)}
    )


@pytest.mark.parametrize(("rate", "last"), [(1, "▁<EOT>"), (1e-9, "<|endoftext|>")])
def test_code_llamas_rearranged_documents_end_in_its_own_marker(tmp_path, gpt2, rate, last):
    job = infill_job(tmp_path, gpt2, ["def f(): return 1"], 64, {"name": "infill", "rate": rate})
    run(job | {"tokenizer": {"name": gpt2, "add_special_tokens": ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"]}})
    (row,) = stored_rows(tmp_path / "out")
    assert row["input_ids"][-1] == {"▁<EOT>": 50260, "<|endoftext|>": 50256}[last]
