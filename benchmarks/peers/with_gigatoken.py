"""Usage: with_gigatoken.py CORPUS TOKENIZER OUT

The fastest peer: gigatoken's own file reader on all cores, and the ids in the narrowest type that holds them.
It packs nothing and checks nothing.
"""

import sys
from pathlib import Path

import awkward as ak
import numpy as np
from gigatoken import JsonlFileSource, Tokenizer

corpus, folder, out = map(Path, sys.argv[1:])
tokenizer = Tokenizer(folder / "tokenizer.json")
dtype = np.uint16 if tokenizer.vocab_size <= 2**16 else np.uint32
out.mkdir()
for path in sorted(corpus.glob("*.jsonl")):
    ids = ak.to_numpy(ak.flatten(tokenizer.encode_files(JsonlFileSource([path]))))
    ids.astype(dtype, copy=False).tofile(out / f"{path.stem}.bin")
