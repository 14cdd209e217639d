"""A config with everything resolved, and the stages that work on its chunks. Nothing here needs Ray."""
