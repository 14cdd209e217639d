"""A stored dataset as a whole: its manifest, and its rows by their numbers."""
