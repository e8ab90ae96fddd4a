"""What the planner sets so that an engine's own defaults do not fail a job or spoil its result."""

import pytest

import slurm_bench as sb
from tests.helpers.support import by_name, flag, plan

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
def test_trtllms_server_reports_its_own_exit_under_a_launcher_that_may_outlive_it(change):
    worker = processes(TRTLLM, {"deployment.workers.tp": 8}, change)["worker-0"]
    assert worker["argv"][:3] == ["trtllm-llmapi-launch", "/bin/sh", "<<path:out>>/report-exit.sh"]
    assert "report-exit.sh" in worker["files"]


@pytest.mark.parametrize(("image", "is_new"), [(OLD_ATOM, False), ("/images/atom.sqsh", False), (NEW_ATOM, True)])
def test_atom_gets_only_the_flags_that_its_build_is_known_to_have(image, is_new):
    changes = {"deployment.engine": {"kind": "atom", "image": image}}
    worker = processes(changes, models={"org/model": "/models/model"})["worker-0"]
    assert flag(worker, "--model") == "/models/model"
    assert ["--served-model-name" in worker["argv"], "--timeout-keep-alive" in worker["argv"]] == [is_new, is_new]
