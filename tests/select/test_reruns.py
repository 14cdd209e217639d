"""Over random edits, kills and reruns, a job either refuses or ends with the rows of a fresh run."""

import random
from collections import Counter
from contextlib import suppress
from pathlib import Path

from raypack.errors import DatasetError, InputError
from tests.samples import run, shard_bytes, write_jsonl
from tests.select.jobs import Killed, after_chunks, job, kill

SEEDS = 12
RECORDS, VALUES = 40, range(100, 125)  # so that many records are copies


class World:
    """An input, and a map whose rules change while its code does not."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.name, self.values, self.rules = f"out-{seed}", rng.choices(VALUES, k=RECORDS), {}
        self.source = {"map": self.clean} if seed % 4 else {}
        self.dedup, self.validation = seed % 3 > 0, rng.choice([0, 0.3])
        self.save()

    def clean(self, record):
        value = record["ids"][0]
        answers = {"drop": None, "change": {"ids": [value + 1, 1]}, "list": [record, {"ids": [value, 2]}]}
        return answers.get(self.rules.get(record["line"]), record)

    def save(self):
        write_jsonl(
            Path("in.jsonl"), [{"ids": [value, 1], "line": 10 + line} for line, value in enumerate(self.values)]
        )

    def edit_input(self):
        self.values[self.rng.randrange(RECORDS)] = self.rng.choice(VALUES)  # the size stays
        self.save()

    def edit_map(self):
        self.rules[10 + self.rng.randrange(RECORDS)] = self.rng.choice(["drop", "change", "list", None])

    def lose_a_chunk(self):
        """As when chunks finish out of order, or a shard is damaged."""
        if found := sorted([*Path().glob(f"{self.name}*/_progress/*"), *Path().glob(f"{self.name}*/part-*")]):
            self.rng.choice(found).unlink()

    def run(self, name, overwrite=False):
        output = {"path": name, "validation": self.validation}
        counts = run(job(source=self.source, dedup=self.dedup, output=output), overwrite=overwrite)["counts"]
        return counts, shard_bytes(name), shard_bytes(f"{name}-validation")


def test_a_job_refuses_or_ends_as_a_fresh_one(place):
    outcomes = Counter()
    for seed in range(SEEDS):
        world = World(seed)
        rng, edits, overwrite = world.rng, [world.edit_input, world.edit_map, world.save, world.lose_a_chunk], False
        for step in range(4):
            # The job is killed after some chunks, or its file is edited under it.
            with (
                suppress(Killed, DatasetError, InputError),
                after_chunks(rng.randint(1, 6), rng.choice([kill, kill, edits[0]])),
            ):
                world.run(world.name, overwrite)
            for edit in rng.choices(edits, k=rng.randint(0, 2)):
                edit()
            try:
                result = world.run(world.name)
            except DatasetError as refusal:
                assert "another job" in str(refusal), (seed, step)
                outcomes["refused"] += 1
            else:
                assert result == world.run(f"fresh-{seed}-{step}"), (seed, step)
                outcomes["ended"] += 1
            overwrite = True
    assert min(outcomes["refused"], outcomes["ended"]) >= SEEDS // 2
