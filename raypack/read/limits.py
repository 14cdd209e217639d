"""The limits on input files and records. docs/inputs.md states the same."""

MIB = 1 << 20
MAX_RECORD_BYTES = 128 * MIB
MAX_EXPANDED_BYTES = 128 * MIB  # what a dictionary may add to the rows that are decoded together
MAX_COMPRESSION = 1000  # of a Parquet column that is larger than that

MIN_CHUNK_BYTES, SMALL_CHUNK_BYTES = 16, 64 << 10
MAX_CHUNKS, MAX_SMALL_CHUNKS = 2_000_000, 20_000

PLACE_BITS = 40  # an example id is `slot << PLACE_BITS | place`
PLACE_MASK = (1 << PLACE_BITS) - 1
MAX_SLOTS = 1 << (63 - PLACE_BITS)
