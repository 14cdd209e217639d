import errno
import os

import numba
import pytest

from raypack.core.compiled import compiled


def double(number):
    return 2 * number


def as_in_a_new_process():
    return compiled.__wrapped__(double)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("kept", [0, 40])
def test_a_cache_file_that_is_empty_or_cut_is_written_anew(tmp_path, suffix, kept):
    as_in_a_new_process()(1)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:kept])
    assert as_in_a_new_process()(2) == 4
    later = as_in_a_new_process()
    assert later(3) == 6 and later.stats.cache_hits


def test_a_full_disk_stops_nothing(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert as_in_a_new_process()(2) == 4 and not list(tmp_path.rglob("*.nbc"))
