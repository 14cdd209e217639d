from collections import Counter

import pytest

from raypack.config.schema import Config, TokenizerConfig
from raypack.errors import ConfigError, InputError
from raypack.tokenize import count_tokens, vocabularies_to_build, write_vocabulary
from raypack.tokenize.engines.vocabulary import read_tokens, split, write_tokens
from raypack.tokenize.strings import strings
from tests.tokenize.support import GPT2, Stage, records_of

SPECIALS = ["<pad>", "<bos>", "<eos>", "<unk>"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "vocab.txt"


def build(columns, **settings):
    config = Config(**settings)
    counters = count_tokens(records_of(config, columns), config)
    for file, section in vocabularies_to_build(config).items():
        write_vocabulary(file, counters[file], section)
    return Stage(**settings)


def given(tmp_path, content, **settings):
    (tmp_path / "vocab.txt").write_bytes(content)
    return Stage(tokenizer={"vocab": tmp_path / "vocab.txt", **settings})


@pytest.mark.parametrize(
    ("rule", "text", "tokens"),
    [
        ("whitespace", "  a\tbc \u3000d\n", ["a", "bc", "d"]),
        ("chars", "a ü日🦀", ["a", " ", "ü", "日", "🦀"]),
        ("smiles", "Cl[C@@H](Br)N->[Pt]", ["Cl", "[C@@H]", "(", "Br", ")", "N", "->", "[Pt]"]),
        ("smiles", "C%12Sc\\[ ", ["C", "%12", "S", "c", "\\", "[", " "]),
        (r"regex:(?i)([a-z])+|\d*", "Ab, 12", ["Ab", ",", "12"]),
    ],
)
def test_splitting_rules(rule, text, tokens):
    found, offsets = split(strings(["skipped", text, "", text])[1:], rule)
    assert found.to_pylist() == tokens * 2
    assert offsets.tolist() == [0, len(tokens), len(tokens), 2 * len(tokens)]


@pytest.mark.parametrize("rule", ["smiles", "chars"])
def test_text_survives_building_tokenizing_and_decoding(path, rule):
    texts = ["F/C=C\\F", "[Na+].[Cl-]", "c1cc%10ccc1<-[Fe]", "C ( O ) Cl"]
    texts += ['a\r\n"\t\u2028\x85\ufeff\0 '] * (rule == "chars")
    stage = build({"text": texts}, tokenizer={"vocab": path, "split": rule})
    examples = stage(text=texts)
    assert [stage.decode("text", ids) for ids in examples.tokens["text"].tolist()] == [f"<bos>{t}<eos>" for t in texts]
    assert examples.origin.counts.of("text").tokens_unknown == 0


def test_any_token_survives_the_file():
    tokens = ["\ufeffa", " ", "\n", "\r", "\\n", '"\\n"', '"\\"\\\\n\\""', '"', '""', '"a"', "a\r"]
    assert read_tokens(write_tokens(tokens)) == tokens


def test_a_built_vocabulary_is_in_order_of_count_then_spelling(path):
    stage = build({"text": ["b a c b", "c d <unk> <unk> a c", None]}, tokenizer={"vocab": path, "min_count": 2})
    assert path.read_text().split() == [*SPECIALS, "c", "a", "b"]
    assert [file.name for file in path.parent.iterdir()] == ["vocab.txt"]
    examples = stage(text=["a d c <eos>"])
    assert examples.tokens["text"].tolist() == [[1, 5, 3, 4, 3, 2]]
    assert examples.origin.counts.of("text").tokens_unknown == 2


def test_max_size_counts_the_special_tokens(path):
    assert write_vocabulary(str(path), Counter(b=1, a=1, c=2), TokenizerConfig(vocab=path, max_size=6)) == 6
    assert path.read_text().split() == [*SPECIALS, "c", "a"]


def test_fields_that_share_a_file_are_counted_together(path):
    fields = {"en": {}, "de": {"template": "x {de}"}, "fr": {"tokenizer": {"vocab": path.with_name("fr.txt")}}}
    build({"en": ["a b"], "de": ["b"], "fr": ["c"]}, tokenizer={"vocab": path}, fields=fields)
    assert path.read_text().split() == [*SPECIALS, "b", "a", "x"]
    assert path.with_name("fr.txt").read_text().split() == [*SPECIALS, "c"]


def test_special_tokens_go_where_their_ids_say(path):
    settings = {"vocab": path, "unk_token": "UNK", "unk_id": 0, "eos_token": "END", "eos_id": 3, "pad_id": 3}
    stage = build({"text": ["a a b"]}, tokenizer=settings)
    assert path.read_text().split() == ["UNK", "<bos>", "a", "END", "b"]
    assert (stage(text=["b z"]).tokens["text"].tolist(), stage.fields["text"].pad_id) == ([[1, 4, 0, 3]], 3)


@pytest.mark.parametrize(
    ("content", "settings", "ids"),
    [
        (b"a\nb\n", {}, [3, 0, 1, 5, 4]),
        (b"\xef\xbb\xbfa\r\nb", {}, [3, 0, 1, 5, 4]),
        (b"a\nb\n", {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}, [1, 4, 5, 3, 2]),
        (b"<unk>\n<s>\n</s>\na\nb\n", {}, [1, 3, 4, 0, 2]),
        (b"<go>\n<stop>\na\nb\n", {"bos_id": 0, "eos_token": "<stop>"}, [0, 2, 3, 5, 1]),
    ],
)
def test_a_files_special_tokens_are_found_or_added(tmp_path, content, settings, ids):
    assert given(tmp_path, content, **settings)(text=["a b c"]).tokens["text"].tolist() == [ids]


def test_special_text_token_finds_them_inside_a_word(tmp_path):
    stage = given(tmp_path, b"a\n", split="chars", special_text="token")
    assert stage(text=["a<pad><pad>a<eos>", "<bos>a"]).tokens["text"].tolist() == [[2, 0, 1, 1, 0, 3], [2, 0, 3]]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (b"a\nb\na\n", {}, "line 3: 'a' is also on line 1"),
        (b"a\n\xff\n", {}, "line 2: a vocabulary must be UTF-8"),
        (b"", {}, "is empty"),
        (b"a\n<pad>\n", {"pad_id": 0}, "pad_id is 0, but '<pad>' has id 1"),
        (b"a\n", {"split": {"regex": "("}}, r"tokenizer\.split\.regex"),
        (b"a\n", {"engine": "gigatoken"}, "cannot run a vocabulary"),
    ],
)
def test_a_faulty_vocabulary_is_refused(tmp_path, content, settings, message):
    with pytest.raises(ConfigError, match=message):
        given(tmp_path, content, **settings)


def test_a_missing_file_names_the_command_that_builds_it(path):
    with pytest.raises(ConfigError, match="raypack vocab"):
        Stage(tokenizer={"vocab": path})


def test_building_refuses_what_would_give_no_vocabulary(path):
    with pytest.raises(ConfigError, match="no text field uses a vocabulary"):
        vocabularies_to_build(Config(tokenizer=GPT2))
    with pytest.raises(InputError, match="min_count"):
        build({"text": ["a"]}, tokenizer={"vocab": path, "min_count": 2})
    with pytest.raises(ConfigError, match="with other settings"):
        build(
            {"a": ["a"], "b": ["b"]},
            tokenizer={"vocab": path},
            fields={"a": {}, "b": {"tokenizer": {"vocab": path, "max_size": 9}}},
        )
    assert not path.exists()
