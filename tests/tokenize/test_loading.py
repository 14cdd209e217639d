import io
import json
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest

from raypack.config.schema import TokenizerConfig
from raypack.errors import ConfigError
from raypack.tokenize import Tokenizer, load_tokenizer
from tests.tokenize.support import BERT, GPT2, ROBERTA, SMOL, T5, Stage, loaded, needs_transformers, records_of


def save(tokenizer, folder):
    for name, data in tokenizer.files.items():
        (folder / name).write_bytes(data)
    return folder


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        (GPT2, {"bos": 50256, "eos": 50256}),
        (SMOL, {"pad": 2, "bos": 1, "eos": 2, "unk": 0}),
        (ROBERTA, {"pad": 1, "bos": 0, "eos": 2, "unk": 3}),
        (T5, {"pad": 0, "eos": 1, "unk": 2}),
        (BERT, {"pad": 0, "bos": 101, "eos": 102, "unk": 100}),
    ],
)
def test_special_tokens_are_found_even_where_the_files_do_not_name_them(name, roles):
    assert loaded(name).roles == roles


def test_a_folder_and_its_tokenizer_json_are_the_same_tokenizer(tmp_path):
    save(loaded(T5), tmp_path)
    for name in (tmp_path, tmp_path / "tokenizer.json"):
        assert load_tokenizer(TokenizerConfig(name=name)).fingerprint == loaded(T5).fingerprint


@needs_transformers
def test_transformers_loads_the_saved_files(tmp_path):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(save(loaded(GPT2), tmp_path))
    assert (theirs.encode("Hello world"), theirs.eos_token_id) == ([15496, 995], 50256)


def test_a_description_and_the_files_restore_it():
    restored = Tokenizer.restore(json.loads(json.dumps(loaded(ROBERTA).describe())), loaded(ROBERTA).files)
    assert restored == loaded(ROBERTA)
    assert restored.decode([0, 31414, 2, 70000, -100]) == "<s>Hello</s><70000><-100>"


def test_the_fingerprint_follows_the_ids_and_not_the_engine():
    others = [loaded(T5), loaded(T5, special_text="token"), loaded(T5, eos_token="<pad>"), loaded(BERT)]
    assert len({tokenizer.fingerprint for tokenizer in others}) == 4
    assert replace(loaded(GPT2), engine="tokenizers", name="copy").fingerprint == loaded(GPT2).fingerprint


def test_a_worker_needs_only_the_pickle_and_imports_nothing_heavy():
    script = """
import pickle, sys
from raypack.tokenize import tokenize
print(tokenize(*pickle.load(sys.stdin.buffer)).tokens["text"].tolist())
print([name for name in ("torch", "transformers", "ray", "huggingface_hub", "jinja2", "pandas") if name in sys.modules])
"""
    stage = Stage(tokenizer=GPT2)
    sent = pickle.dumps((records_of(stage.config, {"text": ["Hello world", None]}), stage.tokenizing))
    result = subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True, check=True)
    assert result.stdout.decode().splitlines() == ["[[15496, 995, 50256]]", "[]"]


@pytest.mark.parametrize(
    ("file", "name", "message"),
    [
        (None, "absent/tokenizer.json", "was not found"),
        ("vocab.json", ".", "gives no tokenizer.json"),
        ("tokenizer.json", ".", "is not a readable tokenizer"),
        ("spm.model", "spm.model", "is not a SentencePiece model"),
    ],
)
def test_a_wrong_path_or_file_is_named(tmp_path, file, name, message):
    if file:
        (tmp_path / file).write_text("{broken")
    with pytest.raises(ConfigError, match=rf"tokenizer\.name: .*{message}"):
        Stage(tokenizer=tmp_path / name)


def test_a_special_token_outside_the_vocabulary_is_refused():
    with pytest.raises(ConfigError, match=r"tokenizer\.pad_token: '<padding>' is not in the vocabulary"):
        Stage(tokenizer={"name": BERT, "pad_token": "<padding>"})


def test_a_sentencepiece_model_gives_its_librarys_ids(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    lines = ["the tide came in", "the boats went out", "a gull sat on the mast"]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=30, model_type="bpe", minloglevel=2
    )
    (tmp_path / "sea.model").write_bytes(model.getvalue())
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())

    stage = Stage(tokenizer=tmp_path / "sea.model", fields={"text": {"bos": True}})
    examples = stage(text=[*lines, "the Z"])
    assert examples.tokens["text"].tolist() == theirs.encode([*lines, "the Z"], add_bos=True, add_eos=True)
    assert examples.origin.counts.of("text").tokens_unknown == 1
    assert stage.decode("text", examples.tokens["text"][0]) == "<s>the tide came in</s>"

    spelled = Stage(tokenizer={"name": tmp_path / "sea.model", "special_text": "token"})(text=["the</s>tide</s>"])
    assert spelled.tokens["text"].tolist() == [[*theirs.encode("the"), 2, *theirs.encode("tide"), 2]]


def test_a_sentencepiece_chat_has_no_lone_space_after_a_control_token(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the tide came in", "the tide went out"]),
        model_writer=model,
        model_type="word",
        vocab_size=11,
        control_symbols=["[ASK]", "[/ASK]"],
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model.v3").write_bytes(model.getvalue())  # as Mistral names its files
    template = "[ASK] {{ messages[0].content }}[/ASK] {{ messages[1].content }}{{ eos_token }}"
    (tmp_path / "chat.jinja").write_text(template)
    tokenizer = {"name": tmp_path / "tokenizer.model.v3", "chat_template": tmp_path / "chat.jinja"}
    chat = [{"role": "user", "content": "the tide"}, {"role": "assistant", "content": "went out"}]
    (ids,) = Stage(tokenizer=tokenizer, fields={"chat": {"kind": "chat"}})(chat=[chat]).tokens["chat"].tolist()
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).id_to_piece(ids)
    assert pieces == ["[ASK]", "▁the", "▁tide", "[/ASK]", "▁went", "▁out", "</s>"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"vocab.txt": "[CLS]\n[UNK]\ntide\n##s\n"}, "a WordPiece vocabulary"),
        ({"vocab.json": '{"a": 0, "b": 1, "ab": 2}', "merges.txt": "a b\n"}, "half of a BPE tokenizer"),
    ],
)
def test_a_vocabulary_of_subwords_is_named_with_the_way_to_convert_it(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for settings in ({"name": tmp_path}, {"vocab": tmp_path / next(iter(files))}):
        with pytest.raises(ConfigError, match=f"{message}.*save_pretrained"):
            load_tokenizer(TokenizerConfig(**settings))
