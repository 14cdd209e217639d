import logging
import os

import pytest

# pyarrow's S3 client would ask the cloud metadata address for credentials.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# These only make Ray Train start and end sooner.
os.environ |= {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2", "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or trl reports each trainer that is built
os.environ["OMP_NUM_THREADS"] = "1"  # beside another test process, torch's threads only wait for each other
os.environ.pop("RAY_ADDRESS", None)


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        if {"cluster", "nodes"} & set(getattr(item, "fixturenames", ())) or item.get_closest_marker("long"):
            item.add_marker("slow")
        if item.get_closest_marker("slow"):  # a group stays in one process, so each cluster starts once
            item.add_marker(pytest.mark.xdist_group("shared" if "cluster" in item.fixturenames else "own"))


@pytest.fixture(scope="session")
def cluster():
    """One Ray for all tests, started as the product starts its own: 2 CPUs and one logical GPU, on loopback.

    Gives the variables with which a subprocess joins it.
    """
    import ray

    from raypack.cluster.connect import start_private

    with start_private(num_cpus=2, num_gpus=1):
        settings = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        yield settings | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}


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
        return stop.value.code or 0, *capsys.readouterr()

    return call
