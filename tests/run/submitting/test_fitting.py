"""How models are read for `fit`, and what `plan`, `submit`, `rerun` and `doctor` make of them."""

import json
from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench.run.submitting import fitting, submit
from tests.helpers.memory.models import DEEPSEEK, LLAMA_8B, LLAMA_70B, flags, layout, recipe
from tests.helpers.memory.observed import MODELS, write_model
from tests.helpers.stand_ins import config_hub
from tests.helpers.support import bench, cli

LOCAL = sb.Cluster.load("local")
ON_H100 = {"deployment.hardware": "h100"}
SHARDS = {f"model-0000{number}-of-00002.safetensors": 8_100_000_000 for number in (1, 2)}
SHARDS_GIB = pytest.approx(16.2e9 / 2**30, abs=0.04)


@pytest.fixture
def hub(monkeypatch):
    files = {"config.json": json.dumps(LLAMA_8B), **SHARDS, "consolidated.safetensors": 16_060_000_000}
    with config_hub.on_loopback(files) as server:
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture
def sent(monkeypatch):
    """The submissions that were about to be queued. No job is started."""
    submissions = []
    monkeypatch.setattr(submit, "send", lambda run, submission, *_: submissions.append(submission) or [])
    return submissions


def write_sparse(folder, sizes):
    for name, size in sizes.items():
        with (Path(folder) / name).open("wb") as file:
            file.truncate(size)


def test_the_hub_is_asked_for_no_weights_and_a_second_copy_is_not_counted(hub):
    assert LOCAL.fit(bench(ON_H100)).roles[0].weights_gib_per_gpu == SHARDS_GIB
    assert hub.asked == ["/api/models/org/model/revision/main?blobs=true", "/org/model/resolve/main/config.json"]


def test_a_cached_model_is_read_without_the_hub(hub):
    repository = Path.home() / ".cache/huggingface/hub/models--org--model"
    write_sparse(write_model(repository / "snapshots" / ("a" * 40), LLAMA_8B), SHARDS)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    assert LOCAL.fit(bench(ON_H100)).roles[0].weights_gib_per_gpu == SHARDS_GIB and hub.asked == []


def test_the_clusters_own_copy_is_read_and_its_files_outweigh_a_wrong_index(hub):
    folder = write_model(Path("copy"), LLAMA_8B)
    write_sparse(folder, SHARDS | {"model.safetensors": 17 * 10**9})
    index = {"metadata": {"total_size": 18 * 10**9}, "weight_map": dict(enumerate(SHARDS))}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    (role,) = LOCAL.with_(models={"org/model": folder}).fit(bench(ON_H100)).roles
    assert role.weights_gib_per_gpu == SHARDS_GIB and hub.asked == []


def test_plan_asks_no_hub(hub):
    assert LOCAL.plan(bench(ON_H100, layout(tp=3))).points and hub.asked == []


@pytest.mark.parametrize("rehearse", [False, True])
def test_plan_checks_the_heads_of_a_model_that_is_at_hand(rehearse):
    with pytest.raises(sb.InputError, match="32 attention heads"):
        LOCAL.plan(recipe(LLAMA_8B, layout(tp=3)), rehearse=rehearse)


@pytest.mark.parametrize("command", [LOCAL.submit, LOCAL.fit], ids=["submit", "fit"])
def test_the_heads_and_the_context_of_a_model_on_the_hub_are_checked(hub, sent, command):
    with pytest.raises(sb.InputError, match="32 attention heads"):
        command(bench(ON_H100, layout(tp=3)))
    with pytest.raises(sb.InputError, match="holds 131,072"):
        command(bench(ON_H100, {"load.osl": 200_000}))


def test_a_folder_that_was_taken_for_a_repository_is_pointed_out(hub):
    hub.status = 404
    Path("org/model").mkdir(parents=True)
    assert "write ./org/model" in LOCAL.fit(bench(ON_H100)).roles[0].note


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        (lambda hub: setattr(hub, "status", 403), "gated"),
        (lambda hub: setattr(hub, "status", 503), "cannot be reached"),
        (lambda hub: hub.files.pop("config.json"), "has no config.json"),
        (lambda hub: hub.files.update({"config.json": "{"}), "malformed"),
        (lambda hub: hub.files.update({"config.json": "[]"}), "malformed"),
        (lambda hub: hub.files.update({"config.json": "{}"}), "no model_type"),
        (lambda hub: hub.answering.clear(), "could not be read within 0.5 s"),
    ],
)
def test_a_config_that_cannot_be_read_is_named_and_stops_no_submission(hub, sent, caplog, monkeypatch, trouble, words):
    trouble(hub)
    if not hub.answering.is_set():
        monkeypatch.setattr(fitting, "SUBMISSION_PATIENCE_S", 0.5)
    LOCAL.submit(bench(ON_H100))
    assert len(sent) == 1 and "The memory of org/model is not checked" in caplog.text and words in caplog.text


def test_submit_refuses_what_cannot_fit_and_writes_nothing(sent):
    with pytest.raises(sb.InputError, match=r"(?s)TP1 does not fit.*\{tp: 16\}.*--no-fit-check"):
        LOCAL.submit(recipe(DEEPSEEK), out="run")
    assert not sent and not Path("run").exists()


@pytest.mark.parametrize("option", [{"check_fit": False}, {"rehearse": True}])
def test_the_user_can_submit_it_anyway_and_a_rehearsal_is_not_refused(sent, option):
    LOCAL.submit(recipe(DEEPSEEK), **option)
    assert len(sent) == 1


def test_submit_only_warns_of_what_probably_does_not_fit(sent, caplog):
    LOCAL.submit(recipe(LLAMA_70B, layout(tp=2)))
    assert len(sent) == 1 and "TP2 will probably not fit" in caplog.text


def test_submit_says_at_which_concurrency_the_sweep_passes_the_kv_cache(sent, caplog):
    cache = flags(kv_cache_memory_bytes="8G", max_model_len=4096)
    LOCAL.submit(recipe(LLAMA_8B, cache, {"load.concurrency": [32, 64, 128]}))
    assert "holds about 32 requests of 2,048 tokens. The sweep passes that at concurrency 64" in caplog.text


def test_a_rerun_with_changes_is_refused_too(sent):
    run = LOCAL.submit(recipe(LLAMA_70B, layout(tp=4)))
    run.cancel()
    with pytest.raises(sb.InputError, match="does not fit"):
        run.rerun("*", set={"deployment.workers.tp": 1})
    assert run.rerun("*", set={"deployment.workers.tp": 1}, check_fit=False).resubmitted


@pytest.mark.parametrize(("tp", "ok"), [(1, False), (2, None), (4, True)])
def test_doctor_fails_only_what_certainly_does_not_fit(tp, ok):
    (check,) = (check for check in LOCAL.doctor(recipe(LLAMA_70B, layout(tp=tp))) if check.name.startswith("memory"))
    assert check.ok is ok


@pytest.mark.slow
def test_the_command_prints_json_and_exits_1_if_a_role_does_not_fit():
    split = {"deployment": {"prefill": {"tp": 4}, "decode": {"tp": 1}}}
    Path("recipe.yaml").write_text(recipe(LLAMA_70B, split).to_yaml())
    done = cli("fit", "recipe.yaml", "--json")
    assert done.code == 1 and [(role["role"], role["fits"]) for role in done.json["roles"]] == [
        ("prefill", True),
        ("decode", False),
    ]
    assert {"label", "weights_gib_per_gpu", "kv_tokens", "max_requests"} <= done.json["roles"][0].keys()
    cli("fit", "recipe.yaml", "--set", "deployment.decode.tp=4").ok()


MXFP4 = {"quantization_config": {"quant_method": "quark"}}
SHIPPED = {
    "dsr1-fp8-mi300x": (DEEPSEEK, 688_586_727_753),
    "dsr1-fp4-mi355x-disagg": (DEEPSEEK | MXFP4, 403 * 10**9),
    "dsr1-fp4-mi355x-search": (DEEPSEEK | MXFP4, 403 * 10**9),
    "dsr1-fp4-mi355x-atom": (DEEPSEEK | MXFP4, 403 * 10**9),
    "dsr1-fp4-gb300-trtllm-dynamo": (MODELS["nvidia/DeepSeek-R1-0528-FP4"]["config"], 413 * 10**9),
    "gpt-oss-120b-h100-dflash": (MODELS["openai/gpt-oss-120b"]["config"], 65_248_815_744),
    "kimi-k2.5-fp4-mi355x-disagg": (MODELS["amd/Kimi-K2.7-Code-MXFP4"]["config"], 552_837_452_923),
}
"""Each shipped recipe for a model that `fit` knows, with a configuration and a size like those of its model."""


@pytest.mark.parametrize("name", SHIPPED)
def test_no_role_of_a_shipped_recipe_is_said_not_to_fit(name):
    shipped = sb.Benchmark.from_yaml(name)
    cluster = sb.Cluster(models={shipped.deployment.model: write_model(Path("model"), *SHIPPED[name])})
    roles = cluster.fit(shipped).roles
    assert [role.verdict for role in roles if role.fits is False] == [] and roles[0].weights_gib_per_gpu
