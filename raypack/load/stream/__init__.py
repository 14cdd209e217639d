"""Steps straight from raw text, through the job's stages on Ray."""
