"""Packing as a cutting-stock linear programme."""
