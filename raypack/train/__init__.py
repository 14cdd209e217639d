"""Batches for trainers, from a written dataset or straight from raw text."""

from raypack.train.loader import Loader

__all__ = ["Loader"]
