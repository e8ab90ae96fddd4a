"""`--cluster` and `Cluster.load()` default to SLURM_BENCH_CLUSTER, or else to the only cluster file."""

import json
from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench.cli.main import main
from slurm_bench.spec.cluster import clusters_folder

RECIPE = "dsr1-fp8-mi300x"


def save(name, text="partition: amd\n"):
    clusters_folder().mkdir(parents=True, exist_ok=True)
    (clusters_folder() / f"{name}.yaml").write_text(text)


def test_the_only_file_is_the_default_even_beside_a_namesake():
    save("site")
    Path("site").write_text("partition: other\n")
    assert sb.Cluster.load().partition == "amd"


def test_the_variable_chooses_among_several(monkeypatch):
    save("one")
    save("two")
    monkeypatch.setenv("SLURM_BENCH_CLUSTER", "two")
    assert sb.Cluster.load().name == "two"
    assert sb.Cluster.load("one").name == "one"


def test_a_wrong_variable_is_named_and_no_other_cluster_is_taken(monkeypatch):
    save("one")
    monkeypatch.setenv("SLURM_BENCH_CLUSTER", "onr")
    with pytest.raises(sb.InputError, match=r'SLURM_BENCH_CLUSTER=onr: no such cluster file.*Did you mean "one"'):
        sb.Cluster.load()


def test_an_empty_name_does_not_mean_the_default():
    save("one")
    with pytest.raises(sb.InputError, match="empty"):
        sb.Cluster.load("")


@pytest.mark.parametrize("command", ["submit", "serve", "doctor", "prefetch"])
@pytest.mark.parametrize(("names", "message"), [([], "slurm-bench init"), (["one", "two"], "one, two")])
def test_a_command_without_a_default_says_what_to_do(command, names, message, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for name in names:
        save(name)
    assert main([command, RECIPE]) == 2
    assert message in capsys.readouterr().err


def test_plan_uses_the_default_and_says_so(capsys):
    save("site")
    assert main(["plan", RECIPE, "--json"]) == 0
    out, err = capsys.readouterr()
    assert "--partition=amd" in out
    assert "Using the cluster site (your only cluster file)." in err


@pytest.mark.parametrize(
    ("files", "message"),
    [({"one": "{}", "two": "{}"}, "one, two"), ({"one": "hardware: h100"}, "cannot run on one")],
)
def test_plan_still_needs_no_cluster(files, message, capsys):
    for name, text in files.items():
        save(name, text)
    assert main(["plan", RECIPE, "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["points"]
    assert message in err


def test_plan_is_refused_by_the_cluster_that_the_variable_names(monkeypatch):
    save("one", "hardware: h100")
    monkeypatch.setenv("SLURM_BENCH_CLUSTER", "one")
    assert main(["plan", RECIPE]) == 2


@pytest.mark.parametrize("command", ["plan", "fit"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hardware: h100", "a context length below"),
        ("hardware: h100\nprice_per_gpu_hour: $2.50", "site.yaml:2: price_per_gpu_hour"),
        ("[", "YAML"),
    ],
)
def test_a_recipe_that_takes_its_hardware_from_the_only_file_gets_the_real_error(command, text, message, capsys):
    save("site", text)
    Path("r.yaml").write_text("{name: r, deployment: {model: org/m, engine: vllm}, load: {isl: 1k, osl: 16}}")
    assert main([command, "r.yaml", "--set", "deployment.engine.args.max-model-len=512"]) == 2
    assert message in capsys.readouterr().err


def test_a_broken_only_file_is_an_error_even_if_the_recipe_needs_none(capsys):
    save("site", "email: me")
    assert main(["plan", RECIPE]) == 2
    assert 'Did you mean "mail"' in capsys.readouterr().err
