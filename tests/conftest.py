import gc
import logging
import os
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import pytest

# pyarrow's S3 client would ask the cloud metadata address for credentials.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# These only make Ray Train start and end sooner.
os.environ |= {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2", "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - by default, any other busy process starves Ray's workers
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or trl reports each trainer that is built
os.environ["OMP_NUM_THREADS"] = "1"  # beside another test process, torch's threads only wait for each other
os.environ.pop("RAY_ADDRESS", None)
# Without cached bytecode, each of the tests' many processes would compile raypack again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Tests that share costly imports or tokenizers, by their folder or file in tests/.
GROUPS = {"cli": "models", "integrations": "models", "test_manual.py": "models", "tokenize": "tokenize"}
LONGEST_GROUPS = ["ray", "nodes", "models", "tokenize"]


def group_of(item):
    """The name of the tests that pytest-xdist keeps in one process, so that what they share is made once."""
    if "cluster" in getattr(item, "fixturenames", ()):
        return "ray"
    parts = Path(item.nodeid.partition("::")[0]).parts
    if "cluster" in parts and item.get_closest_marker("slow"):
        return "nodes"
    return next((GROUPS[part] for part in parts if part in GROUPS), item.path.stem)


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        if {"cluster", "nodes"} & set(getattr(item, "fixturenames", ())) or item.get_closest_marker("long"):
            item.add_marker("slow")
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
    # The longest start first, and the single files even out the processes at the end.
    ranks = {name: rank for rank, name in enumerate(LONGEST_GROUPS)}
    items.sort(key=lambda item: ranks.get(group_of(item), len(ranks)))


@pytest.fixture(scope="module", autouse=True)
def garbage_collection_skips_earlier_objects():
    """Ray and the trainers call `gc.collect()` often, and it takes a second to walk through all imported modules."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def tokenizers_are_built_once():
    """Building one takes most of a second, and it is a frozen value. Its files are still found and read each time."""
    from raypack.tokenize import load, tokenizer

    build = load._from_definition
    build_once = cache(lambda name, files, *settings: build(name, dict(files), *settings))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(load, "_from_definition", lambda name, files, *rest: build_once(name, (*files.items(),), *rest))
        patch.setattr(tokenizer, "MOST_LIVE_ENGINES", 40)
        yield


@pytest.fixture(scope="session")
def cluster():
    """One Ray for all tests, started as the product starts its own: 2 CPUs and one logical GPU, on loopback.

    Gives the variables with which a subprocess joins it.
    """
    import ray

    from raypack.runners.ray.connect import _SYSTEM_CONFIG, start_private

    spare_workers_stay = mock.patch.dict(_SYSTEM_CONFIG, idle_worker_killing_time_threshold_ms=3_600_000)
    with spare_workers_stay, start_private(num_cpus=2, num_gpus=1):
        settings = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        yield settings | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}


@pytest.fixture(scope="session")
def coordinators(cluster):
    from tests.coordinators import CoordinatorPool

    return CoordinatorPool()


@pytest.fixture(autouse=True)
def raw_streams_share_their_actors(request):
    if "cluster" not in request.fixturenames:
        yield
        return
    with mock.patch("raypack.load.stream.feed.Coordinator", request.getfixturevalue("coordinators")) as pool:
        yield
    pool.clear()


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """A folder with GPT-2's tokenizer."""
    from huggingface_hub import hf_hub_download

    folder = tmp_path_factory.mktemp("gpt2")
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        hf_hub_download("openai-community/gpt2", name, local_dir=folder)
    return str(folder)


@pytest.fixture(scope="session")
def s3_options():
    """The URI options of an S3 server on loopback."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    port = server.get_host_and_port()[1]
    yield f"?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1&allow_bucket_creation=true"
    server.stop()


@pytest.fixture
def cli(capsys):
    """`raypack` in this process. Gives the exit status, standard output and standard error."""
    from raypack.cli import main

    def call(*arguments):
        log = logging.getLogger("raypack")
        capsys.readouterr()
        try:
            with pytest.raises(SystemExit) as stop:
                main(list(map(str, arguments)))
        finally:
            log.handlers, log.propagate = [], True
            log.setLevel(logging.NOTSET)
        return stop.value.code or 0, *capsys.readouterr()

    return call
