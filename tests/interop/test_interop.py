import json

import pytest
import yaml

import slurm_bench as sb
from slurm_bench.interop import srt_expand
from tests.support import ROOT, SPLIT, cli, flag, rehearse, shared

INPUTS = ROOT / "tests" / "interop" / "inputs"


def imported(name, **options):
    done = sb.import_file(INPUTS / name, out="recipes", **options)
    return done, [sb.Cluster().plan(recipe) for recipe in done.recipes]


def test_a_master_file_becomes_recipes_and_what_cannot_run_is_skipped():
    done, (single, split, older) = imported("master.yaml", models=INPUTS / "models.yaml")
    assert [(entry.name, "TensorRT-LLM" in entry.reason) for entry in done.skipped] == [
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
    assert "live in a shell script" in comment and "kv-offloading" in comment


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
    assert any("Dynamo front end is replaced by sglang-router" in note for note in done.notes)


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


@pytest.mark.parametrize("name", ["amd-master.yaml", "nvidia-master.yaml"])
def test_every_sample_entry_keeps_its_gpus_workers_and_concurrencies(name):
    path = shared(f"samples/inferencex/{name}")
    entries = {
        key: e
        for key, e in yaml.safe_load(path.read_text()).items()
        if "sglang" in e["framework"] or "vllm" in e["framework"]
    }
    done = sb.import_file(path, out="recipes", models=shared("samples/inferencex/mi355x-models.yaml"))
    assert [recipe.stem for recipe in done.recipes] == list(entries)
    for recipe, entry in zip(done.recipes, entries.values(), strict=True):
        wanted = set()
        for scenario, row in (
            (s, row) for listed in entry["scenarios"].values() for s in listed for row in s["search-space"]
        ):
            parts = [row[role] for role in ("prefill", "decode") if row.get(role, {}).get("num-worker")] or [row]
            # An ep above tp is one worker's width, unless it spans the workers.
            gpus = [
                p.get("num-worker", 1)
                * (p["tp"] if p.get("ep") == p.get("num-worker", 1) * p["tp"] else max(p["tp"], p.get("ep", 1)))
                * p.get("pp", 1)
                * p.get("pcp-size", 1)
                for p in parts
            ]
            levels = row.get("conc-list") or {min(row["conc-start"] * 2**n, row["conc-end"]) for n in range(20)}
            wanted |= {(scenario.get("isl"), tuple(gpus), level) for level in levels}
        assert {
            (p.load.isl, tuple(p.gpus.values()), p.concurrency) for p in sb.Cluster().plan(recipe).points
        } == wanted, recipe


def test_every_sample_recipe_keeps_its_workers_and_each_flag_is_planned_or_noted():
    for path in shared("samples/srt-slurm").glob("[sv]*.yaml"):
        done = sb.import_file(path, out="recipes")
        assert not done.skipped
        recipe, notes = sb.Benchmark.from_yaml(done.recipes[0]), " ".join(done.notes)
        for _, label, source in srt_expand.expand(yaml.safe_load(path.read_text())):
            made = sb.Cluster().plan(recipe, only=label if recipe.variants else ())
            backend, resources = source["backend"], source["resources"]
            for role, args in (backend.get("sglang_config") or backend["vllm_config"]).items():
                name = role.replace("aggregated", "worker")
                workers = [p for p in made.jobs[0].processes if p["role"] == name and "url" in p]
                assert len(workers) == resources[role.replace("aggregated", "agg") + "_workers"]
                assert made.points[0].gpus[name] == len(workers) * resources.get(
                    f"gpus_per_{role[:7].replace('aggrega', 'agg')}", made.points[0].gpus[name] // len(workers)
                )
                assert not [
                    key for key in args if f"--{key.replace('_', '-')}" not in [*workers[0]["argv"], *notes.split()]
                ], path
            levels = str(source["benchmark"].get("concurrencies", 1)).strip("[]").replace("x", ",").split(",")
            assert {p.concurrency for p in made.points} == set(map(int, levels))
        assert "reserves" not in notes, path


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
