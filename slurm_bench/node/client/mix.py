"""Order requests so that a load of any length has the same mix of input and output lengths."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache

_STEPS = ((math.sqrt(5) - 1) / 2, math.sqrt(2) - 1)
"""Multiples of such numbers fill the range from 0 to 1 evenly. One is for input lengths, and one for output lengths."""
Lengths = Sequence[tuple[float, float]]


@lru_cache(maxsize=8)
def _shuffled(size: int, block: int) -> list[int]:
    return random.Random(block).sample(range(size), size)


def within_block(number: int, size: int, end: float = math.inf) -> int:
    """Shuffle each block of `size` numbers below `end`. An even order alone would be smoother than real traffic."""
    block, place = divmod(number, size)
    return block * size + _shuffled(int(min(size, end - block * size)), block % 4)[place]


def quantiles(number: int) -> list[float]:
    """Where the input and output lengths of a request lie in their ranges. Each two requests average to the middle."""
    pair, is_second = divmod(number, 2)
    shares = [(0.25 + pair * step) % 1 for step in _STEPS]
    return [1 - share for share in shares] if is_second else shares


def _halves(items: list[int], lengths: Lengths) -> tuple[list[int], list[int]]:
    """Split the sorted items, by neighbouring pairs, into two halves with the same sums of both lengths."""

    def difference(at: int) -> tuple[float, float]:
        first, second = lengths[items[at]], lengths[items[at + 1]]
        return first[0] - second[0], first[1] - second[1]

    odd = len(items) % 2
    differences = {at: difference(at) for at in range(odd, len(items), 2)}
    swapped, lead = set(), (0.0, 0.0)
    for at in sorted(differences, key=lambda at: -math.hypot(*differences[at])):
        inputs, outputs = differences[at]
        sign = -1 if lead[0] * inputs + lead[1] * outputs > 0 else 1
        lead = lead[0] + sign * inputs, lead[1] + sign * outputs
        if sign < 0:
            swapped.add(at)
    first = [items[at + (at in swapped)] for at in differences]
    return first, items[:odd] + [items[at + (at not in swapped)] for at in differences]


def _distance_from_means(items: list[int], lengths: Lengths) -> float:
    return math.hypot(*(sum(lengths[item][side] for item in items) / len(items) - 1 for side in (0, 1)))


def _ordered(items: list[int], lengths: Lengths) -> Iterator[int]:
    if len(items) < 2:
        yield from items
        return
    for half in sorted(_halves(items, lengths), key=lambda half: _distance_from_means(half, lengths)):
        yield from _ordered(half, lengths)


def balanced(lengths: Lengths) -> Iterator[int]:
    """The positions of these input and output lengths, in an order of which every beginning is a fair sample."""
    means = [sum(pair[side] for pair in lengths) / len(lengths) or 1 for side in (0, 1)]
    relative = [(inputs / means[0], outputs / means[1]) for inputs, outputs in lengths]
    return _ordered(sorted(range(len(lengths)), key=relative.__getitem__), relative)
