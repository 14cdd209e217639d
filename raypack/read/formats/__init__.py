"""The file formats, which turn bytes into records."""
