import pytest

from raypack.core.ragged import Ragged
from raypack.tokenize.engines.giga import GigatokenEngine
from raypack.tokenize.engines.splintr import SplintrEngine
from tests.tokenize.support import BERT, GPT2, SMOL, Stage, reference_ids

TEXTS = [f"Record {number}, with an 🎉 and a 𝑥." if number < 3 else f"Record {number}." for number in range(300)]
CHATS = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}] for text in TEXTS[:9]]


@pytest.mark.parametrize("name", [GPT2, BERT])
def test_text_with_a_character_that_engines_class_differently_goes_to_the_reference(name):
    rare = [chr(code) for code in (*range(0x1AB0, 0x1B00), *range(0x2E40, 0x2E60), 0x10940, 0x323B0)]
    texts = [*TEXTS, *("long " * 200 + f"e{own}'s a{own}b" for own in rare)]
    examples = Stage(tokenizer=name, fields={"text": {"bos": False, "eos": False}})(text=texts)
    assert examples.tokens["text"].tolist() == reference_ids(name, texts)
    assert "engine_differs" not in examples.origin.counts.warnings


@pytest.mark.parametrize(
    ("name", "engine", "field", "column"),
    [
        (GPT2, GigatokenEngine, {}, TEXTS),
        (SMOL, GigatokenEngine, {"kind": "chat"}, CHATS),
        (BERT, SplintrEngine, {}, TEXTS),
        (BERT, SplintrEngine, {"kind": "words"}, [text.split() for text in TEXTS]),
    ],
)
def test_an_engine_that_goes_wrong_after_the_probe_changes_no_id(name, engine, field, column, monkeypatch):
    stage, encode = Stage(tokenizer=name, fields={"text": field}), engine.encode
    right = stage(text=column)

    def wrong(self, texts):
        ids = encode(self, texts)
        return Ragged(ids.values + (ids.values > 1000), ids.offsets)

    monkeypatch.setattr(engine, "encode", wrong)
    guarded = stage(text=column)
    assert guarded.tokens["text"].tolist() == right.tokens["text"].tolist()
    assert guarded.origin.counts.warnings - right.origin.counts.warnings == {"engine_differs": len(column)}
