import random

import pytest

from tests.tokenize.support import BERT, GPT2, IS_1X, ROBERTA, SMOL, T5, Stage, _library, reference_ids

FIELDS = {"answer": {"prompt": "question"}}


def test_the_token_that_straddles_the_join_is_trained_on():
    examples = Stage(tokenizer=GPT2, fields=FIELDS)(question=["Cost: "], answer=["4"])
    assert examples.tokens["answer"].tolist() == [[*reference_ids(GPT2, ["Cost: 4"])[0], 50256]]
    assert examples.tokens["answer"].tolist() == [[13729, 25, 604, 50256]]
    assert examples.trained["answer"].tolist() == [[False, False, True, True]]


@pytest.mark.parametrize(
    ("name", "question", "answer", "trained"),
    [
        (GPT2, "a  ", "b", " b<|endoftext|>"),
        (GPT2, "Grüße 日本\n", "語", "語<|endoftext|>"),
        (SMOL, "\x04\x04\x04\x04 Cost:", " 4", " 4<|im_end|>"),
        (ROBERTA, "Cost: ", "4", " 4</s>"),
        (T5, "Cost: ", "4 euros", "4 euros</s>"),
        (BERT, "Ünder 🦀 ", "the sea", "the sea [SEP]"),
        (BERT, "the wonderful", "🦀 is red", "[UNK] is red [SEP]"),
    ],
)
def test_loss_falls_on_the_answer_and_its_end_marker(name, question, answer, trained):
    stage = Stage(tokenizer=name, fields=FIELDS)
    assert stage.trained(stage(question=[question], answer=[answer]), "answer") == [trained]


@pytest.mark.skipif(IS_1X, reason="1.x gives no offsets")
@pytest.mark.parametrize("name", [GPT2, SMOL, BERT])
def test_masks_agree_with_the_references_offsets(name):
    draw = random.Random(0)
    words = ["the", "Harbour", "unloading", " ", " ", "  ", "\n", "12", ",", "naïve", "日本"]
    questions, answers = (["".join(draw.choices(words, k=5)) + "a" * end for _ in range(200)] for end in (0, 1))
    stage = Stage(tokenizer=name, fields={"answer": {"prompt": "question", "bos": False, "eos": False}})
    examples = stage(question=questions, answer=answers)
    encodings = [
        _library(name).encode(q + a, add_special_tokens=False) for q, a in zip(questions, answers, strict=True)
    ]
    expected = [[end > len(q) for _, end in found.offsets] for q, found in zip(questions, encodings, strict=True)]
    assert examples.trained["answer"].tolist() == expected


def test_an_added_bos_is_not_trained_on_even_after_an_empty_prompt():
    examples = Stage(tokenizer=ROBERTA, fields=FIELDS)(question=["", None, "Why?"], answer=["Hello", "Hello", ""])
    assert examples.trained["answer"].tolist() == [[False, True, True]]
    assert examples.origin.counts.records_dropped == {"empty": 2}


def test_an_answer_with_no_token_leaves_nothing_to_train_on():
    examples = Stage(tokenizer=T5, fields=FIELDS)(question=["Why not?"], answer=["  "])
    assert examples.trained["answer"].tolist() == [[False] * 4]


def test_a_preference_pair_of_strings_shares_its_prompt():
    prompt = {"prompt": {"template": "Q: {question}\nA:"}}
    stage = Stage(tokenizer=GPT2, fields={"chosen": prompt, "rejected": prompt})
    examples = stage(question=["2+2?"], chosen=[" 4"], rejected=[" a fish"])
    assert stage.decode("rejected", examples.tokens["rejected"][0]) == "Q: 2+2?\nA: a fish<|endoftext|>"
    assert stage.trained(examples, "chosen") == [" 4<|endoftext|>"]
    assert stage.trained(examples, "rejected") == [" a fish<|endoftext|>"]
