"""A compact map from hashed identifiers to positions 0, 1, 2, ... in order of first appearance."""

from dataclasses import dataclass, field

import numpy as np

from orthostream.numerics.arrays import Array, kernel, with_room
from orthostream.storage import stored

_EMPTY = -1


@kernel()
def _probe(slots: Array, known: Array, size: int, keys: Array, insert: bool, positions: Array) -> int:
    mask = len(slots) - 1
    for row, key in enumerate(keys):
        slot = (key ^ (key >> 29)) & mask
        while slots[slot] != _EMPTY and known[slots[slot]] != key:
            slot = (slot + 1) & mask
        if insert and slots[slot] == _EMPTY:
            slots[slot] = size
            known[size] = key
            size += 1
        positions[row] = slots[slot]
    return size


@stored("key_index")
@dataclass
class KeyIndex:
    """Keys are well-mixed hashes held as floats; `keys[:size]` are those seen."""

    keys: Array = field(default_factory=lambda: np.zeros(0))
    size: int = 0
    _slots: Array = field(init=False, default_factory=lambda: np.zeros(0, np.int32))  # rebuilt, not saved

    def add(self, keys: Array) -> Array:
        """Each key's position, giving new keys the next ones."""
        self.keys = with_room(self.keys, self.size + len(keys))
        self._make_slots(self.size + len(keys))
        positions, self.size = self._probe(self._slots, keys, self.size, insert=True)
        return positions

    def find(self, keys: Array) -> Array:
        """Each key's position, or -1."""
        self._make_slots(self.size)
        return self._probe(self._slots, keys, self.size, insert=False)[0]

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self._slots.nbytes

    def _make_slots(self, size: int) -> None:
        if 3 * size >= 2 * len(self._slots):
            slots = np.full(1 << (3 * size // 2 + 8).bit_length(), _EMPTY, np.int32)
            self._probe(slots, self.keys[: self.size], 0, insert=True)
            self._slots = slots

    def _probe(self, slots: Array, keys: Array, size: int, insert: bool) -> tuple[Array, int]:
        positions = np.empty(len(keys), np.int64)
        bits = np.array(keys, np.float64).view(np.int64)
        return positions, _probe(slots, self.keys.view(np.int64), size, bits, insert, positions)
