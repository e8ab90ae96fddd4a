import os

import pytest

import slurm_bench as sb


def test_the_local_cluster_runs_a_function_with_its_variables():
    executor = sb.Cluster.load("local").with_(env={"SITE": "it's here"}).executor()
    assert executor.submit(os.getenv, "SITE").result() == "it's here"


def test_an_executor_is_refused_where_it_cannot_work(monkeypatch):
    with pytest.raises(sb.InputError, match="Run this on the login node"):
        sb.Cluster(ssh="elsewhere").executor()
    with pytest.raises(sb.InputError, match="gpus must be a whole number"):
        sb.Cluster().executor(gpus=-1)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(sb.ClusterError, match="srun is not on PATH"):
        sb.Cluster().executor()
