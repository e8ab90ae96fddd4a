"""A setting either changes what runs, or is refused with its line. And a cost says which GPUs it counts."""

import json
from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench import shipped
from slurm_bench.spec.parsing import yamlio
from tests.helpers.support import bench, by_name, flag, plan, rehearse

OTHER_VALUES = {
    "mode": "low_latency",
    "max_tokens_per_rank": 256,
    "backend": "other_mega_moe",
    "timeout": 60,
    "queue_pairs": 8,
    "threads": 8,
    "read_mode": False,
    "request_timeout": 60,
}
PARTS = [
    *(("prefill.moe", model) for model in (sb.MoRIMoE, sb.MegaMoE, sb.DeepEP)),
    *(("transfer", model) for model in (sb.MoRI, sb.NIXL, sb.Mooncake)),
    ("router", sb.Dynamo),
]
SETTINGS = [(path, model, name) for path, model in PARTS for name in model.model_fields if name in OTHER_VALUES]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(("path", "model", "name"), SETTINGS)
def test_a_backends_setting_changes_a_command_or_is_refused(engine, path, model, name):
    deployment = {"engine": {"kind": engine}, "prefill": {"dp": 8, "ep": 8}, "decode": {"tp": 8}, "transfer": "nixl"}
    if name == "read_mode":  # vLLM cannot write its KV cache from several DP ranks.
        deployment["prefill"] = {"tp": 8}

    def commands(**fields):
        job = plan({"deployment": deployment}, {f"deployment.{path}": {**model().to_dict(), **fields}}).jobs[0]
        return [(process["argv"], process["env"]) for process in job.processes]

    usual = commands()
    try:
        assert commands(**{name: OTHER_VALUES[name]}) != usual
    except sb.InputError as error:
        assert f"{name} has no effect" in str(error)


@pytest.mark.parametrize(
    ("load", "field", "said"),
    [
        ({"extra_body": {"n": 2}}, "n", "one answer"),
        ({"extra_body": {"stream": False}}, "stream", "TTFT"),
        ({"extra_body": {"max_tokens": 99}}, "max_tokens", "Use load.osl"),
        ({"arrival": "constant"}, "arrival", "without a rate"),
        ({"burstiness": 0.5}, "burstiness", "without a rate"),
        ({"burstiness": 0.5, "rate": 5, "arrival": "constant"}, "burstiness", "constant arrivals"),
        ({"rate": 0.1, "duration": 5}, "duration", "under two requests"),
        ({"window": "steady", "client": "aiperf"}, "window", "whole load"),
        ({"window": "whole", "concurrency": 8, "requests": 4}, "requests", "never reached"),
        ({"session_header": "X-User", "client": "aiperf"}, "session_header", "no effect"),
        ({"rate": 5, "client": {"kind": "custom", "command": "client {url}"}}, "rate", "no effect"),
    ],
)
def test_a_load_that_would_be_ignored_or_cannot_be_measured_is_refused_with_its_line(load, field, said):
    data = bench({"load": load}).to_dict()
    lines = yamlio.dump({**data, "load": None}).replace("load: null\n", "load:\n").splitlines()
    lines += [f"  {name}: {json.dumps(value)}" for name, value in data["load"].items()]
    Path("recipe.yaml").write_text("\n".join(lines))
    line = 1 + next(at for at, text in enumerate(lines) if f"  {field}:" in text or f'"{field}":' in text)
    with pytest.raises(sb.InputError, match=rf"recipe.yaml:{line}: load\.[\w.]*{field} .*{said}"):
        sb.Cluster().plan("recipe.yaml")


def test_ignore_eos_is_refused_where_the_engine_cannot_honour_it():
    with pytest.raises(sb.InputError, match="Set ignore_eos: false"):
        plan({"deployment.model": "openai/gpt-oss-20b", "load.api": "chat"})


@pytest.mark.parametrize(("client", "name"), [("aiperf", "--arrival-smoothness"), ("vllm-bench", "--burstiness")])
def test_other_clients_are_given_the_burstiness_and_a_length_that_suits_the_rate(client, name):
    planned = plan({"load": {"client": client, "rate": 2, "burstiness": 0.5, "concurrency": None, "requests": None}})
    assert flag(by_name(planned.jobs[0])["client-0"], name) == "0.5"
    assert (planned.points[0].load.request_limit, planned.points[0].load.window) == (120, "whole")


@pytest.mark.parametrize("name", shipped.recipes())
def test_no_shipped_recipe_warns(name):
    assert sb.Cluster().plan(name).warnings == []


UNEVEN = {"deployment": {"engine": {"kind": "sglang"}, "prefill": {"tp": 2}, "decode": {"tp": 8}}}


def test_the_plan_says_that_idle_gpus_are_paid_for():
    planned = plan(UNEVEN, price_per_gpu_hour=2)
    assert (planned.jobs[0].gpus, planned.to_dict()["points"][0]["gpus_held"], planned.gpu_hours_max) == (10, 16, 64)
    assert "holds 16 and uses 10" in planned.cost_line


@pytest.mark.slow
def test_a_results_cost_counts_the_same_gpus_as_the_plan():
    (row,) = rehearse(UNEVEN, cluster={"price_per_gpu_hour": 2}).results()
    assert (row.gpus, row.gpus_held) == (10, 16)
    assert row.total_tokens_per_dollar == pytest.approx(row.total_tokens_per_s * 3600 / (16 * 2))
    assert row.total_tokens_per_s_per_gpu == pytest.approx(row.total_tokens_per_s / 10)
    assert "the 16 GPUs that the job held" in " ".join(row.notes)
