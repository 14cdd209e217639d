"""Formats 1 and 2, which every release goes on reading. This code is frozen."""
