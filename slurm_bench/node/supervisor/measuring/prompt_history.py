"""Remember which prompts the servers may still have cached, so that no load finds an earlier one's."""

from __future__ import annotations

from slurm_bench.contract.plan import LoadPlan


class PromptHistory:
    def __init__(self) -> None:
        self._file_loads = 0
        self._seeds: set[tuple[object, ...]] = set()

    def clear(self) -> None:
        """The caches have been emptied."""
        self._file_loads = 0
        self._seeds.clear()

    def next_load(self, load: LoadPlan, repeat: int) -> tuple[int, int]:
        """How many loads from prompts files are still cached, and the seed that gives this load new prompts."""
        if load.prompts_sha256:
            self._file_loads += 1
            return self._file_loads - 1, load.seed
        if load.client == "aiperf" and not load.sets_lengths:  # Another seed would replay other traces.
            return 0, load.seed
        seed = load.seed
        while _drawn_from(load, seed, repeat) in self._seeds:
            seed += 1
        self._seeds.add(_drawn_from(load, seed, repeat))
        return 0, seed


def _drawn_from(load: LoadPlan, seed: int, repeat: int) -> tuple[object, ...]:
    """Other clients than the built-in one draw from the seed alone, and are given the next one for each repeat."""
    return (load.salt, seed, repeat) if load.client == "builtin" else (load.client, seed + repeat)
