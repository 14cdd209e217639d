"""Which row comes at which position of a training run, with no I/O."""
