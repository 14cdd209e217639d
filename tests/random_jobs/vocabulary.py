"""Tiny tokenizers whose ids can be read off a list, and a chat template."""

import json

WORDS = ["river", "stone", "past", "of", "Straße", "naïve", "雪", "река", "نهر", "नदी", "🙂", "a,b", "it's"]
ROLES = ["system", "user", "assistant"]
SENTINELS = [f"<extra_id_{number}>" for number in range(24)]
INFILL = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
SPECIAL = ["<pad>", "<bos>", "<eos>", "<unk>", "<mask>", *INFILL, *SENTINELS]
TOKENS = list(dict.fromkeys([*SPECIAL, *WORDS, *ROLES, "then", " ", *"".join([*WORDS, "then"])]))
IDS = {token: number for number, token in enumerate(TOKENS)}
PAD, BOS, EOS, UNKNOWN, MASK = range(5)
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def save_tokenizer(kind, folder):
    """Writes a tokenizer's files, and gives its section of a job.

    `words` and `chars` are vocabularies. `bare` is a tokenizer.json that adds no markers, and `marked` is one that
    adds them as BERT's does.
    """
    if kind in ("words", "chars"):
        (folder / "vocab.json").write_text(json.dumps(IDS))
        return {"vocab": str(folder / "vocab.json"), "split": "whitespace" if kind == "words" else "chars"}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": IDS[token], "content": token, **flags} for token in SPECIAL],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "cls": ["<bos>", BOS], "sep": ["<eos>", EOS]},
        "model": {"type": "WordLevel", "vocab": IDS, "unk_token": "<unk>"},
    }
    if kind == "bare":
        definition["post_processor"] = None
    (folder / f"{kind}.json").write_text(json.dumps(definition))
    return {"name": str(folder / f"{kind}.json"), "bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}


def encode(text, section):
    return [IDS[token] for token in (text if section.get("split") == "chars" else text.split())]


def adds_bos(section):
    return not section.get("name", "").endswith("bare.json")
