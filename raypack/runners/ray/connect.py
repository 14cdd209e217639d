"""Join the cluster that this process runs in, or start a private one that stays on this machine."""

import atexit
import contextlib
import logging
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ray

from raypack.errors import ClusterError
from raypack.runners.environment import cluster_address, mention_started_cluster, usable_cpus
from raypack.runners.ray import internals

_LONGEST_TEMP_PATH = 20  # Ray puts sockets below it, and a socket's path holds about 104 bytes
_NO_CLIENT = (
    "on which Ray Data does not run. Send the job with `ray job submit --address http://HEAD:8265`, or run it on a "
    "node of the cluster with RAY_ADDRESS=auto."
)
_SYSTEM_CONFIG = {
    # By default a spare worker is ended after a second, and the next one takes two to import Ray Data.
    "idle_worker_killing_time_threshold_ms": 30_000,
    # Workers started ahead would have the daemons' HOME, so no task could use them.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}


def private_environment(scratch: Path) -> dict[str, str]:
    """What a private Ray's daemons are started with.

    A Ray head asks the cloud metadata addresses which provider it is on, even with usage statistics off, unless
    ~/ray_bootstrap_config.yaml exists. So the daemons get a scratch home that holds an empty one.
    """
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    token = scratch / "token"
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    return {
        "HOME": str(scratch),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this puts a Linux node on loopback too
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",  # or trainers use the host name's address
    }


def connect(hidden: bool = False) -> Callable[[], None]:
    """Join the cluster in RAY_ADDRESS, or start a private Ray on loopback, unless Ray is already initialized.

    Returns a function that undoes this; otherwise it is undone at exit.

    A `hidden` Ray serves raypack alone. Any other shows its workers' output, and has the dashboard that Ray Train asks.
    """
    if ray.is_initialized():
        if ray.util.client.ray.is_connected():
            raise ClusterError(f"This program is connected through Ray Client (ray://), {_NO_CLIENT}")
        return lambda: None
    undo = contextlib.ExitStack()
    atexit.register(undo.close)
    if address := cluster_address():
        _join(address, show_worker_output=not hidden)
        undo.callback(ray.shutdown)
    else:
        mention_started_cluster()
        undo.enter_context(start_private(num_cpus=usable_cpus(), hidden=hidden))
    return undo.close


def _join(address: str, show_worker_output: bool) -> None:
    if address.startswith("ray://"):
        raise ClusterError(f"RAY_ADDRESS is {address}, which is Ray Client's, {_NO_CLIENT}")
    if address.startswith("http"):
        raise ClusterError(
            f"RAY_ADDRESS is {address}, which takes submitted jobs only. Use `ray job submit`, or unset RAY_ADDRESS to "
            "run on this machine."
        )
    try:
        _init(log_to_driver=show_worker_output)
    except (ConnectionError, ValueError) as error:
        raise ClusterError(f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {error}", temporary=True) from None


@contextlib.contextmanager
def start_private(hidden: bool = True, **options: Any) -> Iterator[None]:
    """A Ray on loopback that only the holder of a fresh token can use. `options` go to `ray.init`."""
    with contextlib.ExitStack() as undo:
        parent = tempfile.gettempdir()
        scratch = Path(tempfile.mkdtemp(prefix="raypack", dir=parent if len(parent) <= _LONGEST_TEMP_PATH else "/tmp"))
        undo.callback(shutil.rmtree, scratch, ignore_errors=True)
        home, environment = os.path.expanduser("~"), private_environment(scratch)
        daemons_only = {"HOME": environment.pop("HOME")}

        undo.callback(internals.reload_settings)
        undo.enter_context(_environment(environment | {"RAY_AUTH_TOKEN": None}))
        internals.reload_settings()
        undo.enter_context(internals.on_loopback())

        undo.callback(ray.shutdown)
        with _environment(daemons_only):
            _init(
                address="local",
                include_dashboard=not hidden,
                log_to_driver=not hidden,
                runtime_env={"env_vars": {"HOME": home}},
                _temp_dir=str(scratch),
                _system_config=_SYSTEM_CONFIG,
                **options,
            )
        yield


def _init(**options: Any) -> None:
    """Ray takes SIGTERM over, with a handler that dumps the stack. The program gets its own back, else Ray's exit."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(logging_level=logging.ERROR, **options)
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before if callable(before) else signal.getsignal(signal.SIGTERM))


@contextlib.contextmanager
def _environment(values: Mapping[str, str | None]) -> Iterator[None]:
    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    apply(values)
    try:
        yield
    finally:
        apply(before)
