"""`raypack find`: hits, their steps in a run, and the list of examples to exclude."""

import json
import random
from collections import defaultdict
from pathlib import Path

import pytest

import raypack
from raypack.errors import ConfigError
from tests.samples import documents, run, text_job, write_jsonl

PLANTED = "Die Straße nach 雪国 ist (sehr) lang, Ἀθηνᾶ.*"
TEXTS = [*documents(40, longest=40), "x " * 30 + PLANTED + " end", "\x1b[31m" + PLANTED.upper().replace(" ", "\n  ")]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(tokenizer, texts=TEXTS, **settings):
    return run(text_job(Path(), tokenizer, texts, layout={"length": 16}, chunk_mb=0.002) | settings, overwrite=True)


@pytest.fixture
def find(cli):
    def hits(*arguments):
        status, out, log = cli("find", *arguments, "--json")
        assert status == 0, log
        return list(map(json.loads, out.splitlines()))

    return hits


@pytest.mark.parametrize("name", ["gpt2", "FacebookAI/xlm-roberta-base", "google-bert/bert-base-uncased"])
def test_a_text_is_found_across_pieces_whatever_its_case_spaces_and_tokenizer(name, gpt2, find):
    write(gpt2 if name == "gpt2" else name)
    hits = find("out", "--text", PLANTED.lower().replace(" ", "\t"), "--text", "lang.*end")
    expected = ["line 41", "line 42"] if name == "gpt2" else ["line 41"]  # the others lack some capital letters
    assert [hit["place"] for hit in hits][: len(expected)] == expected and len(hits) <= 2
    assert "sehr" in hits[0]["excerpt"] and hits[0]["source"] == "input"


def test_hits_are_those_of_a_plain_search_on_any_runner(gpt2, find, cli):
    write(gpt2)
    chance = random.Random(0)
    sought = [
        text[start : start + chance.randint(1, 60)] for text in TEXTS[:40] for start in [chance.randrange(len(text))]
    ]
    sought = [text for text in [*sought, "not there"] if text.strip()]

    def plain(text):
        return "".join(text.casefold().split())

    expected = {
        (f"line {n}", text)
        for text in sought
        for n, record in enumerate(TEXTS, 1)
        if plain(text) in plain(record + "<|endoftext|>")
    }
    write_jsonl(Path("test.jsonl"), [{"question": text, "answer": "no"} for text in sought])
    assert "choose a column" in cli("find", "out", "--texts", "test.jsonl")[2]
    for runner in ("local", "processes"):
        hits = find("out", "--texts", "test.jsonl", "--column", "question", "--runner", runner)
        assert sorted((hit["place"], hit["text"]) for hit in hits) == sorted(expected)


def test_a_search_runs_on_ray(cluster, gpt2, find):
    write(gpt2)
    assert len(find("out", "--text", PLANTED, "--runner", "ray")) == 2


def test_the_summary_counts_the_texts_and_the_output_is_safe(gpt2, cli):
    tokens = write(gpt2)["counts"]["tokens_written"]
    Path("in.jsonl").unlink()
    Path("texts.txt").write_bytes(f"\ufeff{PLANTED}\r\n\r\nnowhere\r\n".encode())
    status, out, _ = cli("find", "out", "--texts", "texts.txt")
    assert status == 0 and out.endswith("Found 1 of 2 texts, in 2 examples.\n") and "\x1b" not in out
    assert cli("find", "out", "--text", "nowhere")[1].endswith(f"{tokens:,} tokens.\nNo hit: found 0 of 1 text.\n")
    for arguments, words in [
        (["--text", " "], "empty"),
        ([], "--text"),
        (["--text", "a", "--field", "b"], "It has text"),
    ]:
        assert words in cli("find", "out", *arguments)[2]
    assert "is not a list" in cli("find", "out", "--text", "a", "--output", "texts.txt")[2]


def test_a_field_may_be_a_value(gpt2, find):
    records = [{"text": "see example.com/1", "url": f"https://Example.com/{number}"} for number in range(3)]
    fields = {"text": {}, "url": {"kind": "value"}}
    write(gpt2, input=write_jsonl(Path("urls.jsonl"), records), fields=fields)
    assert [hit["excerpt"] for hit in find("out", "--text", "example.com/1", "--field", "url")] == [records[1]["url"]]
    assert len(find("out", "--text", "example.com/1")) == 3


def test_steps_are_those_of_a_run_with_changes_and_the_list_never_hides_another_record(gpt2, find, cli):
    for name in ("web", "code"):
        write(gpt2, output={"path": name})
    Path("mixture.yaml").write_text("sources: {web: web, code: code}\n")
    seen, state, step = defaultdict(set), None, 0
    for size, weights, exclude in (7, None, None), (11, {"web": 3, "code": 1}, None), (40, None, "exclude.json"):
        if exclude:
            Path("state.json").write_text(json.dumps(state))
            out = cli("find", "mixture.yaml", "--text", PLANTED, "--state", "state.json", "--output", exclude)[1]
            first = min(min(seen[name, number], default=step) for name in ("web", "code") for number in (40, 41))
            assert f"The last step before it is {first - 1}." in out or (first == 0 and "at step 0" in out)
        loader = raypack.Loader("mixture.yaml", global_batch_size=size, exclude=exclude, device="cpu")
        if state:
            loader.load_state_dict(state)
        if weights:
            loader.set_weights(weights)
        for _ in range(12):
            batch = next(iter(loader), None) or next(iter(loader))
            for ids, source in zip(batch["example_ids"].tolist(), batch["source_ids"].tolist(), strict=True):
                assert not (exclude and {40, 41} & set(ids))
                for number in ids:
                    seen[loader.sources[source], number].add(step)
            step += 1
        state = loader.state_dict()
    Path("state.json").write_text(json.dumps(state))
    hits = find("mixture.yaml", "--text", PLANTED, "--text", "river", "--state", "state.json")
    assert len(hits) > 40 and all(hit["steps"] == sorted(seen[hit["source"], hit["example_id"]]) for hit in hits)

    write(gpt2, ["A new first line.", *TEXTS], output={"path": "web"})
    with pytest.raises(ConfigError, match="other content"):
        raypack.Loader("mixture.yaml", global_batch_size=2, exclude="exclude.json")
