"""Order requests so that a load of any length has the same mix of input and output lengths."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache

_STEPS = ((math.sqrt(5) - 1) / 2, math.sqrt(2) - 1)
"""The steps of two low-discrepancy sequences, for input and output lengths. Their multiples fill [0, 1) evenly."""
_CANDIDATES, _ROUNDS = 16, 3
"""The number of items tried from each stratum when a block is balanced, and the number of passes over the strata."""
Lengths = Sequence[tuple[float, float]]
"""The input and output length of each request."""


@lru_cache(maxsize=8)
def _shuffled(size: int, block: int) -> list[int]:
    return random.Random(block).sample(range(size), size)


def shuffle_in_block(number: int, size: int) -> int:
    """Return `number` after a shuffle within its block of `size`. An even order would be smoother than real traffic."""
    block, position = divmod(number, size)
    return block * size + _shuffled(size, block % 4)[position]


def quantiles(number: int) -> list[float]:
    """Return a request's input and output length as quantiles of their ranges. Each pair of requests averages 0.5."""
    pair, is_second = divmod(number, 2)
    fractions = [(0.25 + pair * step) % 1 for step in _STEPS]
    return [1 - fraction for fraction in fractions] if is_second else fractions


def _pick_block(strata: list[list[int]], excess: Lengths, imbalance: list[float]) -> list[int]:
    """Return the position of one item in each stratum, chosen to bring the running sums of lengths to their means.

    `excess` holds each item's relative deviation from the mean input and output length. `imbalance` holds the summed
    deviations of all items picked so far, and is updated in place.
    """
    picks = [0] * len(strata)
    for side in (0, 1):
        imbalance[side] += sum(excess[stratum[0]][side] for stratum in strata)
    for at in [*reversed(range(len(strata)))] * _ROUNDS:  # The longest prompts first, as they differ the most.
        inputs, outputs = (imbalance[side] - excess[strata[at][picks[at]]][side] for side in (0, 1))
        tried = [(inputs + excess[item][0], outputs + excess[item][1]) for item in strata[at][:_CANDIDATES]]
        distances = [math.hypot(*sums) for sums in tried]
        picks[at] = distances.index(min(distances))
        imbalance[:] = tried[picks[at]]
    return picks


def balanced_order(lengths: Lengths, block: int) -> Iterator[int]:
    """Yield every index into `lengths`, ordered so that each run of `block` indices is a stratified sample.

    The sorted lengths are cut into `block` strata. A block has one item of each, and about the means of the whole.
    """
    means = [sum(pair[side] for pair in lengths) / len(lengths) or 1 for side in (0, 1)]
    excess = [(inputs / means[0] - 1, outputs / means[1] - 1) for inputs, outputs in lengths]
    items, rng, imbalance = sorted(range(len(lengths)), key=excess.__getitem__), random.Random(0), [0.0, 0.0]
    cuts = [len(items) * at // block for at in range(block + 1)]
    strata = [rng.sample(items[start:end], end - start) for start, end in zip(cuts, cuts[1:])]
    while strata := [stratum for stratum in strata if stratum]:
        picked = [stratum.pop(at) for stratum, at in zip(strata, _pick_block(strata, excess, imbalance))]
        yield from rng.sample(picked, len(picked))
