"""transformers: its models' arguments and losses, the trial of a model, and its Trainer."""
