"""Usage: two_nodes.py SCRATCH PORT PORT

Two nodes of one CPU on loopback, until standard input closes. Prints the second node's raylet's process id.
"""

import sys
from pathlib import Path

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    scratch, dashboard, agent = sys.argv[1:]
    cluster, shared = Cluster(), {"num_cpus": 1, "object_store_memory": 200 * 2**20, "node_ip_address": "127.0.0.1"}
    try:
        ports = {"dashboard_port": int(dashboard), "dashboard_agent_listen_port": int(agent)}
        quick = {"health_check_period_ms": 1000, "idle_worker_killing_time_threshold_ms": 30_000}
        cluster.add_node(temp_dir=f"{scratch}/a", include_dashboard=True, _system_config=quick, **ports, **shared)
        second = cluster.add_node(temp_dir=f"{scratch}/b", dashboard_agent_listen_port=0, **shared)
        # A job looks its cluster up here. Without the file, it picks any Ray on this machine, such as the tests' own.
        for node in "ab":
            Path(scratch, node, "ray_current_cluster").write_text(cluster.gcs_address)
        print(second.all_processes["raylet"][0].process.pid, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
