"""Usage: changing_nodes.py SCRATCH FOLDER

A cluster on loopback whose head has no CPUs, and whose workers come and go. Prints what it saw, as JSON.
"""

import json
import os
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import ray
from ray.cluster_utils import Cluster

import raypack
from raypack.runners.ray import tries
from tests.samples import id_lists, ids_job, wait_until


def noting(folder):
    """A `map` that leaves its node's id, and holds each chunk until two are being read at once."""
    driver = os.getpid()

    def note(record):
        if os.getpid() == driver:  # which looks at the first records' columns
            return record
        Path(folder, f"{ray.get_runtime_context().get_node_id()}.{os.getpid()}.seen").touch()
        while len(list(Path(folder).glob("*.seen"))) < 2:
            time.sleep(0.1)
        return record

    return note


def demand():
    shapes = ray._private.state.state._connect_and_get_accessor().get_all_resource_usage()
    from ray.core.generated.gcs_pb2 import ResourceUsageBatchData

    asked = ResourceUsageBatchData.FromString(shapes).resource_load_by_shape.resource_demands
    return sum(own.num_infeasible_requests_queued + own.num_ready_requests_queued for own in asked if own.shape["CPU"])


def kill(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    for process in [*raylet.children(recursive=True), raylet]:
        process.kill()


def main(cluster, scratch, folder):
    options = {"object_store_memory": 100 * 2**20, "node_ip_address": "127.0.0.1", "dashboard_agent_listen_port": 0}
    quick = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0, "enable_worker_prestart": False}
    cluster.add_node(num_cpus=0, temp_dir=f"{scratch}/a", include_dashboard=False, _system_config=quick, **options)
    ray.init(address=cluster.gcs_address, log_to_driver=False)
    settings, seen = ids_job(folder, id_lists(600)), {}

    noted = settings | {"input": settings["input"] | {"map": noting(folder)}}
    rows = ThreadPoolExecutor().submit(raypack.dataset(raypack.Config(**noted), form="compact").take_all)
    seen["asked_for_cpus"] = wait_until(demand) > 0
    workers = [cluster.add_node(num_cpus=1, **options)]
    wait_until(lambda: list(folder.glob("*.seen")))
    workers.append(cluster.add_node(num_cpus=1, **options))
    seen["examples"] = sum(len(row["example_ids"]) for row in rows.result(120))
    nodes = {node.node_id: node for node in workers}
    seen["only_workers_ran"] = {path.name.partition(".")[0] for path in folder.glob("*.seen")} <= set(nodes)

    loader = raypack.Loader(raypack.Config(**settings), global_batch_size=4)
    expected, batches = [batch["example_ids"].tolist() for batch in loader], []
    loader.set_epoch(0)
    (actor,) = (own for own in ray._private.state.actors().values() if own["ActorClassName"] == "Coordinator")
    lost = actor["Address"]["NodeID"]
    for batch in loader:
        if len(batches) == 2:
            kill(nodes[lost])
        batches.append(batch["example_ids"].tolist())
    seen["same_batches"] = batches == expected and len(batches) > 50
    seen["restarted"] = ray._private.state.actors(actor["ActorID"])["Address"]["NodeID"] != lost

    @ray.remote(num_cpus=0)
    def after_tries_on(node, count):
        key = f"{ray.get_runtime_context().get_task_id()} read A chunk:"
        tries.internals.store(key, pickle.dumps({"A chunk": [node] * count}))
        try:
            with tries.counted_try("read", "A chunk"):
                return "goes on"
        except raypack.RaypackError:
            return "fails"

    seen["after_tries"] = ray.get(
        [after_tries_on.remote(own, tries.MOST_TRIES) for own in (lost, *set(nodes) - {lost})]
    )
    seen["after_lost_nodes"] = ray.get(after_tries_on.remote(lost, tries.MOST_LOST_NODES))
    print(json.dumps(seen))


if __name__ == "__main__":
    cluster = Cluster()
    threading.Timer(280, lambda: (cluster.shutdown(), os._exit(1))).start()
    try:
        main(cluster, sys.argv[1], Path(sys.argv[2]))
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    sys.stdout.flush()
    ray.shutdown()
    cluster.shutdown()
    os._exit(status)
