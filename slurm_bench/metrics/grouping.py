"""Work out how many tokens each chunk of an answer carried, so that TPOT and ITL do not depend on the grouping."""

from __future__ import annotations

import heapq
import operator
import statistics
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

TOGETHER_S = 1e-4
"""Events that arrive within this time of each other are one chunk."""
_GROUPED = 1.5
"""From this many tokens a chunk, a server groups them on purpose. Below it, some tokens only had no text."""
_LONGEST_TOKEN = 4
"""The most that one token's text is, as a multiple of the mean."""
_ALIKE = 0.4


class Timing(NamedTuple):
    """The tokens of one answer over time."""

    first_tokens: int
    """Those that had been made by the time of the first chunk. TPOT is of the rest."""
    gaps_s: Sequence[float]
    tokens: Sequence[int] | None = None
    """The tokens that came after each gap. None stands for one each."""


def _apportion(tokens: int, weights: Sequence[float]) -> list[int]:
    """Share out the tokens by these weights, with at least one for each."""
    whole = sum(weights)
    weights = weights if whole else [1] * len(weights)
    counts: list[int] = []
    given = 0
    for at, weight in enumerate(accumulate(weights)):
        reached = round(tokens * weight / (whole or len(weights)))
        counts.append(min(max(reached - given, 1), tokens - given - (len(weights) - at - 1)))
        given += counts[-1]
    return counts


def _by_time(tokens: int, gaps_s: Sequence[float]) -> list[int]:
    """A token without an event of its own shows as a long gap."""
    counts = [1] * len(gaps_s)
    longest = [(-gap, at) for at, gap in enumerate(gaps_s)]
    heapq.heapify(longest)
    for _ in range(tokens - len(gaps_s)):
        at = longest[0][1]
        counts[at] += 1
        heapq.heapreplace(longest, (-gaps_s[at] / counts[at], at))
    return counts


def _later_chunks(tokens: int, gaps_s: Sequence[float], sizes: Sequence[int] | None) -> list[int]:
    """A server that groups tokens puts the same number in every chunk but the last, unless the text says otherwise."""
    if len(gaps_s) == 1:
        return [tokens]
    if tokens < _GROUPED * len(gaps_s):
        return _by_time(tokens, gaps_s)
    *middle, last = sizes or gaps_s
    usual = statistics.median(middle)
    if sizes and any(abs(size - usual) > _ALIKE * usual for size in middle):
        return _apportion(tokens, sizes)
    return _apportion(tokens, [*[usual] * len(middle), last if sizes else min(last, usual)])


def _first_chunk(tokens: int, sizes: Sequence[int]) -> int:
    """Engines send the first token alone. Only a text that is clearly longer than one token says otherwise."""
    by_text = tokens * sizes[0] / (sum(sizes) or 1)
    is_like_the_rest = tokens >= _GROUPED * len(sizes) and sizes[0] >= (1 - _ALIKE) * statistics.median(sizes[1:])
    if by_text < _LONGEST_TOKEN and not is_like_the_rest:
        return 1
    return min(max(round(by_text), 1), tokens - len(sizes) + 1)


def _by_chunk(total: int, gaps_s: Sequence[float], sizes: Sequence[int], counts: Mapping[int, int]) -> list[int]:
    """`counts` are the server's running counts after some of the chunks. Between two of them, the text decides."""
    found: list[int] = []
    given = 0
    for at, count in (*sorted(counts.items()), (len(sizes) - 1, total)):
        start, tokens = len(found), count - given
        if not 0 <= at - start < tokens or total - count < len(sizes) - 1 - at:
            continue  # The count cannot be true, or says nothing new.
        if not start:
            found.append(_first_chunk(tokens, sizes[: at + 1]) if at else tokens)
            start, tokens = 1, tokens - found[0]
        if start <= at:
            found += _later_chunks(tokens, gaps_s[start - 1 : at], sizes[start : at + 1])
        given = count
    return found


def _joined(timing: Timing) -> Timing:
    """Events that arrived together, as through a buffer, become one chunk."""
    if not timing.gaps_s or min(timing.gaps_s) > TOGETHER_S:
        return timing
    gaps_s, tokens = [0.0], [timing.first_tokens]
    for gap_s, count in zip(timing.gaps_s, timing.tokens or [1] * len(timing.gaps_s)):
        if gap_s > TOGETHER_S:
            gaps_s.append(0.0)
            tokens.append(0)
        gaps_s[-1] += gap_s
        tokens[-1] += count
    return Timing(tokens[0], gaps_s[1:], tokens[1:])


def of_stream(
    total: int, times: Sequence[float], sizes: Sequence[int], counts: Mapping[int, int], silent_s: float = 0
) -> Timing:
    """The timing of `total` tokens that came in chunks at these `times`, with texts of these `sizes`.

    `silent_s` is the time after the last chunk in which tokens without text were still being made.
    """
    gaps_s = list(map(operator.sub, times[1:], times))
    if total <= len(times):
        return _joined(Timing(1, gaps_s))
    silent = total - counts.get(len(times) - 1, total)
    if silent <= 0:
        silent = round((total - 1) * silent_s / (silent_s + times[-1] - times[0])) if silent_s else 0
    silent = min(silent, total - len(times)) if silent_s > TOGETHER_S else 0
    first, *tokens = _by_chunk(total - silent, gaps_s, sizes, counts)
    return _joined(Timing(first, [*gaps_s, silent_s], [*tokens, silent]) if silent else Timing(first, gaps_s, tokens))


def counts_around_pause(total: int, hidden: int, times: Sequence[float]) -> dict[int, int]:
    """Running counts that put `hidden` tokens into the answer's longest gap. Empty if no gap is long enough."""
    gaps_s = list(map(operator.sub, times[1:], times))
    if len(gaps_s) < 3:
        return {}
    per_chunk, longest_s = (total - hidden) / len(times), max(gaps_s)
    if longest_s < statistics.median(gaps_s) * (1 + hidden / per_chunk / 2):
        return {}
    at = gaps_s.index(longest_s)
    return {0: round(per_chunk), at: round((at + 1) * per_chunk), at + 1: round((at + 2) * per_chunk) + hidden}


def of_gaps(total: int, gaps_s: Sequence[float]) -> Timing:
    """For a client that tells only the gaps between chunks. As such clients do, it takes the first for one token."""
    is_grouped = gaps_s and total > len(gaps_s) + 1
    return _joined(Timing(1, gaps_s, _later_chunks(total - 1, gaps_s, None) if is_grouped else None))
