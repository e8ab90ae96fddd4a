"""Remember which prompts the servers may still have cached, so that no load gets cache hits from an earlier load."""

from __future__ import annotations

from slurm_bench.contract.plan import LoadPlan


class PromptHistory:
    def __init__(self) -> None:
        self._file_loads = 0
        """The number of loads from prompts files since the caches were last flushed."""
        self._sent: set[tuple[object, ...]] = set()
        """The `_prompt_key` of each load of synthetic prompts since the caches were last flushed."""

    def clear(self) -> None:
        """Forget all loads. Call this once the servers' caches have been flushed."""
        self._file_loads = 0
        self._sent.clear()

    def next_load(self, load: LoadPlan, repeat: int) -> tuple[int, int]:
        """Record a load that is about to be sent, and return what it needs to get uncached prompts.

        That is the number of earlier loads from prompts files that may still be cached, and the seed to use.
        """
        if load.prompts_sha256:
            self._file_loads += 1
            return self._file_loads - 1, load.seed
        if load.client == "aiperf" and not load.sets_lengths:  # Another seed would replay other traces.
            return 0, load.seed
        seed = load.seed
        while _prompt_key(load, seed, repeat) in self._sent:
            seed += 1
        self._sent.add(_prompt_key(load, seed, repeat))
        return 0, seed


def _prompt_key(load: LoadPlan, seed: int, repeat: int) -> tuple[object, ...]:
    """Return the values that determine a load's synthetic prompts.

    An external client draws its prompts from the seed alone, and is given the next seed for each repeat.
    """
    return (load.salt, seed, repeat) if load.client == "builtin" else (load.client, seed + repeat)
