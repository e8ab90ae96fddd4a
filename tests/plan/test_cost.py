import re

import pytest

import slurm_bench as sb
from slurm_bench.contract.prefetch import Needs
from slurm_bench.plan import prefetch
from tests.helpers.support import ROOT, SPLIT, bench, cli, plan


@pytest.mark.parametrize(
    ("changes", "cluster", "hours"),
    [
        ({}, {}, 4),
        (SPLIT, {"time": "30m"}, 12),
        ({"sweep": {"deployment.workers.tp": [2, 4]}, "timeouts.job": "1h", "retries": 1}, {}, 12),
        ({"deployment.workers": {"count": 3, "tp": 4}}, {"time": "1h"}, 16),
        ({}, {"exclusive": True, "options": {"time": "1-12"}}, 288),
        ({}, {"options": {"time": "01:30:00"}}, 1.5),
        ({}, {"options": {"time": "UNLIMITED"}}, None),
        ({"deployment.hardware": "cpu"}, {}, 0),
    ],
)
def test_the_most_gpu_hours_count_what_slurm_holds_to_each_time_limit(changes, cluster, hours):
    assert plan(changes, **cluster).to_dict()["gpu_hours_max"] == hours


def test_plan_prints_the_most_that_it_can_cost(tmp_path):
    (tmp_path / "site.yaml").write_text("price_per_gpu_hour: 2.5")
    bench(SPLIT).to_yaml("recipe.yaml")
    assert "At most 96 GPU-hours, or $240," in cli("plan", "recipe.yaml", "--cluster=site.yaml", "--brief").ok().out


@pytest.mark.parametrize(
    ("load", "said"),
    [
        ({"duration": "3h", "requests": None, "concurrency": [1, 2, 3]}, "9 h"),
        ({"duration": "1h", "requests": None, "repeats": 5}, "5 h"),
        ({"rate": 0.01, "requests": 180}, "5 h"),
        ({"duration": "9h", "requests": 10}, None),
        ({"duration": "3h", "requests": None}, None),
    ],
)
def test_loads_that_cannot_fit_the_time_limit_are_warned_of(load, said):
    assert re.findall(r"take at least (.*?), and its time limit is 4 h", str(plan({"load": load}).warnings)) == (
        [said] if said else []
    )


@pytest.mark.parametrize(
    ("cluster", "warns"),
    [
        ({}, True),
        ({"memory_gb_per_gpu": 200}, False),
        ({"exclusive": True}, False),
        ({"options": {"mem-per-gpu": "9G"}}, False),
    ],
)
def test_a_gpu_job_that_asks_for_no_memory_is_warned_of(cluster, warns):
    assert any("no memory" in warning for warning in plan(partition="gpu", **cluster).warnings) == warns


def test_nodes_of_an_nvlink_rack_are_asked_for_as_one_segment_but_for_a_prefetch():
    wide = {"deployment.hardware": "gb300", "deployment.workers.tp": 8}
    assert "segment: true" in str(plan(wide, exclusive=True).warnings)
    made = plan(wide, exclusive=True, segment=True)
    assert "--segment=2\n" in made.jobs[0].script and "segment" not in str(made.warnings)
    assert not re.search("segment|gres|exclusive", prefetch.prefetch_job("fill", Needs(), made.jobs).script)


def test_the_weights_to_fetch_are_the_models_and_the_drafts_in_the_cache_that_the_engine_reads():
    args = {"deployment.engine.args": {"revision": "v2", "speculative-config": {"model": "org/draft"}}}
    (job,) = plan(args, runtime="docker", mounts=["/data:/models"], env={"HF_HOME": "/models/hf"}).jobs
    found = [(w.repository, w.revision, w.env["HF_HUB_CACHE"]) for w in prefetch.list_needs(job, []).weights]
    assert found == [("org/model", "v2", "/data/hf/hub"), ("org/draft", "main", "/data/hf/hub")]
    for job in (
        plan(models={"org/model": "/m"}).jobs[0],
        plan({"deployment.engine.args.load-format": "dummy"}).jobs[0],
    ):
        assert not prefetch.list_needs(job, [])


@pytest.mark.parametrize(
    ("cluster", "said"),
    [
        ({"runtime": "pyxis", "sudo": True}, "sudo is for docker and podman"),
        ({"container_root": True}, "needs a container"),
        ({"prefetch_options": {"nodes": 2}}, "prefetch_options.nodes is set by the planner"),
        ({"runtime": "docker", "sudo": True, "env": {"NOTE": "a\nb"}}, "NOTE holds a line break"),
    ],
)
def test_settings_that_cannot_work_are_refused(cluster, said):
    with pytest.raises(sb.InputError, match=said):
        plan(**cluster)


def test_the_docs_cluster_file_plans_the_mi355x_recipe_with_nothing_left_to_set(tmp_path):
    (text, *_) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/topics/clusters.md").read_text(), re.DOTALL)
    (tmp_path / "mi355x.yaml").write_text(text)
    made = sb.Cluster.load("mi355x.yaml").plan("dsr1-fp4-mi355x-disagg")
    assert not [warning for warning in made.warnings if "cluster file" in warning or "time limit" in warning]
    launcher = made.jobs[0].processes[0]["launcher"]
    assert launcher[:3] == ["sudo", "-n", "docker"] and "0:0" in launcher and "--mem=0" in made.jobs[0].script
