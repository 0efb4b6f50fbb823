"""Hashes of many short texts at once. The xxhash package takes one at a time, which is five times slower.

`digests` is XXH3. It follows the specification (github.com/Cyan4973/xxHash, doc/xxhash_spec.md), with seed 0.
"""

import numpy as np
from numpy import uint64 as u64

from orthostream.numerics.arrays import Array, kernel

LONGEST = 128  # bytes
_INLINE_BYTES = 12
_SECRET = np.frombuffer(
    bytes.fromhex(
        "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
        "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
        "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
    ),
    "<u8",
)


@kernel(_nrt=False)
def _read(data: Array, start: int, size: int) -> u64:
    word = u64(0)
    for at in range(size):
        word |= u64(data[u64(start + at)]) << u64(8 * at)
    return word


@kernel(_nrt=False)
def _folded_product(one: u64, other: u64) -> u64:
    """The high half of the 128-bit product, XOR its low half."""
    half, low = u64(32), u64(0xFFFF_FFFF)
    crossed = (one >> half) * (other & low)
    middle = ((one & low) * (other & low) >> half) + (crossed & low) + (one & low) * (other >> half)
    return ((one >> half) * (other >> half) + (crossed >> half) + (middle >> half)) ^ (one * other)


@kernel(_nrt=False)
def _digest(data: Array, start: int, end: int) -> u64:
    size = end - start
    if size <= 3:
        word = u64(data[start]) << u64(16) | u64(data[start + size // 2]) << u64(24) | u64(data[end - 1])
        word = (word | u64(size << 8)) ^ ((_SECRET[0] ^ _SECRET[0] >> u64(32)) & u64(0xFFFF_FFFF))
        word = (word ^ word >> u64(33)) * u64(0xC2B2AE3D27D4EB4F)
        word = (word ^ word >> u64(29)) * u64(0x165667B19E3779F9)
        return word ^ word >> u64(32)
    if size <= 8:
        word = (_read(data, end - 4, 4) | _read(data, start, 4) << u64(32)) ^ _SECRET[1] ^ _SECRET[2]
        word ^= (word << u64(49) | word >> u64(15)) ^ (word << u64(24) | word >> u64(40))
        word *= u64(0x9FB21C651E98DF25)
        word = (word ^ (word >> u64(35)) + u64(size)) * u64(0x9FB21C651E98DF25)
        return word ^ word >> u64(28)
    if size <= 16:
        low = _read(data, start, 8) ^ _SECRET[3] ^ _SECRET[4]
        high = _read(data, end - 8, 8) ^ _SECRET[5] ^ _SECRET[6]
        word = u64(size) + high + _folded_product(low, high)
        for at in range(8):
            word += (low >> u64(8 * at) & u64(0xFF)) << u64(56 - 8 * at)
    else:
        word = u64(size) * u64(0x9E3779B185EBCA87)
        for pair in range((size + 31) // 32):
            for at, key in ((start + 16 * pair, 4 * pair), (end - 16 * pair - 16, 4 * pair + 2)):
                word += _folded_product(
                    _read(data, at, 8) ^ _SECRET[key], _read(data, at + 8, 8) ^ _SECRET[key + 1]
                )
    word = (word ^ word >> u64(37)) * u64(0x165667919E3779F9)
    return word ^ word >> u64(32)


@kernel()
def digests(data: Array, offsets: Array, classes: Array) -> tuple[Array, Array]:
    """Of the texts between `offsets`, with the union of the `classes` of each one's bytes.

    Both are 0 for a text that is empty or longer than `LONGEST`.
    """
    found, seen = np.zeros(len(offsets) - 1, np.uint64), np.zeros(len(offsets) - 1, np.uint8)
    for row in range(len(found)):
        start, end = offsets[row], offsets[row + 1]
        if 0 < end - start <= LONGEST:
            union = 0
            for at in range(start, end):
                union |= classes[data[u64(at)]]
            found[row], seen[row] = _digest(data, start, end), union
    return found, seen


@kernel()
def short_keys(data: Array, offsets: Array) -> Array:
    """A quick 64-bit hash of each text of up to 16 bytes. If one is longer, the keys stop before it."""
    keys, every_bit = np.empty(len(offsets) - 1, np.uint64), u64(0xFFFF_FFFF_FFFF_FFFF)
    for row in range(len(keys)):
        start, size = offsets[row], offsets[row + 1] - offsets[row]
        if size > 16:
            return keys[:row]
        if start + 16 <= len(data):  # whole words, cut to size, so that nothing branches on the length
            head = _read(data, start, 8) & every_bit >> u64(64 - 8 * max(min(size, 8), 1))
            tail = _read(data, start + max(size - 8, 0), 8)
        else:
            head, tail = _read(data, start, min(size, 8)), _read(data, start + max(size - 8, 0), min(size, 8))
        keys[row] = (head * u64(size > 0) + u64(size << 58)) ^ _folded_product(
            tail * u64(size > 8), _SECRET[0]
        )
    return keys


@kernel()
def view_keys(views: Array) -> Array:
    """A quick 64-bit hash of each of Arrow's views. It returns none unless every text fits in its view."""
    keys, longest, words = np.empty(len(views), np.uint64), u64(0), views.reshape(-1)
    for row in range(len(keys)):
        head, tail = words[2 * row], words[2 * row + 1]
        longest = max(longest, head & u64(0xFFFF_FFFF))
        keys[row] = head ^ _folded_product(tail, _SECRET[0])
    return keys if longest <= _INLINE_BYTES else keys[:0]


@kernel()
def few_distinct(keys: Array, codes: Array) -> Array:
    """Number the keys in order of appearance, and return each one's first row. It returns none if they are many."""
    known, numbers = np.zeros(1024, np.uint64), np.full(1024, -1, np.int32)
    firsts, count = np.empty(256, np.int64), 0
    for row, key in enumerate(keys):
        slot = key * _SECRET[1] >> u64(54)
        while numbers[slot] >= 0 and known[slot] != key:
            slot = (slot + u64(1)) & u64(1023)
        if numbers[slot] < 0:
            if count == len(firsts):
                return firsts[:0]
            known[slot], numbers[slot], firsts[count] = key, count, row
            count += 1
        codes[row] = numbers[slot]
    return firsts[:count]
