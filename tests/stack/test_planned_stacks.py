"""What is planned for TensorRT-LLM, ATOM and Dynamo."""

import json
import re
from pathlib import Path

import pytest
import yaml

import slurm_bench as sb
from slurm_bench.stack.engines.trtllm import options
from tests.helpers.support import by_name, flag, plan

TRTLLM = {"deployment": {"hardware": "gb200", "engine": {"kind": "trtllm"}}}
ATOM = {"deployment.engine.kind": "atom"}
DYNAMO = {"deployment": {"hardware": "gb200", "router": "dynamo"}}
SPLIT = {"deployment": {"prefill": {"tp": 4}, "decode": {"tp": 4}}}
REFERENCE = yaml.safe_load(Path(__file__).with_name("trtllm-reference.yaml").read_text())


def processes(*changes, **cluster):
    return by_name(plan(*changes, **cluster).jobs[0])


def file_of(process, name="options.yaml"):
    return yaml.safe_load(re.sub(r": <<port:[^>]*>>", ": 1", process["files"][name]))


def flags_of(process, after):
    return {word[2:] for word in process["argv"][process["argv"].index(after) :] if word.startswith("--")}


def test_trtllms_args_become_its_file_and_flags_however_they_are_spelled():
    pasted = "--max_seq_len 4096 --kv_cache_dtype fp8 --free_gpu_memory_fraction 0.60 --tool_parser qwen3"
    own = {"kv_cache_config.enable_block_reuse": False, "cuda_graph_config": None, "print_iter_log": False}
    changes = {"deployment": {"engine": {"args": pasted}, "workers": {"dp": 4, "ep": 4, "args": own}}}
    worker = processes(TRTLLM, changes)["worker-0"]
    assert file_of(worker) == {
        "tensor_parallel_size": 4,
        "moe_expert_parallel_size": 4,
        "pipeline_parallel_size": 1,
        "enable_attention_dp": True,
        "max_seq_len": 4096,
        "kv_cache_config": {"dtype": "fp8", "free_gpu_memory_fraction": 0.6, "enable_block_reuse": False},
        "cuda_graph_config": None,
        "print_iter_log": False,
    }
    assert (worker["argv"][0], flag(worker, "--tool_parser"), flag(worker, "--tp_size")) == ("mpirun", "qwen3", "4")


def test_turning_cuda_graphs_off_makes_another_point():
    ids = [plan(TRTLLM, {"deployment.engine.args": args}).points[0].id for args in ({}, {"cuda_graph_config": None})]
    assert ids[0] != ids[1]


def test_trtllms_flags_and_keys_are_in_its_makers_reference_files():
    given = {"deployment.engine.args": dict.fromkeys(options.FLAGS, "x")}
    of_proxy = {"log_level": "info", "schedule_style": "context_first", "metadata_server_config_file": "x"}
    found = processes(TRTLLM, SPLIT, given, {"deployment.router": {"kind": "trtllm-router", "args": of_proxy}})
    assert flags_of(found["decode-0"], "trtllm-serve") <= set(REFERENCE["serve"].split())
    assert flags_of(found["router-0"], "trtllm-serve") <= set(REFERENCE["disaggregated"].split())
    shipped = sb.Cluster().plan("dsr1-fp4-gb300-trtllm-dynamo")
    workers = [found["decode-0"], *(one for job in shipped.jobs for one in job.processes if one["gpus"])]
    assert {key for worker in workers for key in file_of(worker)} <= set(REFERENCE["options"].split())
    assert set(options.SHORTHANDS) <= set(REFERENCE["serve"].split()) and not shipped.warnings


def test_an_option_that_trtllm_is_not_known_to_have_is_warned_of():
    (warning,) = plan(TRTLLM, {"deployment.engine.args.kvcache_configs": {}}).warnings
    assert 'Did you mean "kv_cache_config"?' in warning


def test_the_proxys_file_lists_the_workers_and_takes_its_own_keys():
    router = {"kind": "trtllm-router", "policy": "load_balancing", "args": {"max_retries": 0}}
    found = processes(TRTLLM, SPLIT, {"deployment": {"router": router, "decode": {"count": 2}}})
    config = file_of(found["router-0"], "proxy.yaml")
    urls = ["<<host:1>>:<<port:decode-0.http>>", "<<host:2>>:<<port:decode-1.http>>"]
    assert config["generation_servers"] == {"num_instances": 2, "urls": urls, "router": {"type": "load_balancing"}}
    assert (config["port"], config["max_retries"]) == (1, 0) and found["router-0"]["after_workers"]


def test_trtllms_transfer_is_read_from_its_own_options():
    made = plan(TRTLLM, SPLIT, {"deployment.engine.args.cache_transceiver_config.backend": "UCX"})
    assert made.points[0].deployment.transfer == sb.UCX()


def test_a_step_across_nodes_counts_all_its_gpus_and_needs_its_image_on_each():
    (job,) = plan(TRTLLM, {"deployment.workers": {"tp": 4, "pp": 2}}, runtime="pyxis").jobs
    (worker,) = job.sessions[0].servers
    assert (job.nodes, job.gpus, job.images[0].nodes) == (2, 8, [0, 1])
    assert {"--ntasks=8", "--mpi=pmix"} <= set(worker.launcher) and "--mpi=pmix" not in worker.attach.start_new
    assert "CUDA_VISIBLE_DEVICES" not in worker.env and worker.argv[0] == "trtllm-llmapi-launch"


@pytest.mark.parametrize(
    ("changes", "fakes"),
    [
        ({"model": "nvidia/DeepSeek-R1-0528", "engine": {"env": {"TLLM_OVERRIDE_LAYER_NUM": 61}}}, 0),
        ({"model": "nvidia/DeepSeek-R1-0528", "engine": {"env": {"TLLM_OVERRIDE_LAYER_NUM": 4}}}, 1),
        ({"model": "zai-org/GLM-5", "engine": {"env": {"TLLM_OVERRIDE_LAYER_NUM": 61}}}, 1),
        ({"engine": {"env": {"TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS": 2}}}, 1),
        ({"hardware": "mi355x", "engine": {"kind": "atom", "args": {"spec-decode-acceptance-length": 3}}}, 1),
    ],
)
def test_what_makes_the_output_wrong_on_purpose_is_marked(changes, fakes):
    assert len(plan(TRTLLM, {"deployment": changes}).jobs[0].for_node().task.sessions[0].fakes) == fakes


def test_atom_has_its_own_spellings_router_and_transfer():
    args = {"kv-cache-dtype": "fp8", "enable-prefix-caching": False}
    layout = {"prefill": {"dp": 8, "ep": 8}, "decode": {"tp": 8}, "engine": {"args": args}}
    found = processes(ATOM, {"deployment": layout})
    prefill = found["prefill-0"]
    assert (flag(prefill, "-tp"), flag(prefill, "--kv_cache_dtype")) == ("8", "fp8")
    assert {"--enable-dp-attention", "--enable-expert-parallel", "--no-enable_prefix_caching"} <= set(prefill["argv"])
    assert '"handshake_port":<<port:prefill-0.handshake>>' in flag(prefill, "--kv-transfer-config")
    assert (found["router-0"]["argv"][:2], flag(found["router-0"], "--backend")) == (["atomesh", "launch"], "atom")


def test_behind_dynamo_each_node_of_a_dp_worker_registers_and_is_counted():
    changes = {"deployment": {"workers": {"dp": 8, "ep": 8}, "router": {"policy": "kv"}}}
    found = processes(DYNAMO, changes)
    second = found["worker-0.1"]
    assert second["argv"][:3] == ["python3", "-m", "dynamo.vllm"] and not {"--port", "--headless"} & set(second["argv"])
    assert (flag(second, "--data-parallel-start-rank"), second["ports"]["events"]) == ("4", 8)
    assert json.loads(flag(second, "--kv-events-config"))["enable_kv_cache_events"]
    assert found["router-0"]["ready"]["roster"]["workers"] == 2
    assert processes(DYNAMO, {"deployment.workers.tp": 8})["router-0"]["ready"]["roster"]["workers"] == 1


@pytest.mark.parametrize(
    ("router", "image", "services"),
    [
        ({}, "org/engine:1", {"etcd-0": None}),
        ({"version": "0.9.1"}, "org/engine:1", {"etcd-0": None, "nats-0": None}),
        ({"request_plane": "nats"}, "org/engine:1", {"etcd-0": None, "nats-0": None}),
        ({}, "nvidia/ai-dynamo/vllm-runtime:1.6.1", {"etcd-0": "nvidia/ai-dynamo/vllm-runtime:1.6.1"}),
        (
            {},
            "/ai-dynamo_vllm-runtime_0.8.sqsh",
            dict.fromkeys(("etcd-0", "nats-0"), "/ai-dynamo_vllm-runtime_0.8.sqsh"),
        ),
    ],
)
def test_dynamo_gets_the_services_that_its_release_needs_from_where_they_are(router, image, services):
    changes = {"deployment": {"router": router, "engine": {"image": image}}}
    found = processes(DYNAMO, SPLIT, changes, runtime="pyxis")
    assert {name: one.get("image") for name, one in found.items() if one["role"] == "service"} == services
    assert found["decode-0"]["needs"] == list(services) and found["router-0"]["image"] == image


def test_a_rehearsal_leaves_out_nats_and_the_flags_of_another_release():
    router = {"version": "0.8.1", "request_plane": "nats", "args": {"router-reset-states": True}}
    recipe = plan(DYNAMO, {"deployment.router": router}).benchmark
    found = by_name(sb.Cluster().plan(recipe, rehearse=True).jobs[0])
    assert "nats" not in str(found) and "--router-reset-states" not in found["router-0"]["argv"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ([TRTLLM, {"deployment.workers": {"tp": 2, "dp": 2}}], "Write dp: 4 alone"),
        ([TRTLLM, {"deployment.engine.args.cp_size": 2}], "adds GPUs"),
        ([TRTLLM, {"deployment.engine.args.tp_size": 2}], "Use the field `tp`"),
        ([TRTLLM, {"deployment.engine.args.config": "a.yaml"}], "Put that file's keys in args"),
        ([TRTLLM, {"deployment.hardware": "mi355x"}], "runs on NVIDIA GPUs"),
        ([TRTLLM, {"deployment.workers.tp": 8}], "MPI tasks docker cannot start"),
        ([TRTLLM, {"deployment.engine.args.max_seq_len": 70}], "below ISL + OSL = 72"),
        ([TRTLLM, SPLIT, {"deployment.prefill.args.max_seq_len": 64}], "below ISL + 1 = 65"),
        ([TRTLLM, SPLIT, {"deployment.router": "vllm-router"}], "Use trtllm-router"),
        ([TRTLLM, {"deployment.router": "trtllm-router"}], "cannot front aggregated trtllm workers. Use dynamo"),
        (
            [
                TRTLLM,
                SPLIT,
                {"deployment.transfer": "nixl", "deployment.engine.args.cache_transceiver_config.backend": "UCX"},
            ],
            "has the backend UCX",
        ),
        ([TRTLLM, DYNAMO, {"deployment.engine.args.tool_parser": "x"}], "which Dynamo replaces"),
        ([ATOM, {"deployment.workers.tp": 16}], "ATOM cannot span nodes"),
        ([ATOM, {"deployment.workers": {"dp": 4, "tp": 2}}], "Write dp: 8 alone"),
        ([ATOM, {"deployment.workers": {"tp": 8, "ep": 4}}], "must be 1 or 8"),
        ([ATOM, {"deployment.router": "dynamo"}], "cannot front aggregated atom workers. Use atomesh"),
        ([ATOM, SPLIT, {"deployment.transfer": "mori"}], "which atom lacks. Use mooncake"),
        ([ATOM, {"deployment.engine.args.api-key": True}], "atom takes no API key"),
        ([SPLIT, {"deployment.transfer": "ucx"}], "which vllm lacks"),
        ([SPLIT, {"deployment.router": "dynamo", "deployment.transfer": "mori"}], "lacks behind dynamo"),
        ([DYNAMO, {"deployment.engine.args.api-key": True}], "dynamo takes no API key"),
        ([DYNAMO, {"deployment.engine.args.tool-call-parser": "x"}], "Use dyn-tool-call-parser"),
        ([DYNAMO, {"deployment.router.policy": "least_loadd"}], 'Did you mean "least-loaded"'),
    ],
)
def test_what_an_engine_cannot_spell_or_a_router_cannot_front_is_refused(changes, reason):
    with pytest.raises(sb.InputError, match=re.escape(reason)):
        plan(*changes, runtime="docker")


def test_behind_dynamo_vllm_takes_a_transfer_that_it_can_have_on_amd_too():
    assert plan(SPLIT, {"deployment.router": "dynamo"}).points[0].deployment.transfer == sb.NIXL()
