"""Files to chunks."""
