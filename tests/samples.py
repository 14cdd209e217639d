"""Small seeded inputs, and plain ways to read what a job wrote."""

import json
import os
import random
import re
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq
import yaml

import raypack
from tests.store.format_1 import rewrite_as_format_1

ROOT = Path(__file__).parent.parent
WORDS = ["the", "river", "Straße", "雪", "42", "carried", "stones,", "\n", "naïve", "🙂", "<|endoftext|>", "past", "  "]


def documents(count, seed=0, longest=120):
    rng = random.Random(seed)
    return [f"{number} " + " ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for number in range(count)]


def id_lists(count, seed=0, longest=30, vocabulary=90):
    rng = random.Random(seed)
    return [[rng.randrange(vocabulary) for _ in range(rng.randint(2, longest))] for _ in range(count)]


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def write_jsonl(path, records):
    path.write_bytes(jsonl(records))
    return str(path)


def text_job(folder, tokenizer, texts, **settings):
    """Settings for texts in one file, cut into several chunks."""
    source = write_jsonl(folder / "in.jsonl", [{"text": text} for text in texts])
    base = {"input": {"paths": source}, "tokenizer": {"name": tokenizer}, "layout": {"length": 128}, "chunk_mb": 0.02}
    return base | {"output": {"path": str(folder / "out")}} | settings


def ids_job(folder, examples, **settings):
    """The same for lists of ids, which need no tokenizer."""
    source = write_jsonl(folder / "in.jsonl", [{"ids": ids} for ids in examples])
    base = {"input": {"paths": source}, "fields": {"ids": {"kind": "tokens"}}, "layout": {"length": 32}}
    return base | {"output": {"path": str(folder / "out")}, "chunk_mb": 0.002} | settings


# With these keys off, the driver has no reason to read a chunk ahead.
ONLY_IDS = {"ids": {"kind": "tokens", "labels": None, "loss_mask": None, "attention_mask": None, "seq_lengths": None}}


def run(settings, **options):
    """In this process unless the settings say otherwise, even where another test has started the cluster."""
    return raypack.run(raypack.Config(**{"runner": "local"} | settings), **options)


def run_as_format_1(settings):
    run(settings)
    return rewrite_as_format_1(settings["output"]["path"])


def shard_bytes(folder):
    return {path.name: path.read_bytes() for path in sorted(Path(folder).glob("part-*.parquet"))}


def stored_rows(folder):
    return pq.read_table(folder).to_pylist()


def examples_of(rows, prefix=""):
    """Whole examples from compact rows, by id in order."""
    pieces = defaultdict(list)
    for row in rows:
        start = 0
        offsets = row.get(prefix + "example_offsets") or [0] * len(row["example_ids"])
        for example, offset, length in zip(row["example_ids"], offsets, row[prefix + "seq_lengths"], strict=True):
            pieces[example].append((offset, row[prefix + "input_ids"][start : start + length]))
            start += length
    return {example: [id_ for _, ids in sorted(pieces[example]) for id_ in ids] for example in sorted(pieces)}


def code_blocks(page):
    """A Markdown page's, each with its language."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def save(folder, settings):
    path = folder / "job.yaml"
    path.write_text(yaml.safe_dump(settings, sort_keys=False))
    return str(path)


def start_command(*arguments, environment=None, prefix=(), **options):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")} | (environment or {})
    line = [*prefix, sys.executable, "-m", "raypack", *map(str, arguments)]
    return subprocess.Popen(line, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def command(*arguments, **options):
    """`raypack` in a process of its own. Gives the exit status, standard output and standard error."""
    with start_command(*arguments, **options) as process:
        try:
            out, err = process.communicate(timeout=240)
        finally:
            process.kill()
    return process.returncode, out, err
