import pytest

from tests.random_jobs.run import run_case


@pytest.mark.parametrize("seed", range(80))
def test_a_random_job_gives_the_references_batches(seed, tmp_path):
    run_case(seed, tmp_path)
