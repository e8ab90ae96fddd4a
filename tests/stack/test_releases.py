"""`plan` refuses what a release is known to get wrong, and names the release that mends it."""

import re
from dataclasses import replace

import pytest

import slurm_bench as sb
from slurm_bench import shipped
from slurm_bench.run.submitting import planning
from tests.helpers.support import SPLIT, plan

VLLM, SGLANG = "vllm/vllm-openai-rocm:v{}", "lmsysorg/sglang-rocm:v{}-rocm720-mi35x"
MEGAMOE = {"workers": {"dp": 8, "ep": 8, "moe": "megamoe"}}
PREFILL_DP = {"prefill": {"dp": 4, "ep": 4}, "decode": {"tp": 4}}
INCREMENTAL = {"incremental-streaming-output": True}


def on_sglang(args):
    return {"engine": {"kind": "sglang", "args": args}}


FAULTS = {
    "prefill dp over MoRI": (PREFILL_DP, VLLM, "0.27.1", "0.28.0", "prefill.dp", "vLLM 0.28"),
    "dp and tp over MoRI": (
        {"prefill": {}, "decode": {"dp": 2, "tp": 2}},
        VLLM,
        "0.34.0",
        "0.35.0",
        "decode.dp",
        "vLLM 0.35",
    ),
    "vLLM's MegaMoE on AMD": (MEGAMOE, VLLM, "0.31.0", "0.32.0", "workers.moe", "vLLM 0.32"),
    "SGLang's MegaMoE on AMD": (MEGAMOE | on_sglang({}), SGLANG, "0.5.20", "0.5.21", "workers.moe", "SGLang 0.5.21"),
    "a key with several tokenizers": (
        on_sglang({"tokenizer-worker-num": 2, "api-key": True}),
        SGLANG,
        "0.5.23",
        "1.0.1",
        "tokenizer-worker-num",
        "SGLang 1.0",
    ),
    "an admin key with several tokenizers": (
        on_sglang({"tokenizer-worker-num": 2, "admin-api-key": True}),
        SGLANG,
        "0.5.12",
        "1.0.1",
        "tokenizer-worker-num",
        "SGLang 1.0",
    ),
    "incremental completions": (
        on_sglang(INCREMENTAL),
        SGLANG,
        "0.5.16",
        "0.5.17",
        "incremental-streaming-output",
        "SGLang 0.5.17",
    ),
    "Dynamo offline": (
        {"router": "dynamo", "engine": {"env": {"HF_HUB_OFFLINE": 1}}},
        "ai-dynamo/vllm-runtime:{}",
        "0.9.1",
        "1.0.0",
        "deployment.model",
        "Dynamo 1.0",
    ),
    "ATOM with a model in the home": (
        {"model": "~/model", "engine": {"kind": "atom"}},
        "rocm/atom-dev:nightly_{}1530",
        "20260701",
        "20260728",
        "deployment.model",
        "ATOM 2026.7.28",
    ),
}


def plan_on(image, deployment, *changes, **cluster):
    changes = ({"deployment": deployment}, {"deployment.engine.image": image, "load.client": "aiperf"}, *changes)
    return plan(*changes, **cluster)


@pytest.mark.parametrize(("deployment", "image", "broken", "mended", "field", "advice"), FAULTS.values(), ids=FAULTS)
def test_a_known_fault_is_refused_until_the_release_that_mends_it(deployment, image, broken, mended, field, advice):
    with pytest.raises(sb.InputError, match=rf"{field} is .* Use {re.escape(advice)} or later, or "):
        plan_on(image.format(broken), deployment)
    assert advice not in " ".join(plan_on(image.format(mended), deployment).warnings)


def test_a_known_fault_is_a_warning_where_the_release_is_unknown():
    (warning,) = plan_on("org/engine:1", PREFILL_DP).warnings
    assert "vLLM before 0.28 then decodes from the KV cache of rank 0" in warning and "set engine.version" in warning


def test_the_version_in_the_recipe_wins_over_the_images_tag():
    assert not plan_on(VLLM.format("0.27.1"), PREFILL_DP, {"deployment.engine.version": "0.28.0"}).warnings


@pytest.mark.parametrize("version", ["20260511", "0.1.3"])
def test_atoms_version_must_be_the_day_of_its_build(version):
    with pytest.raises(sb.InputError, match=r"engine\.version is .* such as 2026\.8\.20"):
        plan({"deployment.engine": {"kind": "atom", "version": version}})


def test_the_release_is_read_through_the_clusters_alias():
    with pytest.raises(sb.InputError, match=r"vLLM 0\.27\.1 then"):
        plan_on("engine", PREFILL_DP, images={"engine": "/images/vllm_vllm-openai-rocm_v0.27.1.sqsh"})


def test_the_tag_of_dynamos_image_is_not_taken_for_a_release_of_vllm():
    warnings = plan_on("ai-dynamo/vllm-runtime:0.9.1", MEGAMOE).warnings
    assert any("No release is named" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("deployment", "stored", "problem"),
    [
        (PREFILL_DP, {"engine.image": VLLM.format("0.27.1")}, "Use vLLM 0.28 or later"),
        ({"hardware": "h100", "engine": {"kind": "trtllm"}}, {"router": "vllm-router"}, "Use dynamo"),
    ],
)
def test_a_stored_point_that_is_now_refused_still_reruns_with_a_warning(deployment, stored, problem):
    accepted = plan({"deployment": deployment})
    recipe = accepted.benchmark.with_({f"deployment.{path}": value for path, value in stored.items()})
    again, _ = planning.plan_for(recipe, replace(accepted.site, is_unchanged_rerun=True))
    assert again.jobs and any(problem in warning for warning in again.warnings)


@pytest.mark.parametrize(
    ("image", "deployment", "change"),
    [
        (VLLM.format("0.27.1"), PREFILL_DP, {"deployment.transfer": "nixl"}),
        (VLLM.format("0.27.1"), {"prefill": {"tp": 4}, "decode": {"dp": 4, "ep": 4}}, {}),
        (VLLM.format("0.27.1"), MEGAMOE, {"deployment.workers.moe.backend": "flydsl_mega_moe"}),
        (SGLANG.format("0.5.12"), on_sglang(INCREMENTAL), {"load.api": "chat"}),
        ("ai-dynamo/vllm-runtime:0.9.1", FAULTS["Dynamo offline"][0], {"deployment.model": "/models/model"}),
    ],
)
def test_a_neighbouring_combination_is_accepted_on_the_faulty_release(image, deployment, change):
    assert "or later" not in " ".join(plan_on(image, deployment, change).warnings)


def test_prefill_dp_is_refused_in_moris_write_mode_on_every_release():
    with pytest.raises(sb.InputError, match="read_mode is false beside a prefill dp"):
        plan_on(VLLM.format("0.35.0"), PREFILL_DP, {"deployment.transfer": {"kind": "mori", "read_mode": False}})


@pytest.mark.parametrize(("version", "is_warned"), [("1.2.1", True), ("1.3.1", False)])
def test_an_older_dynamo_is_warned_of_where_only_the_login_node_downloads(version, is_warned):
    made = plan(SPLIT, {"deployment.router": {"kind": "dynamo", "version": version}}, prefetch_on="login")
    assert any("even for a cached model" in warning for warning in made.warnings) == is_warned


NIGHTLY = "vllm/vllm-openai-rocm:nightly-2afa3f7e950264bb179d030c23a1ed1f46558fd9"


@pytest.mark.parametrize("image", [NIGHTLY, "lmsysorg/sglang:nightly-dev-rocm-20260519-3fa84a71"])
def test_a_nightly_that_its_registry_deletes_is_warned_of(image):
    engine = {"kind": "sglang" if "sglang" in image else "vllm", "image": image}
    (warning,) = plan({"deployment.engine": engine}, runtime="pyxis", exclusive=True).warnings
    assert warning.startswith(f"{image} is a nightly")


def test_a_nightly_of_which_the_cluster_has_a_copy_is_not_warned_of():
    assert not plan(
        {"deployment.engine.image": NIGHTLY}, runtime="pyxis", exclusive=True, images={NIGHTLY: "/kept.sqsh"}
    ).warnings


@pytest.mark.parametrize("name", shipped.recipes())
def test_no_shipped_recipe_names_a_nightly(name):
    assert "nightly" not in (sb.Cluster().plan(name).benchmark.deployment.engine.image or "")
