"""The code for a GPU, as far as it runs without one. `make gpu-check` runs it on a GPU."""

import os
import subprocess
import sys

import pytest
import torch

from raypack.errors import ConfigError
from raypack.transform import runs
from raypack.transform.tensors import Transform
from tests.samples import ROOT
from tests.transform import gpu_check
from tests.transform.rows import one_field
from tests.transform.tables import SETTINGS, bucketed, masked, packed, several, spans


@pytest.mark.parametrize("make", [packed, bucketed, masked, spans])
def test_a_batch_is_made_on_its_device_without_reading_anything_back(make):
    # Tensors on torch's meta device have no values, so any read raises.
    shape, table = make()
    assert all(
        cells.is_meta for batch in several(Transform(shape, 0, "meta"), table) for cells in batch.values() if len(cells)
    )


@pytest.mark.parametrize("make", [packed, bucketed, masked, spans])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_code_for_a_gpu_gives_the_same_when_run_on_the_cpu(make, settings, monkeypatch):
    shape, table = make(**settings)
    transform = Transform(shape, 5, "cpu")

    def outputs():
        return transform.table(table), [*several(transform, table), transform.batch(table[:0], rows=9)]

    expected = outputs()
    monkeypatch.setattr(runs, "HOST_DEVICES", ())
    laid, batches = outputs()
    assert laid == expected[0]
    torch.testing.assert_close(batches, expected[1], atol=0, rtol=0)


def test_cuda_is_refused_where_there_is_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="no CUDA device"):
        Transform(one_field(), 0, "cuda")


def test_the_gpu_check_fails_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a GPU"):
        gpu_check.main([])


def test_the_gpu_checks_pass_on_the_cpu_and_fail_where_examples_leak(monkeypatch, capsys):
    cpu = torch.device("cpu")
    assert gpu_check.run([gpu_check.loader_equals_the_cpu, gpu_check.packed_loss_in_bf16], cpu)
    assert capsys.readouterr().out.endswith("2 passed, 0 failed, 0 skipped.\n")
    honest = gpu_check.raypack.model_inputs

    def leaking(batch, **options):
        return honest(batch, **options) | {"attention_mask": torch.ones_like(batch["input_ids"])}

    monkeypatch.setattr(gpu_check.raypack, "model_inputs", leaking, raising=False)
    assert not gpu_check.run([gpu_check.packed_loss_in_bf16], cpu)


def test_the_gpu_check_runs_with_only_torch_and_pyarrow_and_names_what_it_skips():
    absent = ["ray", "xxhash", "transformers", "flash_attn", "pydantic", "yaml", "numba", "msgspec", "pytest"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); from tests.transform.gpu_check import main; main()"
    )
    line, environment = [sys.executable, "-c", code, "--device", "cpu"], os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(line, capture_output=True, text=True, env=environment)
    assert done.returncode == 0 and "1 passed, 0 failed" in done.stdout, done.stdout + done.stderr
    assert all(f"for want of the package {name}" in done.stdout for name in ("xxhash", "transformers", "flash_attn"))
