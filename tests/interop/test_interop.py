import json

import pytest
import yaml

import slurm_bench as sb
from tests.helpers.support import ROOT, SPLIT, by_name, cli, flag, rehearse

INPUTS = ROOT / "tests" / "interop" / "inputs"


def imported(name, **options):
    done = sb.import_file(INPUTS / name, out="recipes", **options)
    return done, [sb.Cluster().plan(recipe) for recipe in done.recipes]


def test_a_master_file_becomes_recipes_and_what_cannot_run_is_skipped():
    done, (single, split, older) = imported("master.yaml", models=INPUTS / "models.yaml")
    assert [(entry.name, "is tilert" in entry.reason) for entry in done.skipped] == [
        ("other-engine", True),
        ("broken", False),
    ]
    assert [(p.concurrency, p.deployment.workers.dp) for p in single.points] == [(4, 1), (8, 1), (12, 1), (64, 8)]
    assert single.points[-1].load.client.scenario == "agentx" and older.points[0].load.isl == 1024
    decode = split.jobs[0].processes[1]
    assert (split.jobs[0].gpus, flag(decode, "--speculative-num-steps"), flag(decode, "--moe-a2a-backend")) == (
        16,
        "2",
        "mori",
    )
    assert (
        flag(split.jobs[0].processes[0], "--chunked-prefill-size") == "65536"
        and flag(decode, "--note") == "$(touch pwned)"
    )
    comment = done.recipes[0].read_text().partition("\nname:")[0]
    assert "live in a shell script" in comment and "The native cache is on" in comment


def test_root_follows_a_reference_but_never_out_of_the_root(tmp_path):
    text = (INPUTS / "master.yaml").read_text()
    for reference, page_size in (("overrides.yaml:zip_override_wide[0]", 64), ("../inputs/../../../setup.cfg", None)):
        (tmp_path / "master.yaml").write_text(text.replace("PREFILL_NODES=1", f'"CONFIG_FILE={reference}"'))
        done = sb.import_file("master.yaml", key="split", root=INPUTS, out=tmp_path / str(page_size))
        (point,) = sb.Cluster().plan(done.recipes[0]).points
        assert (point.deployment.engine.args.get("page-size"), point.deployment.model) == (page_size, "org/Big-Model")


def test_overrides_become_variants_with_shared_settings_written_once():
    done, (made,) = imported("overrides.yaml")
    assert [(p.variant, p.deployment.decode.count, p.concurrency) for p in made.points] == [
        ("wide-0", 1, 4),
        ("wide-0", 1, 8),
        ("wide-1", 2, 16),
        ("dep", 1, 2),
    ]
    assert (made.points[-1].deployment.decode.tp, made.points[-1].deployment.decode.dp) == (1, 8)
    assert done.recipes[0].read_text().count("page-size") == 1
    assert made.points[0].deployment.router.kind == "dynamo"
    replaced = cli("import", INPUTS / "overrides.yaml", "--replace-dynamo").ok()
    assert "Dynamo front end is replaced by sglang-router" in " ".join(replaced.out.split())


def test_schema_2_and_sweeps_import():
    _, (made,) = imported("schema2.yaml")
    assert [
        (p.concurrency, p.deployment.engine.args["max-num-seqs"], p.deployment.engine.args["block-size"])
        for p in made.points
    ] == [
        (16, 32, 16),
        (16, 32, 64),
        (64, 128, 16),
        (64, 128, 64),
    ]
    assert (made.points[0].deployment.router.policy, made.points[0].deployment.workers.ep) == ("consistent_hash", 2)


def test_srtslurm_yaml_becomes_a_cluster_file():
    found = cli("import", INPUTS / "srtslurm.yaml", "--json").ok().json
    cluster = sb.Cluster.load(found["clusters"][0])
    assert (cluster.runtime, cluster.time, cluster.models["big"]) == ("pyxis", 5400, "/models/big")
    assert any("use_segment_sbatch_directive" in note for note in found["notes"])


def test_an_edited_recipe_is_not_replaced_and_a_foreign_file_is_refused():
    (first,) = imported("overrides.yaml")[0].recipes
    first.write_text(first.read_text() + "# mine\n")
    assert imported("overrides.yaml")[0].recipes != [first] and first.read_text().endswith("# mine\n")
    assert cli("import", first).code == 2
    assert cli("import", INPUTS / "master.yaml", "--key", "other-*").code == 1


def test_every_entry_keeps_its_gpus_and_concurrencies():
    _, plans = imported("layouts-master.yaml")
    found = [{(p.load.isl, tuple(p.gpus.values()), p.concurrency) for p in made.points} for made in plans]
    assert found == [
        {(8192, (12, 16), 32), (8192, (12, 16), 512), (8192, (8, 16), 4)},
        {(1024, (16,), 1), (1024, (16,), 8)},
        {(1024, (2,), level) for level in (4, 8, 16, 32, 48)}
        | {(1024, (8,), 128)}
        | {(8192, (4,), n) for n in (2, 4, 8)},
    ]


@pytest.mark.parametrize(
    ("name", "layouts", "levels"),
    [
        ("spanning.yaml", {"workers": (1, 2, 4)}, [8, 24]),
        ("sharing-a-node.yaml", {"prefill": (2, 2, 1), "decode": (1, 1, 4)}, [16, 64]),
    ],
)
def test_a_recipe_keeps_its_workers_and_each_flag_is_planned_or_noted(name, layouts, levels):
    done, (made,) = imported(name)
    roles = made.points[0].deployment.roles
    assert {role: (workers.count, workers.tp, workers.dp) for role, workers in roles.items()} == layouts
    assert [point.concurrency for point in made.points] == levels
    backend, notes = yaml.safe_load((INPUTS / name).read_text())["backend"], " ".join(done.notes)
    for role, args in (backend.get("sglang_config") or backend["vllm_config"]).items():
        argv = by_name(made.jobs[0])[role.replace("aggregated", "worker") + "-0"]["argv"]
        assert {f"--{key.replace('_', '-')}" for key in args} <= {*argv, *notes.split()}
        assert not [word for word in argv if word.startswith("--no-")]  # srt-slurm leaves a false flag out.
    assert "reserves" not in notes


def test_an_agentic_load_starts_its_traces_and_tolerates_failures_as_its_source_does():
    load = imported("master.yaml")[1][0].points[-1].load
    assert (load.client.args["trajectory-start-min-ratio"], load.tolerance.failed_requests) == (0.25, 0.1)


@pytest.mark.slow
def test_the_export_uses_inferencexs_per_role_denominators():
    run = rehearse(SPLIT)
    (row,), (record,) = run.results(), json.loads(cli("export", "--format", "inferencex", run.path).ok().out)
    assert (record["num_prefill_gpu"], record["num_decode_gpu"], record["decode_num_workers"], record["simulated"]) == (
        8,
        16,
        2,
        True,
    )
    assert record["tput_per_gpu"] == row.total_tokens_per_s / 24
    assert (record["input_tput_per_gpu"], record["output_tput_per_gpu"]) == (
        row.input_tokens_per_s / 8,
        row.output_tokens_per_s / 16,
    )
    assert (record["median_ttft"], record["p99_intvty"]) == (row.ttft_p50_ms / 1000, 1000 / row.tpot_p99_ms)


def test_answers_that_would_outgrow_the_sources_own_context_are_shortened_with_a_note(tmp_path):
    source = yaml.safe_load((INPUTS / "spanning.yaml").read_text())
    source["backend"]["sglang_config"]["aggregated"]["context-length"] = 2200
    source["benchmark"] = {"type": "gpqa", "max_tokens": 65536}
    (tmp_path / "source.yaml").write_text(yaml.safe_dump(source))
    (recipe,) = sb.import_file("source.yaml", out="recipes").recipes
    assert sb.Cluster().plan(recipe).points[0].accuracy.max_tokens == 1100
    assert "Responses of 65536 tokens" in recipe.read_text()
