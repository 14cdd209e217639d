"""What the readers refuse. docs/inputs.md states the same."""

MIB = 1 << 20
MAX_RECORD_BYTES = 128 * MIB

PLACE_BITS = 40  # an example id is `slot << PLACE_BITS | place`
PLACE_MASK = (1 << PLACE_BITS) - 1
MAX_SLOTS = 1 << (63 - PLACE_BITS)
