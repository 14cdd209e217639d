"""The files beside a tokenizer.json, which AutoTokenizer follows."""

import json
import shutil

import pytest

from raypack.config.schema import TokenizerConfig
from raypack.errors import ConfigError
from raypack.tokenize import load_tokenizer
from tests.tokenize.support import BERT, GPT2, ROBERTA, SMOL, Stage, loaded, needs_transformers
from tests.tokenize.templates import CHATML, write_tokenizer

TEXTS = ["Hello</s>ok <new> a<extra>", " ok\n<|im_start|>yes"]


def with_settings(folder, base, **settings):
    if base == "pieces":
        spec = json.loads((write_tokenizer(folder, CHATML, "pieces") / "tokenizer.json").read_text())
        steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        spec |= {"pre_tokenizer": None, "normalizer": {"type": "Sequence", "normalizers": steps}}
        (folder / "tokenizer.json").write_text(json.dumps(spec))
    else:
        (folder / "tokenizer.json").write_bytes(loaded(base).files["tokenizer.json"])
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@needs_transformers
@pytest.mark.parametrize(
    ("base", "kind", "settings"),
    [
        *(("pieces", "Llama", own) for own in ({"legacy": False}, {"legacy": True}, {}, {"add_prefix_space": False})),
        (ROBERTA, "Roberta", {"add_prefix_space": True}),
        (GPT2, "GPT2", {"add_prefix_space": True}),
        (GPT2, "PreTrained", {"add_prefix_space": True}),
        (BERT, "Bert", {"do_lower_case": False}),
        (GPT2, "GPT2", {"added_tokens_decoder": {"50257": {"content": "<new>", "lstrip": True, "special": False}}}),
        (GPT2, "GPT2", {"additional_special_tokens": ["<extra>"]}),
    ],
    ids=str,
)
def test_ids_equal_auto_tokenizers(tmp_path, base, kind, settings):
    from transformers import AutoTokenizer

    with_settings(tmp_path, base, tokenizer_class=f"{kind}TokenizerFast", **settings)
    stage = Stage(tokenizer={"name": tmp_path, "special_text": "token"}, fields={"text": {"bos": False, "eos": False}})
    expected = AutoTokenizer.from_pretrained(tmp_path)(TEXTS, add_special_tokens=False)["input_ids"]
    assert stage(text=TEXTS).tokens["text"].tolist() == expected


@needs_transformers
@pytest.mark.parametrize("legacy", [False, True])
def test_a_target_has_its_own_language_and_is_trained_on_it(tmp_path, legacy):
    from transformers import AutoTokenizer, NllbTokenizer

    vocab = {token: i for i, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b"])}
    NllbTokenizer(vocab, [], tgt_lang="deu_Latn", legacy_behaviour=legacy).save_pretrained(tmp_path)
    for keys in ({}, {"src_lang": "fra_Latn", "tgt_lang": "ita_Latn"}):
        fields = {"en": {"role": "encoder"}, "de": {"role": "decoder"}}
        stage = Stage(tokenizer={"name": tmp_path, **keys}, fields=fields, layout={"mode": "pad"})
        tokens, theirs = (
            stage(en=["a"], de=["b"]).tokens,
            AutoTokenizer.from_pretrained(tmp_path, **keys)("a", text_target="b"),
        )
        assert tokens["en"].tolist() + tokens["de"].tolist() == [theirs["input_ids"], theirs["labels"]]
        assert stage.fields["de"].untrained_head() == 0


def test_a_template_for_tools_is_found_in_its_folder(tmp_path):
    with_settings(tmp_path, SMOL)
    (tmp_path / "chat_template.jinja").write_text(CHATML)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0].name }}" + CHATML)
    stage = Stage(tokenizer=tmp_path, fields={"chat": {"kind": "chat", "tools": "tools"}})
    examples = stage(chat=[[{"role": "assistant", "content": "a"}]], tools=[[{"name": "oven"}]])
    assert stage.decode("chat", examples.tokens["chat"][0]).startswith("oven<|im_start|>")


@pytest.mark.parametrize("file", ["tekken.json", "tiktoken.model", "qwen.tiktoken"])
def test_tiktoken_and_tekken_files_are_named(tmp_path, file):
    (tmp_path / file).write_text("{}")
    for name in (tmp_path, tmp_path / file):
        with pytest.raises(ConfigError, match="tiktoken or tekken"):
            load_tokenizer(TokenizerConfig(name=name))


@pytest.mark.parametrize("keeps_listing", [False, True])
def test_a_partial_cache_never_changes_the_eos_in_silence(tmp_path, monkeypatch, keeps_listing):
    from huggingface_hub import constants

    name, expected = "models--" + SMOL.replace("/", "--"), loaded(SMOL)
    shutil.copytree(
        f"{constants.HF_HUB_CACHE}/{name}", tmp_path / name, ignore=shutil.ignore_patterns("*.safetensors", "blobs")
    )
    if not keeps_listing:
        shutil.rmtree(tmp_path / name / "trees", ignore_errors=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_tokenizer(TokenizerConfig(name=SMOL)) == expected
    next(tmp_path.rglob("tokenizer_config.json")).unlink()
    with pytest.raises(ConfigError, match="cannot be read from the hub"):
        load_tokenizer(TokenizerConfig(name=SMOL))
