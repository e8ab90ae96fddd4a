"""The importers, on Dynamo, TensorRT-LLM, ATOM and offloaded caches."""

import json
from pathlib import Path

import pytest
import yaml

import slurm_bench as sb
from tests.helpers.importing import BASE, imported, write
from tests.helpers.support import cli, flag, rehearse


def test_trtllm_behind_dynamo_keeps_every_option():
    prefill = {"tensor_parallel_size": 4, "moe_expert_parallel_size": 4, "pipeline_parallel_size": 1}
    prefill |= {"enable_attention_dp": True, "cuda_graph_config": None, "max_seq_len": 70, "print_iter_log": False}
    prefill |= {"cache_transceiver_config": {"backend": "UCX"}, "kv_cache_config": {"host_cache_size": 10**11}}
    decode = {**prefill, "tensor_parallel_size": 8, "enable_attention_dp": False, "max_seq_len": 96}
    del decode["cuda_graph_config"]
    source = {
        **BASE,
        "backend": {"type": "trtllm", "trtllm_config": {"prefill": prefill, "decode": decode}},
        "frontend": {"args": {"router-mode": "kv", "no-kv-events": True}},
        "dynamo": {"install": False, "request_plane": "nats"},
    }
    _, deployment, found = imported("source.yaml", source)
    assert [yaml.safe_load(found[name]["files"]["options.yaml"]) for name in ("prefill-0", "decode-0")] == [
        prefill,
        decode,
    ]
    assert (deployment.router.version, deployment.transfer.kind, flag(found["router-0"], "--router-mode")) == (
        None,
        "ucx",
        "kv",
    )
    assert "nats-0" in found and found["decode-0"]["launcher"][-3:] == ["numactl", "-m", "0,1"]
    notes, replaced, _ = imported("source.yaml", source, replace_dynamo=True)
    assert replaced.router.kind == "trtllm-router" and "replaced by trtllm-router" in notes


@pytest.mark.parametrize(
    ("dynamo", "version", "note"),
    [
        ({}, "0.8.0", ""),
        ({"wheel": "1.2.0.dev1"}, "1.2.0.dev1", "is a nightly"),
        ({"hash": "81d0555e"}, None, "builds"),
    ],
)
def test_dynamos_release_is_the_sources(dynamo, version, note):
    backend = {"sglang_config": {"prefill": {"skip-tokenizer-init": True}}, "kv_events_config": {"prefill": True}}
    notes, deployment, found = imported("source.yaml", {**BASE, "backend": backend, "dynamo": dynamo})
    assert deployment.router.version == version and note in notes
    assert {"--skip-tokenizer-init", "--kv-events-config"} <= set(found["prefill-0"]["argv"]) - set(
        found["decode-0"]["argv"]
    )


def test_a_mooncake_store_becomes_a_service():
    store = {"store_config": {"protocol": "rdma"}, "master_extra_args": ["--eviction_ratio=0.1"], "env": {"MC": "1"}}
    _, _, found = imported("source.yaml", {**BASE, "backend": {"type": "vllm", "mooncake_kv_store": store}})
    decode = found["decode-0"]
    assert found["store-0"]["argv"][-1] == "--eviction_ratio=0.1" and decode["env"]["MC"] == "1"
    config = {"protocol": "rdma", "master_server_address": "127.0.0.1:<<port:store-0.port>>"}
    assert json.loads(decode["files"]["files/mooncake.json"]) == config


def test_a_set_up_script_comes_along_with_the_files_that_it_names_and_none_from_outside():
    write("checkout/configs/patches/deps.sh", "python3 /configs/patches/fix.py /configs/link /configs/../secret\r\n")
    write("checkout/configs/patches/fix.py", "print(f'{host}')\n")
    Path("checkout/configs/link").symlink_to(Path(write("checkout/secret", "secret")).resolve())
    source = {**BASE, "backend": {}, "setup_script": "deps.sh"}
    _, deployment, found = imported("checkout/recipes/a/source.yaml", source)
    assert deployment.engine.files == {
        "patches/deps.sh": "python3 {files}/patches/fix.py /configs/link /configs/../secret\n",
        "patches/fix.py": "print(f'{host}')\n",
    }
    assert all("files/patches/deps.sh" in found[name]["files"]["setup.sh"] for name in ("decode-0", "router-0"))
    assert "is NOT run" in imported("elsewhere/source.yaml", source)[0]
    assert imported("elsewhere/source.yaml", source, root=["elsewhere", "checkout"])[1].engine.files


def test_a_recipe_is_laid_over_those_that_it_extends():
    write("bases/base.yaml", {**BASE, "backend": {}})
    child = {"extends": ["bases/base.yaml"], "name": "child", "benchmark": {"concurrencies": [8, 16]}}
    (recipe,) = sb.import_file(write("child.yaml", child)).recipes
    assert [(point.concurrency, point.load.isl) for point in sb.Cluster().plan(recipe).points] == [
        (8, 64),
        (16, 64),
    ]
    done = cli("import", write("loop.yaml", {"extends": "loop.yaml"}))
    assert done.code == 2 and "circle" in done.err


def master(framework, row, **fields):
    scenario = {"isl": 64, "osl": 8, "dram-utilization": 0.5, "search-space": [{"conc-list": [300], **row}]}
    about = {"image": "org/engine:1", "model": "org/Model", "model-prefix": "m1", "runner": "mi355x", **fields}
    return {"entry": {**about, "framework": framework, "scenarios": {"fixed-seq-len": [scenario]}}}


def test_atoms_models_file_is_put_together_as_its_script_does():
    flags = {
        "kv_cache_flags": "--kv_cache_dtype fp8",
        "tp_dp_flags": "--enable-dp-attention --enable-tbo",
        "env": "A=1",
    }
    write("models_atom.yaml", {"Model": flags})
    row = {"prefill": {"num-worker": 2, "tp": 8, "dp-attn": True}, "decode": {"num-worker": 1, "tp": 8}}
    source = master("atom-disagg", row, router={"name": "atomesh", "version": "087b82d9"})
    _, deployment, found = imported("master.yaml", source, models=write("models.yaml", {}))
    assert "--enable-tbo" in set(found["prefill-1"]["argv"]) - set(found["decode-0"]["argv"])
    assert [flag(found[name], "--max-num-seqs") for name in ("prefill-0", "decode-0")] == ["256", "300"]
    assert (deployment.router.kind, deployment.model_prefix, found["decode-0"]["env"]["A"]) == ("atomesh", "m1", "1")


@pytest.mark.parametrize(
    ("framework", "runner", "backend", "wanted"),
    [
        ("sglang", "mi355x", "hicache", "--enable-hierarchical-cache"),
        ("vllm", "mi355x", "vllm-simple", "'--kv-offloading-size', '255'"),
        ("vllm", "mi355x", "mooncake", '"global_segment_size": "68GB"'),
        ("vllm", "mi355x", "lmcache", "'--l1-size-gb', '274'"),
        ("atom", "mi355x", "lmcache", "lmcache_offload"),
        ("trt", "b200", "native", '"host_cache_size": 68500000000'),
    ],
)
def test_an_offloading_row_turns_its_cache_on_within_the_nodes_memory(framework, runner, backend, wanted):
    write("runners.yaml", {"hardware": {runner: {"available-cpu-dram-mib": 2**20}}})
    row = {"tp": 4, "kv-offloading": "dram", "kv-offload-backend": {"name": backend}}
    assert wanted in str(imported("master.yaml", master(framework, row, runner=runner))[2])


def test_launch_scripts_of_trtllm_and_of_dynamo_import():
    write("extra.yml", "enable_attention_dp: true\nkv_cache_config: {dtype: fp8}\n")
    script = "mpirun -n 1 trtllm-serve org/model --port=1 --tp_size=8 --ep_size=8 --extra_llm_api_options=extra.yml\n"
    deployment = sb.Benchmark.from_yaml(sb.import_file(write("trt.sh", script)).recipes[0]).deployment
    assert (deployment.workers, deployment.engine.args) == (
        sb.Workers(dp=8, ep=8),
        {"kv-cache-config": {"dtype": "fp8"}},
    )
    script = (
        "python -m dynamo.frontend &\n" + "python -m dynamo.vllm --model org/model --dyn-reasoning-parser x &\n" * 2
    )
    deployment = sb.Benchmark.from_yaml(sb.import_file(write("dynamo.sh", script)).recipes[0]).deployment
    assert (deployment.router, deployment.workers.count, list(deployment.engine.args)) == (
        sb.Dynamo(),
        2,
        ["dyn-reasoning-parser"],
    )


@pytest.mark.slow
def test_the_export_has_the_recipes_prefix_and_guesses_none():
    changes = {"deployment": {"hardware": "b200", "engine": {"kind": "trtllm"}}}
    run = rehearse(changes, variants={"a": {"deployment.model_prefix": "m1"}, "b": {"deployment.workers.tp": 2}})
    done = cli("export", "--format=inferencex", run.path).ok()
    assert [(record["infmax_model_prefix"], record["framework"]) for record in done.json] == [
        ("m1", "trt"),
        (None, "trt"),
    ]
    assert "deployment.model_prefix" in done.err
