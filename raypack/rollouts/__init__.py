"""Packing the examples of one training step in memory, such as RL rollouts."""
