"""Input that would be trained on wrongly stops the job, and the line that the error names settles it."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raypack
from raypack.core.findings import LOSSES, NOTES
from raypack.errors import ConfigError, DatasetError, InputError
from raypack.job.stored import tokenizers_of
from raypack.store.manifest import StoredDataset
from tests.samples import ROOT, run, save, stored_rows, write_jsonl
from tests.tokenize.support import BERT, GPT2, SMOL, T5

IDS = {"input_ids": {"kind": "tokens"}}
ASK, ANSWER = {"role": "user", "content": "Ask."}, {"role": "assistant", "content": "Done."}
PROSE = """The rain fell on the old roof of the house all night,
while the wind came down from the hills and rattled
the doors.
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(records, fields=None, source=None, **settings):
    if records is not None:
        write_jsonl(Path("in.jsonl"), records)
    base = {"input": {"paths": "in.jsonl"} | (source or {}), "fields": fields or {"text": {}}, "tokenizer": GPT2}
    return base | {"layout": {"mode": "pad", "length": 64}, "output": {"path": "out"}} | settings


def rows(*columns, folder="out"):
    stored = sorted(stored_rows(folder), key=lambda row: row["example_ids"])
    return [[row[column] for column in columns] if columns[1:] else row[columns[0]] for row in stored]


def make(tmp_path, files):
    for name, content in files.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(content if content is not None else '{"text": "A."}\n')
    return job(None, source={"paths": "data"})


def chats(count, every):
    weighted = ANSWER | {"weight": 0.5}
    return [{"chat": [ASK, weighted if number % every == every - 1 else ANSWER]} for number in range(count)]


CHAT = {"fields": {"chat": {"kind": "chat"}}, "tokenizer": SMOL, "chunk_mb": 0.002}


def test_a_finding_stops_or_is_skipped_or_is_allowed_and_counted():
    with pytest.raises(InputError, match=r"line 3: .*weight 0.5.*allow: \[turn_weight\]"):
        run(job(chats(6, 3), **CHAT))
    skipped = run(job(None, source={"on_bad_record": "skip"}, **CHAT))
    assert skipped["counts"]["records_dropped"] == {"bad_record": 2} and not skipped["warnings"]
    kept = run(job(None, allow=["turn_weight"], **CHAT), overwrite=True)
    assert kept["counts"]["records_written"] == 6 and kept["counts"]["warnings"] == {"turn_weight": 2}
    with pytest.raises(InputError, match="turn_weight"):
        run(job(None, **CHAT))
    assert run(job(None, allow=["turn_weight", "lost_tag"], **CHAT)) == kept


def test_allow_after_a_stop_keeps_the_finished_chunks(tmp_path):
    with pytest.raises(InputError, match="line 90"):
        run(job(chats(100, 90), **CHAT))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/part-*")}
    assert run(job(None, allow="turn_weight", **CHAT))["counts"]["records_written"] == 100
    assert len(before) > 2 and before == {path: path.stat().st_mtime_ns for path in before}


@pytest.mark.parametrize("validation", [0, 0.5])
def test_allow_brings_back_the_records_that_were_skipped(validation):
    records = [
        {"chat": [ASK | {"content": str(number)}, chat["chat"][1]]} for number, chat in enumerate(chats(1000, 20))
    ]
    settings = job(records, source={"on_bad_record": "skip"}, output={"path": "out", "validation": validation}, **CHAT)
    settings["chunk_mb"] = 0.02
    with pytest.raises(InputError, match="max_bad_share"):
        run(settings)
    counts = run(settings | {"allow": "turn_weight"})["counts"]
    assert counts["records_written"] + (len(rows("input_ids", folder="out-validation")) if validation else 0) == 1000


def test_a_dataset_that_skipped_what_is_now_allowed_is_not_called_complete():
    run(settings := job(chats(6, 3), source={"on_bad_record": "skip"}, **CHAT))
    with pytest.raises(DatasetError, match="no longer gives the rows"):
        run(settings | {"allow": "turn_weight"})


def test_an_unknown_kind_is_refused_and_the_manual_lists_every_kind():
    with pytest.raises(ConfigError, match="Did you mean words_removed"):
        raypack.Config(tokenizer=GPT2, allow=["word_removed"])
    manual = (ROOT / "docs/errors.md").read_text()
    assert all(f"| `{kind}` | {words} |" in manual for kind, words in (LOSSES | NOTES).items())


def test_preview_lists_all_the_kinds_at_once(tmp_path, cli):
    lines = [{"chat": [ASK, ANSWER], "photo": "cat.png"}, *chats(1, 1)]
    make(tmp_path, {"train.jsonl": "\n".join(map(json.dumps, lines)), "test.jsonl": json.dumps(lines[0])})
    (tmp_path / "data/test.jsonl").rename(tmp_path / "data/z-test.jsonl")
    status, _, said = cli("preview", save(tmp_path, job(None, source={"paths": "data"}, **CHAT)))
    assert status == 1 and all(f"allow: [{kind}]" in said for kind in ("test_files", "unread_images", "turn_weight"))


def test_ordinary_columns_need_no_allow():
    extra = {"id": "a-17", "url": "https://example.com/a.png", "at": "2026-01-02T10:00", "meta": {"tags": [0, 1]}}
    tokenizer_columns = {"token_type_ids": [0, 0, 1], "special_tokens_mask": [1, 0, 0], "labels": 1}
    assert not run(job([{"input_ids": [5, 6, 7]} | extra | tokenizer_columns], IDS))["warnings"]
    assert not run(job([{"chat": [ASK, ANSWER]} | extra], **CHAT), overwrite=True)["warnings"]


@pytest.mark.parametrize(
    ("names", "stops"),
    [
        (["train.jsonl", "test.jsonl"], "test_files"),
        (["train/0.jsonl", "dev/0.jsonl"], "test_files"),
        (["wikiTrain.jsonl", "wikiValid.jsonl"], "test_files"),
        (["train-1.jsonl", "latest.jsonl", "contest.jsonl"], None),
        (["a.jsonl", "b.jsonl.1"], "passed_over_files"),
        (["a.jsonl", "_b.jsonl"], "passed_over_files"),
        (["a.jsonl", "_more/b.jsonl"], "passed_over_files"),
        (["a.jsonl", "README.md", "_SUCCESS", ".a.jsonl.crc", "get.py", "SHA256SUMS", "_temporary/0/a.jsonl"], None),
    ],
)
def test_a_folder_stops_for_files_that_are_not_meant_or_not_read(tmp_path, names, stops):
    settings = make(tmp_path, dict.fromkeys(names))
    if stops:
        with pytest.raises(InputError, match=rf"allow: \[{stops}\]"):
            run(settings)
        named = {"paths": [f"data/{name}" for name in names], "format": "jsonl"}
        assert run(settings | {"input": named, "output": {"path": "named"}})["counts"]["records_read"] == 2
    assert run(settings | {"allow": stops})["counts"]["records_read"]


@pytest.mark.parametrize(
    "mark", ["_delta_log/0.json", ".hoodie/a", "metadata/v1.metadata.json", "_versions/1.manifest"]
)
@pytest.mark.parametrize("path", ["data", "data/**/*.jsonl", "data/day=1"])
def test_a_tables_folder_is_refused(tmp_path, mark, path):
    settings = make(tmp_path, {"day=1/a.jsonl": None, mark: "{}"})
    with pytest.raises(InputError, match="table, whose files also hold rows that were deleted"):
        run(settings | {"input": path})


@pytest.mark.parametrize(
    ("text", "stops"),
    [
        (PROSE * 3, True),
        ("KEEPER:\nWho knocks?\n\nGUEST:\nA friend.\n", True),
        ("One.\n<|endoftext|>\nTwo.\n", True),
        ("A dog runs.\nA cat sits.\n\nBirds fly.\nFish swim.\n", False),
        ("cheap flights\nhow do tides work\nweather\nlate trains to the coast\n", False),
    ],
)
def test_running_text_needs_a_choice(tmp_path, text, stops):
    settings = make(tmp_path, {"a.txt": text})
    if stops:
        with pytest.raises(InputError, match=r"separator.*format: documents.*format: lines"):
            run(settings)
        settings["input"]["format"] = "lines"
    assert run(settings)["counts"]["records_read"] == len(list(filter(None, text.splitlines())))


@pytest.mark.parametrize(
    "masks",
    [
        {"labels": [-100, -100, 7, 8]},
        {"response_mask": [False, False, True, True]},
        {"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 0, 1, 1], "labels": [-100, -100, 7, 8]},
        {"loss_mask": [0, 0, 1, 1], "labels": [5, 6, 7, 8], "copy": [0, 0, 1, 1]},
    ],
)
@pytest.mark.parametrize("parquet", [False, True])
def test_the_usual_masks_are_read_and_a_repeat_counts_once(masks, parquet):
    settings = job(records := [{"input_ids": [5, 6, 7, 8]} | masks, {"input_ids": [3, 4]}], IDS)
    if parquet:
        pq.write_table(pa.Table.from_pylist(records), "in.parquet")
        settings["input"] = "in.parquet"
    assert not run(settings)["warnings"] and rows("labels") == [[-100, -100, 7, 8], [3, 4]]


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"labels": [-100, -100, 7, 8], "loss_mask": [0, 1, 1, 1]}, "mask different tokens"),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 0, 1, 0]}, "mask different tokens"),
        ({"meta": {"keep": [0, 0, 1, 1]}}, r"loss_mask: meta\.keep"),
        ({"labels": [-100, 7, 8, -100]}, "'labels' masks tokens"),
        ({"seq_lengths": [2, 1]}, "adds up to 3"),
    ],
)
def test_a_mask_that_conflicts_or_has_another_name_stops(columns, words):
    with pytest.raises(InputError, match=words):
        run(job([{"input_ids": [5, 6, 7, 8]} | columns], IDS))


def test_null_turns_the_reading_off_and_a_late_mask_stops():
    masked = {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}
    run(job([masked], {"input_ids": {"kind": "tokens", "labels": None}}))
    assert "labels" not in stored_rows("out")[0]
    with pytest.raises(InputError, match=r"line 101: .*labels: labels"):
        run(job([{"input_ids": [5, 6, 7]}] * 100 + [masked], IDS, chunk_mb=0.001), overwrite=True)


def test_seq_lengths_gives_each_example_its_own_labels_and_values():
    record = {"input_ids": [5, 6, 7, 8, 9, 0], "seq_lengths": [3, 2], "attention_mask": [1, 1, 1, 1, 1, 0]}
    record |= {"labels": [-100, 6, 7, -100, 9, -100], "gain": [1, 2, 3, 4, 5, 0], "id": 7}
    run(job([record], IDS | {"gain": {"kind": "value", "per_token": "input_ids"}, "id": {"kind": "value"}}))
    assert rows("input_ids", "labels", "gain", "id") == [
        [[5, 6, 7], [-100, 6, 7], [1, 2, 3], 7],
        [[8, 9], [-100, 9], [4, 5], 7],
    ]


def test_a_null_in_the_prompt_stops_unless_the_record_is_empty():
    fields = {"text": {"prompt": {"template": "{ask} {more}:"}}}
    with pytest.raises(InputError, match=r"line 2: .*defaults: \{more"):
        run(job([{"ask": "A", "more": None, "text": None}, {"ask": "A", "more": None, "text": "B"}], fields))


@pytest.mark.parametrize(("mark", "expected"), [(",", [1200, 950, 3.5]), (".", [1.2, 950, 3.5])])
def test_the_decimal_mark_is_a_key(tmp_path, mark, expected):
    (tmp_path / "in.csv").write_text(
        f"text;price\nA;1.200\nB;950\nC;3{mark}5\nD;0{mark}5\n".replace("0.5\n", "0.500\n")
    )
    fields = {"text": {}, "price": {"kind": "value", "dtype": "float64"}}
    if mark == ",":
        with pytest.raises(InputError, match="decimal_mark"):
            run(job(None, fields, {"paths": "in.csv"}))
    run(job(None, fields, {"paths": "in.csv", "decimal_mark": mark, "where": [["price", ">", 1]]}))
    assert rows("price") == expected


def test_classes_that_look_alike_must_be_listed_and_lists_become_vectors():
    def classifying(labels, classes="auto"):
        fields = {"text": {"role": "encoder"}, "y": {"kind": "value", "classes": classes}}
        return run(job([{"text": "a", "y": label} for label in labels], fields, tokenizer=BERT), overwrite=True)

    with pytest.raises(InputError, match="'Pos' and 'pos'"):
        classifying(["pos", "Pos"])
    assert classifying(["pos", "Pos"], ["pos", "Pos"]) and rows("y") == [0, 1]
    assert classifying([["joy"], [], "['joy', 'fear']"]) and rows("y") == [[0, 1], [0, 0], [1, 1]]
    with pytest.raises(InputError, match="no records"):
        classifying([])


def test_unknown_tokens_in_over_a_hundredth_of_the_targets_stop_and_the_remedy_needs_no_overwrite():
    def translating(odd, **settings):
        records = [{"source": "a", "target": "{b}" if number < odd else "b"} for number in range(200)]
        fields = {"source": {"role": "encoder"}, "target": {"role": "decoder"}}
        return run(job(records, fields, **{"tokenizer": T5, "output": {"path": f"out{odd}"}} | settings))

    assert translating(2)["counts"]["warnings"] == {"unknown_in_target": 2}
    with pytest.raises(InputError, match=r"'\{' '\}'.*add_tokens.*3 of 200"):
        translating(3)
    assert not translating(3, tokenizer={"name": T5, "add_tokens": ["{", "}"]})["warnings"]


def test_a_special_tokens_spelling_stays_text_under_a_unigram_tokenizer():
    run(job([{"text": "was 5</s> now <pad>"}], {"text": {"template": "{text} <extra_id_0>"}}, tokenizer=T5))
    ((*ids, sentinel, end),) = rows("input_ids")
    assert (sentinel, end) == (32099, 1) and not {0, 1} & set(ids)


def test_infill_gains_no_space_under_sentencepiece():
    text = "the keeper climbed the stairs and lit the lamp"
    tokenizer = {"name": T5, "add_special_tokens": ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]}
    objective = {"name": "infill", "rate": 1, "spm_rate": 0}
    run(job([{"text": text}] * 30, {"text": {"objective": objective}}, tokenizer=tokenizer))
    decode = tokenizers_of(StoredDataset("out"))["tokenizer"].decode
    for ids in rows("input_ids"):
        suffix, middle = ids.index(ids[0] + 1), ids.index(ids[0] + 2)
        assert decode(ids[1:suffix] + ids[middle + 1 : -1] + ids[suffix + 1 : middle]) == text


def sides(column):
    return [set(rows(column, folder=folder)) for folder in ("out", "out-validation")]


def windows(record):
    return [record | {"text": f"{record['text']} {number}"} for number in range(3)]


@pytest.mark.parametrize(
    ("make_record", "settings"),
    [
        (lambda n, k: {"ask": f"Q{n}", "text": f"A{k}"}, {"fields": {"text": {"prompt": "ask"}}}),
        (lambda n, k: {"a": f"Q{n}", "b": f"A{k}"}, {"fields": {"a": {"role": "encoder"}, "b": {"role": "decoder"}}}),
        (lambda n, k: {"chat": [ASK | {"content": f"Q{n}"}, ANSWER | {"content": f"A{k}"}]}, CHAT),
        (lambda n, k: {"input_ids": [7, n, k], "loss_mask": [0, 0, 1]}, {"fields": IDS}),
        (lambda n, k: {"text": f"Q{n}"}, {"fields": {"text": {}}, "source": {"map": windows}}),
    ],
)
def test_one_prompt_or_record_stays_on_one_side(make_record, settings):
    records = [make_record(number, answer) | {"n": number} for answer in range(3) for number in range(20)]
    settings = settings | {"fields": settings["fields"] | {"n": {"kind": "value"}}}
    run(job(records, output={"path": "out", "validation": 0.5}, **settings))
    assert all(sides("n")) and not set.intersection(*sides("n"))


def test_one_prompt_for_all_records_stops_and_names_by():
    settings = job([{"ask": "Write.", "text": f"A{number}"} for number in range(100)], {"text": {"prompt": "ask"}})
    with pytest.raises(InputError, match=r"by: \[text\]"):
        run(settings | {"output": {"path": "out", "validation": 0.3}})
    assert (
        run(settings | {"output": {"path": "out", "validation": {"share": 0.3, "by": "text"}}})["counts"]["rows"] < 90
    )


def test_a_source_without_a_tokenizer_cannot_exceed_a_mixtures_vocabulary():
    run(job([{"input_ids": [5, 6]}], IDS, output={"path": "known"}))
    run(job([{"input_ids": [5, 6]}] * 999 + [{"input_ids": [5, 60000]}], IDS, tokenizer=None))
    with pytest.raises(DatasetError, match="id 60,000"):
        raypack.Loader(raypack.Mixture(sources={"a": "known", "b": "out"}), global_batch_size=1)
