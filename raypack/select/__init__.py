"""Which records go on: sampling, where, map, dedup, and the validation split."""
