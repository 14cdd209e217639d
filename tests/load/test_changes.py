"""A run as a list of changes: data that grows, weights that are set, exclusions, and looking any step up."""

import json
import random
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import raypack
from raypack.errors import ConfigError, DatasetError
from raypack.examine.locate import step_records
from raypack.examine.past_run import PastRun
from raypack.order.growth import GrowingOrder, Growth
from tests.samples import run, write_jsonl


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def grow(name, numbers, **settings):
    """Each row is one example, which starts with its number."""
    Path("in", name).mkdir(parents=True, exist_ok=True)
    write_jsonl(Path("in", name, f"{numbers[0]}.jsonl"), [{"ids": [number, 1]} for number in numbers])
    job = {"input": {"paths": f"in/{name}"}, "fields": {"ids": {"kind": "tokens"}}, "output": {"path": name}}
    run(job | {"layout": {"mode": "pad", "length": 2}, "chunk_mb": 0.001} | settings, append=True)


def numbers(batch):
    return batch["input_ids"][batch["example_ids"][:, 0] >= 0, 0].tolist()


def resumed(loader, source, **options):
    again = raypack.Loader(source, **{"global_batch_size": 4} | options)
    again.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    return again


def test_new_rows_are_spread_over_the_rest_of_the_pass_and_a_loader_stays_on_its_commit():
    grow("web", range(100, 300))
    loader = raypack.Loader("web", global_batch_size=4)
    before = [number for batch in islice(loader, 25) for number in numbers(batch)]
    grow("web", range(300, 400))
    later = resumed(loader, "web")
    rest = [number for batch in later for number in numbers(batch)]
    assert sorted(before + rest) == list(range(100, 400)) and later.seen["input"]["rows"] == 300
    assert {sum(number >= 300 for number in rest[start : start + 20]) for start in range(0, 200, 20)} == {10}
    assert sorted(number for batch in later for number in numbers(batch)) == list(range(100, 400))
    assert [number for batch in loader for number in numbers(batch)] == [number for number in rest if number < 300]
    assert len(raypack.Loader("web", global_batch_size=4, commit=1)) == 50
    with pytest.raises(DatasetError, match="lacks, at its commit 1"):
        resumed(later, "web", commit=1)
    with pytest.raises(DatasetError, match="no commit 3"):
        raypack.Loader("web", global_batch_size=4, commit=3)


@pytest.mark.parametrize("seed", range(20))
def test_a_growing_order_gives_each_unit_once_in_a_pass_and_can_be_inverted(seed):
    chance = random.Random(seed)
    sizes, growths = np.array([chance.choice([1, 3, 8, 5000 * (seed % 4 == 0) + 1]) for _ in range(6)]), [Growth(0, 1)]
    for shards in sorted(chance.sample(range(2, 7), 3)):
        step = chance.choice([1, 2, int(sizes[0]), chance.randint(1, 2 * int(sizes[:shards].sum()))])
        growths.append(Growth(growths[-1].cursor + step, shards, chance.random() < 0.5))
    order, stop = GrowingOrder(sizes, seed, growths), growths[-1].cursor + 3 * int(sizes.sum())
    units, passes = order.units(0, stop)
    for number in np.unique(passes)[:-1][-50:]:
        assert sorted(units[passes == number]) == list(range((passes == number).sum()))
    assert (
        GrowingOrder(sizes, seed, growths[:-1]).units(0, growths[-1].cursor)[0] == units[: growths[-1].cursor]
    ).all()
    assert (order.units(stop // 3, stop // 2)[0] == units[stop // 3 : stop // 2]).all()
    cursors, owners = order.cursors_of(np.arange(sizes.sum()), stop)
    assert sorted(cursors) == list(range(stop)) and (units[cursors] == owners).all()


def mixture(**settings):
    return raypack.Mixture(**{"sources": {"web": "web", "code": "code"}, "weights": {"web": 1, "code": 1}} | settings)


def shares(loader, steps):
    return Counter(number // 1000 for batch in islice(loader, steps) for number in numbers(batch))


def test_set_weights_holds_in_a_running_loop_and_through_a_resume_until_the_weights_are_edited():
    grow("web", range(1000, 1200))
    grow("code", range(2000, 2200))
    loader, counts = raypack.Loader(mixture(tokens=400), global_batch_size=4), []
    for batch in loader:
        counts.append(sum(number < 2000 for number in numbers(batch)))
        if loader.step == 10:
            loader.set_weights({"web": 3, "code": torch.tensor(1)})
    assert counts == [2] * 10 + [3] * 40 and shares(loader, 5) == {1: 15, 2: 5}
    assert shares(resumed(loader, mixture(tokens=400), global_batch_size=8), 5) == {1: 30, 2: 10}
    assert shares(resumed(loader, mixture(tokens=800)), 5) == {1: 15, 2: 5}
    assert shares(resumed(loader, mixture(tokens=400, weights={"web": 1, "code": 3})), 5) == {1: 5, 2: 15}
    staged = raypack.Loader(
        mixture(tokens=160, stages=[{"from_tokens": 80, "weights": {"web": 0, "code": 1}}]), global_batch_size=4
    )
    staged.set_weights({"web": 1, "code": 0})
    assert [shares(staged, 10), shares(staged, 10), shares(staged, 10)] == [{1: 40}, {2: 40}, {1: 20, 2: 20}]


@pytest.mark.parametrize(("rare", "jitter"), [("web", 0), ("web", 0.01), ("code", 0.01)])
def test_weights_that_are_set_at_every_step_still_give_a_rare_source_its_share(rare, jitter):
    grow("web", range(1000, 1200))
    grow("code", range(2000, 2200))
    loader, rows = raypack.Loader(mixture(tokens=1200), global_batch_size=4), Counter()
    for step in range(150):
        loader.set_weights({"web": 19, "code": 19, rare: 1 + jitter * (step % 2)})
        rows += shares(loader, 1)
    assert rows[1 if rare == "web" else 2] == pytest.approx(30, abs=12 if jitter else 1)


@pytest.mark.parametrize("first", [{"web": 1, "code": 1}, {"web": 5, "code": 2}])
def test_setting_the_shares_that_are_in_force_changes_no_row_in_any_epoch(first):
    grow("web", range(1000, 1020))
    grow("code", range(2000, 2020))
    plain, steered = (raypack.Loader(mixture(tokens=50), global_batch_size=3) for _ in range(2))
    for loader in (plain, steered):
        loader.set_weights(first)
    for _ in range(3):
        rows = []
        for batch in steered:
            rows.append(numbers(batch))
            steered.set_weights({name: weight * len(rows) for name, weight in first.items()})
        assert rows == [numbers(batch) for batch in plain]


def test_set_weights_refuses_what_cannot_work():
    grow("web", range(1000, 1020))
    grow("code", range(2000, 2020))
    loader = raypack.Loader(mixture(), global_batch_size=4, micro_batch_size=2)
    for weights, words in ({"web": 1}, "code has no weight"), ({"web": -1, "code": 1}, "web"):
        with pytest.raises(ConfigError, match=words):
            loader.set_weights(weights)
    for _ in loader:
        with pytest.raises(ConfigError, match="between steps"):
            loader.set_weights({"web": 1, "code": 2})
        break
    with pytest.raises(ConfigError, match="Mixture"):
        raypack.Loader("web", global_batch_size=4).set_weights({"input": 1})


@pytest.mark.parametrize("seed", range(6))
def test_the_last_state_lists_every_step_and_finds_every_row_through_any_changes(seed):
    chance, sizes = random.Random(seed), {"web": 1030, "code": 2012, "math": 3009}
    for name, end in sizes.items():
        grow(name, range(end // 1000 * 1000, end))
    loader, steps = raypack.Loader(data := mixture(), global_batch_size=4), []
    for _ in range(8):
        for _ in range(chance.randint(1, 2)):
            steps += [numbers(batch) for batch in islice(loader, chance.randint(1, 6))]
        if chance.random() < 0.4:
            loader.set_weights({name: chance.randint(1, 5) for name in data.sources})
            continue
        if chance.random() < 0.5:
            name = chance.choice(list(sizes))
            grow(name, range(sizes[name], sizes[name] + 7))
            sizes[name] += 7
        if chance.random() < 0.5:
            names = ["web", chance.choice(["code", "math"])]
            weights = {name: chance.randint(1, 3) for name in names}
            data = mixture(sources={name: name for name in names}, weights=weights, tokens=chance.choice([None, 90]))
        loader = resumed(loader, data, global_batch_size=chance.randint(2, 5), drop_last=chance.random() < 0.3)
    state, seen = loader.state_dict(), defaultdict(list)
    assert state["run_step"] == len(steps)
    for number, expected in enumerate(steps):
        records = step_records(data, state, number, whole_run=True, text=True)[2]
        assert [int(record["text"]["ids"].split()[0]) for record in records] == expected
        for row in expected:
            seen[row].append(number)
    past = PastRun(data, state)
    for index, source in enumerate(past.sources.all):
        rows = [ids[0] for ids in source.take(np.arange(len(source)))["input_ids"].to_pylist()]
        assert past.steps_of(index, np.arange(len(source))) == [seen[row] for row in rows]
        times = [len(seen[row]) for row in rows if row % 1000 < 9]  # those of the first commit
        assert max(times) - min(times) <= 2  # drop_last may leave a row out


def test_a_state_with_a_thousand_changes_is_small():
    grow("web", range(1000, 1050))
    grow("code", range(2000, 2050))
    loader = raypack.Loader(mixture(tokens=10**6), global_batch_size=2)
    for step in range(1000):
        loader.seek(step)
        loader.set_weights({"web": random.Random(step).random(), "code": 1})
    assert len(json.dumps(loader.state_dict())) < 10**5
    assert numbers(next(iter(resumed(loader, mixture(tokens=10**6), global_batch_size=2)))) == numbers(
        next(iter(loader))
    )


def test_exclusions_outlive_a_resume_cover_repeats_add_up_and_are_lifted_by_a_call():
    grow("web", range(100, 110), input={"paths": "in/web", "repeat": 2.5})

    def missing(loader):
        return set(range(100, 110)) - {number for _ in range(2) for batch in loader for number in numbers(batch)}

    first = raypack.Loader("web", global_batch_size=4, exclude=[3])
    assert missing(first) == missing(resumed(first, "web")) == {103}
    second = resumed(first, "web", exclude=[5])
    assert missing(second) == {103, 105}
    second.lift_exclusions([3])
    assert missing(resumed(second, "web")) == {105}
    second.lift_exclusions()
    assert missing(second) == set()


def test_stats_count_tokens_bytes_and_waiting():
    grow("web", range(100, 110))
    loader = raypack.Loader("web", global_batch_size=4)
    list(loader)
    stats = loader.stats
    assert (stats["tokens"], stats["batches"]) == (20, 3) and min(stats.values()) > 0


def open_as_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    for turn in range(2):
        if turn == rank:
            try:
                raypack.Loader(f"{folder}/web", global_batch_size=2, commit=1 + rank)
            except DatasetError as error:
                Path(folder, f"error-{rank}").write_text(str(error))
        torch.distributed.barrier()


@pytest.mark.long
def test_ranks_that_open_different_commits_stop(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    grow("web", range(100, 110))
    grow("web", range(110, 120))
    torch.multiprocessing.spawn(open_as_rank, (str(tmp_path),), 2)
    assert "another rank commit 1" in Path("error-1").read_text() and not Path("error-0").exists()
