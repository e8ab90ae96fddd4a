"""A batch limit, a KV limit and slow prefill on the real engines. One start of each meets all three, by its loads."""

import pytest

from tests.helpers.engines import rig

BATCH_LIMIT = 3
VLLM_BLOCK = 128
LIMITS = {
    "vllm": {
        "max-num-seqs": BATCH_LIMIT,
        "kv-cache-memory-bytes": 6 * VLLM_BLOCK * rig.KV_BYTES_PER_TOKEN,  # vLLM keeps one block for itself.
        "max-model-len": 384,
    },
    "sglang": {"max-running-requests": BATCH_LIMIT, "max-total-tokens": 400, "context-length": 384},
}
LOADS = {
    "batch_limit": {"isl": 8, "osl": 20, "concurrency": 9, "requests": 9},
    "kv_cache": {"isl": 130, "osl": 24, "concurrency": 6, "requests": 6},
    "prefill": {"isl": 180, "osl": 2, "concurrency": 2, "requests": 8},
}
"""By the limit that each meets. The KV cache holds two requests of the second load."""
FLAGS = {
    "vllm": {"batch_limit": "max-num-seqs", "kv_cache": "kv-cache-memory-bytes"},
    "sglang": {"batch_limit": "max-running-requests", "kv_cache": "max-total-tokens"},
}


def explain(user, engine):
    variants = {kind: {"load": {**load, "window": "whole"}} for kind, load in LOADS.items()}
    recipe = rig.recipe(user, engine, {"deployment.engine.args": LIMITS[engine]}, variants=variants)
    run = user.cli("submit", recipe, "--cluster=site", "--wait", "--json").json["run"]
    variant_of = {row["id"]: row["variant"] for row in rig.rows_of(user, run)}
    return {variant_of[point["id"]]: point for point in user.cli("explain", run, "--json").json}


@pytest.fixture(scope="module")
def explained():
    return rig.on_both_engines(explain)


@pytest.mark.parametrize("kind", LOADS)
@pytest.mark.parametrize("engine", LIMITS)
def test_a_planted_limit_is_named(explained, engine, kind):
    point = explained[engine].result()[kind]
    assert point["bottleneck"] == kind, point


@pytest.mark.parametrize("kind", ["batch_limit", "kv_cache"])
@pytest.mark.parametrize("engine", LIMITS)
def test_the_remedy_names_the_engines_own_flag(explained, engine, kind):
    assert f"deployment.engine.args.{FLAGS[engine][kind]}" in explained[engine].result()[kind]["remedy"]


@pytest.mark.parametrize("engine", LIMITS)
def test_the_engines_own_times_put_ttft_in_the_queue_or_in_prefill(explained, engine):
    points = explained[engine].result()
    held, computed = points["batch_limit"]["ttft_ms"], points["prefill"]["ttft_ms"]
    assert held["queue"] > sum(held.values()) / 2
    assert computed["prefill"] > 0.4 * sum(computed.values())
