"""What the planner sets so that an engine's own defaults do not fail a job or spoil its result."""

import re
import subprocess

import pytest

import slurm_bench as sb
from slurm_bench.common.diagnosis import causes
from slurm_bench.stack.engines import all_diagnostics
from tests.helpers.support import SPLIT, bench, by_name, flag, plan, rehearse

SGLANG = {"deployment.engine": {"kind": "sglang", "version": "0.5.12"}}
TRTLLM = {"deployment": {"hardware": "gb200", "engine": {"kind": "trtllm"}}}
MTP = {"speculative-algorithm": "NEXTN", "speculative-num-steps": 3}
OLD_ATOM = "rocm/atom:rocm7.2.3_ubuntu24.04_py3.12_pytorch_release_2.10.0_atom20260511"
NEW_ATOM = "rocm/atom-dev:nightly_202608201032"


def processes(*changes, **cluster):
    return by_name(plan(*changes, **cluster).jobs[0])


@pytest.mark.parametrize(
    ("hardware", "workers", "exclusive", "value"),
    [
        ("mi355x", {"tp": 8}, False, "0"),
        ("mi355x", {"tp": 4, "count": 2}, True, "0"),
        ("mi355x", {"tp": 8}, True, None),
        ("h100", {"tp": 8}, False, None),
    ],
)
def test_sglang_on_amd_pins_its_ranks_only_on_a_node_of_its_own(hardware, workers, exclusive, value):
    found = processes(SGLANG, {"deployment": {"hardware": hardware, "workers": workers}}, exclusive=exclusive)
    assert found["worker-0"]["env"].get("SGLANG_SET_CPU_AFFINITY") == value


def test_a_recipe_that_pins_sglangs_ranks_on_a_shared_node_is_obeyed_and_warned():
    made = plan(SGLANG, {"deployment.engine.env.SGLANG_SET_CPU_AFFINITY": 1})
    assert by_name(made.jobs[0])["worker-0"]["env"]["SGLANG_SET_CPU_AFFINITY"] == "1"
    assert "exclusive: true" in made.warnings[0]


@pytest.mark.parametrize(
    ("version", "args", "needed"),
    [
        ("0.5.12", {}, 74),
        ("0.5.12", MTP, 76),
        ("0.5.12", MTP | {"speculative-eagle-topk": 4, "speculative-num-draft-tokens": 8}, 84),
        ("1.0.1", MTP, 76),
        ("1.0.1", {"speculative-algorithm": "NGRAM"}, 72),
    ],
)
def test_sglangs_context_must_also_hold_the_tokens_that_it_reserves(version, args, needed):
    def with_context(length):
        return plan(SGLANG, {"deployment.engine": {"version": version, "args": {**args, "context-length": length}}})

    assert "context-length" not in " ".join(with_context(needed).warnings)
    with pytest.raises(sb.InputError, match=rf"context-length is {needed - 1}, .*{needed}\."):
        with_context(needed - 1)


def test_a_context_that_only_the_longest_of_a_range_of_requests_exceeds_is_a_warning():
    (warning,) = plan(SGLANG, {"deployment.engine.args.context-length": 72, "load.range_ratio": 0.8}).warnings
    assert "Raise it to 74" in warning


def test_a_context_that_clips_answers_within_the_loads_tolerance_is_a_warning():
    (warning,) = plan(SGLANG, {"deployment.engine.args.context-length": 1088, "load.osl": 1024}).warnings
    assert "Raise it to 1090" in warning


def test_the_shipped_dp_variants_take_requests_of_the_full_length():
    made = sb.Cluster().plan("dsr1-fp4-mi355x-disagg", only=["dep8*"], set={"load.range_ratio": 1})
    assert "context-length" not in " ".join(made.warnings)


@pytest.mark.parametrize(
    "deployment",
    [{"prefill": {"tp": 8}, "decode": {"tp": 8}, "transfer": "mori"}, {"workers": {"dp": 16, "ep": 16, "moe": "mori"}}],
)
def test_mori_is_given_the_nodes_devices_and_interface(deployment):
    env = plan({"deployment": deployment}).jobs[0].processes[0]["env"]
    assert (env["MORI_RDMA_DEVICES"], env["MORI_SOCKET_IFNAME"]) == ("<<fabric:devices>>", "<<fabric:interface>>")


def test_several_trtllm_workers_are_behind_dynamo_by_default():
    assert plan(TRTLLM, {"deployment.workers.count": 2}).points[0].deployment.router == sb.Dynamo()


@pytest.mark.parametrize("router", ["sglang-router", "vllm-router"])
def test_a_router_that_rewrites_requests_is_refused_for_trtllm(router):
    with pytest.raises(sb.InputError, match=r"fields to each request that TensorRT-LLM refuses\. Use dynamo"):
        plan(TRTLLM, {"deployment": {"router": router, "workers": {"count": 2}}})


@pytest.mark.parametrize("change", [{}, {"deployment.router": "dynamo"}])
def test_trtllms_server_reports_its_own_exit_under_a_launcher_that_may_outlive_it(change, tmp_path):
    (session,) = plan(TRTLLM, {"deployment.workers.tp": 8}, change).jobs[0].sessions
    worker = session.servers[0]
    launcher, shell, script = (word.replace("<<path:out>>", str(tmp_path)) for word in worker.argv[:3])
    for name, text in worker.files.items():
        (tmp_path / name).write_text(text)
    done = subprocess.run([shell, script, "sh", "-c", "exit 3"], capture_output=True, text=True)
    assert (launcher, done.returncode) == ("trtllm-llmapi-launch", 3)
    assert re.search("|".join(session.for_node({}).diagnostics.fatal), done.stderr)


@pytest.mark.parametrize(("image", "is_new"), [(OLD_ATOM, False), ("/images/atom.sqsh", False), (NEW_ATOM, True)])
def test_atom_gets_only_the_flags_that_its_build_is_known_to_have(image, is_new):
    changes = {"deployment.engine": {"kind": "atom", "image": image}}
    worker = processes(changes, models={"org/model": "/models/model"})["worker-0"]
    assert flag(worker, "--model") == "/models/model"
    assert ["--served-model-name" in worker["argv"], "--timeout-keep-alive" in worker["argv"]] == [is_new, is_new]


@pytest.mark.parametrize(("image", "name"), [(OLD_ATOM, "/models/model"), (NEW_ATOM, "org/model")])
def test_every_client_asks_atom_for_the_name_to_which_it_answers(image, name):
    changes = {
        "deployment.engine": {"kind": "atom", "image": image},
        "load.client": "aiperf",
        "accuracy": {"task": "gsm8k"},
    }
    (session,) = plan(changes, models={"org/model": "/models/model"}).jobs[0].sessions
    (point,) = session.point_plans.values()
    assert session.for_node({}).model == name
    assert point.process.argv[point.process.argv.index("--model") + 1] == name
    assert f"model={name}," in " ".join(session.accuracy_process.argv)


@pytest.mark.slow
@pytest.mark.parametrize("image", [OLD_ATOM, NEW_ATOM])
def test_atom_serves_a_model_of_the_clusters_own(image, tmp_path):
    changes = {"deployment.engine": {"kind": "atom", "image": image}}
    run = rehearse(changes, cluster={"models": {"org/model": str(tmp_path)}})
    assert [row.state for row in run.results()] == ["succeeded"]


ATOM_SPLIT = {"deployment": {"engine": {"kind": "atom"}, "prefill": {"tp": 4}, "decode": {"tp": 4}}}


def test_atom_is_given_its_gpus_places_in_the_node_in_the_variable_that_it_reads():
    decode = processes(ATOM_SPLIT)["decode-0"]
    assert decode["env"]["HIP_VISIBLE_DEVICES"] == "<<gpus:visible:4,5,6,7>>"
    assert "ROCR_VISIBLE_DEVICES" in decode["unset"]


@pytest.mark.parametrize(("tp", "exclusive", "is_warned"), [(2, False, True), (2, True, False), (4, False, False)])
def test_atoms_transfer_is_warned_of_in_a_job_with_part_of_a_node(tp, exclusive, is_warned):
    warnings = plan(ATOM_SPLIT, {"deployment.decode.tp": tp}, exclusive=exclusive).warnings
    assert any("RDMA device" in warning for warning in warnings) == is_warned


@pytest.mark.parametrize(("engine", "seconds"), [("atom", "4"), ("trtllm", "4"), ("vllm", None), ("sglang", None)])
def test_aiperf_closes_an_idle_connection_before_the_server_does(engine, seconds):
    hardware = "h100" if engine == "trtllm" else "mi355x"
    found = processes({"deployment": {"hardware": hardware, "engine": {"kind": engine}}, "load.client": "aiperf"})
    assert found["client-0"]["env"].get("AIPERF_HTTP_KEEPALIVE_TIMEOUT") == seconds


INCREMENTAL = "--incremental-streaming-output"
TWO_PREFILLS = {"deployment.prefill.count": 2, "deployment.router": {"kind": "sglang-router", "policy": "cache_aware"}}


@pytest.mark.parametrize(
    ("version", "change", "is_incremental"),
    [
        ("0.5.12", {}, True),
        ("0.5.12", {"load.client": "sglang-bench"}, True),
        ("0.5.12", {"load.client": "aiperf", "load.api": "chat"}, True),
        ("0.5.12", {"load.client": "aiperf"}, False),
        ("0.5.16", {"load.content": "tasks"}, False),
        ("0.5.16", {"load.client": {"kind": "custom", "command": ["client", "{url}"]}}, False),
        ("0.5.16", TWO_PREFILLS, False),
        ("0.5.16", {"load.extra_body": {"logit_bias": {"1": 1}}}, False),
        ("0.5.17", {"load.client": "aiperf"}, True),
    ],
)
def test_sglang_streams_incrementally_unless_that_garbles_the_loads_completions(version, change, is_incremental):
    found = processes(SPLIT, {"deployment.engine.version": version}, change)
    assert [INCREMENTAL in found[name]["argv"] for name in ("prefill-0", "decode-0")] == [is_incremental] * 2


@pytest.mark.parametrize(("version", "starts"), [("0.5.12", 2), ("0.5.17", 1)])
def test_loads_share_sglangs_servers_only_if_they_stream_alike(version, starts):
    made = plan(SGLANG, {"deployment.engine.version": version, "sweep": {"load.content": ["random", "tasks"]}})
    assert sum(len(job.sessions) for job in made.jobs) == starts


@pytest.mark.parametrize(
    ("cluster", "is_warned"),
    [
        ({}, False),
        ({"prefetch_on": "login"}, True),
        ({"env": {"HF_HUB_OFFLINE": 1}}, True),
        ({"prefetch_on": "login", "env": {"TIKTOKEN_ENCODINGS_BASE": "/shared/tiktoken"}}, False),
    ],
)
def test_gpt_oss_is_warned_of_where_the_nodes_may_not_reach_its_vocabulary(cluster, is_warned):
    warnings = plan({"deployment.model": "openai/gpt-oss-20b"}, **cluster).warnings
    assert any("o200k_base.tiktoken" in warning for warning in warnings) == is_warned


@pytest.mark.slow
def test_serve_keeps_an_older_sglangs_completions_whole_and_can_still_be_measured():
    with sb.Cluster.load("local").serve(bench(SGLANG).deployment, rehearse=True, progress=False) as endpoint:
        (row,) = endpoint.measure(sb.Load(isl=8, osl=2, requests=1, warmup=0))
        (plan_file,) = endpoint.run.path.glob("jobs/*/plan.json")
    assert row.state == "succeeded"
    assert "sglang.launch_server" in plan_file.read_text() and INCREMENTAL not in plan_file.read_text()


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("ValueError: CPU number 64 is not eligible; choose between [0, 1]", "SGLANG_SET_CPU_AFFINITY=0"),
        (
            "openai_harmony.HarmonyError: error downloading or loading vocab file: failed to download or load vocab",
            "TIKTOKEN_ENCODINGS_BASE",
        ),
    ],
)
def test_a_failure_that_a_variable_would_prevent_names_that_variable(line, advice):
    cause = causes.first_cause([(0, "worker-0", line)], all_diagnostics().signatures, "worker-0", True, 1)
    assert advice in cause.signature.hint
