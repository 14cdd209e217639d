"""Megatron: exporting a dataset to its files, and a batch as its model's arguments. Neither imports it."""
