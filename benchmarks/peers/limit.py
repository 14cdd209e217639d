"""Usage: limit.py CORPUS TOKENIZER PROCESSES

The speed limit: bare processes that parse the JSON and call gigatoken, and keep nothing.
"""

import multiprocessing
import sys
from pathlib import Path

import awkward as ak
import gigatoken
import pyarrow as pa
import pyarrow.json


def texts(path: Path) -> pa.Array:
    schema = pa.schema([("text", pa.large_string())])
    options = pa.json.ReadOptions(use_threads=False, block_size=2**24), pa.json.ParseOptions(explicit_schema=schema)
    try:
        return pa.json.read_json(path, *options)["text"].combine_chunks()
    except pa.ArrowInvalid:  # pyarrow 27 refuses a line of over a million bytes
        import orjson

        return pa.array([orjson.loads(line)["text"] for line in path.read_bytes().splitlines()], pa.large_string())


def work(paths: list[Path], tokenizer: str) -> int:
    engine = gigatoken.Tokenizer(f"{tokenizer}/tokenizer.json")
    columns = (ak.drop_none(ak.from_arrow(texts(path))) for path in paths)
    return sum(len(engine.encode_batch(column, parallel=False).layout.content) for column in columns)


if __name__ == "__main__":
    files, count = sorted(Path(sys.argv[1]).glob("*.jsonl")), int(sys.argv[3])
    with multiprocessing.Pool(count) as pool:
        print("tokens:", sum(pool.starmap(work, [(files[start::count], sys.argv[2]) for start in range(count)])))
