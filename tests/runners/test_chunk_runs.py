import os
from collections import Counter
from functools import partial
from itertools import pairwise

import pytest

from raypack.job.stages import Stage
from raypack.runners.ray import runner as ray_runner
from raypack.runners.ray.runner import MOST_CHUNKS, run_edges
from raypack.runners.ray.session import quiet_ray


@pytest.mark.parametrize(("chunks", "cpus"), [(1, 8), (1000, 2), (150_000, 1000), (150_000, 10_000)])
def test_runs_cover_the_chunks_and_are_short_at_both_ends(chunks, cpus):
    sizes = [stop - start for start, stop in pairwise(run_edges([1] * chunks, cpus))]
    assert sum(sizes) == chunks and min(sizes) >= 1 and max(sizes) <= MOST_CHUNKS
    assert set(sizes[:cpus] + sizes[-cpus:]) == {1}
    assert chunks < 100 * cpus or len(sizes) < chunks / 8


def test_a_worker_that_dies_in_a_run_repeats_only_its_chunk(cluster, tmp_path, monkeypatch):
    def note(number, folder):
        with open(folder / "log", "a") as log:
            log.write(f"{number}\n")
        if number == 40 and not (folder / "died").exists():
            (folder / "died").touch()
            os._exit(1)
        return [number]

    assert not {39, 40} & set(run_edges([1] * 120, 2))
    monkeypatch.setattr(ray_runner, "QUEUED_TASKS", 4)  # so that the first runs start ahead of the others
    stages = [Stage("cut", lambda number: [number]), Stage("note", partial(note, folder=tmp_path))]
    with quiet_ray():
        assert sorted(ray_runner.RayRunner().results(range(120), stages)) == list(range(120))
    assert Counter(map(int, (tmp_path / "log").read_text().split())) == Counter([*range(120), 40])
