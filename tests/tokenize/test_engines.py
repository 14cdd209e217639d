import json
import random
from dataclasses import replace

import pytest
import xxhash

from raypack.config.schema import TokenizerConfig
from raypack.errors import ConfigError
from raypack.tokenize import load_tokenizer
from raypack.tokenize.engines import digits, giga, reference
from raypack.tokenize.load import AWKWARD
from raypack.tokenize.strings import strings
from tests.tokenize.support import BERT, GPT2, IS_1X, ROBERTA, SMOL, T5, Stage, loaded, reference_ids, without_forgeries

TEXTS = [
    "The ferry left at 6:45,  12 minutes late.\n\n3 gulls followed.",
    "  Zwölf Boxkämpfer, 日本語の文、x² and ½ 🎉 e\u0301",
    "say <|endoftext|> or </s> or [SEP] or <|im_end|> or <mask>",
    "nul\0in the middle\x04-\x04- \U00040000.",
    "\tfor (i = 0; i < 0x1F;  10) {\r\n}\n",
]
# Of the ids that tokenizers 0.23 gives TEXTS, so that 1.x is held to them too.
DIGESTS = {
    GPT2: "323f2044a31860b0",
    SMOL: "117f6a6dcb41c326",
    ROBERTA: "85d1c8c3bee5eb99",
    T5: "f8e46a0a15e85f5d",
    BERT: "09515340d3f2ce34",
}


@pytest.mark.parametrize("name", [GPT2, SMOL, ROBERTA, T5, BERT])
def test_ids_are_the_references_on_every_engine(name):
    expected = reference_ids(name, TEXTS)
    assert xxhash.xxh64_hexdigest(json.dumps(expected).encode()) == DIGESTS[name]
    assert loaded(name).engine == ("splintr" if name in (T5, BERT) else "gigatoken")
    texts = without_forgeries(name, TEXTS)
    expected = reference_ids(name, texts)
    assert loaded(name).encode(strings(texts)).tolist() == expected
    assert replace(loaded(name), engine="tokenizers").encode(strings(texts)).tolist() == expected


@pytest.mark.parametrize("name", [GPT2, SMOL, BERT])
def test_special_text_can_be_the_token(name):
    got = loaded(name).encode(strings(TEXTS), "token").tolist()
    assert got == reference_ids(name, TEXTS, specials_as_text=False)
    assert got != reference_ids(name, TEXTS)


def test_smollm2_is_exact_around_digits_and_the_bytes_it_lacks(monkeypatch):
    monkeypatch.setattr(digits, "BLOCK", 61)
    alphabet = [*"  \n\t\r1290'sa.-\x04\x06\x13\x1d\x85\xa0\u3000²１é日𝟘\U0001d2c0\U00040000", "<|im_end|>"]
    draw = random.Random(0)
    texts = ["".join(draw.choices(alphabet, k=draw.randrange(12))) for _ in range(5000)]
    assert loaded(SMOL).encode(strings(texts)).tolist() == reference_ids(SMOL, texts)
    assert loaded(SMOL).encode(strings(["-\x04-"])).tolist() == reference_ids(SMOL, ["--"])


@pytest.mark.skipif(IS_1X, reason="only 0.2x runs a pre-tokenizer alone")
def test_numerals_are_those_that_the_reference_splits_off():
    from tokenizers.pre_tokenizers import Digits

    codes = [*range(128, 0xD800), *range(0xE000, digits.LAST_NUMERAL + 1)]
    words = Digits(individual_digits=True).pre_tokenize_str("".join(f"a{chr(code)}" for code in codes))
    numerals = {ord(word) for word, _ in words if len(word) == 1 and word != "a"}
    assert len(numerals) > 1000
    assert numerals <= set(digits._numerals().nonzero()[0].tolist())


@pytest.mark.parametrize("name", [GPT2, T5, BERT])
def test_a_long_document_is_fed_in_pieces_with_the_ids_of_the_whole(name, monkeypatch):
    monkeypatch.setattr(reference, "MOST_BYTES_A_CALL", 500)
    fed, encode = [], reference.Reference._encode
    monkeypatch.setattr(reference.Reference, "_encode", lambda self, texts: fed.extend(texts) or encode(self, texts))
    text = " ".join(random.Random(0).choices(without_forgeries(name, TEXTS), k=300))
    assert replace(loaded(name), engine="tokenizers").encode(strings([text])).tolist() == reference_ids(name, [text])
    assert max(map(len, fed)) < 1000 < len(text) / 10


@pytest.mark.parametrize("name", [GPT2, T5, BERT])
@pytest.mark.parametrize("word", ["abcdefg" * 900, "a" * 6001, "=" * 6001], ids=["letters", "one letter", "signs"])
def test_a_long_word_has_the_ids_of_the_whole(name, word, monkeypatch):
    monkeypatch.setattr(reference, "MOST_BYTES_A_CALL", 500)
    text = f"before {word} after"
    assert replace(loaded(name), engine="tokenizers").encode(strings([text])).tolist() == reference_ids(name, [text])


@pytest.mark.parametrize("texts_before_batches", [0, 10**9])
def test_gigatoken_gives_the_same_ids_in_batches_and_one_by_one(texts_before_batches, monkeypatch):
    monkeypatch.setattr(giga, "TEXTS_BEFORE_BATCHES", texts_before_batches)
    for name in (GPT2, SMOL):
        for texts in ([*AWKWARD, *TEXTS], ["", ""]):
            assert loaded(name).encode(strings(texts)).tolist() == reference_ids(name, texts)


def test_dropping_gigatokens_cache_changes_no_id(monkeypatch):
    engine = giga.GigatokenEngine(loaded(GPT2).files["tokenizer.json"], "text", loaded(GPT2).codec)
    first = engine._tokenizer
    monkeypatch.setattr(giga, "MOST_GROWTH_BYTES", -(2**60))
    assert engine.encode(strings(TEXTS)).tolist() == reference_ids(GPT2, TEXTS)
    assert engine._tokenizer is not first


def test_auto_passes_over_an_engine_that_disagrees(tmp_path):
    # gigatoken loads this one, but splits it as GPT-2 does.
    spec = json.loads(loaded(GPT2).files["tokenizer.json"])
    spec["pre_tokenizer"]["use_regex"] = False
    spec["model"]["merges"] = ["a Ġ", *spec["model"]["merges"][:50]]
    spec["model"]["vocab"] = {token: i for token, i in spec["model"]["vocab"].items() if i < 306} | {"aĠ": 306}
    spec["added_tokens"][0]["id"] = 307
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    tokenizer = load_tokenizer(TokenizerConfig(name=tmp_path))
    assert tokenizer.engine == "tokenizers"
    assert 306 in tokenizer.encode(strings(["a b"])).values


def test_asking_for_gigatoken_where_it_cannot_run_is_refused():
    with pytest.raises(ConfigError, match=r"tokenizer\.engine: gigatoken cannot load"):
        Stage(tokenizer={"name": BERT, "engine": "gigatoken"})


@pytest.mark.parametrize("engine", ["auto", "tokenizers"])
def test_saved_truncation_and_padding_are_off(tmp_path, engine):
    spec = json.loads(loaded(GPT2).files["tokenizer.json"])
    spec["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    spec["padding"] = {"strategy": {"Fixed": 4}, "direction": "Right", "pad_to_multiple_of": None}
    spec["padding"] |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    (tmp_path / "mine.json").write_text(json.dumps(spec))
    examples = Stage(tokenizer={"name": tmp_path / "mine.json", "engine": engine})(text=["a", TEXTS[0]])
    assert examples.tokens["text"].tolist() == [[*ids, 50256] for ids in reference_ids(GPT2, ["a", TEXTS[0]])]
