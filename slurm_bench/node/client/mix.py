"""Order requests so that a load of any length has the same mix of input and output lengths."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache

_STEPS = ((math.sqrt(5) - 1) / 2, math.sqrt(2) - 1)
"""Multiples of such numbers fill the range from 0 to 1 evenly. One is for input lengths, and one for output lengths."""
_CANDIDATES, _ROUNDS = 16, 3
Lengths = Sequence[tuple[float, float]]


@lru_cache(maxsize=8)
def _shuffled(size: int, block: int) -> list[int]:
    return random.Random(block).sample(range(size), size)


def within_block(number: int, size: int) -> int:
    """Shuffle each block of `size` numbers. An even order alone would be smoother than real traffic."""
    block, place = divmod(number, size)
    return block * size + _shuffled(size, block % 4)[place]


def quantiles(number: int) -> list[float]:
    """Where the input and output lengths of a request lie in their ranges. Each two requests average to the middle."""
    pair, is_second = divmod(number, 2)
    shares = [(0.25 + pair * step) % 1 for step in _STEPS]
    return [1 - share for share in shares] if is_second else shares


def _picks(strata: list[list[int]], excess: Lengths, off: list[float]) -> list[int]:
    """The place of one item in each stratum, chosen so that `off`, the sums' distance from their means, shrinks."""
    picks = [0] * len(strata)
    for side in (0, 1):
        off[side] += sum(excess[stratum[0]][side] for stratum in strata)
    for at in [*reversed(range(len(strata)))] * _ROUNDS:  # The longest prompts first, as they differ the most.
        inputs, outputs = (off[side] - excess[strata[at][picks[at]]][side] for side in (0, 1))
        tried = [(inputs + excess[item][0], outputs + excess[item][1]) for item in strata[at][:_CANDIDATES]]
        distances = [math.hypot(*sums) for sums in tried]
        picks[at] = distances.index(min(distances))
        off[:] = tried[picks[at]]
    return picks


def balanced(lengths: Lengths, block: int) -> Iterator[int]:
    """The positions of these input and output lengths, in blocks that are each a fair sample of them.

    The sorted lengths are cut into `block` strata. A block has one item of each, and the means of the whole.
    """
    means = [sum(pair[side] for pair in lengths) / len(lengths) or 1 for side in (0, 1)]
    excess = [(inputs / means[0] - 1, outputs / means[1] - 1) for inputs, outputs in lengths]
    items, chance, off = sorted(range(len(lengths)), key=excess.__getitem__), random.Random(0), [0.0, 0.0]
    cuts = [len(items) * at // block for at in range(block + 1)]
    strata = [chance.sample(items[start:end], end - start) for start, end in zip(cuts, cuts[1:])]
    while strata := [stratum for stratum in strata if stratum]:
        picked = [stratum.pop(at) for stratum, at in zip(strata, _picks(strata, excess, off))]
        yield from chance.sample(picked, len(picked))
