"""One Parquet shard: its bytes, its index, reading its rows, and the folder that holds it."""
