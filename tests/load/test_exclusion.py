import random

import pytest
import torch

import raypack
from raypack.errors import ConfigError
from tests.samples import id_lists, run, write_jsonl

RNG = random.Random(0)
RECORDS = [
    {
        "ids": ids,
        "mask": [RNG.random() < 0.6 for _ in ids[1:]] + [True],
        "weights": ids,
        "name": str(n),
        "kind": "ab"[n % 2],
    }
    for n, ids in enumerate(id_lists(150, longest=40))
]
EXTRAS = {"weights": {"kind": "value", "per_token": "ids"}, "name": {"kind": "value"}}
PACK, PAD = {"length": 32, "too_long": "split", "algorithm": "best_fit"}, {"mode": "pad", "length": 40}
JOBS = {
    "split": {"layout": PACK, "fields": {"ids": {"kind": "tokens"}} | EXTRAS},
    "masked": {"layout": PACK | {"too_long": "drop"}, "fields": {"ids": {"kind": "tokens", "loss_mask": "mask"}}},
    "aligned tensors": {"layout": PACK | {"segment_multiple": 4}, "output": {"form": "tensors"}},
    "one sequence": {"layout": PACK, "transform": {"isolate": False}},
    "classes": {
        "layout": PAD,
        "fields": {"ids": {"kind": "tokens", "role": "encoder"}, "kind": {"kind": "value", "classes": ["a", "b"]}}
        | EXTRAS,
    },
    "buckets": {"layout": PAD, "bucket": {"max_tokens": 100}},
}


def write(folder, name):
    folder.mkdir(exist_ok=True)
    settings = {"input": write_jsonl(folder / "in.jsonl", RECORDS), "fields": {"ids": {"kind": "tokens"}}} | JOBS[name]
    settings["allow"] = ["unread_mask"]
    run(settings | {"chunk_mb": 0.008, "output": settings.get("output", {}) | {"path": folder / "out"}})
    return folder / "out"


def rows_of(batch):
    """Each row's examples, with their ids and tokens."""
    rows = []
    for ids, lengths, cells, real in zip(
        batch["example_ids"], batch["seq_lengths"], batch["input_ids"], batch["segment_ids"] > 0, strict=True
    ):
        parts = cells[real].split(lengths.tolist())
        rows.append([(int(own), part.tolist()) for own, part in zip(ids, parts, strict=True) if own >= 0])
    return rows


@pytest.mark.parametrize("name", JOBS)
def test_excluded_examples_go_and_every_other_token_stays_in_its_place(tmp_path, name):
    data, gone = write(tmp_path, name), set()
    size = {"batches_per_step": 3} if name == "buckets" else {"global_batch_size": 6}

    def steps(**more):
        return list(
            zip(
                *(raypack.Loader(data, **size, dp_rank=rank, dp_size=3, balance=True, **more) for rank in range(3)),
                strict=True,
            )
        )

    before = steps()
    every = sorted({own for step in before for batch in step for row in rows_of(batch) for own, _ in row})
    gone = set(every[::3]) | {own for batch in before[1] for row in rows_of(batch) for own, _ in row}
    for old, new in zip(before, steps(exclude={"input": gone}), strict=True):
        for was, now in zip(old, new, strict=True):
            assert rows_of(now) == [[own for own in row if own[0] not in gone] for row in rows_of(was)]
            if "weights" in now:
                assert torch.equal(now["weights"].long(), now["input_ids"] * (now["segment_ids"] > 0))
                named = [[str(own) for own, _ in row] for row in rows_of(now)]
                assert now["name"] == (named if name == "split" else ["".join(row) for row in named])
        trained = sum(int((batch["kind" if name == "classes" else "labels"] != -100).sum()) for batch in new)
        assert [int(batch["num_trained_tokens"]) for batch in new] == [trained] * 3
        if name in ("masked", "classes", "buckets"):
            assert int(new[0]["num_examples"]) == sum(len(row) for batch in new for row in rows_of(batch))


def test_a_state_resumes_with_a_further_list_and_a_mixture_tells_its_sources_apart(tmp_path):
    mixture = raypack.Mixture(sources={name: write(tmp_path / name, "split") for name in ("web", "code")})
    whole = list(raypack.Loader(mixture, global_batch_size=4))
    first = raypack.Loader(mixture, global_batch_size=4, exclude={"code": [3]})
    for _ in zip(range(5), first, strict=False):
        state = first.state_dict()
    resumed = raypack.Loader(mixture, global_batch_size=4, exclude={"web": torch.arange(100)})
    resumed.load_state_dict(state)
    for was, now in zip(whole[5:], resumed, strict=True):
        rows = zip(rows_of(was), was["source_ids"].tolist(), strict=True)
        assert rows_of(now) == [
            [own for own in row if (own[0] != 3 if source else own[0] >= 100)] for row, source in rows
        ]
    for exclude, words in [
        ({"web": [5, 150]}, "no example with the id 150"),
        ({"web": [-1]}, "no example with the id -1"),
        ({"wiki": [1]}, "no source 'wiki'"),
        ([1], "by source"),
        ({"web": ["1"]}, "integers"),
    ]:
        with pytest.raises(ConfigError, match=words):
            raypack.Loader(mixture, global_batch_size=4, exclude=exclude)


def test_the_sources_of_one_dataset_and_ids_that_a_map_gave(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"ids": r["ids"], "name": r["name"]} for r in RECORDS])
    sources = [
        {"name": "web", "paths": path, "map": lambda record: [record] * (1 + int(record["name"]) // 140)},
        {"name": "code", "paths": path},
    ]
    run(
        {
            "input": sources,
            "fields": {"ids": {"kind": "tokens"}},
            "layout": PAD,
            "chunk_mb": 0.008,
            "output": {"path": tmp_path / "out"},
        }
    )

    def ids(**more):
        batches = raypack.Loader(tmp_path / "out", global_batch_size=64, **more)
        return sorted(own for batch in batches for own in batch["example_ids"].flatten().tolist() if own >= 0)

    every = ids()
    assert ids(exclude=every[::2]) == every[1::2]
    with pytest.raises(ConfigError, match="another source than web"):
        ids(exclude={"web": every[-1:]})
