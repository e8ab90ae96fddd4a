"""Several front ends, and a head node without workers, as they are planned."""

import pytest

import slurm_bench as sb
from slurm_bench.contract.placeholders import API_KEY, LOOPBACK, host, port
from tests.helpers.support import SPLIT, bench, by_name, flag, plan

TWO_WORKERS = {"deployment.workers": {"count": 2, "tp": 8}}
HEAD_NODE = {"deployment.head_node": True}
VLLM_SPLIT = [SPLIT, {"deployment.engine.kind": "vllm"}]


def router(kind, count=3, **fields):
    return {"deployment.router": {"kind": kind, "count": count, **fields}}


def front_ends(made):
    return [process for process in made.jobs[0].processes if process["role"] == "router"]


def nodes(made):
    return {name: process["node"] for name, process in by_name(made.jobs[0]).items()}


@pytest.mark.parametrize(
    ("kind", "engine", "prefix"),
    [
        ("dynamo", "vllm", "--http-"),
        ("vllm-router", "vllm", "--"),
        ("sglang-router", "sglang", "--"),
        ("atomesh", "atom", "--"),
    ],
)
def test_each_front_end_has_its_own_loopback_port_and_must_list_every_worker(kind, engine, prefix):
    found = front_ends(plan(TWO_WORKERS, router(kind), {"deployment.engine.kind": engine}))
    assert [(process["name"], process["node"]) for process in found] == [(f"router-{n}", 0) for n in range(3)]
    for process in found:
        own_port = port(process["name"], "http")
        assert (flag(process, f"{prefix}host"), flag(process, f"{prefix}port")) == (LOOPBACK, own_port)
        assert own_port in process["ready"]["roster"]["url"] and process["ready"]["roster"]["workers"] == 2
    assert "router-0" not in str(found[2]["argv"])


def test_every_front_end_asks_for_the_key():
    found = front_ends(plan(SPLIT, router("sglang-router")))
    assert [flag(process, "--api-key") for process in found] == [API_KEY] * 3


def test_on_one_node_dynamos_front_ends_read_the_folder_in_which_the_workers_register():
    job = plan({"deployment.workers.count": 2}, router("dynamo")).jobs[0]
    folders = [process["env"]["DYN_FILE_KV"] for process in job.processes if process["role"] in ("worker", "router")]
    assert len(folders) == 5 and len(set(folders)) == 1


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"policy": "kv"}, True),
        ({"policy": "kv", "count": 1}, False),
        ({}, False),
        ({"policy": "kv", "args": {"router-replica-sync": False}}, False),
        ({"policy": "kv", "args": {"no-router-replica-sync": True}}, False),
        ({"policy": "kv", "env": {"DYN_ROUTER_REPLICA_SYNC": "false"}}, False),
    ],
)
def test_dynamos_kv_routers_share_their_load_unless_the_recipe_says_otherwise(fields, expected):
    assert ("--router-replica-sync" in front_ends(plan(router("dynamo", **fields)))[0]["argv"]) == expected


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ([*VLLM_SPLIT, router("vllm-router")], "registers with only one"),
        ([router("dynamo", 65)], "the limit is 64"),
        ([router("dynamo", 0)], "1"),
    ],
)
def test_a_count_that_cannot_work_is_refused(changes, reason):
    with pytest.raises(sb.InputError, match=f"deployment.router.count .*{reason}"):
        plan(*changes)


def test_tensorrt_llms_proxies_give_their_kv_transfers_different_ids():
    trtllm = [SPLIT, {"deployment": {"hardware": "b200", "engine": {"kind": "trtllm"}}}]
    first, *_, last = (found["files"]["proxy.yaml"] for found in front_ends(plan(*trtllm, router("trtllm-router"))))
    assert '"node_id": 0' in first and '"node_id": 2' in last and port("router-2", "http") in last
    assert "node_id" not in front_ends(plan(*trtllm))[0]["files"]["proxy.yaml"]


def split(prefill, decode):
    return {"deployment": {"prefill": {"count": prefill}, "decode": {"count": decode}, "transfer": "nixl"}}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        pytest.param([TWO_WORKERS, router("dynamo", 1)], 1, id="one front end"),
        pytest.param([{"deployment.workers": {"count": 3, "tp": 16}}, router("dynamo")], 3, id="workers"),
        pytest.param([{"deployment.workers": {"count": 3, "dp": 4}}, router("vllm-router")], 12, id="ranks"),
        pytest.param([split(6, 4), router("dynamo")], 12, id="both roles"),
        pytest.param([split(17, 11), router("dynamo")], 17, id="the larger role"),
    ],
)
def test_the_routing_cycle_is_what_a_round_robin_needs_to_reach_every_target(changes, expected):
    assert plan(*changes).jobs[0].for_node().task.sessions[0].routing_cycle == expected


def test_several_vllm_routers_can_front_prefill_and_decode_over_nixl():
    assert len(front_ends(plan(*VLLM_SPLIT, {"deployment.transfer": "nixl"}, router("vllm-router")))) == 3


@pytest.mark.parametrize(
    ("policy", "count", "warns"), [("cache_aware", 2, True), ("cache_aware", 1, False), ("random", 2, False)]
)
def test_a_policy_whose_state_is_not_shared_gets_a_warning(policy, count, warns):
    warnings = plan(TWO_WORKERS, router("vllm-router", count, policy=policy)).warnings
    assert any("has routed itself" in warning for warning in warnings) == warns


def test_the_clients_get_every_front_end_or_are_refused():
    client = by_name(plan(router("dynamo"), {"load.client": "aiperf"}).jobs[0])["client-0"]
    assert all(port(f"router-{index}", "http") in " ".join(client["argv"]) for index in range(3))
    with pytest.raises(sb.InputError, match=r"load\.client .*router\.count is 3"):
        plan(router("dynamo"), {"load.client": "vllm-bench"})


def test_both_fields_are_in_the_point_id_unless_they_have_their_defaults():
    variants = [[router("dynamo", 1), {"deployment.head_node": False}], [router("dynamo", 2)], [HEAD_NODE]]
    ids = [plan({"deployment.router": "dynamo"}, *changes).points[0].id for changes in ([], *variants)]
    assert ids[0] == ids[1] and len(set(ids)) == 3


def test_a_sweep_of_the_count_says_what_is_counted():
    made = sb.Cluster().plan(bench({"deployment.router": "dynamo"}, sweep={"deployment.router.count": [1, 4]}))
    assert [point.label for point in made.points] == ["router.count=1", "router.count=4"]


def test_python_gives_the_same_deployment_as_a_recipe():
    written = bench(router("dynamo"), HEAD_NODE).deployment
    engine = sb.VLLM(image="org/engine:1")
    built = sb.Aggregated(
        model="org/model", hardware="mi355x", engine=engine, router=sb.Dynamo(count=3), head_node=True
    )
    assert built == written


def test_a_head_node_has_the_front_ends_services_and_client_and_its_gpus_are_paid_for():
    made = plan(TWO_WORKERS, router("dynamo", 2), HEAD_NODE)
    on_head = dict.fromkeys(("etcd-0", "router-0", "router-1", "client-0"), 0)
    assert nodes(made) == {"worker-0": 1, "worker-1": 2, "gate.1": 1, "gate.2": 2, **on_head}
    (job,) = made.jobs
    assert (job.nodes, job.gpus, job.gpus_held) == (3, 16, 24) and "--nodes=3" in job.script


def test_a_worker_across_nodes_begins_after_the_head_node():
    made = plan({"deployment.workers.tp": 16}, HEAD_NODE)
    workers = [process for process in made.jobs[0].processes if process["role"] == "worker"]
    assert [(process["node"], flag(process, "--master-addr")) for process in workers] == [(1, host(1)), (2, host(1))]


def test_the_only_worker_beside_a_head_node_leaves_loopback_and_asks_for_the_key():
    (job,) = plan({"deployment.engine.kind": "sglang"}, HEAD_NODE).jobs
    worker = by_name(job)["worker-0"]
    assert (flag(worker, "--host"), flag(worker, "--api-key")) == (host(1), API_KEY)
    assert job.for_node().task.sessions[0].url == f"http://{host(1)}:{port('worker-0', 'http')}"


def test_workers_that_share_a_node_need_no_rdma_to_reach_the_head_node():
    made = plan(SPLIT, {"deployment.prefill.tp": 4, "deployment.decode": {"count": 1, "tp": 4}}, HEAD_NODE)
    assert made.jobs[0].nodes == 2 and not made.jobs[0].sessions[0].needs_fabric


@pytest.mark.parametrize(("tp", "warns"), [(4, False), (8, True)])
def test_only_workers_on_several_nodes_need_one_nvlink_domain(tp, warns):
    made = plan({"deployment": {"hardware": "gb200", "workers": {"tp": tp}}}, HEAD_NODE, exclusive=True)
    assert any("NVLink" in warning for warning in made.warnings) == warns


def test_the_head_node_counts_towards_the_size_of_the_cluster():
    with pytest.raises(sb.InputError, match="makes 3 nodes in all"):
        plan(TWO_WORKERS, HEAD_NODE, nodes=2)


def test_a_service_for_each_node_runs_only_beside_workers():
    services = {"deployment.services": {"cache": {"command": "cache {port}", "per_node": True}}}
    made = plan(TWO_WORKERS, HEAD_NODE, services)
    assert {name: node for name, node in nodes(made).items() if "cache" in name} == {"cache-1": 1, "cache-2": 2}
    assert set(front_ends(made)[0]["needs"]) == {"worker-0", "worker-1", "cache-1"}


@pytest.mark.parametrize("key", [None, False])
def test_nats_takes_long_prompts_with_and_without_a_key(key):
    made = plan(router("dynamo", request_plane="nats"), {"deployment.engine.args.api-key": key})
    nats = by_name(made.jobs[0])["nats-0"]
    assert flag(nats, "--config").endswith("/nats.conf") and "max_payload: 64MB" in nats["files"]["nats.conf"]
    assert ("token" in nats["files"]["nats.conf"]) == (key is None)


def test_a_service_on_the_head_node_cannot_see_gpus():
    with pytest.raises(sb.InputError, match="sees_gpus would see no GPUs"):
        plan(HEAD_NODE, {"deployment.services": {"cache": {"command": "cache {port}", "sees_gpus": True}}})


@pytest.mark.parametrize(
    ("prefill_dp", "decode_dp", "read_mode", "expected"), [(4, 8, True, "4"), (1, 8, True, None), (1, 8, False, "8")]
)
def test_over_mori_vllm_router_gets_the_dp_size_of_the_side_that_does_not_move_the_cache(
    prefill_dp, decode_dp, read_mode, expected
):
    layout = {
        "engine": {"image": "vllm/vllm-openai-rocm:v0.35.0"},
        "prefill": {"dp": prefill_dp},
        "decode": {"dp": decode_dp},
        "transfer": {"kind": "mori", "read_mode": read_mode},
    }
    (process,) = front_ends(plan({"deployment": layout}))
    name = "--intra-node-data-parallel-size"
    assert (flag(process, name) if name in process["argv"] else None) == expected


def test_a_sweep_over_routers_keeps_the_number_of_front_ends():
    base = {"deployment.workers.count": 2, "deployment.router": {"kind": "sglang-router", "count": 3}}
    points = plan(base, {"sweep": {"deployment.router.kind": ["sglang-router", "vllm-router", "dynamo"]}}).points
    assert len({point.deployment.router.kind for point in points}) == 3
    assert {point.deployment.router.count for point in points} == {3}
