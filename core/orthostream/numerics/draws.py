"""A random number from 0 to 1 for each of a table's rows, which anyone can work out from the row's number or id."""

import numpy as np

from orthostream.numerics.arrays import Array, kernel

_TILE = 64  # rows that draw side by side; with a small share, most tiles have none to keep


@kernel(inline="always")
def _uniform(key: np.uint64, seed: int) -> float:
    """The mixing is SplitMix64's (Steele, Lea and Flood, 2014)."""
    bits = (key + np.uint64(seed)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(np.int64(bits >> np.uint64(11)) * 2.0**-53)


@kernel()
def _draw(first: int, count: int, seed: int, share: float) -> tuple[Array, Array]:
    places, draws, found = np.empty(count, np.intp), np.empty(count), 0
    tile = np.empty(_TILE)
    for start in range(0, count, _TILE):
        chosen = 0
        for at in range(len(tile)):
            tile[at] = _uniform(np.uint64(first + start + at), seed)
            chosen += tile[at] <= share
        for at in range(min(_TILE, count - start) if chosen else 0):
            places[found], draws[found] = start + at, tile[at]
            found += tile[at] <= share
    return places[:found].copy(), draws[:found].copy()


@kernel()
def _draw_each(keys: Array, seed: int) -> Array:
    draws = np.empty(len(keys))
    for row, key in enumerate(keys):
        draws[row] = _uniform(key, seed)
    return draws


def drawn(first: int, count: int, seed: int, share: float) -> tuple[Array, Array]:
    """Of the rows numbered from `first`, the places of those that draw up to `share`, and their draws."""
    return _draw(first, count, scrambled(seed), float(share))


def draws_of(ids: Array, seed: int) -> Array:
    """`ids` are the hashes that a table holds for them."""
    return _draw_each(np.ascontiguousarray(ids).view(np.uint64), scrambled(seed))


def scrambled(seed: int) -> int:
    """Far from any seed that a user would choose, whose draws may be what assigned the arms."""
    return (seed + 1) * 0x2545F4914F6CDD1D % 2**63
