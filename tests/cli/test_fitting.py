"""What the commands print fits a screen, and says each thing once."""

import itertools
import json
import re
import shlex
from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench import shipped
from slurm_bench.cli import output
from slurm_bench.cli.main import main
from tests.helpers import interleaving
from tests.helpers.made_up import NEW, OLD, curve, layouts, made_up, nights, six_flags
from tests.helpers.support import bench, sweep_of

SCREEN = 50


@pytest.fixture(params=[80, 120])
def shown(request, monkeypatch, capsys):
    """Runs a command, and returns its output once no line of it has been found too wide. A command is never wrapped."""
    monkeypatch.setenv("COLUMNS", str(request.param))

    def run(*arguments):
        assert main(list(map(str, arguments))) in (0, 1), capsys.readouterr().err
        out = capsys.readouterr().out
        assert [line for line in out.splitlines() if len(line) > request.param and "  slurm-bench " not in line] == []
        return out

    return run


def twenty_points():
    """Seven points fail, in two ways. The first kind's messages differ in their numbers."""
    variants = {f"tp{tp}": {"deployment.workers.tp": tp} for tp in (1, 2, 4, 8)}
    recipe = bench({"load.concurrency": [1, 2, 4, 8, 16]}, variants=variants, name="llama70b")
    run = made_up("run", recipe, lambda point: curve(point) if point.variant in ("tp4", "tp8") else None)
    for row in run.results().filter(state="failed"):
        result = json.loads((row.folder / "result.json").read_text())
        if row.variant == "tp1":
            result["error"] = {"kind": "bad_argument", "message": f"worker-0 refused a flag after {row.concurrency} s."}
        (row.folder / "result.json").write_text(json.dumps(result))
    return run


@pytest.mark.parametrize("recipe", shipped.recipes())
def test_the_plan_of_a_shipped_recipe_fits_a_screen(shown, recipe):
    out = shown("plan", recipe)
    assert len(out.splitlines()) <= SCREEN and "node 0: " in out and "#SBATCH" not in out


def test_the_plan_of_a_large_sweep_is_summarised(shown):
    for recipe, first in ((six_flags(), "64 points in 64 jobs"), (sweep_of(300), "300 points in 10 jobs")):
        recipe.to_yaml("recipe.yaml")
        for text in (shown("plan", "recipe.yaml"), str(sb.Cluster().plan(recipe))):
            assert first in text and "GPU-hours" in text and len(text.splitlines()) <= SCREEN


def test_a_plan_gives_the_rate_of_requests_and_of_dollars():
    text = str(sb.Cluster(price_per_gpu_hour=2.5).plan(bench({"load.rate": 20})))
    assert "20/s" in text and "At most 4 GPU-hours, or $10," in text and "A GPU-hour costs $2.50." in text


def test_commands_begin_with_the_engines_flags_and_the_container_comes_apart(capsys):
    bench({"deployment.engine.args.max-num-seqs": 64}).to_yaml("recipe.yaml")
    Path("site.yaml").write_text("runtime: docker")
    assert main(["plan", "recipe.yaml", "--cluster=site.yaml", "--commands"]) == 0
    out = capsys.readouterr().out
    marks = ["worker-0 on node 0:\n    vllm serve", "--max-num-seqs 64", "is wrapped in:\n    docker run", "#SBATCH"]
    assert sorted(marks, key=out.index) == marks


def test_wait_ends_with_the_table_each_failure_once_and_a_command(shown):
    run = twenty_points()
    out = shown("wait", run.path)
    assert len(out.splitlines()) <= SCREEN and out.count("TTFT") == 1
    assert out.count("refused a flag") == out.count("ran out of memory") == 1
    assert out.count("The same for 4 more points") == 2
    assert shlex.split(out.splitlines()[-1]) == ["slurm-bench", "rerun", "run"]


def test_after_a_success_the_next_step_is_the_report(shown):
    command = shlex.split(shown("wait", made_up("my run", bench()).path).splitlines()[-1])
    assert command[:2] == ["slurm-bench", "report"] and main(command[1:]) == 0


@pytest.mark.parametrize("command", ["results", "status", "wait"])
def test_each_point_of_a_sweep_over_flags_has_one_line_which_selects_it(shown, command):
    run = made_up("run", six_flags(varied=5))
    out = shown(command, run.path)
    names = re.findall(r"^(\S*c2-\w{10}) +\d+/\d+/", out, re.MULTILINE)
    assert sorted(map(run.directory.find_point, names)) == sorted(run.directory.work)
    assert len(out.splitlines()) <= SCREEN and out.count("Each series is named") == 1


@pytest.mark.parametrize("command", ["results", "status"])
def test_one_long_label_of_an_earlier_release_gets_a_key_and_doubles_no_row(shown, command):
    run = made_up("run", layouts(concurrency=[8]))
    before = shown(command, run.path)
    manifest, long = run.path / "manifest.json", " ".join(f"some-long-flag-{n}=1" for n in range(10))
    manifest.write_text(re.sub(r'("label": ?)"TP8"', rf'\1"{long}"', manifest.read_text()))
    after = shown(command, run.path)
    assert f"[1] {long}" in " ".join(after.split()) and after.count("-c8-") + after.count("\nc8-") == 3
    assert len(after.splitlines()) <= len(before.splitlines()) + 4
    assert len(sb.Run.open(run.path).directory.find_points(long)) == 1


def test_comparisons_histories_and_rankings_fit(shown):
    images = made_up("images", layouts([OLD, NEW], concurrency=(8, 128), name="dsr1-fp4-mi355x-nightly-images")).path
    flags = made_up("flags", six_flags(varied=4)).path
    assert "TP8" in shown("history", nights("nights", 6, slower_from=3))
    assert "TP8" in shown("compare", images) and "TP8" in shown("compare", images, "--at=tpot_p90_ms=25")
    assert "Each series is named" in shown("best", flags) and "Each series is named" in shown("compare", flags)
    assert "1M total" in shown("results", images, "--price=2.5")


def test_a_price_given_afterwards_gives_costs(capsys):
    run = made_up("run", layouts(concurrency=[8]))
    assert main(["results", str(run.path), "--price=2", "--json"]) == 0
    for row in json.loads(capsys.readouterr().out):
        assert row["total_tokens_per_dollar"] == pytest.approx(row["total_tokens_per_s"] * 3600 / (2 * row["gpus"]))
    assert main(["best", str(run.path), "--price=2", "--maximize=total_tokens_per_dollar"]) == 0
    assert main(["results", str(run.path), "--price=-1"]) == 2


def test_status_names_the_wait_that_submits_an_owed_retry_and_list_fits(shown, monkeypatch):
    slurm = interleaving.install(monkeypatch)
    recipe = bench(retries=1, name="dsr1-fp4-mi355x-disagg")
    run = sb.Cluster(workdir=str(Path("workdir").resolve())).submit(recipe, rehearse=True)
    slurm.jobs[0].state = "NODE_FAIL"
    assert shown("status", run.name).endswith(f"1 point. It is submitted by:\n  slurm-bench wait {run.name}\n")
    assert shown("list").count(run.name) == 1


def test_status_tells_apart_the_points_and_the_jobs_of_a_sweep(shown, monkeypatch):
    interleaving.install(monkeypatch)
    recipe = bench(sweep={"deployment.workers.tp": [1, 2], "load.isl": [256, 1024]})
    run = sb.Cluster(workdir=str(Path("workdir").resolve())).submit(recipe, rehearse=True)
    out = shown("status", run.name)
    rows = re.findall(r"c2-\w{10} +(TP\d) +pending +([\d,]+) +2 +0$", out, re.MULTILINE)
    assert rows == [("TP1", "256"), ("TP1", "1,024"), ("TP2", "256"), ("TP2", "1,024")] and "OSL" not in out
    assert re.findall(r"^\S+ +\d+ +(TP\d) +pending", out, re.MULTILINE) == ["TP1", "TP2"]


def test_a_price_and_a_goodput_do_not_split_the_table(shown):
    recipe = layouts(concurrency=[8, 32])
    run = made_up("run", recipe, lambda point: curve(point) | {"goodput_requests_per_s": 12.5})
    out = shown("results", run.path, "--price=2.5")
    assert len(re.findall("^point ", out, re.MULTILINE)) == 1 and out.count(" 12.5") >= 6
    assert "TTFT" in out and "TPOT" in out and ("Output" in out or "output_tokens_per_s" in out)


def test_both_halves_of_a_table_of_chosen_columns_have_the_concurrency(shown):
    names = [
        f"{metric}_{statistic}_ms" for metric in ("ttft", "tpot", "e2e") for statistic in ("p50", "p90", "p99", "mean")
    ]
    out = shown("results", made_up("run", layouts(concurrency=[8])).path, f"--columns={','.join(names)}")
    headers = re.findall("^point .*", out, re.MULTILINE)
    assert headers and all(" conc " in header for header in headers)


@pytest.mark.parametrize("command", ["results", "status", "wait"])
def test_a_screen_spells_ids_in_one_way(shown, command):
    variants = {f"a-rather-long-name-for-tp{tp}": {"deployment.workers.tp": tp} for tp in (1, 2)}
    recipe = bench({"load.concurrency": [1, 2]}, variants=variants)
    run = made_up("run", recipe, lambda point: curve(point) if point.variant.endswith("2") else None)
    out = " ".join(shown(command, run.path).split())
    (is_full,) = {bool(start) for start in re.findall(r"(\S+-)?c\d-\w{10}", out)}
    assert is_full or re.search(r"c1-\w{10} \(a-rather-long-name-for-tp1\)", out)


def test_print_shows_the_numbers_of_results_and_comparisons():
    run = made_up("run", layouts(concurrency=[8, 512]), lambda point: curve(point) if point.label != "DEP8" else None)
    text = str(run.results())
    assert re.search(r"^TP8 +conc 8 +8 +727 ", text, re.MULTILINE) and "SIMULATED" in text
    assert re.search(r"^DEP8 +conc 8 +8 +failed$", text, re.MULTILINE)
    assert str(empty := run.results().filter(label="TP2")) == repr(empty)
    assert re.search(r"^8 +333 +182 +-45\.5% ± ", str(sb.compare(run, variants=("TP4", "TP8"))), re.MULTILINE)


def test_a_markdown_report_lists_failures_alike_skips_no_heading_and_names_its_charts(shown):
    out = shown("report", twenty_points().path, "-o", "my report.md")
    text = Path("my report.md").read_text()
    assert re.search(r"\*\*2 failures:\*\*\n\n- tp1 .*\n- tp2 ", text)
    levels = list(map(len, re.findall("^#+(?= )", text, re.MULTILINE)))
    assert all(after <= before + 1 for before, after in itertools.pairwise(levels))
    charts = [path.name for path in Path().glob("*.png")]
    assert charts and all(name in " ".join(out.split()) for name in charts)


def test_lists_in_a_plan_have_commas():
    recipe = bench({"load.concurrency": [1, 2, 4, 8]}, sweep={"load.isl": [256, 1024], "load.osl": [8, 16]})
    assert re.search(r"1, 2, 4, 8 +256, 1024 +8, 16", str(sb.Cluster().plan(recipe)))


def test_the_start_of_a_columns_name_lists_the_columns_that_have_it(capsys):
    assert main(["results", str(made_up("run", bench()).path), "--columns=ttft"]) == 2
    names = capsys.readouterr().err.partition("Choose from: ")[2].split(", ")
    assert len(names) > 1 and all(name.startswith("ttft_") for name in names)


def test_a_path_that_is_too_long_for_a_line_keeps_its_indent(capsys):
    output.say(f"site\n  /{'x' * 300}")
    assert capsys.readouterr().out.startswith("site\n  /x")


@pytest.mark.parametrize(("sizes", "said"), [([1], "when the job ends."), ([1, 2], "without GPUs, waits for that.")])
def test_submit_announces_the_mail_and_the_job_that_waits_for_it(monkeypatch, capsys, sizes, said):
    slurm = interleaving.install(monkeypatch)
    bench(sweep={"deployment.workers.tp": sizes}).to_yaml("recipe.yaml")
    Path("site.yaml").write_text(f"workdir: {Path('workdir').resolve()}\nmail: you@example.com")
    assert main(["submit", "recipe.yaml", "--cluster=site.yaml", "--rehearse"]) == 0
    err = " ".join(capsys.readouterr().err.split())
    assert "Slurm will mail you@example.com" in err and said in err and len(slurm.jobs) == 2 * len(sizes) - 1
