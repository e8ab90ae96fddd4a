"""An sbatch option whose job could not be run or followed is refused by `plan`, however it is written."""

from pathlib import Path

import pytest

import slurm_bench as sb
from tests.helpers.support import plan


@pytest.mark.parametrize("field", ["options", "prefetch_options"])
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"clusters": "gpu,cpu"}, "one cluster"),
        ({"clusters": ["gpu", "cpu"]}, "one cluster"),
        ({"cluster": "all"}, "one cluster"),
        ({"clusters": True}, "one cluster"),
        ({"cluster-constraint": "gpu"}, "one cluster"),
        ({"quiet": True}, "job's id"),
        ({"version": True}, "no job"),
        ("-M gpu", "short option"),
        ({"array": "1-2"}, "layout"),
        ({"arr": "1-2"}, "layout"),
        ({"hetjob": True}, "layout"),
        ({"tasks-per-node": 8}, "layout"),
        ({"ntasks-per-gpu": 1}, "layout"),
        ({"wait": True}, "submit --wait"),
        ({"test_only": True}, "no job"),
        ({"wrap": "true"}, "own value"),
        ({"export": "NONE"}, "own value"),
        ({"export-file": "variables"}, "own value"),
        ({"signal": "USR1@120"}, "would kill"),
        ({"signal": "B:USR1@120"}, "would kill"),
        ({"uid": "other"}, "as that user"),
        ({"container-image": "image.sqsh"}, "`runtime`"),
    ],
)
def test_an_option_that_cannot_be_followed_up_is_refused(field, options, said):
    with pytest.raises(sb.InputError, match=said):
        plan(**{field: options})


@pytest.mark.parametrize(
    "name", ["requeue", "no-requeue", "hold", "wait-all-nodes", "nodelist", "ntasks-per-core", "exclude", "stepmgr"]
)
def test_other_options_reach_the_script_even_if_they_begin_like_a_refused_one(name):
    assert f"#SBATCH --{name}\n" in plan(options={name: True}).jobs[0].script


def test_the_prefetch_job_cannot_go_to_another_cluster_than_the_jobs_that_wait_for_it():
    assert "#SBATCH --clusters=gpu\n" in plan(options={"clusters": "gpu"}).jobs[0].script
    with pytest.raises(sb.InputError, match="one cluster"):
        plan(prefetch_options={"clusters": "cpu"})


def plan_with_template(head):
    Path("job.sh").write_text(f"# Our site's job.\n{head}\nexec {{{{ supervisor }}}}\n")
    return plan(template="job.sh")


@pytest.mark.parametrize(
    "options",
    ["--clusters=gpu", "--qos high -Mgpu", "-a 1-4", "hetjob", "--test", "--export=ALL,A=1", "--ntasks-per-node=16"],
)
def test_a_template_cannot_give_a_refused_option_either(options):
    with pytest.raises(sb.InputError, match=r"job\.sh:2: the sbatch option"):
        plan_with_template(f"#SBATCH {options}")


@pytest.mark.parametrize(
    "head",
    [
        "#SBATCH -q high -w n1 # not --wait",
        "##SBATCH --wait",
        "true\n#SBATCH --wait",
        "#SBATCH --comment='ask -n first' --export=ALL --ntasks-per-node 1",
    ],
)
def test_a_template_may_hold_other_options_and_lines_that_sbatch_ignores(head):
    assert head in plan_with_template(head).jobs[0].script


@pytest.mark.parametrize("options", [{"gres": "gpu:2"}, {"gres": "nvme:1,gpu:mi355x:2"}, {"gpus-per-node": 2}])
def test_an_option_that_asks_for_too_few_gpus_is_refused(options):
    assert plan({"deployment.workers.tp": 2}, options=options).jobs
    with pytest.raises(sb.InputError, match=r"needs 4 GPUs on a node.*asks for 2"):
        plan({"deployment.workers.tp": 4}, options=options)


def test_another_generic_resource_does_not_replace_the_gpus():
    assert "--gres=gpu:4,nvme:1\n" in plan({"deployment.workers.tp": 4}, options={"gres": "nvme:1"}).jobs[0].script
