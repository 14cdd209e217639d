"""Divides files into chunks."""
