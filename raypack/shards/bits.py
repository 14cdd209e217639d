"""Integers packed at a fixed number of bits each, lowest bit first, as in Parquet's bit-packed runs."""

import numpy as np
import numpy.typing as npt

from raypack.core.compiled import compiled
from raypack.core.memory import pooled
from raypack.core.ragged import Int64Array

Bytes = npt.NDArray[np.uint8]
Int32Array = npt.NDArray[np.int32]

_BLOCK = 2**16  # values at a time, so that the passes over them stay in the CPU's cache


def pack(values: Int32Array, low: int, bits: int) -> Bytes:
    """Each value's distance from `low`, followed by zeros up to a multiple of eight values.

    This is NumPy and not a compiled loop, since loading numba would cost every worker a second.

    >>> pack(np.array([1, 2], np.int32), 0, 17)[:5].tolist()
    [1, 0, 4, 0, 0]
    """
    packed = pooled(-(-len(values) // 8) * bits, np.uint8)
    if bits in (8, 16):
        codes = packed.view(f"<u{bits // 8}")
        np.copyto(codes[: len(values)], values, casting="unsafe")
        codes[len(values) :] = 0
        if low:  # both wrap around in the same way
            codes[: len(values)] -= codes.dtype.type(low % 2**bits)
        return packed
    for start in range(0, len(values), _BLOCK):
        codes = values[start : start + _BLOCK]
        codes = codes - np.int32(low) if low else codes
        codes = np.append(codes, np.zeros(-len(codes) % 8, np.int32)) if len(codes) % 8 else codes
        target = packed[start // 8 * bits : (start + len(codes)) // 8 * bits]
        _pack_groups(codes, bits, target)
    return packed


def _pack_groups(codes: Int32Array, bits: int, target: Bytes) -> None:
    """Eight values take `bits` bytes. They are joined in pairs, and the four pairs are shifted into 64-bit words."""
    pairs = codes.view("<u8")
    pairs = (pairs - (pairs >> np.uint64(32)) * np.uint64(2**32 - 2**bits)).reshape(-1, 4)
    words = np.empty((len(pairs), -(-bits // 8)), "<u8")
    for word in range(words.shape[1]):
        shifts = [(pair, 2 * bits * pair - 64 * word) for pair in range(4)]
        parts = [
            pairs[:, pair] << np.uint64(shift) if shift >= 0 else pairs[:, pair] >> np.uint64(-shift)
            for pair, shift in shifts
            if -2 * bits < shift < 64
        ]
        words[:, word] = sum(parts[1:], parts[0])
    target.view(f"V{bits}")[:] = np.ndarray(len(words), f"V{bits}", words, strides=words.strides[:1])


def unpack(data: Bytes, first_bits: Int64Array, offsets: Int64Array, bits: Int64Array, lows: Int64Array) -> Int32Array:
    """The values of several stretches of the data, joined at `offsets`. Eight spare bytes must follow the last.

    >>> data, stretch = np.array([0, 4] + [0] * 10, np.uint8), np.array([[9], [17], [-100]])
    >>> unpack(data, stretch[0], np.array([0, 1]), *stretch[1:]).tolist()
    [-98]
    """
    if (first_bits + np.diff(offsets) * bits > 8 * (len(data) - 8)).any():  # the compiled loop checks no bounds
        raise ValueError("the bytes hold fewer values than the index says")
    values = pooled(offsets[-1], np.int32)
    compiled(_unpack)(data, data[: len(data) // 4 * 4].view("<u4"), first_bits, offsets, bits, lows, values)
    return values


def _unpack(
    data: Bytes,
    words: npt.NDArray[np.uint32],
    first_bits: Int64Array,
    offsets: Int64Array,
    bits: Int64Array,
    lows: Int64Array,
    values: Int32Array,
) -> None:
    for number in range(len(first_bits)):
        target, low = values[offsets[number] : offsets[number + 1]], np.int32(lows[number])
        if bits[number] == 16:  # most vocabularies, in a loop that the compiler vectorizes
            start = first_bits[number] >> 3
            codes = data[start : start + 2 * len(target)].view(np.uint16)
            for index in range(len(target)):
                target[index] = codes[index] + low
            continue
        # Unsigned indices spare numba the test for a negative one.
        bit, width, mask = np.uint64(first_bits[number]), np.uint64(bits[number]), np.uint64((1 << bits[number]) - 1)
        for index in range(len(target)):
            word = bit >> np.uint64(5)
            both = np.uint64(words[word]) | np.uint64(words[word + np.uint64(1)]) << np.uint64(32)
            target[index] = np.int64(both >> (bit & np.uint64(31)) & mask) + low
            bit += width
