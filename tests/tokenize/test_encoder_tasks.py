"""Pairs, classes and tags, against transformers' tokenizers."""

import csv
import random
from functools import cache

import numpy as np
import pytest

import raypack
from raypack.errors import ConfigError, DatasetError, InputError
from tests.samples import run, stored_rows, write_jsonl
from tests.tokenize.support import BERT, T5, needs_transformers

ROBERTA, XLM_R = "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"
WORDS = ["The", "Zürich-based", "bank", "said", "1,200", "雪", "unbelievably", "'s", "(", ".", "🙂"]
TAGS = ["B-LOC", "B-ORG", "I-ORG", "O"]


def write(folder, records, fields, tokenizer=BERT, name="out", **layout):
    path = records if isinstance(records, str) else write_jsonl(folder / f"{name}.jsonl", records)
    settings = {"input": path, "tokenizer": tokenizer, "fields": fields, "shuffle": False}
    return run(settings | {"layout": {"mode": "pad"} | layout, "output": {"path": folder / name}})


@cache
def auto_tokenizer(name, **settings):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, **settings)


def columns(folder, *names, mask="attention_mask"):
    (batch,) = raypack.Loader(folder, global_batch_size=500, evaluate=True)
    rows = (batch["example_ids"][:, 0] >= 0).nonzero().flatten().tolist()
    return [[batch[name][row][batch[mask][row] == 1].tolist() for row in rows] for name in names]


@needs_transformers
@pytest.mark.parametrize("name", [BERT, ROBERTA, XLM_R, T5])
@pytest.mark.parametrize(("length", "side"), [(15, "right"), (16, "left"), (200, "right")])
def test_pairs_equal_the_tokenizers(tmp_path, name, length, side):
    rng = random.Random(0)
    pairs = [[" ".join(rng.choices(WORDS, k=rng.randint(1, 8))) for _ in "ab"] for _ in range(200)]
    records = [{"a": a, "b": b} for a, b in [*pairs, ("only one", "")]]
    layout = {"length": length, "too_long": "truncate", "truncation_side": side}
    counts = write(tmp_path, records, {"a": {"pair": "b"}}, name, **layout)["counts"]
    tokenizer = auto_tokenizer(name)
    tokenizer.truncation_side = side
    expected = tokenizer(
        *map(list, zip(*pairs, strict=True)), truncation=True, max_length=length, return_token_type_ids=True
    )
    assert columns(tmp_path / "out", "input_ids", "token_type_ids") == [
        expected["input_ids"],
        expected["token_type_ids"],
    ]
    assert counts["records_dropped"] == {"empty": 1} and (counts["tokens_truncated"] > 0) == (length < 200)


def test_pairs_and_classes_survive_tensors_and_packing_again(tmp_path):
    records = [{"a": "one two three four", "b": "five six", "label": label} for label in ("yes", "no")]
    fields = {"a": {"pair": "b"}, "label": {"kind": "value", "classes": "auto"}}
    layout = {"mode": "pad", "length": 7, "too_long": "truncate"}
    write(tmp_path, records, fields, name="direct", **layout)
    settings = {"input": str(tmp_path / "direct.jsonl"), "tokenizer": BERT, "fields": fields}
    run(settings | {"output": {"path": tmp_path / "packed", "form": "tensors"}})
    run(
        {
            "input": {"dataset": tmp_path / "packed"},
            "layout": layout,
            "shuffle": False,
            "output": {"path": tmp_path / "again"},
        }
    )
    assert stored_rows(tmp_path / "again") == stored_rows(tmp_path / "direct")
    assert raypack.Rows(tmp_path / "again").classes == {"label": ["no", "yes"]}


@needs_transformers
@pytest.mark.parametrize("name", [BERT, ROBERTA, XLM_R])
@pytest.mark.parametrize("length", [12, 200])
def test_tags_are_aligned_as_by_word_ids(tmp_path, name, length):
    rng = random.Random(1)
    sizes = [rng.randint(1, 12) for _ in range(100)]
    records = [{"tags": rng.choices(TAGS, k=size), "words": rng.choices(WORDS, k=size)} for size in sizes]
    fields = {"tags": {"kind": "words", "role": "tags", "classes": "auto"}, "words": {"kind": "words"}}
    manifest = write(tmp_path, records, fields, name, length=length, too_long="truncate")
    tokenizer = auto_tokenizer(name, **({"add_prefix_space": True} if name == ROBERTA else {}))
    tokenizer.truncation_side = "right"
    encoded = tokenizer([own["words"] for own in records], is_split_into_words=True, truncation=True, max_length=length)
    labels = [
        [
            -100 if word in (None, before) else TAGS.index(own["tags"][word])
            for before, word in zip([None, *ids], ids, strict=False)
        ]
        for own, ids in zip(records, map(encoded.word_ids, range(len(records))), strict=True)
    ]
    found = columns(tmp_path / "out", "words_input_ids", "tags_labels", mask="words_attention_mask")
    assert found == [encoded["input_ids"], labels] and manifest["shape"]["classes"] == {"tags": TAGS}
    assert manifest["counts"]["tokens_trained"] == sum(tag != -100 for own in labels for tag in own)


@pytest.mark.parametrize(
    "spell", [" ".join, str, lambda items: str(np.array(items))], ids=["spaces", "python", "numpy"]
)
def test_lists_in_a_csv_give_what_lists_do(tmp_path, spell):
    record = {"words": WORDS, "tags": [str(number) for number in range(len(WORDS))]}
    fields = {"words": {"kind": "words"}, "tags": {"kind": "words", "role": "tags"}}
    write(tmp_path, [record], fields)
    numbers = record["tags"] if spell == " ".join else list(map(int, record["tags"]))
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([record, [spell(WORDS), spell(numbers)]])
    write(tmp_path, str(tmp_path / "in.csv"), fields, name="csv")
    own, theirs = (stored_rows(tmp_path / name)[0] | {"example_ids": 0} for name in ("csv", "out"))
    assert own == theirs


@pytest.mark.parametrize(
    ("tags", "classes", "words"),
    [
        (["O"], "auto", "line 1: field tags has 1 tags for 2 words"),
        (["O", "B"], None, "set fields.tags.classes: auto"),
        (["O", "B"], ["O"], r"holds 'B', which is not one of its classes \(O\)"),
        (["O", None], ["O"], "an entry for each word"),
    ],
)
def test_bad_tags_are_named(tmp_path, tags, classes, words):
    fields = {"words": {"kind": "words"}, "tags": {"kind": "words", "role": "tags", "classes": classes}}
    with pytest.raises(InputError, match=words):
        write(tmp_path, [{"words": ["a", "b"], "tags": tags}], fields)


def test_a_word_without_a_token_stops_the_job(tmp_path):
    fields = {"words": {"kind": "words"}, "tags": {"kind": "words", "role": "tags"}}
    with pytest.raises(InputError, match=r"allow: \[lost_tag\]"):
        write(tmp_path, [{"words": ["a", "\u200b", "b"], "tags": [1, 2, 3]}], fields)


def test_classes_are_found_in_the_whole_input_and_can_be_taken_from_a_dataset(tmp_path):
    def fields(classes):
        return {"text": {"role": "encoder"}, "label": {"kind": "value", "classes": classes}}

    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "a", "label": label} for label in ["pos"] * 300 + [" neg"]])
    settings = {"input": path, "tokenizer": BERT, "layout": {"mode": "pad"}, "chunk_mb": 0.001}
    run(settings | {"fields": fields("auto"), "output": {"path": tmp_path / "train"}})
    assert raypack.Loader(tmp_path / "train", global_batch_size=2).classes == {"label": ["neg", "pos"]}
    record = [{"text": "b", "label": "pos"}]
    write(tmp_path, record, fields(str(tmp_path / "train")), name="test")
    (batch,) = raypack.Loader(tmp_path / "test", global_batch_size=2)
    assert raypack.model_inputs(batch)["labels"].tolist() == [1, -100] and batch["num_trained_tokens"] == 1
    write(tmp_path, record, fields("auto"), name="alone")
    with pytest.raises(DatasetError, match="differ in classes"):
        raypack.Rows(raypack.Mixture(sources={name: tmp_path / name for name in ("test", "alone")}))
    with pytest.raises(InputError, match="holds None, which is not one of its classes"):
        write(tmp_path, [{"text": "b", "label": None}], fields([0, 1]), name="null")
    with pytest.raises(ConfigError, match="twice"):
        write(tmp_path, record, fields([1, "1"]), name="twice")


def test_a_pair_has_berts_markers_and_types_under_either_release_of_tokenizers(tmp_path):
    write(tmp_path, [{"a": "the cat", "b": "a dog ran"}], {"a": {"pair": "b", "role": "encoder"}})
    ids, types = columns(tmp_path / "out", "input_ids", "token_type_ids")
    assert (ids, types) == ([[101, 1996, 4937, 102, 1037, 3899, 2743, 102]], [[0, 0, 0, 0, 1, 1, 1, 1]])
