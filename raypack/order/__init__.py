"""Computes which row comes at each position of a training run, with no I/O."""
