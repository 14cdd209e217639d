"""On a real corpus: every document comes back token for token, and all runners write the same bytes, on any CPUs.

python benchmarks/exactness.py CORPUS
"""

import json
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import xxhash
from processes import raypack_run, tokenizer_folder
from tokenizers import Tokenizer


def stored_documents(folder: Path) -> list[np.ndarray]:
    pieces = defaultdict(list)
    table = pq.read_table(folder)
    columns = (table[name].to_numpy() for name in ("input_ids", "seq_lengths", "example_ids", "example_offsets"))
    for ids, lengths, examples, offsets in zip(*columns, strict=True):
        for piece, example, offset in zip(np.split(ids, lengths.cumsum()[:-1]), examples, offsets, strict=True):
            pieces[example].append((offset, piece))
    return [np.concatenate([piece for _, piece in sorted(pieces[key], key=lambda p: p[0])]) for key in sorted(pieces)]


def main(corpus: Path) -> None:
    cpus = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))[:2]]
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        tokenizer = tokenizer_folder("openai-community/gpt2", scratch)
        shards = []
        for runner, count in (("ray", 1), ("ray", 2), ("local", 1), ("processes", 2)):
            out = scratch / f"{runner}-{count}"
            settings = {"input": {"paths": str(corpus)}, "tokenizer": str(tokenizer), "runner": runner}
            raypack_run(settings, out, ",".join(cpus[:count]))
            shards.append({path.name: xxhash.xxh3_128_digest(path.read_bytes()) for path in out.glob("part-*")})
        alike = all(own == shards[0] for own in shards)
        print(f"{len(shards[0])} shards; the same bytes on Ray with 1 and 2 CPUs, and without Ray: {alike}", flush=True)

        reference = Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
        reference.encode_special_tokens = True
        expected = [
            np.array([*encoding.ids, reference.token_to_id("<|endoftext|>")], np.int32)
            for path in sorted(corpus.glob("*.jsonl"))
            for texts in [[json.loads(line)["text"] for line in path.read_bytes().splitlines()]]
            for start in range(0, len(texts), 100)
            for encoding in reference.encode_batch_fast(texts[start : start + 100])
        ]
        same = sum(np.array_equal(ours, theirs) for ours, theirs in zip(stored_documents(out), expected, strict=True))
        print(f"{same:,} of {len(expected):,} documents equal the ids from tokenizers")
    sys.exit(same != len(expected) or not alike)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve()) if len(sys.argv) == 2 else sys.exit(__doc__)
