"""Running on Ray: starting or joining a cluster, checking its resources, and the stages as Ray Data pipelines."""
