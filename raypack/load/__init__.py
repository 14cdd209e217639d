"""Batches for trainers, from written datasets or straight from raw text. Only the Loader itself needs torch."""
