"""Secrets in ids, plans, imports and older runs. tests/sandbox/test_secrets.py follows them through a real job."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench.contract.processes import Process
from slurm_bench.node.supervisor.servers.secret_arguments import command_for
from tests.helpers.support import RELEASED, bench, cli, plan, program

SHOWS_ITS_ARGUMENTS = "import sys\nprint(sys.argv[1:], 'hunter2' in open('/proc/self/cmdline').read(), __name__)\n"


def test_a_points_id_does_not_depend_on_the_value_of_a_secret():
    values = ("hunter2", "another", "$HF_TOKEN")
    assert len({plan({"deployment.engine.env.HF_TOKEN": value}).points[0].id for value in values}) == 1


def test_two_values_of_one_secret_stay_two_points():
    made = sb.Cluster().plan(bench(sweep={"deployment.engine.env.MY_TOKEN": ["hunter2-a", "hunter2-b"]}))
    assert len(made.points) == 2 and "hunter2" not in str(made.to_dict())


def test_the_difference_between_two_recipes_shows_no_secret():
    secret = bench({"deployment.engine.env.MY_TOKEN": "hunter2", "deployment.engine.args.api-key": "hunter2-key"})
    shown = str(sb.diff(bench(), secret))
    assert "MY_TOKEN" in shown and "hunter2" not in shown


def test_a_secret_in_the_runtimes_arguments_reaches_the_container_as_a_variable():
    made = plan(runtime="docker", runtime_args=["--shm-size=8g", "-e", "MY_TOKEN=hunter2"], exclusive=True)
    worker = made.jobs[0].processes[0]
    assert "--shm-size=8g" in worker["launcher"] and "MY_TOKEN" in worker["launcher"]
    assert worker["env"]["MY_TOKEN"] == "<<secret:MY_TOKEN>>" and not made.warnings


def test_plan_names_a_secret_that_may_stand_on_a_command_line():
    (warning,) = plan({"deployment.services.store.command": "redis-server --requirepass hunter2"}).warnings
    assert "services.store.command puts the secret REQUIREPASS on a command line" in warning


def test_a_job_template_with_a_secret_is_refused():
    Path("job.sh").write_text("set -e\nexport HF_TOKEN=hunter2\n{{ supervisor }}\n")
    with pytest.raises(sb.InputError, match=r"job\.sh:2: the template holds the secret HF_TOKEN"):
        plan(template="job.sh")


def test_a_submission_names_every_secret_that_is_not_exported(monkeypatch):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    env = {"HF_TOKEN": "$HF_TOKEN", "LICENCE": "<<secret:LICENCE>>"}
    recipe = bench({"deployment": {"hardware": "cpu", "model": "/models/m"}, "deployment.engine.env": env})
    with pytest.raises(sb.InputError, match="need the secrets HF_TOKEN, LICENCE"):
        sb.Cluster.load("local").submit(recipe)
    assert not Path("runs").exists()


@pytest.mark.parametrize("start", ["module", "script", "shebang", "long shebang"])
def test_a_python_program_gets_a_secret_that_is_not_on_its_command_line(start, tmp_path):
    Path("shows.py").write_text(SHOWS_ITS_ARGUMENTS)
    argv = {
        "module": [sys.executable, "-u", "-m", "shows"],
        "script": [sys.executable, "shows.py"],
        "shebang": [program(tmp_path, "short", f"#!{sys.executable}\n{SHOWS_ITS_ARGUMENTS}")],
        "long shebang": [
            program(
                tmp_path,
                "long",
                f"#!/bin/sh\n'''exec' \"{sys.executable}\" \"$0\" \"$@\"\n' '''\n{SHOWS_ITS_ARGUMENTS}",
            )
        ],
    }[start]
    process = Process("w", "worker", 0, [], [*map(str, argv), "--token", "<<secret:A>>", '{"a":"<<secret:A>>"}'], {})
    shown = subprocess.check_output(command_for(process), env={**os.environ, "BENCH_SECRET_A": 'hunter2"'}, text=True)
    assert shown == str(["--token", 'hunter2"', '{"a":"hunter2\\""}']) + " False __main__\n"


def test_any_other_program_gets_the_secret_as_text():
    process = Process("w", "worker", 0, [], ["printf", "%s|", "$(id)", "x<<secret:A>>"], {})
    env = {**os.environ, "BENCH_SECRET_A": "a 'b' $c"}
    assert subprocess.check_output(command_for(process), env=env, text=True) == "$(id)|xa 'b' $c|"


def test_an_import_copies_no_secret():
    Path("serve.sh").write_text(
        "export HF_TOKEN=hunter2-env PIP_INDEX_URL=https://me:hunter2-url@mirror/simple\n"
        "vllm serve org/model --hf-token hunter2-args --api-key hunter2-key\n"
    )
    Path("srt.yaml").write_text(
        "name: srt\nmodel: {path: org/model, container: org/engine:1}\n"
        "resources: {gpu_type: h100, gpus_per_node: 8, agg_nodes: 1, agg_workers: 1}\n"
        "environment: {HF_TOKEN: hunter2-env}\nextra: {password: hunter2-extra}\n"
        "backend: {type: sglang, sglang_config: {aggregated: {tp-size: 8, api-key: hunter2-key}}}\n"
        "benchmark: {type: sa-bench, isl: 16, osl: 4, concurrencies: [1]}\n"
    )
    for name in ("serve.sh", "srt.yaml"):
        done = sb.import_file(name, out="recipes")
        (recipe,) = done.recipes
        assert "hunter2" not in recipe.read_text() + str(done.to_dict())
        assert any("Export HF_TOKEN before you submit" in note for note in done.notes)


@pytest.mark.slow
def test_a_run_of_an_earlier_release_shows_no_secret_and_reruns_without_storing_one_again():
    run = sb.Run.open(shutil.copytree(RELEASED / "format-5-secrets", "moved"))
    before = set(run.path.rglob("*"))
    run.rerun("*").wait(120, progress=False)
    rows = run.results(attempts=True)
    assert [row.state for row in rows] == ["succeeded"] * 4
    shown = [run.logs(), run.status().to_dict(), sb.diff(rows[0], rows[-1]), run.recipe(rows[0].id).to_yaml()]
    shown += [(row.label, row.settings, row.provenance) for row in rows]
    assert "hunter2" not in str(shown) + cli("results", run.path, "--json", "--attempts").ok().out
    markdown = sb.report(run, format="md").read_text()
    command = next(shlex.split(line) for line in markdown.splitlines() if line.startswith("slurm-bench submit"))
    assert 'deployment.engine.env.SET_TOKEN="<<secret:SET_TOKEN>>"' in command
    written = [path for path in set(run.path.rglob("*")) - before if path.is_file()]
    assert [path for path in written if b"hunter2" in path.read_bytes()] == []
