"""Expands paths into lists of files."""
