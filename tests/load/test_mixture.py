import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import raypack
from raypack import Mixture
from raypack.errors import ConfigError, DatasetError
from tests.load.steps import global_steps, ranks, rows_of, through_checkpoint
from tests.samples import ids_job, run, run_as_format_1, text_job, write_jsonl

PADDED = {"mode": "pad", "length": 32}
SIZES = {"web": (900, 30), "code": (400, 15), "chat": (150, 6), "tiny": (7, 10)}  # rows, and tokens in each


def written(folder, name, write=run, **settings):
    """Every row starts with its source's number and its own."""
    (rows, length), number = SIZES[name], list(SIZES).index(name)
    (folder / name).mkdir()
    examples = [[number, row, *[5] * (length - 2)] for row in range(rows)]
    write(ids_job(folder / name, examples, **{"layout": PADDED, "chunk_mb": 0.02} | settings))
    return str(folder / name / "out")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {name: written(folder, name) for name in SIZES}


def mix(paths, weights, **settings):
    return Mixture(sources={name: paths[name] for name in weights}, weights=weights, **settings)


def named_rows(steps):
    return [(list(SIZES)[tokens[0]], tokens[1]) for step in steps for _, tokens in step]


def epoch_of(mixture, size=8, count=1, **options):
    return named_rows(global_steps(ranks(mixture, count, global_batch_size=size, **options)))


def shares(rows):
    tokens = Counter()
    for name, _ in rows:
        tokens[name] += SIZES[name][1]
    return {name: count / tokens.total() for name, count in tokens.items()}


def assert_passes_are_whole(rows):
    for name, (size, _) in SIZES.items():
        own = [row for source, row in rows if source == name]
        assert all(len(set(own[at : at + size])) == len(own[at : at + size]) for at in range(0, len(own), size))


def test_token_shares_hold_over_any_hundred_steps_although_rows_differ_in_fill(paths):
    rows = epoch_of(mix(paths, {"web": 6, "code": 3, "chat": 1}, tokens=40_000))
    assert sum(SIZES[name][1] for name, _ in rows) == pytest.approx(40_000, abs=60)
    for start in range(0, len(rows) - 800, 8):
        assert shares(rows[start : start + 800]) == pytest.approx({"web": 0.6, "code": 0.3, "chat": 0.1}, abs=0.01)
    assert_passes_are_whole(rows)
    chat = [row for name, row in rows if name == "chat"]
    assert len(chat) > 300 and chat[:150] != chat[150:300]


def test_the_order_depends_on_neither_batch_size_ranks_names_nor_the_order_of_keys(paths):
    rows = epoch_of(mix(paths, {"web": 1, "code": 1}, tokens=6000))
    assert rows == epoch_of(mix(paths, {"code": 2, "web": 2}, tokens=6000), size=13, count=3, micro_batch_size=2)
    renamed = Mixture(sources={"a": paths["web"], "b": paths["code"]}, weights={"a": 0.5, "b": 0.5}, tokens=6000)
    assert rows == epoch_of(renamed) != epoch_of(renamed, seed=1)


def test_by_default_an_epoch_is_every_row_once_or_ends_before_a_second_pass(paths):
    assert sorted(epoch_of(Mixture(sources=paths))) == sorted((n, r) for n in SIZES for r in range(SIZES[n][0]))
    (loader,) = ranks(mix(paths, {"web": 1, "chat": 1}), 1, global_batch_size=8)
    first, second = (named_rows(global_steps([loader])) for _ in range(2))
    assert Counter(name for name, _ in first) == pytest.approx({"chat": 150, "web": 30}, abs=1)
    assert_passes_are_whole(first + second)  # web goes on where it stopped
    assert loader.seen["chat"] == {"rows": 300, "tokens": 1800, "passes": 2.0}


def test_stages_change_the_shares_and_go_on_from_each_cursor(paths):
    stages = [{"from_tokens": 9000, "weights": {"web": 0, "code": 1, "chat": 1}}]
    rows = epoch_of(mix(paths, {"web": 2, "code": 1, "chat": 0}, tokens=12_000, stages=stages))
    assert shares(rows[:400]) == pytest.approx({"web": 2 / 3, "code": 1 / 3}, abs=0.01)
    assert shares(rows[400:]) == pytest.approx({"code": 0.5, "chat": 0.5}, abs=0.01)
    assert_passes_are_whole(rows)


def test_a_tiny_weight_is_honoured(paths):
    loader = raypack.Loader(mix(paths, {"web": 0.9997, "tiny": 0.0003}, tokens=1e9), global_batch_size=64)
    loader.seek(len(loader))
    assert loader.seen["tiny"]["tokens"] == pytest.approx(300_000, abs=20)
    assert loader.seen["web"]["tokens"] == 30 * loader.seen["web"]["rows"] == pytest.approx(999_700_000, abs=60)


def test_too_many_passes_are_refused_with_a_budget_that_works(paths):
    weights = {"web": 3, "chat": 1}
    with pytest.raises(ConfigError, match=r"needs 27\.7\d passes over the source chat.*at most ([\d,]+)") as error:
        raypack.Loader(mix(paths, weights, tokens=1e5, max_passes=4), global_batch_size=8)
    most = int(str(error.value).rpartition(" ")[2].strip(".").replace(",", ""))
    assert 590 < sum(name == "chat" for name, _ in epoch_of(mix(paths, weights, tokens=most, max_passes=4))) <= 600


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"weights": {"web": 1}}, "the source code has no weight"),
        ({"weights": {"web": 1, "code": 1, "cdoe": 1}}, "cdoe is not a source"),
        ({"weights": {"web": 0, "code": 0}}, "above 0"),
        ({"weights": {"web": -1, "code": 1}}, r"weights\.web"),
        ({"wieghts": {}}, "Did you mean weights"),
        ({"tokens": 10, "stages": [{"from_tokens": 10, "weights": {"web": 1, "code": 1}}]}, "the epoch ends at"),
        ({"stages": [{"from_tokens": 1e9, "weights": {"web": 1, "code": 1}}]}, "would start its second pass"),
        ({"sources": {"web": "nowhere"}}, r"sources\.web: There is no dataset"),
    ],
)
def test_a_mistake_is_named(paths, settings, words):
    with pytest.raises(raypack.RaypackError, match=words):
        sources = {name: paths[name] for name in ("web", "code")}
        raypack.Loader(Mixture(**{"sources": sources} | settings), global_batch_size=8)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"layout": {"mode": "pad", "length": 64}}, r"layout\.length \(32 and 64\)"),
        ({"layout": {"length": 32}}, r"layout\.mode"),
        ({"transform": {"shift": True}}, r"transform\.shift.*Give the Loader a transform"),
    ],
)
def test_sources_of_another_shape_are_refused_by_name(paths, tmp_path, settings, words):
    mixture = Mixture(sources={"web": paths["web"], "odd": written(tmp_path, "tiny", **settings)})
    with pytest.raises(DatasetError, match=f"web and odd cannot be mixed.*{words}"):
        raypack.Loader(mixture, global_batch_size=8)


@pytest.fixture
def texts(tmp_path):
    def write(name, records, words="a b c d e", **settings):
        (folder := tmp_path / name).mkdir()
        (folder / "vocab.txt").write_text("\n".join(words.split()))
        job = text_job(folder, "", [], layout={"length": 12}) | settings
        write_jsonl(folder / "in.jsonl", records)
        run(job | {"tokenizer": {"vocab": str(folder / "vocab.txt")} | settings.get("tokenizer", {})})
        return str(folder / "out")

    return write


def test_sources_with_and_without_masks_mix_and_keep_their_labels(texts, tmp_path):
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content }} {{ eos_token }} {% endfor %}")
    turns = [{"role": "user", "content": "a a a"}, {"role": "assistant", "content": "b"}]
    sources = {
        "plain": texts("plain", [{"text": "c d e " * 6}] * 20),
        "chat": texts(
            "chat",
            [{"m": turns}] * 80,
            fields={"m": {"kind": "chat"}},
            tokenizer={"chat_template": str(tmp_path / "chat.jinja")},
        ),
    }

    def rows(data, source=0):
        found = Counter()
        for batch in raypack.Loader(data, global_batch_size=5):
            assert batch["num_trained_tokens"] == (batch["labels"] != -100).sum()
            cells = torch.cat([batch[name] for name in ("input_ids", "labels", "position_ids")], dim=1)
            found.update(map(tuple, cells[batch["source_ids"] == source].tolist()))
        return found

    assert [rows(Mixture(sources=sources), number) for number in range(2)] == list(map(rows, sources.values()))
    by_trained = Mixture(sources=sources, weights={"plain": 1, "chat": 1}, weigh="trained_tokens", tokens=6000)
    trained = torch.zeros(3)
    for batch in raypack.Loader(by_trained, global_batch_size=50):
        trained.index_add_(0, batch["source_ids"] + 1, (batch["labels"] != -100).sum(1).float())
    assert trained[1] / trained[2] == pytest.approx(1, abs=0.03)


def test_another_tokenizer_is_refused_by_name(texts):
    sources = {"one": texts("one", [{"text": "a"}]), "two": texts("two", [{"text": "a b"}], words="b a c d e")}
    with pytest.raises(DatasetError, match="one and two cannot be mixed: they have other tokenizers"):
        raypack.Loader(Mixture(sources=sources), global_batch_size=1)


def test_one_source_of_a_dataset_and_a_format_1_dataset_can_join(paths, tmp_path):
    inputs = [{"name": name, "paths": f"{paths[name]}/../in.jsonl"} for name in ("web", "code", "tiny")]
    run(ids_job(tmp_path, [], input=inputs, layout=PADDED, chunk_mb=0.02))
    sources = {"code": {"path": tmp_path / "out", "source": "code"}, "chat": written(tmp_path, "chat", run_as_format_1)}
    rows = epoch_of(Mixture(sources=sources), count=2, balance=True)
    assert sorted(rows) == [(name, row) for name in ("chat", "code") for row in range(SIZES[name][0])]
    with pytest.raises(DatasetError, match=r"has no source 'cod'\. It has web, code, tiny"):
        raypack.Loader(Mixture(sources={"a": {"path": tmp_path / "out", "source": "cod"}}), global_batch_size=1)


def test_bucketed_batches_mix_whole(tmp_path):
    sources = {name: written(tmp_path, name, bucket={"max_tokens": 90}) for name in ("code", "chat")}
    loaders = ranks(Mixture(sources=sources, weights={"code": 1, "chat": 1}, tokens=9000), 2, batches_per_step=3)
    batches = [batch for loader in loaders for batch in loader if batch["source_ids"][0] >= 0]
    assert {(tuple(batch["source_ids"].unique().tolist()), batch["input_ids"].shape[1]) for batch in batches} == {
        ((0,), 15),
        ((1,), 6),
    }
    assert [entry["tokens"] for entry in loaders[0].seen.values()] == pytest.approx([4500, 4500], abs=150)


def test_each_pass_draws_its_own_dropout(paths):
    noise = {"dropout": 0.5, "dropout_token": 99}
    (batch,) = raypack.Loader(mix(paths, {"tiny": 1}, tokens=700), global_batch_size=70, transform=noise)
    masks = batch["noised_input_ids"][batch["input_ids"][:, 1] == 0] == 99
    assert len(masks) == 10 and len(masks.unique(dim=0)) > 7


def test_evaluation_goes_source_by_source_in_stored_order(paths):
    loaders = ranks(mix(paths, {"tiny": 1, "chat": 0, "code": 5}, tokens=50), 2, global_batch_size=8, evaluate=True)
    assert len(loaders[0]) == 1 + 19 + 50
    steps = global_steps(loaders)
    assert all(len({name for name, _ in named_rows([step])}) == 1 for step in steps)
    assert named_rows(steps) == [
        row for name in ("tiny", "chat", "code") for row in epoch_of(paths[name], evaluate=True)
    ]


def test_a_yaml_file_is_the_same_mixture(paths, tmp_path):
    path = tmp_path / "mix.yaml"
    path.write_text(yaml.safe_dump({"sources": paths}) + "tokens: 3e3\n")
    assert epoch_of(path) == epoch_of(Mixture(sources=paths, tokens=3000))
    with pytest.raises(ConfigError, match="is a mixture, not a job"):
        raypack.load_config(path)


RUNS = st.fixed_dictionaries(
    {
        "weights": st.dictionaries(st.sampled_from(["code", "chat", "tiny"]), st.integers(1, 9), min_size=1),
        "tokens": st.sampled_from([None, 2000, 5000]),
        "size": st.sampled_from([5, 16, 64, {0: 3, 4: 30}]),
        "ranks": st.integers(1, 3),
        "steps": st.integers(0, 9),
    }
)


def take_steps(loaders, count):
    """So many steps, going on into the next epoch where one ends."""
    steps = []
    while len(steps) < count:
        own = [list(islice(loader, count - len(steps))) for loader in loaders]
        steps += [[row for batch in step for row in rows_of(batch)] for step in zip(*own, strict=True)]
    return steps


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(RUNS, min_size=2, max_size=4))
@pytest.mark.long
def test_resumes_with_any_changes_repeat_and_skip_nothing(paths, runs):
    rows, state = [], None
    for settings_ in runs:
        mixture = mix(paths, {"chat": 1} | settings_["weights"], tokens=settings_["tokens"])
        loaders = ranks(mixture, settings_["ranks"], global_batch_size=settings_["size"])
        state = state and through_checkpoint(state, loaders[0])
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        rows += named_rows(take_steps(loaders, settings_["steps"]))
        state = json.loads(json.dumps(loaders[0].state_dict(), sort_keys=True))
        assert all(json.loads(json.dumps(loader.state_dict())) == state for loader in loaders)
        seen = loaders[0].seen

        (resumed,) = ranks(mixture, 1, global_batch_size=settings_["size"])
        resumed.load_state_dict(state)
        assert take_steps([resumed], 3) == take_steps(loaders, 3)

    counts = Counter(name for name, _ in rows)
    assert all(entry["rows"] == counts[name] for name, entry in seen.items())
    for name, count in counts.items():  # each source has given a prefix of its own endless order
        (alone,) = ranks(mix(paths, {name: 1}, tokens=count * SIZES[name][1]), 1, global_batch_size=count)
        assert [row for row in rows if row[0] == name] == named_rows(global_steps([alone]))


def test_a_resume_with_changes_follows_the_new_weights_and_says_so_once(paths, caplog):
    (before,) = ranks(mix(paths, {"web": 1, "tiny": 1}, tokens=30_000), 1, global_batch_size=8)
    list(islice(before, 50))
    (after,) = ranks(mix(paths, {"web": 1, "code": 3}, tokens=30_000), 1, global_batch_size=20)
    state = through_checkpoint(before.state_dict(), after)
    caplog.clear()
    after.load_state_dict(state)
    assert caplog.messages == [
        "Resuming at step 50 of epoch 0 with changes: global_batch_size from 8 to 20; the source code added; "
        "the source tiny removed; weights from {web: 1, tiny: 1} to {web: 1, code: 3}."
    ]
    steps = len(after)
    with pytest.raises(DatasetError, match="before step 50"):
        after.seek(49)
    rest = global_steps([after])
    assert shares(named_rows(rest)) == pytest.approx({"web": 0.25, "code": 0.75}, abs=0.01) and steps == 50 + len(rest)
    total = sum(entry["tokens"] for entry in after.seen.values()) + before.seen["tiny"]["tokens"]
    assert total == pytest.approx(30_000, abs=60)


def test_a_dataset_read_alone_can_become_one_source_of_several(paths):
    (alone,) = ranks(paths["chat"], 1, global_batch_size=8)
    rows = named_rows(take_steps([alone], 10))
    (mixed,) = ranks(mix(paths, {"chat": 1, "web": 1}), 1, global_batch_size=8)
    mixed.load_state_dict(through_checkpoint(alone.state_dict(), mixed))
    rows += named_rows(global_steps([mixed]))
    assert sorted(row for name, row in rows if name == "chat") == list(range(150))


def test_other_data_under_a_known_name_is_refused(paths):
    state = raypack.Loader(mix(paths, {"web": 1, "code": 1}), global_batch_size=8).state_dict()
    swapped = raypack.Loader(Mixture(sources={"web": paths["web"], "code": paths["chat"]}), global_batch_size=8)
    with pytest.raises(DatasetError, match="the source code is other data"):
        swapped.load_state_dict(state)


def test_seeking_counts_what_it_passes_exactly_even_in_windows(tmp_path, monkeypatch):
    monkeypatch.setattr("raypack.order.shuffle.WINDOW_SHARDS", 3)
    lengths = np.random.default_rng(0).integers(2, 30, 300).tolist()
    assert (
        len(run(ids_job(tmp_path, [[1] * length for length in lengths], layout=PADDED, chunk_mb=0.001))["shards"]) > 9
    )
    mixture = Mixture(sources={"a": tmp_path / "out"}, tokens=2.5 * sum(lengths))
    stepped, sought = ranks(mixture, 2, global_batch_size=31)
    states = [stepped.state_dict() for _ in islice(stepped, len(stepped))]
    for step in (len(states), 3, 20, 10):
        sought.seek(step)
        assert sought.state_dict() == states[step - 1]


class TestWhatTheModelSaw:
    @pytest.fixture
    def files(self, paths, tmp_path):
        stages = [{"from_tokens": 3000, "weights": {"web": 1, "<b>": 3}}]
        sources = {"web": paths["web"], "<b>": paths["chat"]}
        settings = {"sources": sources, "weights": {"web": 4, "<b>": 1}, "tokens": 4200, "stages": stages}
        (tmp_path / "mix.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
        return tmp_path / "mix.yaml", tmp_path / "state.json"

    def test_the_plan_is_what_an_epoch_gives(self, files, cli, tmp_path):
        plan = json.loads(cli("inspect", files[0], "--json")[1])
        loader = raypack.Loader(files[0], global_batch_size=8)
        list(loader)
        for name, entry in plan["sources"].items():
            assert [entry[key] for key in ("tokens", "passes")] == pytest.approx(
                [loader.seen[name][key] for key in ("tokens", "passes")]
            )
        assert [stage["sources"]["<b>"]["share"] for stage in plan["stages"]] == pytest.approx([0.2, 0.75], abs=0.01)
        status, out, _ = cli("inspect", files[0], "--html", tmp_path / "plan.html")
        page = (tmp_path / "plan.html").read_text()
        assert status == 0 and "Stage 2, from 3,000 tokens" in out and "Stage 2" in page
        assert "&lt;b&gt; 75.0%" in page and "<b>" not in page

    def test_a_steps_records_lead_back_to_their_files_and_lines(self, files, cli, tmp_path):
        mixture, state = files
        loader = raypack.Loader(mixture, global_batch_size={0: 4, 2: 6})
        batches = list(islice(loader, 5))
        records = raypack.locate(mixture, batches[3]["example_ids"], batches[3]["source_ids"])
        for record, ids in zip(records, batches[3]["input_ids"].tolist(), strict=True):
            with open(record["file"]) as file:
                line = file.readlines()[int(record["place"].removeprefix("line ")) - 1]
            assert json.loads(line)["ids"][:2] == ids[:2] and record["source"] == ("<b>" if ids[0] else "web")

        state.write_text(json.dumps(loader.state_dict()))
        torch.save({"model": {"w": torch.ones(2)}, "loader": loader.state_dict()}, tmp_path / "state.pt")
        for saved in (state, tmp_path / "state.pt"):
            out = cli("inspect", mixture, "--state", saved, "--step", 3, "--json")[1]
            assert list(map(json.loads, out.splitlines())) == records
        assert "Epoch 0, step 5" in cli("inspect", mixture, "--state", state)[1]
        assert "There is no step 999" in cli("inspect", mixture, "--state", state, "--step", 999)[2]
        with pytest.raises(ConfigError, match="source_ids"):
            raypack.locate(mixture, batches[3]["example_ids"])
