"""The output folder while a job writes to it."""
