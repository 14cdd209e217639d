import pytest

from raypack.core.ragged import Ragged
from raypack.tokenize.engines.by_word import ByWord
from raypack.tokenize.engines.giga import Giga
from raypack.tokenize.strings import strings
from tests.tokenize.support import BERT, GPT2, SMOL, Stage, loaded, reference_ids

TEXTS = [f"Record {number}, with an 🎉 and a 𝑥." if number < 3 else f"Record {number}." for number in range(300)]
CHATS = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}] for text in TEXTS[:9]]


def test_a_letter_of_unicode_17_sends_its_chunk_to_the_reference():
    texts = [*TEXTS[:137], "long " * 500 + "e\U000323b0's", *TEXTS[137:]]
    if loaded(GPT2).encode(strings(texts)).tolist() == reference_ids(GPT2, texts):
        pytest.skip("these releases of the engines agree on it")
    examples = Stage(tokenizer=GPT2, fields={"text": {"eos": False}})(text=texts)
    assert examples.tokens["text"].tolist() == reference_ids(GPT2, texts)
    assert examples.origin.counts.warnings == {"engine_differs": 1}
    assert examples.origin.notices["engine_differs"].example_id == 137


@pytest.mark.parametrize(
    ("name", "engine", "field", "column"),
    [
        (GPT2, Giga, {}, TEXTS),
        (SMOL, Giga, {"kind": "chat"}, CHATS),
        (BERT, ByWord, {}, TEXTS),
        (BERT, ByWord, {"kind": "words"}, [text.split() for text in TEXTS]),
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
    assert not right.origin.counts.warnings and guarded.origin.counts.warnings == {"engine_differs": len(column)}
