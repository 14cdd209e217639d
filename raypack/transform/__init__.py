"""Compact rows to tensors. Importing this package loads no torch: a job that writes compact rows needs none."""
