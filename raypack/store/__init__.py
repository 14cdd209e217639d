"""The stored dataset: shards, the manifest, and the folder that holds them."""
