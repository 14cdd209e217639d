"""Which records go on: sampling, and the validation split."""
