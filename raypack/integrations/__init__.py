"""Other projects' models and formats: transformers and Megatron."""
