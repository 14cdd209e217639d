"""The memory of a Loader over raw text, epoch after epoch: the trainer's, the coordinator's and the workers'.

python benchmarks/stream_memory.py FILE...
"""

import contextlib
import sys
from collections import Counter

import psutil

import raypack

EPOCHS = 30


def private_megabytes() -> Counter[str]:
    """Without the object store, which all share and whose size is fixed."""
    sizes, own = Counter[str](), psutil.Process()
    for process in [own, *own.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            title, memory = "".join(process.cmdline()[:1]), process.memory_info()
            kind = "coordinator" if "Coordinator" in title else "workers" if title.startswith("ray::") else "Ray's own"
            sizes["trainer" if process == own else kind] += (memory.rss - memory.shared) // 10**6
    return sizes


def main(paths: list[str]) -> None:
    loader = raypack.Loader(
        raypack.Config(input={"paths": paths}, tokenizer="openai-community/gpt2"), global_batch_size=64
    )
    for epoch in range(1, EPOCHS + 1):
        steps = sum(1 for _ in loader)
        if epoch in (1, 2) or epoch % 5 == 0:
            print(f"After epoch {epoch}, of {steps} steps, in MB: {dict(private_megabytes())}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
