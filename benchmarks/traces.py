"""Chats with reasoning, which need an example for each turn: this tree's rate and rows against another commit's.

python benchmarks/traces.py COMMIT

The rate is that of Qwen3's template, in chats for each CPU second, without the start of the tokenizer. The rows are
compared as texts and trained spans, for chats with and without tools, on every template that TRL ships.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

SENTENCE = "the river carried nine stones past a mill and then turned west so we add both numbers"
WORDS = SENTENCE.split()
ROOT = Path(__file__).parent.parent
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # it has the special tokens of Qwen3's template
TEMPLATES = Path(str(distribution("trl").locate_file("trl/chat_templates")))


def chat(chance: random.Random, turns: int, tools: bool = False, inline: bool = False) -> list[dict[str, Any]]:
    def words(count: int) -> str:
        return " ".join(chance.choices(WORDS, k=count)) + "."

    messages: list[dict[str, Any]] = []
    for turn in range(turns):
        messages.append({"role": "user", "content": words(30)})
        if tools and turn % 2:
            call = {"id": "call12345", "type": "function", "function": {"name": "add", "arguments": {"a": turn}}}
            messages.append({"role": "assistant", "content": "", "reasoning_content": words(9), "tool_calls": [call]})
            messages.append({"role": "tool", "name": "add", "tool_call_id": "call12345", "content": words(5)})
        thought, answer = words(100), words(40)
        said = {"content": f"<think>\n{thought}\n</think>\n\n{answer}"} if inline else {"content": answer}
        messages.append({"role": "assistant"} | said | ({} if inline else {"reasoning_content": thought}))
    return messages


def rate(turns: int, chats: int, folder: Path) -> float:
    import raypack

    def seconds(count: int) -> float:
        chance = random.Random(0)
        (folder / "in.jsonl").write_text("\n".join(json.dumps({"messages": chat(chance, turns)}) for _ in range(count)))
        tokenizer = {"name": TOKENIZER, "chat_template": TEMPLATES / "qwen3.jinja"}
        job = {"input": folder / "in.jsonl", "tokenizer": tokenizer, "layout": {"length": 8192}, "runner": "local"}
        config = raypack.Config(
            **job, fields={"messages": {"kind": "chat", "turns": "separate"}}, output={"path": folder / "out"}
        )
        started = time.process_time()
        raypack.run(config, overwrite=True)
        return time.process_time() - started

    seconds(1)
    return (chats - 1) / (seconds(chats) - seconds(1))


def renderings() -> dict[str, Any]:
    import re
    from dataclasses import replace

    from raypack.config import FieldConfig, TokenizerConfig
    from raypack.tokenize.chat.messages import BadChat, Chat
    from raypack.tokenize.chat.render import Renderer
    from raypack.tokenize.load import load_tokenizer

    base, chance, found = load_tokenizer(TokenizerConfig(name=TOKENIZER), "tokenizer"), random.Random(0), {}
    chats = [
        chat(chance, turns, tools, inline) for turns in (1, 4) for tools in (False, True) for inline in (False, True)
    ]
    chats += [
        [{"role": "system", "content": "Be brief."}, *chats[4]],
        [chats[4][0], {"role": "assistant", "content": " Yes \n"}] * 3,
    ]
    for path in sorted(TEMPLATES.glob("*.jinja")):
        source = path.read_text()
        tokens = dict.fromkeys(
            re.findall(r"<[|\uff5c][^<>\s]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?INST\]|</s>", source), 0
        )
        tokenizer = replace(
            base, chat_templates={"default": source}, special_tokens=base.special_tokens | tokens, stop_tokens=()
        )
        tokenizer = replace(tokenizer, template_tokens=base.template_tokens | {"bos_token": "<|endoftext|>"})
        renderer = Renderer("messages", FieldConfig(kind="chat", turns="separate"), tokenizer)
        for number, messages in enumerate(chats):
            try:
                made: Any = [example[:2] for example in renderer.render(Chat([], messages, None, {}), lambda *_: None)]
            except BadChat as error:
                made = str(error)
            found[f"{path.stem} {number}"] = made
    return found


def measured(tree: Path | str) -> dict[str, Any]:
    done = subprocess.run(
        [sys.executable, __file__], env=os.environ | {"PYTHONPATH": str(tree)}, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


def main(commit: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "-C", ROOT, "archive", commit, "raypack"], stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        before, now = measured(folder), measured(ROOT)
    for turns in ("6", "24"):
        rates = before["rates"][turns], now["rates"][turns]
        print(
            f"{turns} turns: {rates[0]:.1f} chats a CPU second before, {rates[1]:.1f} now, {rates[1] / rates[0]:.1f}x"
        )
    other = [key for key, made in now["rows"].items() if made != before["rows"][key]]
    rendered = sum(not isinstance(made, str) for made in now["rows"].values())
    print(f"{len(other)} of {len(now['rows'])} pairs of a template and a chat differ ({rendered} render): {other}")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            rates = {turns: rate(turns, count, Path(scratch)) for turns, count in {6: 1500, 24: 200}.items()}
        print(json.dumps({"rates": rates, "rows": renderings()}))
