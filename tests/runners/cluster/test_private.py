"""`raypack run` with no cluster. The settings are checked on the daemons, so no request has to go out."""

import contextlib
import ipaddress
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.samples import command, save, start_command, wait_until
from tests.write.faults import check_rerun, long_job, wait_for_shards

pytestmark = pytest.mark.slow


def is_loopback(address):
    address = ipaddress.ip_address(address)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def alive(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs Linux")
@pytest.mark.parametrize(
    ("send", "ending"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)], ids=["ctrl_c", "term"]
)
@pytest.mark.long
def test_a_private_ray_on_one_cpu_stays_on_loopback_and_goes_with_a_signal(tmp_path, send, ending):
    settings = long_job(tmp_path, 6000)
    one_cpu = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    options = {"prefix": one_cpu, "environment": {"RAY_AUTH_MODE": "disabled"}, "start_new_session": True}
    with start_command("run", save(tmp_path, settings), **options) as driver:
        try:
            wait_for_shards(tmp_path / "out", driver)
            family = psutil.Process(driver.pid).children(recursive=True)
            daemons = [process for process in family if process.name() in ("gcs_server", "raylet")]
            assert len(daemons) == 2 and any("CPU,1," in " ".join(daemon.cmdline()) + "," for daemon in daemons)
            for daemon in daemons:
                variables = daemon.environ()
                scratch, token = Path(variables["HOME"]), Path(variables["RAY_AUTH_TOKEN_PATH"])
                assert (scratch / "ray_bootstrap_config.yaml").exists() and scratch != Path.home()
                assert (variables["RAY_USAGE_STATS_ENABLED"], variables["RAY_AUTH_MODE"]) == ("0", "token")
                assert token.stat().st_mode & 0o077 == 0 and len(token.read_text()) == 64
            sockets = [socket for process in alive(family) for socket in process.net_connections()]
            assert sockets and [socket for socket in sockets if not is_loopback(socket.laddr.ip)] == []
            send(driver.pid, ending)
            _, message = driver.communicate(timeout=60)
        finally:
            driver.kill()
    assert driver.returncode == 128 + ending and "Traceback" not in message and "SIGTERM" not in message, message
    wait_until(lambda: not alive(family), 20)
    assert not scratch.exists()
    check_rerun(settings, tmp_path)


def test_workers_have_the_real_home(cluster):
    import ray

    assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == os.environ["HOME"] == str(Path.home())


@pytest.mark.long
def test_cuda_without_a_gpu_fails_at_once(tmp_path):
    settings = long_job(tmp_path, 10, transform={"device": "cuda"})
    config, hidden = save(tmp_path, settings), {"CUDA_VISIBLE_DEVICES": ""}
    status, _, message = command("run", config, "output.form=tensors", environment=hidden)
    assert status == 2 and "the cluster has no GPU" in message and len(message.splitlines()) == 2
