import json
import re
import subprocess

import pytest
from hypothesis import given, strategies as st

import slurm_bench as sb
from slurm_bench.contract import wire
from tests.helpers.support import SPLIT, bench, by_name, cli, flag, plan

VLLM_SPLIT = {**SPLIT, "deployment.engine.kind": "vllm"}
DEP8 = {"tp": 1, "dp": 8, "ep": 8}


def test_small_workers_share_a_node_and_the_job_asks_only_for_their_gpus():
    (job,) = plan({"deployment.workers": {"count": 3, "tp": 2}}).jobs
    assert [p["gpus"] for p in job.processes if p["role"] == "worker"] == [[0, 1], [2, 3], [4, 5]]
    assert (job.nodes, job.gpus) == (1, 6)
    assert "#SBATCH --gres=gpu:6\n" in job.script and "exclusive" not in job.script and "wckey" not in job.script


@pytest.mark.parametrize(
    ("cluster", "present", "absent"),
    [
        ({"exclusive": True}, "--exclusive\n#SBATCH --export=ALL\n#SBATCH --gres=gpu:8", "cpus-per-task"),
        ({"gpu_request": "gpus-per-node", "gpu_type": "mi355x"}, "--gpus-per-node=mi355x:1", "--gres"),
        ({"gpu_request": "none", "memory_gb_per_gpu": 200}, "--mem=200G", "gpu:"),
        ({"options": {"time": "1:30:00", "comment": "a $(b) c"}}, "--comment='a $(b) c'", "--time=240"),
    ],
)
def test_the_cluster_file_says_how_the_site_is_asked(cluster, present, absent):
    script = plan(**cluster).jobs[0].script
    assert present in script and absent not in script
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


SIZES = st.sampled_from([1, 2, 4, 8, 16])


@given(
    st.sampled_from(["vllm", "sglang"]),
    st.sampled_from(["mori", "nixl", "mooncake"]),
    st.integers(1, 5),
    SIZES,
    st.integers(1, 5),
    SIZES,
)
def test_no_two_processes_share_a_gpu_or_a_port(engine, transfer, prefills, tp, decodes, dp):
    roles = {"prefill": {"count": prefills, "tp": tp}, "decode": {"count": decodes, "dp": dp}, "transfer": transfer}
    (job,) = plan({"deployment": roles, "deployment.engine.kind": engine}).jobs
    gpus = [(p["node"], gpu) for p in job.processes for gpu in p["gpus"]]
    assert len(set(gpus)) == len(gpus) == prefills * tp + decodes * dp
    assert job.nodes == -(-len(gpus) // 8)
    held = {f"{p['name']}.{purpose}" for p in job.processes for purpose in p.get("ports", ())}
    assert set(re.findall(r"<<port:([^>]*)>>", json.dumps(job.processes))) <= held


@pytest.mark.parametrize(
    ("engine", "recent", "warns"),
    [
        ({"image": "lmsysorg/sglang-rocm:v0.5.12-rocm720-mi35x-20260519"}, False, False),
        ({"image": "lmsysorg/sglang:v1.0.1-cu130"}, True, False),
        ({"image": "/images/lmsysorg+sglang+v1.0.1.sqsh"}, True, False),
        ({"image": "lmsysorg/sglang:dev", "version": "1.0"}, True, False),
        ({"image": "lmsysorg/sglang:dev"}, False, True),
    ],
)
def test_dp_attention_and_the_client_are_spelled_for_the_sglang_release(engine, recent, warns):
    made = plan(
        {"deployment.engine": {"kind": "sglang", **engine}, "deployment.workers": DEP8, "load.client": "sglang-bench"},
        {"deployment.hardware": "mi355x" if "rocm" in engine["image"] else "b200"},
    )
    worker, client = made.jobs[0].processes[:2]
    assert flag(worker, "--attn-dp-size" if recent else "--dp-size") == "8"
    assert ("--enable-dp-attention" in worker["argv"]) != recent
    assert client["argv"][2] == ("sglang.benchmark.serving" if recent else "sglang.bench_serving")
    assert any("engine.version" in warning for warning in made.warnings) == warns


def test_sglang_counts_dp_in_its_tp_and_spans_nodes():
    found = by_name(
        plan({"deployment.engine.kind": "sglang", "deployment.workers": {"dp": 16, "ep": 16, "moe": "deepep"}}).jobs[0]
    )
    first, second = found["worker-0"], found["worker-0.1"]
    assert [flag(second, name) for name in ("--tp-size", "--dp-size", "--ep-size", "--nnodes", "--node-rank")] == [
        "16",
        "16",
        "16",
        "2",
        "1",
    ]
    assert flag(first, "--dist-init-addr") == flag(second, "--dist-init-addr") and "url" not in second


def test_vllm_spans_nodes_by_tp_or_by_dp():
    tp = by_name(plan({"deployment.workers": {"tp": 8, "pp": 2}}).jobs[0])
    assert "--headless" not in tp["worker-0"]["argv"] and "--headless" in tp["worker-0.1"]["argv"]
    assert flag(tp["worker-0.1"], "--master-addr") == "<<host:0>>"
    dp = by_name(plan({"deployment.workers": {"tp": 2, "dp": 8, "ep": 16}}).jobs[0])["worker-0.1"]
    assert (flag(dp, "--data-parallel-size-local"), flag(dp, "--data-parallel-start-rank")) == ("4", "4")


def test_a_derived_value_can_be_overridden_by_the_cluster_and_the_role():
    changes = {"deployment.decode.env.MORI_IO_QP_MAX_SGE": 4, "deployment.transfer": {"kind": "mori", "queue_pairs": 8}}
    env = by_name(plan(SPLIT, changes, env={"NCCL_IB_HCA": "rdma0"}).jobs[0])["decode-1"]["env"]
    assert (env["MORI_IO_QP_MAX_SGE"], env["SGLANG_MORI_QP_PER_TRANSFER"], env["NCCL_IB_HCA"]) == ("4", "8", "rdma0")


def test_megamoe_on_amd_warns_and_takes_its_own_heap():
    changes = {"deployment.decode": {**DEP8, "moe": "megamoe"}, "load.concurrency": 1500}
    made = plan(SPLIT, changes, {"deployment.engine.version": "1.0"})
    env = by_name(made.jobs[0])["decode-0"]["env"]
    assert (env["MORI_SHMEM_MODE"], env["SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK"]) == ("VMM_HEAP", "256")
    assert made.warnings == ["MegaMoE on mi355x needs a recent image."]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({**SPLIT, "deployment.hardware": "h100", "deployment.transfer": "mori"}, "MoRI, which runs on AMD"),
        ({"deployment.hardware": "b200", "deployment.workers": {**DEP8, "moe": "mori"}}, "MoRI, which runs on AMD"),
        ({"deployment.workers": {"tp": 2, "moe": "megamoe"}}, "MegaMoE, which needs expert parallelism"),
        ({"deployment.workers": {"tp": 8, "ep": 3}}, "does not divide"),
        ({**SPLIT, "deployment.router": "vllm-router"}, "cannot front"),
        ({**VLLM_SPLIT, "deployment.router": {"kind": "vllm-router", "version": "0.1.14"}}, "only from 0.1.15"),
        ({**SPLIT, "deployment.prefill.args.page-size": 1, "deployment.decode.args.page-size": 64}, "must agree"),
        (
            {**SPLIT, "deployment.engine.args.kv-cache-dtype": "fp8", "deployment.decode.args.kv-cache-dtype": "bf16"},
            "must agree",
        ),
        ({"deployment.engine.args.max-model-len": 71}, r"below ISL \+ OSL = 72"),
        ({"deployment.engine.args.port": 8000}, "is set by the planner"),
        ({"deployment.engine.env.CUDA_VISIBLE_DEVICES": "0"}, "is set by the planner"),
        ({"deployment.router": {"kind": "vllm-router", "policy": "consistent-hash"}}, 'Did you mean "consistent_hash"'),
        ({"load.client": "aiperf", "load.turns": 2}, "cannot be given to aiperf"),
        ({"deployment.engine": {"kind": "custom", "command": "serve"}}, "must hold {port}"),
    ],
)
def test_what_cannot_work_is_refused_at_plan_time(changes, reason):
    with pytest.raises(sb.InputError, match=reason):
        plan(changes)


@pytest.mark.parametrize(
    ("cluster", "reason"),
    [
        ({"hardware": "h100"}, "has h100"),
        ({"nodes": 2}, "3 nodes in all"),
        ({"options": {"comment": "a\nb"}}, "one line"),
    ],
)
def test_what_does_not_fit_the_cluster_is_refused(cluster, reason):
    with pytest.raises(sb.InputError, match=reason):
        plan(SPLIT, **cluster)


def test_a_cluster_file_extends_the_hardware_table():
    types = {"a100": {"vendor": "nvidia", "gpus_per_node": 4}}
    assert plan({"deployment.hardware": "A100", "deployment.workers.tp": 8}, hardware_types=types).jobs[0].nodes == 2


@pytest.mark.parametrize("runtime", ["docker", "podman", "pyxis", "apptainer"])
def test_each_role_runs_in_its_own_image_with_secrets_on_no_command_line(runtime, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2-hunter2")
    changes = {
        "deployment.decode.image": "fast",
        "deployment.router": {"kind": "sglang-router", "image": "org/router:2"},
    }
    made = plan(
        SPLIT,
        changes,
        runtime=runtime,
        secrets=["HF_TOKEN"],
        models={"org/model": "/data/m"},
        images={"fast": "org/fast:3"},
    )
    found = by_name(made.jobs[0])
    assert [found[name]["image"] for name in ("prefill-0", "decode-0", "router-0")] == [
        "org/engine:1",
        "org/fast:3",
        "org/router:2",
    ]
    assert "/data/m:/data/m" in " ".join(found["decode-0"]["launcher"])
    assert (flag(found["decode-0"], "--model-path"), flag(found["decode-0"], "--served-model-name")) == (
        "/data/m",
        "org/model",
    )
    assert "hunter2" not in json.dumps([made.to_dict(), wire.encode(made.jobs[0].for_node())])
    assert len(made.jobs[0].images) == 3


def test_a_rehearsal_has_the_same_points_and_argv_but_no_gpus_or_images():
    cluster = sb.Cluster(runtime="docker")
    real, rehearsed = cluster.plan(bench(SPLIT)), cluster.plan(bench(SPLIT), rehearse=True)
    assert [p["argv"] for p in real.jobs[0].processes] == [p["argv"] for p in rehearsed.jobs[0].processes]
    assert real.points == rehearsed.points
    assert "gres" not in rehearsed.jobs[0].script and not rehearsed.jobs[0].images


def test_pack_puts_deployments_of_one_size_in_one_job():
    sweep = {"sweep": {"deployment.workers.tp": [1, 2], "deployment.engine.args.x": [1, 2, 3]}, "timeouts.job": "10m"}
    assert len(plan(sweep).jobs) == 6
    jobs = plan(sweep, {"pack": True}).jobs
    assert [len(job.sessions) for job in jobs] == [3, 3] and "--time=30\n" in jobs[0].script


def test_a_cluster_may_name_its_own_script_body(tmp_path):
    (tmp_path / "body.sh").write_text("echo mine\n{{ setup }}\n{{ supervisor }}\n")
    script = plan(template=str(tmp_path / "body.sh"), setup="module load x").jobs[0].script
    assert script.index("\necho mine\n") < script.index("\nmodule load x\n") < script.index("\npython3 ")


def test_the_gb300_sweep_has_14_points_in_12_jobs_with_megamoe_merged():
    made = cli("plan", "dsv41flash-gb300", "--json").ok().json
    assert (len({point["id"] for point in made["points"]}), len(made["jobs"])) == (14, 12)
    worker, router = made["jobs"][-1]["processes"][:2]
    assert json.loads(flag(worker, "--kernel-config")) == {
        "moe_backend": "deep_gemm_mega_moe",
        "enable_flashinfer_autotune": False,
    }
    assert (flag(router, "--intra-node-data-parallel-size"), flag(router, "--policy")) == ("2", "consistent_hash")


def test_aiperfs_connection_pool_does_not_cap_the_concurrency():
    client = plan({"load": {"client": "aiperf", "concurrency": 4096}}).jobs[0].processes[-1]
    assert client["env"]["AIPERF_HTTP_CONNECTION_LIMIT"] == "4096"
