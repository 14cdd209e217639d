"""The chat templates that the installed trl ships, each with a byte tokenizer that has its special tokens."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
SPECIAL = re.compile(
    r"<[|｜][^<>\s{}]*>|<[^<>\s{}]*[|｜]>|</?s>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>"
    r"|</?(?:assistant|user|system)>|〈\|EOS\|〉"
)
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Tells it",
            "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}},
        },
    }
]


def say(role, content, **keys):
    return {"role": role, "content": content, **keys}


def call(*cities, content=""):
    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
        for number, city in enumerate(cities)
    ]
    return say("assistant", content, tool_calls=calls)


def result(content, number=0):
    return say("tool", content, name="weather", tool_call_id=f"call0000{number}")


# The assistant's words start with A, and everyone else's with U.
ASK, AGAIN = say("user", "Uone Utwo"), say("user", "Uthree")
ANSWER, LAST = say("assistant", "Aone Atwo"), say("assistant", "Alast.")
CHATS = {
    "single": [ASK, ANSWER],
    "multi": [ASK, ANSWER, AGAIN, LAST],
    "system": [say("system", "Usystem"), ASK, ANSWER, AGAIN, LAST],
    "question last": [ASK, ANSWER, AGAIN],
    "reasoning": [ASK, ANSWER | {"reasoning_content": "Athought"}],
    "reasoning twice": [ASK, ANSWER | {"reasoning_content": "Athought"}, AGAIN, LAST | {"reasoning_content": "Amore"}],
    "inline reasoning": [ASK, say("assistant", "<think>\nAthought\n</think>\n\nAone")],
    "call last": [ASK, call("Acity")],
    "tool": [ASK, call("Acity"), result('Usunny "Uwarm"'), LAST],
    "two calls": [ASK, call("Acity", "Atown"), result("Usunny"), result("Urain", 1), LAST],
    "two rounds": [ASK, call("Acity"), result("Usunny"), call("Atown"), result("Urain"), ANSWER, AGAIN, LAST],
    "words and a call": [ASK, call("Acity", content="Aone"), result("Usunny"), LAST],
}


def write_tokenizer(folder, name):
    source = (FOLDER / f"{name}.jinja").read_text()
    symbols = map(chr, [*range(33, 127), *range(161, 173), *range(174, 256 + 68)])
    special = sorted({"<bos>", "<eos>", *SPECIAL.findall(source)})
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    spec = {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": {symbol: i for i, symbol in enumerate(symbols)}, "merges": []},
        "added_tokens": [
            {"id": i, "content": token, "special": token in special, **flags}
            for i, token in enumerate(special + ADDED, 256)
        ],
        "pre_tokenizer": level,
        "decoder": level,
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    settings = {"bos_token": "<bos>", "eos_token": "<eos>", "chat_template": source}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return {"name": folder, "engine": "tokenizers"}
