"""Which nodes are told to read the weights ahead, and how much memory they leave."""

import pytest

import slurm_bench as sb
from tests.helpers.support import SPLIT, bench, plan

LOCAL = {"deployment.model": "/models/main", "deployment.workers.tp": 4}


def args(kind, **flags):
    return {"deployment.engine": {"kind": kind, "args": flags}}


def reading(planned):
    return planned.jobs[0].for_node().task.sessions[0].read_ahead


def test_every_node_with_a_worker_reads_and_the_head_node_does_not():
    nodes = reading(plan(SPLIT, {"deployment.head_node": True}))
    assert [(node.node, node.reserved_gib) for node in nodes] == [(1, 64), (2, 64), (3, 64)]
    assert {model.repository.repository for node in nodes for model in node.models} == {"org/model"}


def test_workers_that_share_a_node_read_each_model_once_where_the_node_has_it():
    draft = {"deployment.decode.args.speculative-draft-model-path": "/inside/draft"}
    small = {"deployment": {"model": "/models/main", "prefill": {"tp": 2}, "decode": {"tp": 2}}}
    (node,) = reading(plan(SPLIT, small, draft, runtime="docker", mounts=["/nfs/drafts:/inside"]))
    assert ([model.folder for model in node.models], node.reserved_gib) == (["/models/main", "/nfs/drafts/draft"], 48)


@pytest.mark.parametrize(
    ("change", "gib"),
    [
        (args("vllm", safetensors_load_strategy="prefetch"), 32),
        (args("vllm", cpu_offload_gb=10), 72),
        (args("vllm", kv_offloading_size=100, kv_offloading_backend="native"), 132),
        (args("sglang", enable_hierarchical_cache=True, hicache_size=50), 232),
    ],
)
def test_the_memory_for_offloading_is_left_free(change, gib):
    assert [node.reserved_gib for node in reading(plan(LOCAL, change))] == [gib]


@pytest.mark.parametrize(
    "change",
    [
        args("vllm", load_format="dummy"),
        args("vllm", load_format="fastsafetensors"),
        args("vllm", config="/configs/server.yaml"),
        args("vllm", kv_transfer_config={"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}),
        args("sglang", enable_hierarchical_cache=True, hicache_ratio=2),
        args("sglang", weight_loader_drop_cache_after_load=True),
        args("atom", load_dummy=True),
        {"deployment.engine": {"kind": "custom", "command": "serve {model} {port}"}},
        {"deployment.workers": {"tp": 8, "pp": 2}},
        {"deployment.workers": {"tp": 1, "dp": 16, "ep": 16}},
    ],
)
def test_nothing_is_read_that_the_engine_may_not_take_from_the_page_cache(change):
    assert reading(plan(LOCAL, change)) == []


def test_nothing_is_read_in_a_rehearsal_or_if_the_cluster_file_says_so():
    assert reading(plan(read_ahead=False)) == reading(sb.Cluster().plan(bench(), rehearse=True)) == []
