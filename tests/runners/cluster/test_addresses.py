"""Clusters that raypack does not join, and says so. None of these starts Ray."""

import subprocess
import sys

import pytest

from tests.samples import command, id_lists, ids_job, save


@pytest.mark.parametrize("address", ["ray://127.0.0.1:1", "http://127.0.0.1:1"])
def test_an_address_for_other_uses_gets_the_remedy(tmp_path, address):
    config = save(tmp_path, ids_job(tmp_path, id_lists(5)))
    status, _, message = command("run", config, environment={"RAY_ADDRESS": address})
    assert status == 2 and "ray job submit" in message and "Traceback" not in message


@pytest.mark.parametrize(("address", "mentioned"), [({}, True), ({"RAY_ADDRESS": "local"}, False)])
def test_a_cluster_from_ray_start_is_mentioned(tmp_path, address, mentioned):
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/ray_current_cluster").write_text("127.0.0.1:1")
    config = save(tmp_path, ids_job(tmp_path, id_lists(5)))
    status, _, message = command("run", config, environment={"RAY_TMPDIR": str(tmp_path)} | address)
    assert status == 0 and ("127.0.0.1:1" in message and "RAY_ADDRESS=auto" in message) == mentioned


def test_joining_needs_none_of_rays_private_names():
    program = (
        "import ray._raylet as own; del own.Config, own.AuthenticationTokenLoader; import raypack.runners.ray.session"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
