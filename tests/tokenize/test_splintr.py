import json
import random
import sys

import pytest

from raypack.config.schema import TokenizerConfig
from raypack.tokenize import load_tokenizer
from raypack.tokenize.strings import strings
from tests.tokenize.support import BERT, T5, loaded, reference_ids, without_forgeries

# Blanks, what normalizers remove or turn into blanks, marks that join a blank or a letter, and special tokens' parts.
ALPHABET = [*"    \n\n\t\rab.,'`#_=[1é日語か▁Σ🎉\U00020000"]
ALPHABET += "\xa0\u3000\u200b\ufeff\0\x1b\xb4\u0301\u0338\u0340\u3099\u0600\u0d4e\ufb01"
ALPHABET += ["</s>", "[SEP]", "<unk>", "<extra_id_0>", "the", "x" * 101]
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
ONE_SPACE = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}


def awkward_texts(count=3000):
    draw = random.Random(0)
    return ["".join(draw.choices(ALPHABET, k=draw.randrange(14))) for _ in range(count)]


def t5_with(folder, pre_tokenizer=METASPACE, normalizers=(), **token):
    spec = json.loads(loaded(T5).files["tokenizer.json"])
    spec["normalizer"] = {"type": "Sequence", "normalizers": [spec["normalizer"], *normalizers]}
    spec["added_tokens"][-1] |= token
    (folder / "tokenizer.json").write_text(json.dumps(spec | {"pre_tokenizer": pre_tokenizer}))
    return load_tokenizer(TokenizerConfig(name=folder))


@pytest.mark.parametrize("name", [T5, BERT])
@pytest.mark.parametrize("specials", ["text", "token"])
def test_the_ids_are_the_references(name, specials, monkeypatch):
    monkeypatch.setattr("raypack.tokenize.tokenizer.SLICE_BYTES", 2000)
    texts = without_forgeries(name, awkward_texts()) if specials == "text" else awkward_texts()
    assert loaded(name).engine == "splintr"
    assert loaded(name).encode(strings(texts), specials).tolist() == reference_ids(
        name, texts, False, specials == "text"
    )


@pytest.mark.parametrize("normalizers", [[], [ONE_SPACE], [{"type": "NFKD"}, {"type": "StripAccents"}, ONE_SPACE]])
def test_the_same_where_blanks_become_tokens(tmp_path, normalizers):
    tokenizer, texts = t5_with(tmp_path, normalizers=normalizers), strings(awkward_texts())
    assert tokenizer.encode(texts).tolist() == tokenizer.on_reference().encode(texts).tolist()


@pytest.mark.parametrize(
    "change",
    [
        {"pre_tokenizer": METASPACE | {"split": False}},
        {"normalizers": [{"type": "Replace", "pattern": {"String": "New York"}, "content": "NY"}]},
        {"content": "New York", "special": False},
        {"rstrip": True},
    ],
)
def test_the_same_under_a_rule_that_reaches_into_the_next_word(tmp_path, change):
    tokenizer, texts = t5_with(tmp_path, **change), strings(["in New York  <extra_id_0> now", *awkward_texts(500)])
    assert tokenizer.encode(texts).tolist() == tokenizer.on_reference().encode(texts).tolist()


def test_bert_cuts_no_added_token():
    tokenizer = load_tokenizer(TokenizerConfig(name=BERT, add_tokens=["c++", "a.b", "日語"]))
    texts = strings(["in c++, a.b and 日語日", *awkward_texts(500)])
    assert tokenizer.encode(texts).tolist() == tokenizer.on_reference().encode(texts).tolist()


def test_without_the_package_the_reference_does_its_work(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "splintr", None)
    assert t5_with(tmp_path, content="<never loaded before>").engine == "tokenizers"


def test_asking_for_tokenizers_gives_the_library_alone_and_the_same_fingerprint():
    plain = loaded(T5, engine="tokenizers")
    assert plain.engine == "tokenizers" and plain.fingerprint == loaded(T5).fingerprint
