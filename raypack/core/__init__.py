"""Flat arrays, hashing, the account, a chunk's states, and what a stored row is."""
