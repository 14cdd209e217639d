"""A year of daily appends, the Loader on the result, a state with 1,000 changes, and a Ray Dataset as the input.

python benchmarks/growing.py CORPUS

Each day has one file of the corpus's next 68 documents, and the files of all earlier days are still there.
"""

import json
import logging
import statistics
import sys
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from processes import measure, tokenizer_folder
from timing import medians_in_turns, seconds

import raypack
from raypack.load.stats import LoaderStats

DAYS, DOCUMENTS_A_DAY, CHANGES, RUNS = 365, 68, 1000, 9


def epoch(folder: Path) -> None:
    for _ in raypack.Loader(folder, global_batch_size=8, device="cpu"):
        pass


def appends(corpus: Path, scratch: Path, job: dict[str, Any]) -> None:
    lines = cycle(line for path in sorted(corpus.glob("*.jsonl")) for line in path.read_bytes().splitlines(True))
    (scratch / "days").mkdir()
    config, times = raypack.Config(**job, input=scratch / "days", output={"path": scratch / "grown"}), []
    for day in range(DAYS):
        (scratch / f"days/{day:03}.jsonl").write_bytes(b"".join(islice(lines, DOCUMENTS_A_DAY)))
        if day in (1, DAYS - 1):
            (scratch / "job.json").write_text(config.model_dump_json(exclude_unset=True))
            times.append(
                measure(sys.executable, "-P", "-m", "raypack", "run", scratch / "job.json", "--append").seconds
            )
        else:
            raypack.run(config, append=True)
    print(f"The second append: {times[0]:.2f} s. The {DAYS}th: {times[1]:.2f} s, {times[1] / times[0]:.2f}x")
    raypack.run(raypack.Config(**job, input=scratch / "days", output={"path": scratch / "whole"}))
    raypack.run(raypack.Config(**job, input=scratch / "days", chunk_mb=0.3, output={"path": scratch / "small"}))
    grown, whole, small = medians_in_turns(
        [partial(epoch, scratch / name) for name in ("grown", "whole", "small")], RUNS
    )
    print(f"An epoch: {grown:.2f} s; of one commit: {whole:.2f} s; of one with shards as small: {small:.2f} s")

    def without_stats() -> None:
        with mock.patch.object(LoaderStats, "add_batch", lambda *_: None):
            epoch(scratch / "whole")

    pairs = [(seconds(partial(epoch, scratch / "whole")), seconds(without_stats)) for _ in range(10 * RUNS)]
    print(
        f"With loader.stats an epoch takes {statistics.median(counted / bare for counted, bare in pairs):.3f}x as long"
    )


def changes(scratch: Path) -> None:
    mixture = raypack.Mixture(sources={name: scratch / name for name in ("whole", "small")})
    loader = raypack.Loader(mixture, global_batch_size=2, device="cpu")
    for step, _ in enumerate(islice(loader, CHANGES)):
        loader.set_weights({"whole": 1 + step / 7, "small": 50})
    state, resumed = json.dumps(loader.state_dict()), raypack.Loader(mixture, global_batch_size=2, device="cpu")
    taken = seconds(lambda: resumed.load_state_dict(json.loads(state)))
    print(f"A state with {CHANGES:,} changes: {len(state) / 1e3:.0f} kB, and {taken:.2f} s to resume")


def documents(count: int) -> Any:
    """Made-up documents of 4 kB, in blocks of 8 MB."""
    import ray.data

    def written(batch: dict[str, Any]) -> dict[str, Any]:
        return {"text": [f"Document {number} tells of a river. " * 128 for number in batch["id"]]}

    return ray.data.range(count, override_num_blocks=count // 2000).map_batches(written)


def from_ray(scratch: Path, job: dict[str, Any]) -> None:
    for count in (20_000, 200_000):
        config = json.dumps(job | {"output": {"path": str(scratch / f"ray-{count}")}, "runner": "ray"})
        done = measure(sys.executable, __file__, config, count, environment={"RAY_ADDRESS": "local"})
        print(f"A Ray Dataset of {count:,} documents: {done.seconds:.0f} s, driver at {done.driver_mb:.0f} MB")


def main(corpus: Path) -> None:
    torch.set_num_threads(1)
    logging.getLogger("raypack").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        job = {"tokenizer": str(tokenizer_folder("openai-community/gpt2", scratch)), "runner": "local"}
        appends(corpus, scratch, job)
        changes(scratch)
        from_ray(scratch, job)


if __name__ == "__main__" and len(sys.argv) == 3:
    settings = json.loads(sys.argv[1]) | {"input": {"ray": partial(documents, int(sys.argv[2]))}}
    raypack.run(raypack.Config(**settings))
elif __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
