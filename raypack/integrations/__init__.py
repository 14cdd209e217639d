"""Other projects' models, trainers and formats, in a folder or file for each: transformers, TRL and Megatron."""
