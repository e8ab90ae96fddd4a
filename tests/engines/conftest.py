import functools
import json
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.helpers.engines import rig
from tests.helpers.sandbox.rig import Account, cancel_all_jobs
from tests.helpers.sandbox.stranger import Visit

LOADS = {
    "ids": {"isl": 200, "osl": 8, "concurrency": 2, "requests": 4, "warmup": 1},
    "defaults": {"isl": 32, "osl": 6, "concurrency": 2, "requests": None, "warmup": None},
    "chat": {"api": "chat", "isl": 96, "osl": 6},
    "turns": {"api": "chat", "isl": 160, "turns": 2, "concurrency": 2, "requests": 4},
    "prefix": {"isl": 300, "shared_prefix": 256, "requests": 4},
    "rate": {"rate": 1, "arrival": "constant", "concurrency": 4, "requests": 4},
    "sessions": {"concurrency": 4, "requests": 16, "osl": 2, "window": "whole"},
}
OWN_ANSWER = {"isl": 240, "osl": 24, "turns": 2, "requests": 2}
"""The first turn fills the second block of vLLM's cache only with its answer."""
AIPERF = {"client": "aiperf", "isl": 64, "osl": 6, "concurrency": 2, "requests": 4}
TRACE = [
    {"timestamp": at_ms, "input_length": 300, "output_length": 2, "hash_ids": hashes}
    for at_ms, hashes in ((0, [1, 2, 3]), (4000, [1, 2, 4]), (4500, [1, 5, 6]))
]
SET_BY_A_TRACE = ("isl", "osl", "concurrency", "requests")
SEARCH = {
    "load": {"isl": 128, "osl": 8, "concurrency": None, "requests": "${{ 2 * concurrency }}", "warmup": 1},
    "search": {"where": "ttft_p90_ms <= 60000", "concurrency": {"max": 3}},
}
ACCURACY = {"task": "gsm8k_reasoning", "limit": 2, "fewshot": 1, "max_tokens": 8, "concurrency": 2}


class Finished(NamedTuple):
    name: str
    path: Path
    code: int
    rows: dict
    """By load."""
    user: Account
    recipe: Path
    visit: Visit
    estimate: list
    """The roles as `fit` gave them before the run."""

    @property
    def recording(self):
        return rig.recording(self.path, self.rows["record"])


@pytest.fixture(scope="session")
def finished():
    """Gives the run of a deployment under every load, from the command line. Each is made once."""

    @functools.cache
    def run(name):
        user = rig.engineer(name)
        loads = {**LOADS, "record": rig.recorder(user, "record")}
        trace = user.write("trace.jsonl", "".join(json.dumps(line) + "\n" for line in TRACE))
        loads["trace"] = {"trace": str(trace), "block_size": 128, "warmup": 0, **dict.fromkeys(SET_BY_A_TRACE)}
        variants = {variant: {"load": load} for variant, load in loads.items()}
        if name == "vllm-dp2":  # What is slow runs once on each engine.
            texts = [f"{first} old man and the sea " + "is a short novel " * 40 for first in ("One", "The")]
            prompts = user.write("prompts.jsonl", "".join(json.dumps({"prompt": text}) + "\n" for text in texts))
            variants["wrapped"] = {"load": {"isl": None, "osl": 2, "prompts": str(prompts), "requests": 6, "warmup": 1}}
            variants["own-answer"] = {"load": OWN_ANSWER}
            recipe = rig.recipe(user, name, variants=variants)
        else:
            variants |= {"aiperf": {"load": AIPERF}, "search": SEARCH}
            recipe = rig.recipe(user, name, variants=variants, accuracy=ACCURACY)
        estimate = user.cli("fit", recipe, "--cluster=site", "--only=ids", "--json").json["roles"]
        done, visit = rig.watched(user, "submit", recipe, "--cluster=site", "--wait", "--json")
        path = Path(done.json["run"])
        rows = {row["variant"]: row for row in rig.rows_of(user, path)}
        return Finished(name, path, done.code, rows, user, recipe, visit, estimate)

    return run


@pytest.fixture
def user():
    engineer = rig.engineer("engineer")
    yield engineer
    engineer.stop()
    cancel_all_jobs()
