import json
import random
import shutil
import subprocess
import sys
import threading
from collections import Counter
from itertools import chain, islice

import pytest
import torch

import raypack
from raypack.errors import ConfigError, DatasetError
from raypack.shards import take
from tests.load.steps import global_steps, ranks, rows_of, steps_of, through_checkpoint
from tests.samples import id_lists, ids_job, run, stored_rows, wait_until, write_jsonl

EXAMPLES = id_lists(1500)
PADDED = {"mode": "pad", "length": 32}
NOISE = {"dropout": 0.3, "dropout_token": 99}


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    def write(examples, form="compact", **settings):
        folder = tmp_path_factory.mktemp("data")
        run(ids_job(folder, examples, output={"path": str(folder / "out"), "form": form}, **settings))
        return folder / "out"

    return write


@pytest.fixture(scope="module")
def packed(write):
    return write(EXAMPLES, transform=NOISE, chunk_mb=0.004, layout={"length": 32, "algorithm": "best_fit"})


@pytest.fixture(scope="module")
def bucketed(write):
    return write(EXAMPLES, layout=PADDED, bucket={"max_tokens": 128}, chunk_mb=0.02)


def as_stored(folder):
    return [(tuple(row["example_ids"]), tuple(row["input_ids"])) for row in stored_rows(folder)]


@pytest.mark.parametrize("evaluate", [False, True])
def test_global_batches_do_not_depend_on_ranks_or_micro_batches(packed, evaluate):
    options = {"global_batch_size": 8, "evaluate": evaluate}
    alone = global_steps(ranks(packed, 1, **options))
    assert Counter(row for step in alone for row in step) == Counter(as_stored(packed))
    assert global_steps(ranks(packed, 3, **options)) == alone
    assert global_steps(ranks(packed, 2, micro_batch_size=3, **options)) == alone
    assert global_steps(ranks(packed, 9, **options)) == alone


def test_order_and_dropout_follow_seed_and_epoch(packed):
    (loader,) = ranks(packed, 1, global_batch_size=8)
    first, second = (global_steps([loader], "noised_input_ids") for _ in range(2))
    assert loader.epoch == 2
    assert [row[0] for row in first[0]] != [row[0] for row in second[0]]
    before, after = ({ids: tokens for step in steps for ids, tokens in step} for steps in (first, second))
    assert before.keys() == after.keys() and sum(before[ids] != after[ids] for ids in before) > 0.9 * len(before)
    loader.set_epoch(0)
    assert global_steps([loader], "noised_input_ids") == first
    assert global_steps(ranks(packed, 3, global_batch_size=8), "noised_input_ids") == first
    assert global_steps(ranks(packed, 1, global_batch_size=8, seed=1), "noised_input_ids")[0] != first[0]


@pytest.mark.parametrize("evaluate", [False, True])
def test_a_rank_reads_only_its_share_and_a_resume_nothing_before_it(write, monkeypatch, evaluate):
    folder = write([[number] * 8192 for number in range(80)], layout={"length": 8192}, chunk_mb=1)
    decoded, read_joined = [], take.read_joined

    def counting_rows(*ranges):
        decoded.append(len(data := read_joined(*ranges)) // 8192)  # these ids take a byte each
        return data

    monkeypatch.setattr(take, "read_joined", counting_rows)
    loader = ranks(folder, 4, global_batch_size=4, evaluate=evaluate)[1]
    assert len(list(loader)) == sum(decoded) == 20
    decoded.clear()
    loader.seek(18)
    assert len(list(loader)) == sum(decoded) == 2


@pytest.mark.parametrize(("rows", "size", "batch"), [(7, 2, 2), (7, 2, 4), (1, 3, 3)])
def test_filler_evens_out_the_ranks(write, rows, size, batch):
    loaders = ranks(write(EXAMPLES[:rows], layout=PADDED), size, global_batch_size=batch)
    batches = [list(loader) for loader in loaders]
    assert {len(own) for own in batches} == {len(loaders[0])} == {-(-rows // batch)}
    assert sorted(ids for own in batches for one in own for ids, _ in rows_of(one)) == [(n,) for n in range(rows)]
    last = batches[-1][-1]
    assert last["input_ids"].shape == (batch // size, 32) and (last["labels"][-1] == -100).all()


def test_drop_last_counts_what_it_drops(write):
    (loader,) = ranks(write(EXAMPLES[:7], layout=PADDED), 1, global_batch_size=4, drop_last=True)
    assert [len(step) for step in global_steps([loader])] == [4]
    assert (len(loader), loader.rows_dropped) == (1, 3)


def test_the_weighted_losses_add_up_to_the_steps_mean(write):
    from tests.transform.models import tiny

    model, folder = tiny("llama"), write(id_lists(9, vocabulary=40), layout=PADDED)
    for step in zip(*map(steps_of, ranks(folder, 3, global_batch_size=8, micro_batch_size=2)), strict=True):
        batches = [batch for rank in step for batch in rank]
        examples = [torch.tensor([tokens]) for batch in batches for _, tokens in rows_of(batch)]
        trained = sum(ids.numel() - 1 for ids in examples)
        assert {int(batch["num_trained_tokens"]) for batch in batches} == {trained}
        alone = sum(model(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in examples) / trained
        averaged = sum(model(**raypack.model_inputs(batch)).loss for batch in batches) / 3
        assert averaged.item() == pytest.approx(alone.item(), abs=1e-5)


def test_bucketed_batches_stay_whole(bucketed):
    stored = {}
    for row in stored_rows(bucketed):
        stored.setdefault(row["batch_id"], []).append(tuple(row["example_ids"]))
    loaders = ranks(bucketed, 2, batches_per_step=3)
    batches = [batch for loader in loaders for batch in loader]
    assert len(batches) == 2 * len(loaders[0]) and max(batch["input_ids"].numel() for batch in batches) <= 128
    real = [batch for batch in batches if batch["batch_id"][0] >= 0]
    assert {int(batch["batch_id"][0]): [ids for ids, _ in rows_of(batch)] for batch in real} == stored
    assert len(real) == len(stored)
    assert global_steps(ranks(bucketed, 2, batches_per_step=3)) == global_steps(ranks(bucketed, 3))


def test_evaluation_keeps_the_stored_order_and_has_no_dropout(packed):
    (loader,) = ranks(packed, 1, global_batch_size=8, evaluate=True)
    assert [row for step in global_steps([loader]) for row in step] == as_stored(packed)
    rounds = [list(islice(loader, len(loader))) for _ in range(2)]
    assert len(rounds[1]) == len(loader)
    assert all(torch.equal(batch["noised_input_ids"], batch["input_ids"]) for batch in rounds[1])


def test_stored_tensors_keep_their_draw_unless_another_is_asked_for(write):
    folder = write(EXAMPLES[:60], form="tensors", transform=NOISE)
    stored = {
        tuple(row["example_ids"]): row["noised_input_ids"][: sum(row["seq_lengths"])] for row in stored_rows(folder)
    }

    def draw(**options):
        steps = global_steps(ranks(folder, 5, global_batch_size=4, seed=5, **options), "noised_input_ids")
        return {ids: list(tokens) for step in steps for ids, tokens in step}

    assert draw() == stored
    assert {token for tokens in draw(transform={"dropout": 1.0}).values() for token in tokens} == {99}


@pytest.mark.parametrize("evaluate", [False, True])
@pytest.mark.parametrize(("data", "size"), [("packed", "global_batch_size"), ("bucketed", "batches_per_step")])
def test_batches_do_not_depend_on_how_many_are_made_at_once(request, monkeypatch, data, size, evaluate):
    def batches():
        loaders = ranks(request.getfixturevalue(data), 3, evaluate=evaluate, **{size: 5})
        return [batch for loader in loaders for batch in loader]

    expected = batches()
    for name in ("load.blocks.BLOCK_TOKENS", "transform.tensors.CPU_BATCH_CELLS"):
        monkeypatch.setattr(f"raypack.{name}", 1)
    torch.testing.assert_close(batches(), expected, atol=0, rtol=0)


def test_wide_values_stay_with_their_rows(tmp_path):
    records = [{"ids": [number, 1], "note": f"{number:4096}"} for number in range(1024)]
    source = {"paths": write_jsonl(tmp_path / "notes.jsonl", records)}
    fields = {"ids": {"kind": "tokens"}, "note": {"kind": "value"}}
    run(ids_job(tmp_path, [], input=source, fields=fields, layout={"mode": "pad", "length": 2}, chunk_mb=16))
    (batch,) = raypack.Loader(tmp_path / "out", global_batch_size=1024)
    assert list(map(int, batch["note"])) == batch["input_ids"][:, 0].tolist() != list(range(1024))


def test_a_loop_that_is_left_leaves_no_thread_at_work(packed, monkeypatch):
    monkeypatch.setattr("raypack.load.blocks.BLOCK_TOKENS", 1)
    before = {thread for thread in threading.enumerate() if thread.name == "raypack-prefetch"}
    for _ in raypack.Loader(packed, global_batch_size=2):
        started = [thread for thread in threading.enumerate() if thread.name == "raypack-prefetch"]
        break
    assert set(started) - before
    wait_until(lambda: all(thread.name == "raypack-idle" for thread in set(started) - before), 10)


def test_a_program_may_end_in_the_middle_of_an_epoch(packed):
    script = "import raypack, sys; batches = iter(raypack.Loader(sys.argv[1], global_batch_size=2)); next(batches)"
    ended = subprocess.run([sys.executable, "-c", script, packed], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, b"")


class TestState:
    @pytest.mark.parametrize("taken", [0, 5, 10_000])
    @pytest.mark.parametrize("distributed", [False, True])
    def test_it_resumes_on_any_number_of_ranks(self, packed, taken, distributed):
        unbroken = ranks(packed, 1, global_batch_size=8)
        expected = global_steps(unbroken) + global_steps(unbroken)
        before = ranks(packed, 2, global_batch_size=8)
        taken = min(taken, len(before[0]))
        for loader in before:
            list(islice(loader, taken))
        assert before[0].state_dict() == before[1].state_dict()
        after = ranks(packed, 3, global_batch_size=8)
        state = before[0].state_dict()
        state = through_checkpoint(state, after[0]) if distributed else json.loads(json.dumps(state))
        for loader in after:
            loader.load_state_dict(state)
            loader.set_epoch(0)
        assert global_steps(after) + global_steps(after) == expected[taken:]

    def test_within_a_step_it_is_that_steps_start(self, packed):
        (loader,) = ranks(packed, 1, global_batch_size=8, micro_batch_size=4)
        assert [loader.state_dict()["step"] for _ in islice(loader, 4)] == [0, 1, 1, 2]

    def test_a_copy_of_the_data_is_the_same_data(self, packed, tmp_path):
        shutil.copytree(packed, tmp_path / "copy")
        (loader,), (copy,) = ranks(packed, 1, global_batch_size=8), ranks(tmp_path / "copy", 1, global_batch_size=8)
        next(iter(loader))
        copy.load_state_dict(loader.state_dict())
        assert global_steps([copy]) == global_steps([loader])

    def test_another_job_is_refused_with_the_reason(self, packed, bucketed):
        state = raypack.Loader(packed, global_batch_size=8).state_dict()
        for loader, changes, words in [
            (raypack.Loader(packed, global_batch_size=8, evaluate=True), {}, "evaluate=False"),
            (raypack.Loader(packed, global_batch_size=8), {"cursor": {}}, "is damaged"),
            (raypack.Loader(packed, global_batch_size=8, seed=1), {}, "seed=0"),
            (raypack.Loader(bucketed), {}, "other data"),
            (raypack.Loader(packed, global_batch_size=8), {"format_version": 5}, "Upgrade raypack"),
        ]:
            with pytest.raises(DatasetError, match=words):
                loader.load_state_dict(state | changes)


def test_wrong_arguments_name_the_right_ones(packed, bucketed):
    with pytest.raises(ConfigError, match="Give global_batch_size"):
        raypack.Loader(packed)
    with pytest.raises(ConfigError, match="Give batches_per_step"):
        raypack.Loader(bucketed, global_batch_size=8)
    with pytest.raises(ConfigError, match=r"Did you mean transform\.dropout"):
        raypack.Loader(packed, global_batch_size=8, transform={"dropuot": 0.1})


def test_ranks_default_to_torchruns(packed, monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    own = rows_of(next(iter(raypack.Loader(packed, global_batch_size=8, device="cpu"))))
    assert own == global_steps(ranks(packed, 1, global_batch_size=8))[0][4:6]


def test_seeking_or_setting_the_step_serves_that_steps_rows(packed):
    (loader,) = ranks(packed, 1, global_batch_size=8)
    states = [loader.state_dict() for _ in chain([0], islice(loader, len(loader)))]
    loader.seek(0)
    expected = global_steps([loader], "noised_input_ids")
    for step in (50, 3, len(expected)):
        loader.set_epoch(0)
        loader.step = step
        assert loader.state_dict() == states[step]
        assert global_steps([loader], "noised_input_ids") == expected[step:]
    for step, words in [(len(expected) + 1, f"this epoch has {len(expected)} steps"), (-1, "whole number")]:
        with pytest.raises(raypack.RaypackError, match=words):
            loader.seek(step)


def test_a_schedule_slices_the_same_order_and_counts_steps_through_the_run(packed):
    (plain,) = ranks(packed, 1, global_batch_size=7)
    expected = [[row for step in global_steps([plain]) for row in step] for _ in range(2)]
    first_epoch = 3 + -(-(len(expected[0]) - 6) // 10)
    loaders = ranks(packed, 3, global_batch_size={0: 2, 3: 10, first_epoch + 2: 40}, micro_batch_size=2)
    assert len(loaders[0]) == 3 + 2 * (first_epoch - 3)
    epochs = [global_steps(loaders) for _ in range(2)]
    assert [[row for step in epoch for row in step] for epoch in epochs] == expected
    assert [len(step) for step in epochs[0][:5] + epochs[1][:4]] == [2, 2, 2, 10, 10, 10, 10, 40, 40]
    (jumped,) = ranks(packed, 1, global_batch_size={"0": 2, "3": 10, str(first_epoch + 2): 40})
    jumped.set_epoch(2)
    assert jumped.state_dict() == loaders[0].state_dict()
    with pytest.raises(ConfigError, match="the first is 0"):
        raypack.Loader(packed, global_batch_size={5: 8})


def test_source_ids_and_seen_follow_a_datasets_own_sources(tmp_path):
    parts = {"low": id_lists(70, vocabulary=40), "none": [[]], "high": [[50, *ids] for ids in id_lists(30)]}
    sources = [
        {"name": name, "paths": write_jsonl(tmp_path / f"{name}.jsonl", [{"ids": ids} for ids in lists])}
        for name, lists in parts.items()
    ]
    run(ids_job(tmp_path, [], input=sources, layout=PADDED))
    loader, found = raypack.Loader(tmp_path / "out", global_batch_size=8, drop_last=True), Counter()
    assert loader.sources == list(parts)
    for batch in loader:
        assert batch["source_ids"].tolist() == (2 * (batch["input_ids"][:, 0] == 50)).tolist()
        for source, tokens in zip(batch["source_ids"].tolist(), batch["seq_lengths"][:, 0].tolist(), strict=True):
            found.update({(loader.sources[source], "rows"): 1, (loader.sources[source], "tokens"): tokens})
        assert all(loader.seen[name][key] == found[name, key] for name in parts for key in ("rows", "tokens"))
    assert sum(entry["rows"] for entry in loader.seen.values()) == 96 == 100 - loader.rows_dropped
    assert loader.seen["high"]["passes"] == found["high", "rows"] / 30
    assert list(raypack.Loader(tmp_path / "out", global_batch_size=8))[-1]["source_ids"][4:].tolist() == [-1] * 4


def test_balance_keeps_a_steps_rows_and_evens_out_the_ranks(write):
    rng = random.Random(0)
    examples = [[1] * min(2 + int(rng.lognormvariate(3, 1.3)), 256) for _ in range(6000)]
    folder, worst = write(examples, layout={"length": 256}, chunk_mb=1), {}
    for balance in (False, True):
        steps = list(zip(*map(list, ranks(folder, 8, global_batch_size=32, balance=balance)), strict=True))
        costs = torch.tensor([[(batch["seq_lengths"] ** 2).sum() for batch in step] for step in steps[:-1]]).double()
        worst[balance] = (costs.amax(1) / costs.mean(1)).mean()
    assert worst[True] < 1.08 and worst[False] > 1.3
    plain = global_steps(ranks(folder, 1, global_batch_size=30))
    balanced = global_steps(ranks(folder, 7, global_batch_size=30, micro_batch_size=2, balance=True))
    assert list(map(sorted, balanced)) == list(map(sorted, plain)) and balanced != plain
