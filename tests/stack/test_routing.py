"""A router's policy gets what it routes by: as planned, and from the real routers in front of the simulator."""

import pytest

import slurm_bench as sb
from slurm_bench.contract.plan import RouterNeeds
from tests.helpers.support import plan, rehearse, tool

SPLIT = {"prefill": {"count": 3}, "decode": {}}
SEVERAL = {"workers": {"count": 3}}
MORI, NIXL = {**SPLIT, "transfer": "mori"}, {**SPLIT, "transfer": "nixl", "hardware": "b200"}
AGENTX = {"client": {"kind": "aiperf", "scenario": "agentx"}, "api": "chat", "duration": 900}
OLD_SGLANG, NEW_SGLANG = "lmsysorg/sglang-rocm:v0.5.20", "lmsysorg/sglang-rocm:v0.5.21"
BY_PREFILL = {"prefill-policy": "cache_aware"}
AFFINITY = {"router-session-affinity-ttl-secs": 60}


def behind(router, policy, engine, layout, version=None, image="org/engine:1", **args):
    routing = {"kind": router, "policy": policy, "version": version, "args": args}
    return {"deployment": {**layout, "engine": {"kind": engine, "image": image}, "router": routing}}


def planned_point(deployment, **load):
    return plan(deployment, {"load": load}).jobs[0].for_node().task.sessions[0].points[0]


@pytest.mark.parametrize(
    ("deployment", "needs"),
    [
        (behind("sglang-router", "cache_aware", "sglang", SEVERAL), RouterNeeds()),
        (behind("sglang-router", "cache_aware", "sglang", {"prefill": {}, "decode": {}}), RouterNeeds()),
        (behind("sglang-router", "random", "sglang", SPLIT, image=NEW_SGLANG, **BY_PREFILL), RouterNeeds(True)),
        (behind("vllm-router", "cache_aware", "vllm", {"workers": {"dp": 2}}), RouterNeeds(True)),
        (behind("vllm-router", "consistent_hash", "vllm", NIXL), RouterNeeds(session_header="X-Session-ID")),
        (behind("atomesh", "dp_sticky", "atom", SPLIT), RouterNeeds(session_header="X-Session-ID")),
        (behind("trtllm-router", "conversation", "trtllm", NIXL), RouterNeeds(session_header="X-Session-ID")),
        (behind("dynamo", "kv", "vllm", SEVERAL), RouterNeeds()),
        (behind("sglang-router", "power_of_two", "sglang", SPLIT, image=OLD_SGLANG), RouterNeeds()),
        (behind("vllm-router", "power_of_two", "vllm", SEVERAL, "0.1.17"), RouterNeeds()),
        (behind("vllm-router", "cache_aware", "vllm", MORI, "0.1.17"), RouterNeeds()),
    ],
)
def test_requests_change_only_where_the_policy_needs_it(deployment, needs):
    point = planned_point(deployment, turns=2)
    assert (point.load.router_needs, point.notes) == (needs, [])


@pytest.mark.parametrize(
    ("deployment", "variable"),
    [
        (behind("sglang-router", "manual", "sglang", SPLIT), "X_SMG_ROUTING_KEY"),
        (behind("dynamo", "kv", "vllm", SEVERAL, **AFFINITY), "X_DYNAMO_SESSION_ID"),
    ],
)
def test_aiperf_sends_the_header_that_the_policy_reads(deployment, variable):
    assert planned_point(deployment, **AGENTX).process.env[f"AIPERF_HTTP_{variable}_FROM_CORRELATION_ID"] == "1"


@pytest.mark.parametrize(("extra_body", "as_text"), [({"temperature": 0}, False), ({"logit_bias": {"7": 1}}, True)])
def test_a_load_avoids_generate_if_the_router_would_drop_part_of_its_body(extra_body, as_text):
    point = planned_point(behind("sglang-router", "random", "sglang", SPLIT), extra_body=extra_body)
    assert point.load.router_needs.text_prompts == as_text


@pytest.mark.parametrize(
    ("deployment", "load", "warning"),
    [
        (behind("vllm-router", "consistent_hash", "vllm", MORI), AGENTX, "where aiperf cannot put it"),
        (behind("vllm-router", "cache_aware", "vllm", SEVERAL), {"api": "chat", "shared_prefix": 32}, "not read chat"),
        (behind("vllm-router", "cache_aware", "vllm", NIXL), {"turns": 2, "range_ratio": 0.8}, "equal output length"),
        (behind("sglang-router", "random", "sglang", SPLIT), {"api": "chat", "extra_body": {"rid": "a"}}, "drops rid"),
        (behind("sglang-router", "power_of_two", "sglang", SPLIT, image=NEW_SGLANG), {}, "chooses at random"),
        (behind("sglang-router", "cache_aware", "sglang", SPLIT), {}, "SGLang's images from 0.5.13"),
        (behind("atomesh", "cache_aware", "atom", SPLIT), {}, "chooses at random"),
        (behind("atomesh", "power_of_two", "atom", SPLIT), {}, "chooses at random"),
    ],
)
def test_what_no_client_can_tell_the_router_is_a_warning(deployment, load, warning):
    assert any(warning in note for note in planned_point(deployment, **load).notes)


@pytest.mark.parametrize(
    "deployment",
    [
        behind("vllm-router", "cache_aware", "vllm", MORI),
        behind("vllm-router", "power_of_two", "vllm", SEVERAL),
        behind("vllm-router", "power_of_two", "vllm", NIXL),
        behind("sglang-router", "power_of_two", "vllm", SEVERAL),
        behind("sglang-router", "power_of_two", "sglang", SPLIT, "0.3.2", NEW_SGLANG),
        behind("sglang-router", "cache_aware", "sglang", SPLIT, "0.3.2", NEW_SGLANG),
        behind("sglang-router", "cache_aware", "sglang", SPLIT, image=None),
        behind("atomesh", "prefix_hash", "atom", {"prefill": {}, "decode": {}}),
    ],
)
def test_a_policy_that_cannot_learn_what_it_routes_by_is_refused(deployment):
    with pytest.raises(sb.InputError, match=r"router.policy is \w+, but .* Use one of random, round_robin"):
        plan(deployment)


def test_a_refusal_names_the_release_that_mends_it():
    with pytest.raises(sb.InputError, match=r"vllm-router 0\.1\.17 mends this"):
        plan(behind("vllm-router", "cache_aware", "vllm", MORI))


SESSIONS = {"isl": 256, "osl": 8, "turns": 4, "concurrency": 5, "requests": 80, "warmup": 0, "window": "whole"}
STICKY_HIT_RATE = 0.56
"""Sessions that stay on a worker find 58% or more of their tokens cached, and scattered ones about a third."""


def assert_that_sessions_stay_and_spread(*changes, **cluster):
    variants = {api: {"load.api": api} for api in ("completions", "chat")}
    pace = {"deployment.engine.env.SLURM_BENCH_SIMULATE": "speed=4"}
    rows = rehearse(*changes, pace, load=SESSIONS, variants=variants, cluster=cluster).results()
    assert [row.state for row in rows] == ["succeeded"] * 2
    for row in rows:
        served = [sum(ranks.values()) for name, ranks in row["requests_by_rank"].items() if "decode" not in name]
        assert row.prefix_hit_rate > STICKY_HIT_RATE, row.variant
        assert max(served) < sum(served), row.variant


@pytest.mark.parametrize(
    "deployment",
    [
        pytest.param(behind("sglang-router", "manual", "sglang", SPLIT), id="sglang-manual"),
        pytest.param(behind("vllm-router", "cache_aware", "vllm", SEVERAL), id="vllm-cache-aware"),
        pytest.param(behind("vllm-router", "consistent_hash", "vllm", MORI), id="vllm-mori-hash"),
    ],
)
@pytest.mark.slow
def test_a_real_router_keeps_each_session_on_one_worker(deployment):
    assert_that_sessions_stay_and_spread(deployment)


@pytest.mark.parametrize(("policy", "args"), [("kv", {}), ("round-robin", AFFINITY)])
@pytest.mark.needs("dynamo")
def test_dynamo_keeps_each_session_on_one_worker(policy, args):
    programs = {"ai-dynamo": str(tool("dynamo/bin/python3"))}
    alone = {"load": {"concurrency": 1, "requests": 60}}  # The kv policy would trade a prefix for a less busy worker.
    assert_that_sessions_stay_and_spread(behind("dynamo", policy, "vllm", SEVERAL, **args), alone, programs=programs)
